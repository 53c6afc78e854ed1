//! Encoding a prompt within a limit, and encoding bytes exactly.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bulkhead_checkpoint::Error;

use crate::pipeline::Place;
use crate::segment::{Located, Segment, Sink, Token};
use crate::tokenizer::Tokenizer;

/// The working memory of one call to encode, beside its result, however long the text is.
pub const ENCODE_SCRATCH_BYTES: u64 = 6 << 20;

/// How far past a limit counting goes on, so that most refusals can give the exact length.
const COUNT_AHEAD_BYTES: usize = 64 << 10;

/// What to do with a prompt of more tokens than this.
#[derive(Clone, Copy, Debug)]
pub enum Overflow {
    /// Give [`Encoded::TooLong`].
    Refuse(usize),
    /// Drop tokens from the start. A BOS that `add_bos` asked for stays, if there is room beside it.
    KeepLast(usize),
}

/// The result of [`Tokenizer::encode`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encoded {
    /// The prompt fits.
    Tokens(Vec<Token>),
    /// It does not.
    TooLong {
        /// The tokens that were counted.
        at_least: usize,
        /// Whether those were all of them.
        exact: bool,
    },
}

impl Tokenizer {
    /// Tokenizes a prompt. `add_bos` adds what this tokenizer puts around a text, which may be
    /// nothing, but no BOS if the prompt starts with one.
    pub fn encode(
        &self,
        segments: &[Segment<'_>],
        add_bos: bool,
        overflow: Overflow,
    ) -> Result<Encoded, Error> {
        match overflow {
            Overflow::Refuse(limit) => {
                let (mut tokens, mut count, mut fitting_bytes) = (Vec::new(), 0, 0);
                let flow = self.framed(segments, add_bos, &mut |token, bytes| {
                    count += 1;
                    if count <= limit {
                        tokens.push(token);
                        fitting_bytes = bytes.end;
                    }
                    go_on_if(bytes.end <= fitting_bytes + COUNT_AHEAD_BYTES)
                })?;
                let too_long = Encoded::TooLong { at_least: count, exact: flow.is_continue() };
                Ok(if count <= limit { Encoded::Tokens(tokens) } else { too_long })
            }
            Overflow::KeepLast(limit) => {
                let prefix = if add_bos && self.prefix.len() < limit { &self.prefix[..] } else { &[] };
                let (mut tokens, mut is_cut) = (VecDeque::new(), false);
                let _ = self.framed(segments, add_bos, &mut |token, _| {
                    is_cut = tokens.len() == limit;
                    if !is_cut || tokens.pop_front().is_some() {
                        tokens.push_back(token);
                    }
                    ControlFlow::Continue(())
                })?;
                let mut tokens = Vec::from(tokens);
                if is_cut && !tokens[prefix.len()..].starts_with(prefix) {
                    tokens[..prefix.len()].copy_from_slice(prefix);
                } else if is_cut {
                    tokens.drain(..prefix.len());
                }
                Ok(Encoded::Tokens(tokens))
            }
        }
    }

    /// Tokenizes markup and gives each token's bytes in it, or `None` for more than `limit` tokens.
    /// A token that has part of a character gets all of it, and one that `add_bos` added gets none.
    pub fn encode_with_offsets(
        &self,
        text: &str,
        add_bos: bool,
        limit: usize,
    ) -> Result<Option<Vec<Located>>, Error> {
        let mut tokens = Vec::new();
        let flow = self.framed(&[Segment::Markup(text)], add_bos, &mut |token, bytes| {
            go_on_if(tokens.len() < limit)?;
            tokens.push((token, bytes));
            ControlFlow::Continue(())
        })?;
        Ok(flow.is_continue().then_some(tokens))
    }

    /// Tokens that spell exactly `bytes`, as a continuation of text: no space is put in front and no
    /// control token is recognised. They stop before the first byte that has no token.
    pub fn encode_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let mut tokens = Vec::new();
        for chunk in bytes.utf8_chunks() {
            let mut rest = chunk.valid().as_bytes();
            // Whatever a failure, a normalizer or an unknown character leaves unspelled goes byte by byte.
            let _ = self.scan(&[Segment::Text(chunk.valid())], Place::Verbatim, &mut |token, _| {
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

    /// [`Tokenizer::scan`], between the prefix and the suffix.
    fn framed(
        &self,
        segments: &[Segment<'_>],
        add_bos: bool,
        sink: Sink<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut prefix, suffix) =
            if add_bos { (&self.prefix[..], &self.suffix[..]) } else { Default::default() };
        let flow = self.scan(segments, Place::Start, &mut |token, bytes| {
            let missing = std::mem::take(&mut prefix);
            if missing.first() != Some(&token) {
                missing.iter().try_for_each(|&token| sink(token, 0..0))?;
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

fn go_on_if(condition: bool) -> ControlFlow<()> {
    if condition { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}
