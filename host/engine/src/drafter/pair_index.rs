//! Finds where a pair of tokens has occurred in a growing text, with hash chains like those of zlib.

use bulkhead_model::Token;

/// The table has a chain for about this many positions.
const POSITIONS_PER_CHAIN: usize = 4;

/// A pair is named by the position after it. That is never 0, so 0 ends a chain.
pub(super) struct PairIndex {
    /// For each hash, the latest pair that has it.
    latest: Vec<u32>,
    /// For each pair, the one before it with the same hash.
    earlier: Vec<u32>,
}

impl PairIndex {
    pub fn bytes(max_tokens: usize) -> usize {
        (chains(max_tokens) + max_tokens + 1) * size_of::<u32>()
    }

    pub fn new(max_tokens: usize) -> Self {
        let mut earlier = Vec::with_capacity(max_tokens + 1);
        earlier.push(0);
        Self { latest: vec![0; chains(max_tokens)], earlier }
    }

    /// Adds the pair that ends with the text's next token.
    pub fn push(&mut self, pair: [Token; 2]) {
        let (chain, end) = (self.chain(pair), self.earlier.len() as u32);
        self.earlier.push(std::mem::replace(&mut self.latest[chain], end));
    }

    /// The position after each occurrence of `pair`, latest first. Those of other pairs may be among them.
    pub fn ends_of(&self, pair: [Token; 2]) -> impl Iterator<Item = usize> {
        let latest = self.latest[self.chain(pair)] as usize;
        std::iter::successors(Some(latest), |&end| Some(self.earlier[end] as usize))
            .take_while(|&end| end > 0)
    }

    fn chain(&self, [first, second]: [Token; 2]) -> usize {
        let hash = (u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.latest.len() as u64) >> 32) as usize
    }
}

fn chains(max_tokens: usize) -> usize {
    max_tokens / POSITIONS_PER_CHAIN + 1
}
