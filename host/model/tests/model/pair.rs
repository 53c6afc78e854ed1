//! A short piece of work that any model can do, for comparing one device with another.

use bulkhead_model::{Checkpoint, Chunk, Error, Model, PAGE_TOKENS, Token};

use crate::families::has_state_slots;
use crate::support::HostForward;
use crate::tiny::random_tokens;

pub const PAGES: [[u32; 4]; 2] = [[7, 2, 5, 0], [1, 6, 3, 4]];

pub const SLOTS: [u32; 2] = [2, 7];

/// Two sequences that run side by side, in chunks of different lengths.
pub struct Pair {
    tokens: [Vec<Token>; 2],
    pub encoder_tokens: usize,
    has_state_slots: bool,
}

impl Pair {
    const STEPS: [usize; 6] = [30, 25, 18, 1, 2, 1];

    pub fn of(checkpoint: &Checkpoint) -> Self {
        let tokens = [0, 1].map(|seed| random_tokens(seed, 80));
        Self {
            tokens,
            has_state_slots: has_state_slots(checkpoint),
            encoder_tokens: if checkpoint.start_token().is_some() { 60 } else { 0 },
        }
    }

    /// All the logits. `attempt` gets each step, and runs it as often as it likes.
    pub fn run_with(&self, mut attempt: impl FnMut(&[Chunk<'_>]) -> Vec<f32>) -> Vec<f32> {
        let (mut all, mut positions) = (Vec::new(), [0, 0]);
        for len in Self::STEPS {
            let chunks = [0, 1].map(|i| {
                let (position, end) = (positions[i], positions[i] + len + 3 * i * usize::from(len == 30));
                positions[i] = end;
                Chunk {
                    tokens: &self.tokens[i][position..end],
                    position,
                    block_table: &PAGES[i][..end.saturating_sub(self.encoder_tokens).div_ceil(PAGE_TOKENS)],
                    sliding_table: &PAGES[i],
                    state_slot: self.has_state_slots.then_some(SLOTS[i]),
                    uses_long_rope: i == 1,
                    logits: end.saturating_sub(self.encoder_tokens.max(position)).min(4),
                    encoder_input: &self.tokens[i][..self.encoder_tokens],
                    ..Chunk::default()
                }
            });
            all.extend(attempt(&chunks));
        }
        all
    }

    pub fn run(&self, model: &Model) -> Vec<f32> {
        self.run_with(|chunks| logits_of(model, chunks).unwrap())
    }
}

pub fn logits_of(model: &Model, chunks: &[Chunk<'_>]) -> Result<Vec<f32>, Error> {
    let mut all = Vec::new();
    model.forward(chunks, &mut |_, _, logits| all.extend(logits)).map(|()| all)
}

/// The largest difference, as a share of the largest number.
pub fn distance(ours: &[f32], expected: &[f32]) -> f32 {
    assert!(ours.len() == expected.len() && ours.iter().all(|x| x.is_finite()));
    let largest = |numbers: &mut dyn Iterator<Item = f32>| numbers.map(f32::abs).reduce(f32::max).unwrap();
    largest(&mut ours.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}
