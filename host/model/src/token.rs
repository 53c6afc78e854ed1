//! The type of a token's id.

/// An index into a model's vocabulary.
pub type Token = u32;
