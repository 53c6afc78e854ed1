//! Which draft tokens are worth a row in a step.

use crate::sequence::Token;

/// A guess at a token that a sequence has yet to generate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftToken {
    /// The guess.
    pub token: Token,
    /// The chance that it is accepted, which takes all the guesses before it to be right too.
    pub chance: f32,
}

/// What a model's step costs, in units of what one more row adds. The default allows no drafts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepCost {
    /// What every step costs besides its rows, which is mostly reading the weights.
    pub fixed_rows: usize,
    /// What a step costs besides that if it has any drafts at all.
    pub draft_setup_rows: usize,
    /// Drafts are added only up to this many rows, counting one for each sequence.
    pub max_rows: usize,
}

impl StepCost {
    /// How many tokens of each sequence's draft to compute, so that the step gives the most tokens for its cost.
    /// There is a draft, perhaps an empty one, for every sequence in the step.
    ///
    /// A row is worth adding if it is likelier to give a token than the average row so far, with the fixed cost
    /// counted as rows that give none. So the larger the batch, the surer a draft has to be.
    pub(crate) fn share_rows(&self, drafts: &[&[DraftToken]], spare_rows: usize) -> Vec<usize> {
        let mut shares = vec![0; drafts.len()];
        let (mut tokens, mut cost) = (drafts.len() as f32, (self.fixed_rows + drafts.len()) as f32);
        let plain_yield = tokens / cost;
        cost += self.draft_setup_rows as f32;
        for _ in 0..spare_rows.min(self.max_rows.saturating_sub(drafts.len())) {
            let next = drafts.iter().zip(&shares).enumerate();
            let next = next.filter_map(|(index, (draft, &share))| Some((index, draft.get(share)?.chance)));
            match next.max_by(|a, b| a.1.total_cmp(&b.1)) {
                Some((index, chance)) if chance > tokens / cost => {
                    shares[index] += 1;
                    (tokens, cost) = (tokens + chance, cost + 1.0);
                }
                _ => break,
            }
        }
        if tokens / cost <= plain_yield {
            shares.fill(0);
        }
        shares
    }
}
