//! Token ids, and masks that hold one bit for each token.

/// An index into the [`Vocabulary`](crate::filter::Vocabulary).
pub type Token = u32;

pub(crate) fn allow(mask: &mut [u32], token: Token) {
    mask[token as usize / 32] |= 1 << (token % 32);
}

pub(crate) fn is_allowed(mask: &[u32], token: Token) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}
