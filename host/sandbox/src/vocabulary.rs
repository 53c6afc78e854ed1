//! A model's tokens, as a filter sees them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::digest::{CacheKey, hash_fields};

/// An index into a model's vocabulary.
pub type Token = u32;

/// What a filter can know and ask about a model's tokens.
#[derive(Clone)]
pub struct Tokenizer {
    /// Passed to the filter's `init`.
    pub vocabulary: Arc<Vocabulary>,
    /// Answers the filter's calls to the host's `encode`.
    pub encoder: Arc<dyn Tokenize>,
}

/// Splits text into a model's tokens.
pub trait Tokenize: Send + Sync {
    /// Tokenizes bytes that continue a text, so no leading space is added and no control token is
    /// recognised. The result stops before the first byte that has no token.
    fn encode(&self, bytes: &[u8]) -> Vec<Token>;
}

/// A model's tokens and the bytes of each.
#[derive(Serialize, Deserialize)]
pub struct Vocabulary {
    pub(crate) bytes: Vec<u8>,
    pub(crate) offsets: Vec<u32>,
    pub(crate) special: Vec<Token>,
    pub(crate) end: Vec<Token>,
    /// A hash of the other fields, kept because every request needs it to find its snapshot.
    pub(crate) key: CacheKey,
}

impl Vocabulary {
    /// The bytes of token `i` are `bytes[offsets[i]..offsets[i + 1]]`. `special` lists the control tokens,
    /// and `end` the tokens that end a sequence.
    pub fn new(bytes: Vec<u8>, offsets: Vec<u32>, special: Vec<Token>, end: Vec<Token>) -> Vocabulary {
        let to_bytes = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let key = hash_fields([&bytes, &to_bytes(&offsets), &to_bytes(&special), &to_bytes(&end)]);
        Vocabulary { bytes, offsets, special, end, key }
    }

    /// How many tokens there are.
    pub fn size(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    /// The control tokens.
    pub fn special_tokens(&self) -> &[Token] {
        &self.special
    }

    /// The tokens that end a sequence.
    pub fn end_tokens(&self) -> &[Token] {
        &self.end
    }

    /// A token's bytes, which are empty for an id that is out of range.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        let offset = |index: usize| self.offsets.get(index).map(|&offset| offset as usize);
        let range = offset(token as usize).zip(offset(token as usize + 1));
        range.and_then(|(start, end)| self.bytes.get(start..end)).unwrap_or_default()
    }
}
