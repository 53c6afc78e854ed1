//! A relative position bias, laid out so that a run of keys takes a run of numbers and needs no lookups.

use crate::Bias;

/// For each head, the bias of each distance from `-reach` to `reach`. Greater distances have that of the nearer end.
pub(crate) struct BiasTable {
    numbers: Vec<f32>,
    reach: usize,
}

impl BiasTable {
    /// Covers sequences of up to `tokens`.
    pub(crate) fn new(bias: Bias<'_>, heads: usize, tokens: usize) -> Self {
        let reach = tokens.min(bias.buckets.len() / 2);
        let mut numbers = Vec::with_capacity(heads * (2 * reach + 1));
        for head in 0..heads {
            let buckets = (0..=2 * reach).map(|key| Bias::bucket(bias.buckets, reach, key) as usize);
            numbers.extend(buckets.map(|bucket| bias.weights[bucket * heads + head]));
        }
        Self { numbers, reach }
    }

    /// Adds one head's bias to the scores that the query at `position` gave the keys from `first_key` on.
    #[inline(always)]
    pub(crate) fn add(&self, head: usize, position: usize, first_key: usize, scores: &mut [f32]) {
        let width = 2 * self.reach + 1;
        let numbers = &self.numbers[head * width..][..width];
        let far_before = position.saturating_sub(first_key + self.reach).min(scores.len());
        let (before, rest) = scores.split_at_mut(far_before);
        let near = &numbers[(first_key + self.reach).saturating_sub(position).min(width)..];
        let (within, after) = rest.split_at_mut(near.len().min(rest.len()));
        before.iter_mut().for_each(|score| *score += numbers[0]);
        within.iter_mut().zip(near).for_each(|(score, bias)| *score += bias);
        after.iter_mut().for_each(|score| *score += numbers[width - 1]);
    }
}
