//! Added tokens, which are matched in the raw text before the text between them is tokenized.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use serde::{Deserialize, Serialize};

use crate::segment::{Token, TokenWithOffsets};
use crate::window::Window;

/// The names under which settings and chat templates know control tokens.
pub(crate) const TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// An entry of `added_tokens` in `tokenizer.json`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct AddedToken {
    pub id: Token,
    pub content: String,
    /// A control token, which is matched only in markup.
    #[serde(default)]
    pub special: bool,
    /// The token is not matched inside a word.
    #[serde(default)]
    pub single_word: bool,
    /// The token takes in the whitespace before it.
    #[serde(default)]
    pub lstrip: bool,
    /// The token takes in the whitespace after it.
    #[serde(default)]
    pub rstrip: bool,
}

impl AddedToken {
    pub(super) fn new(id: Token, content: &str, special: bool) -> Self {
        Self { id, content: content.to_owned(), special, single_word: false, lstrip: false, rstrip: false }
    }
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
            // This automaton's size is proportional to the patterns', as `Estimate` assumes. A DFA is far larger.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|token| &token.content))?;
        Ok(Self { tokens, searcher })
    }

    /// The first added token at or after byte `from`. If there is none, `window` is left at the end.
    pub(super) fn find(&self, window: &mut Window<'_>, from: usize) -> Option<TokenWithOffsets> {
        // The whitespace that ends at `offset` may have begun several windows ago, and `lstrip` takes all of it.
        let (mut offset, mut whitespace_start) = (from, from);
        loop {
            window.reach(offset);
            let found = self.find_within(window, offset);
            let start = found.as_ref().map_or(window.margin_start(), |(_, bytes)| bytes.start);
            match window.text(offset..start).trim_end().len() {
                0 => {}
                text_bytes => whitespace_start = offset + text_bytes,
            }
            match found {
                Some((token, bytes)) => {
                    let end = if token.rstrip { skip_whitespace(window, bytes.end) } else { bytes.end };
                    return Some((token.id, if token.lstrip { whitespace_start } else { start }..end));
                }
                None if window.is_last => return None,
                None => offset = start,
            }
        }
    }

    /// The first valid match that starts before the window's margin.
    fn find_within(&self, window: &Window<'_>, from: usize) -> Option<(&AddedToken, Range<usize>)> {
        let text = window.text(from..window.end());
        let mut found = self.searcher.find(text)?;
        while from + found.start() < window.margin_start() {
            let (token, bytes) = (&self.tokens[found.pattern()], from + found.start()..from + found.end());
            let mut neighbours = window
                .char_before(bytes.start)
                .into_iter()
                .chain(window.text(bytes.end..window.end()).chars().next());
            let is_inside_word = token.single_word && neighbours.any(regex_syntax::is_word_character);
            let is_control_in_text = token.special && !window.is_markup(bytes.clone());
            if !is_inside_word && !is_control_in_text {
                return Some((token, bytes));
            }
            // A shorter token may start at the same place, as FastChat-T5's `<` does in `</s>`.
            let find_in = |bytes| self.searcher.find(Input::new(text).span(bytes));
            let shorter =
                find_in(found.start()..found.end() - 1).filter(|other| other.start() == found.start());
            found = shorter.or_else(|| find_in(found.start() + 1..text.len()))?;
        }
        None
    }
}

fn skip_whitespace(window: &mut Window<'_>, mut offset: usize) -> usize {
    loop {
        window.reach(offset);
        match window.text(offset..window.end()).trim_start().len() {
            0 if !window.is_last => offset = window.end(),
            rest_bytes => return window.end() - rest_bytes,
        }
    }
}
