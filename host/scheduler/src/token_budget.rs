//! How many prompt tokens go into one step.
//!
//! More tokens use a device better, but every running stream waits for the whole step. What a token
//! costs depends on the device, the model and the length of the context, so it is measured.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The prompt tokens that one model can compute on its device within the target step time.
pub(crate) struct TokenBudget {
    tokens: usize,
    range: RangeInclusive<usize>,
}

impl TokenBudget {
    /// Starts low, since nothing is known of the model's speed yet.
    pub fn new(range: RangeInclusive<usize>) -> Self {
        Self { tokens: *range.start(), range }
    }

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Learns from a step of `tokens` that took `elapsed`.
    ///
    /// Part of a step's time does not depend on its tokens, so a small step understates the device.
    /// That is why a step within the target can only raise the budget, and a late one only lower it.
    pub fn observe(&mut self, tokens: usize, elapsed: Duration, target: Duration) {
        let affordable = tokens as u128 * target.as_nanos() / elapsed.as_nanos().max(1);
        let affordable = affordable.clamp(*self.range.start() as u128, *self.range.end() as u128) as usize;
        self.tokens =
            if elapsed > target { self.tokens.min(affordable) } else { self.tokens.max(affordable) };
    }
}
