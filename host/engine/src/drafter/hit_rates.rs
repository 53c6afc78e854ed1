//! How often a match of each length has foretold the next token, in one sequence.

/// For each class of matches, its shortest length and the rate that is assumed at first.
const PRIORS: [(usize, f32); 7] = [(1, 0.1), (2, 0.25), (3, 0.4), (4, 0.5), (6, 0.65), (8, 0.8), (16, 0.93)];
/// The assumed rate counts as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;
/// Past this many observations the older ones fade, since a reply may turn from copying to composing.
const MAX_WEIGHT: f32 = 32.0;

pub(super) struct HitRates([Average; PRIORS.len()]);

struct Average {
    rate: f32,
    weight: f32,
}

impl Default for HitRates {
    fn default() -> Self {
        Self(PRIORS.map(|(_, rate)| Average { rate, weight: PRIOR_WEIGHT }))
    }
}

impl HitRates {
    pub fn rate(&self, match_len: usize) -> f32 {
        self.0[class(match_len)].rate
    }

    pub fn observe(&mut self, match_len: usize, is_hit: bool) {
        let average = &mut self.0[class(match_len)];
        average.weight = (average.weight + 1.0).min(MAX_WEIGHT);
        average.rate += (f32::from(is_hit) - average.rate) / average.weight;
    }
}

fn class(match_len: usize) -> usize {
    PRIORS.iter().rposition(|&(shortest, _)| shortest <= match_len).unwrap_or(0)
}
