//! The ways to encode: a prompt within a limit, a text with offsets, and exact bytes.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bulkhead_checkpoint::Error;

use crate::pipeline::TextPosition;
use crate::segment::{Segment, Sink, Token, TokenWithOffsets};
use crate::tokenizer::Tokenizer;

/// The working memory of one call to encode a text of any length, not counting the result.
pub const ENCODE_SCRATCH_BYTES: u64 = 6 << 20;

/// Counting continues this far past the limit, so that most errors can state the prompt's exact length.
const COUNT_AHEAD_BYTES: usize = 64 << 10;

/// A limit in tokens, and what to do with a prompt that exceeds it.
#[derive(Clone, Copy, Debug)]
pub enum Overflow {
    /// Return [`Encoded::TooLong`].
    Refuse(usize),
    /// Drop tokens from the start. A BOS that `add_bos` asked for stays, if there is room beside it.
    KeepLast(usize),
}

/// The result of [`Tokenizer::encode`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encoded {
    /// The prompt fits.
    Tokens(Vec<Token>),
    /// The prompt exceeds the limit.
    TooLong {
        /// The tokens that were counted.
        at_least: usize,
        /// Whether the whole prompt was counted.
        exact: bool,
    },
}

impl Tokenizer {
    /// Tokenizes a prompt. `add_bos` is `add_special_tokens` in `transformers`: it adds whatever the
    /// post-processor puts around a text. A prompt that starts with a BOS does not get a second one.
    pub fn encode(
        &self,
        segments: &[Segment<'_>],
        add_bos: bool,
        overflow: Overflow,
    ) -> Result<Encoded, Error> {
        match overflow {
            Overflow::Refuse(limit) => {
                let (mut tokens, mut count, mut fitting_bytes) = (Vec::new(), 0, 0);
                let flow = self.scan_with_special_tokens(segments, add_bos, &mut |token, bytes| {
                    count += 1;
                    if count <= limit {
                        tokens.push(token);
                        fitting_bytes = bytes.end;
                    }
                    continue_if(bytes.end <= fitting_bytes + COUNT_AHEAD_BYTES)
                })?;
                let too_long = Encoded::TooLong { at_least: count, exact: flow.is_continue() };
                Ok(if count <= limit { Encoded::Tokens(tokens) } else { too_long })
            }
            Overflow::KeepLast(limit) => {
                let prefix = if add_bos && self.prefix.len() < limit { &self.prefix[..] } else { &[] };
                let (mut tokens, mut is_truncated) = (VecDeque::new(), false);
                let _ = self.scan_with_special_tokens(segments, add_bos, &mut |token, _| {
                    is_truncated = tokens.len() == limit;
                    if !is_truncated || tokens.pop_front().is_some() {
                        tokens.push_back(token);
                    }
                    ControlFlow::Continue(())
                })?;
                let mut tokens = Vec::from(tokens);
                // The prefix was dropped first. It replaces the oldest tokens, unless a BOS follows those anyway.
                if is_truncated && !tokens[prefix.len()..].starts_with(prefix) {
                    tokens[..prefix.len()].copy_from_slice(prefix);
                } else if is_truncated {
                    tokens.drain(..prefix.len());
                }
                Ok(Encoded::Tokens(tokens))
            }
        }
    }

    /// Tokenizes markup and returns each token with its byte range, or `None` for more than `limit` tokens.
    ///
    /// A token that holds part of a character gets the whole character's range. A token that `add_bos` added
    /// gets an empty range.
    pub fn encode_with_offsets(
        &self,
        text: &str,
        add_bos: bool,
        limit: usize,
    ) -> Result<Option<Vec<TokenWithOffsets>>, Error> {
        let mut tokens = Vec::new();
        let flow =
            self.scan_with_special_tokens(&[Segment::Markup(text)], add_bos, &mut |token, bytes| {
                continue_if(tokens.len() < limit)?;
                tokens.push((token, bytes));
                ControlFlow::Continue(())
            })?;
        Ok(flow.is_continue().then_some(tokens))
    }

    /// Returns tokens that decode to exactly `bytes`, as the continuation of a text: no space is put in front
    /// and no control token is recognised. The tokens stop before the first byte that no token can represent.
    pub fn encode_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let mut tokens = Vec::new();
        for chunk in bytes.utf8_chunks() {
            let mut rest = chunk.valid().as_bytes();
            // The scan stops at an error, or where a normalizer or an unknown character has changed the text.
            // The rest is then encoded byte by byte.
            let _ = self.scan(&[Segment::Text(chunk.valid())], TextPosition::Verbatim, &mut |token, _| {
                let after = rest.strip_prefix(self.vocabulary.token_bytes(token));
                let Some(after) = after.filter(|_| !self.vocabulary.is_special(token)) else {
                    return ControlFlow::Break(());
                };
                rest = after;
                tokens.push(token);
                ControlFlow::Continue(())
            });
            let mut invalid = chunk.invalid();
            if rest.is_empty() {
                // A byte-level model has merges for the start of a character too.
                for token in self.pipeline.merge_bytes(invalid) {
                    let Some(after) = invalid.strip_prefix(self.vocabulary.token_bytes(token)) else { break };
                    invalid = after;
                    tokens.push(token);
                }
            }
            for &byte in rest.iter().chain(invalid) {
                let Some(token) = self.vocabulary.byte_token(byte) else { return tokens };
                tokens.push(token);
            }
        }
        tokens
    }

    /// Like [`Tokenizer::scan`], with the post-processor's prefix and suffix if `add_bos` is set.
    fn scan_with_special_tokens(
        &self,
        segments: &[Segment<'_>],
        add_bos: bool,
        sink: Sink<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut prefix, suffix) =
            if add_bos { (&self.prefix[..], &self.suffix[..]) } else { Default::default() };
        let flow = self.scan(segments, TextPosition::Start, &mut |token, bytes| {
            let pending_prefix = std::mem::take(&mut prefix);
            if pending_prefix.first() != Some(&token) {
                pending_prefix.iter().try_for_each(|&token| sink(token, 0..0))?;
            }
            sink(token, bytes)
        })?;
        Ok(if flow.is_break() {
            flow
        } else {
            prefix.iter().chain(suffix).try_for_each(|&token| sink(token, 0..0))
        })
    }
}

fn continue_if(condition: bool) -> ControlFlow<()> {
    if condition { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}
