//! Added tokens, which are found by their spelling before the text between them is tokenized.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use serde::Deserialize;

use super::Located;
use super::window::Window;
use crate::Token;

/// An entry of `added_tokens` in `tokenizer.json`.
#[derive(Deserialize)]
pub(super) struct AddedToken {
    pub id: Token,
    pub content: String,
    /// A control token, which only markup may spell.
    #[serde(default)]
    pub special: bool,
    /// It does not count inside a word.
    #[serde(default)]
    single_word: bool,
    /// It swallows the whitespace before it.
    #[serde(default)]
    lstrip: bool,
    /// It swallows the whitespace after it.
    #[serde(default)]
    rstrip: bool,
}

pub(super) struct AddedTokens {
    tokens: Vec<AddedToken>,
    searcher: AhoCorasick,
}

impl AddedTokens {
    pub(super) fn new(mut tokens: Vec<AddedToken>) -> Result<Self, aho_corasick::BuildError> {
        tokens.retain(|token| !token.content.is_empty());
        let searcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // Its size follows that of the spellings, which is what `Survey` allows for.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|token| &token.content))?;
        Ok(Self { tokens, searcher })
    }

    /// The first added token at or after byte `from`.
    pub(super) fn find(&self, window: &Window, from: usize) -> Option<Located> {
        let text = window.text.as_str();
        let mut search_from = from;
        loop {
            let found = self.searcher.find(Input::new(text).range(search_from..))?;
            let token = &self.tokens[found.pattern()];
            let (before, after) = (&text[from..found.start()], &text[found.end()..]);
            let is_word = |c: char| c.is_alphanumeric() || c == '_';
            let is_forged = token.special && window.is_markup[found.range()].contains(&false);
            let is_embedded =
                token.single_word && (text[..found.start()].ends_with(is_word) || after.starts_with(is_word));
            if !is_forged && !is_embedded {
                let start = from + if token.lstrip { before.trim_end() } else { before }.len();
                let end = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
                return Some((token.id, start..end));
            }
            search_from = found.start() + 1;
        }
    }
}
