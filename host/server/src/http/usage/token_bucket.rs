//! The limit on tokens a minute. This is a plain value that is told the time.
//!
//! The length of a reply is not known when its request arrives, and a reply that has begun is never cut off.
//! So the bucket can be overdrawn, and the team then waits until the debt is paid.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

/// Amounts are in parts of a token, so that a rate of one token a minute refills one part each nanosecond.
const PARTS_PER_TOKEN: u128 = Duration::from_secs(60).as_nanos();

/// Holds up to a minute's tokens, and refills evenly.
#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    tokens_per_minute: NonZeroU64,
    /// What the bucket lacked at `updated`. This is more than its capacity while it is overdrawn.
    spent_parts: u128,
    updated: Instant,
}

impl TokenBucket {
    pub fn full(tokens_per_minute: NonZeroU64, now: Instant) -> Self {
        Self { tokens_per_minute, spent_parts: 0, updated: now }
    }

    /// What was spent stays spent, but a lower limit does not make a debt of what the old limit allowed.
    pub fn with_limit(self, tokens_per_minute: NonZeroU64, now: Instant) -> Self {
        let (spent_parts, new) = (self.spent_parts(now), Self::full(tokens_per_minute, now));
        let debt_parts = spent_parts.saturating_sub(self.capacity_parts());
        Self { spent_parts: spent_parts.min(new.capacity_parts() + debt_parts), ..new }
    }

    pub fn tokens_per_minute(&self) -> NonZeroU64 {
        self.tokens_per_minute
    }

    pub fn spend(&mut self, tokens: u64, now: Instant) {
        self.spent_parts = self.spent_parts(now) + u128::from(tokens) * PARTS_PER_TOKEN;
        self.updated = self.updated.max(now);
    }

    /// How long it is until the bucket has a token, if nothing more is spent. This is zero if it has one now.
    pub fn wait(&self, now: Instant) -> Duration {
        let missing_parts = (self.spent_parts(now) + PARTS_PER_TOKEN).saturating_sub(self.capacity_parts());
        let nanoseconds = missing_parts.div_ceil(self.parts_per_nanosecond());
        Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
    }

    fn spent_parts(&self, now: Instant) -> u128 {
        let refilled_parts = (now - self.updated).as_nanos().saturating_mul(self.parts_per_nanosecond());
        self.spent_parts.saturating_sub(refilled_parts)
    }

    fn capacity_parts(&self) -> u128 {
        u128::from(self.tokens_per_minute.get()) * PARTS_PER_TOKEN
    }

    fn parts_per_nanosecond(&self) -> u128 {
        self.tokens_per_minute.get().into()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn limit(tokens: u64) -> NonZeroU64 {
        tokens.try_into().unwrap()
    }

    #[test]
    fn an_idle_hour_saves_up_only_a_minutes_tokens() {
        let start = Instant::now();
        let (mut bucket, later) = (TokenBucket::full(limit(60), start), start + 3600 * SECOND);
        bucket.spend(59, later);
        assert_eq!(bucket.wait(later), Duration::ZERO);
        bucket.spend(1, later);
        assert_eq!(bucket.wait(later), SECOND);
        bucket.spend(120, later);
        assert_eq!(bucket.wait(later + SECOND), 120 * SECOND);
    }

    #[test]
    fn a_new_limit_keeps_what_was_spent_and_makes_no_new_debt() {
        let now = Instant::now();
        let wait_after = |spent, new_limit| {
            let mut bucket = TokenBucket::full(limit(600), now);
            bucket.spend(spent, now);
            bucket.with_limit(limit(new_limit), now).wait(now)
        };
        assert_eq!(wait_after(609, 600), SECOND);
        assert_eq!(wait_after(609, 610), Duration::ZERO);
        assert_eq!(wait_after(500, 60), SECOND);
        assert_eq!(wait_after(609, 60), 10 * SECOND);
        assert_eq!(wait_after(u64::MAX, 1), Duration::from_nanos(u64::MAX));
    }

    #[test]
    fn a_client_that_waits_as_told_is_admitted_just_then_and_gets_its_rate() {
        let mut random = StdRng::seed_from_u64(20);
        for _ in 0..100 {
            let (rate, start) = (random.random_range(1..1_000_000), Instant::now());
            let (mut bucket, mut now, mut spent) = (TokenBucket::full(limit(rate), start), start, 0);
            for _ in 0..100 {
                let tokens = random.random_range(1..=2 * rate);
                bucket.spend(tokens, now);
                spent += tokens;
                let wait = bucket.wait(now);
                now += wait;
                assert!(bucket.wait(now).is_zero());
                assert!(wait.is_zero() || !bucket.wait(now - Duration::from_nanos(1)).is_zero());
            }
            let allowed = rate as f64 * (1.0 + (now - start).as_secs_f64() / 60.0);
            assert!((allowed - 1.0 - spent as f64).abs() < 0.01, "{spent} of {allowed}");
        }
    }
}
