//! Decides how long a device puts off its next step for a sequence whose task is drawing a token, with a sampler
//! plugin or to verify a draft under filters.
//!
//! The next step needs that token. If the step began at once, the sequence would sit it out, and a batch of
//! such sequences would split into two halves that take turns. Waiting costs the device's other sequences time,
//! though, so a sequence has to earn it. This module has no clock, and is told the time.

use std::time::Duration;

use bulkhead_scheduler::Time;

/// A sequence earns the time of each step that it draws after, divided by this.
const SHARE_DIVISOR: u32 = 6;

/// One sequence's account.
#[derive(Default)]
pub(super) struct Grace {
    /// Earned and not yet spent. Saving up lets a quick sampler ride out a thread that wakes late.
    balance: Duration,
    /// How long the last draw took, from the end of its step until the sequence was ready for the next.
    last_draw: Duration,
    drawing_since: Option<Time>,
}

impl Grace {
    /// Notes that a step which took `step` has ended, and has left the sequence's token to its task.
    pub fn begin_draw(&mut self, step: Duration, now: Time) {
        // Waiting for longer than a step would cost more than sitting one out.
        self.balance = (self.balance + step / SHARE_DIVISOR).min(step);
        self.drawing_since = Some(now);
    }

    /// Notes that the sequence is ready for a step.
    pub fn end_draw(&mut self, now: Time) {
        let (Some(since), was_awaited) = (self.drawing_since, self.deadline().is_some()) else { return };
        (self.last_draw, self.drawing_since) = (now - since, None);
        if was_awaited {
            self.balance = self.balance.saturating_sub(self.last_draw);
        }
    }

    /// Until when to wait for the draw that is under way. One that is likely to come too late is not waited for.
    pub fn deadline(&self) -> Option<Time> {
        self.drawing_since.filter(|_| self.last_draw <= self.balance).map(|since| since + self.balance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(30);

    /// For draws that take these many milliseconds: how many made the next step, and how long the device waited.
    fn run(draws_ms: impl IntoIterator<Item = u64>) -> (usize, Duration) {
        let (mut grace, mut now) = (Grace::default(), Time::ZERO);
        let (mut in_time, mut waited) = (0, Duration::ZERO);
        for draw in draws_ms.into_iter().map(Duration::from_millis) {
            now += STEP;
            grace.begin_draw(STEP, now);
            let limit = grace.deadline().map_or(Duration::ZERO, |deadline| deadline - now);
            in_time += usize::from(draw <= limit);
            waited += draw.min(limit);
            now += draw;
            grace.end_draw(now);
            assert_eq!(grace.deadline(), None);
        }
        (in_time, waited)
    }

    #[test]
    fn a_quick_sampler_makes_every_step_even_if_it_is_sometimes_late() {
        assert_eq!(run((1..=100).map(|draw| if draw % 20 == 0 { 12 } else { 1 })).0, 100);
    }

    #[test]
    fn a_sampler_that_is_slower_than_a_step_is_waited_for_once() {
        assert_eq!(run([31; 100]), (0, STEP / SHARE_DIVISOR));
    }

    #[test]
    fn a_sampler_is_waited_for_again_after_one_quick_draw() {
        assert_eq!(run([1, 500, 1, 1, 1, 1]).0, 4);
    }

    #[test]
    fn no_pattern_of_draws_costs_more_than_its_share() {
        for (slow_ms, period) in (1..70).flat_map(|slow_ms| (1..10).map(move |period| (slow_ms, period))) {
            let (_, waited) = run((0..100).map(|draw| if draw % period == 0 { slow_ms } else { 0 }));
            assert!(waited <= 100 * STEP / SHARE_DIVISOR, "{slow_ms} ms in every {period} draws: {waited:?}");
        }
    }
}
