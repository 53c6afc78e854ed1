//! How many prompt tokens go into one step.
//!
//! More tokens use a device better, but every running stream waits for the whole step. What a token
//! costs depends on the device, the model and the length of the context, so it is measured.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The prompt tokens that one model can compute on its device within the target step time.
pub(crate) struct TokenBudget {
    affordable_tokens: usize,
    range: RangeInclusive<usize>,
}

impl TokenBudget {
    /// Starts low, since nothing is known of the model's speed yet.
    pub fn new(range: RangeInclusive<usize>) -> Self {
        Self { affordable_tokens: *range.start(), range }
    }

    /// With no stream to delay, a step is never so small that it wastes the device.
    pub fn for_prompts_alone(&self) -> usize {
        self.affordable_tokens.max(*self.range.start())
    }

    /// Half the target time goes to prompts. On a slow device they still get enough tokens to end.
    pub fn beside_decoding(&self) -> usize {
        self.affordable_tokens.div_ceil(2).max(self.range.start().div_ceil(4))
    }

    /// Learns from a step of `tokens` that took `elapsed`.
    ///
    /// Part of a step's time does not depend on its tokens, so a small step understates the device.
    /// That is why a step within the target can only raise the budget, and a late one only lower it.
    pub fn observe(&mut self, tokens: usize, elapsed: Duration, target: Duration) {
        let estimate = tokens as u128 * target.as_nanos() / elapsed.as_nanos().max(1);
        let (estimate, current) = (estimate.min(*self.range.end() as u128) as usize, self.affordable_tokens);
        self.affordable_tokens = if elapsed > target { current.min(estimate) } else { current.max(estimate) };
    }
}
