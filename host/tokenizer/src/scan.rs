//! Tokenizing a text of any length through two sliding windows.
//!
//! One window runs ahead to find the next added token, and the other tokenizes the text before that token.
//! The text after a window can change only the tokens near the window's end. Those tokens are discarded, and
//! the next window starts after the last word that was kept.

use std::ops::ControlFlow;

use bulkhead_checkpoint::Error;

use crate::pipeline::{TextPosition, TokenSpan};
use crate::segment::{Segment, Sink};
use crate::tokenizer::Tokenizer;
use crate::window::{MARGIN_BYTES, Window};

impl Tokenizer {
    /// Passes every token of `segments` to `sink`, until the sink breaks. If `start` is
    /// [`TextPosition::Verbatim`], that position holds for the whole text.
    pub(super) fn scan(
        &self,
        segments: &[Segment<'_>],
        start: TextPosition,
        sink: Sink<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut ahead, mut window) = (Window::new(segments), Window::new(segments));
        let (mut offset, mut position) = (0, start);
        let next_position = |position| if start == TextPosition::Verbatim { start } else { position };
        loop {
            let added = self.added.find(&mut ahead, offset);
            let end = added.as_ref().map_or(ahead.end(), |(_, bytes)| bytes.start);
            while offset < end {
                if end > window.end() {
                    window.slide_to(offset);
                }
                let (spans, covered_bytes) = match end <= window.end() {
                    true => (self.pipeline.tokenize(window.text(offset..end), position)?, end - offset),
                    false => self.stable_tokens(&window, position)?,
                };
                let mut spans = spans.into_iter();
                if spans
                    .try_for_each(|TokenSpan { token, bytes, .. }| {
                        sink(token, offset + bytes.start..offset + bytes.end)
                    })
                    .is_break()
                {
                    return Ok(ControlFlow::Break(()));
                }
                (offset, position) = (offset + covered_bytes, next_position(TextPosition::Continuation));
            }

            let Some((token, bytes)) = added else { return Ok(ControlFlow::Continue(())) };
            (offset, position) = (bytes.end, next_position(TextPosition::AfterAddedToken));
            if sink(token, bytes).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }

    /// The tokens of a window that the text after it cannot change, and how many bytes they cover.
    fn stable_tokens(
        &self,
        window: &Window<'_>,
        position: TextPosition,
    ) -> Result<(Vec<TokenSpan>, usize), Error> {
        let (text, stable_bytes) =
            (window.text(window.start..window.end()), window.margin_start() - window.start);
        let mut spans = self.pipeline.tokenize(text, position)?;
        // A cut between two tokens that share a character would lose or repeat part of it.
        let cuts = (1..spans.len()).rev().filter(|&i| {
            let start = spans[i].bytes.start;
            (MARGIN_BYTES..=stable_bytes).contains(&start) && spans[i - 1].bytes.end <= start
        });
        // Prefer a cut between words. Inside a word that is longer than the window, any boundary between tokens
        // will do, because no merge crossed that boundary.
        match cuts.clone().find(|&i| spans[i].starts_word).or(cuts.clone().next()) {
            Some(cut) => {
                let covered_bytes = spans[cut].bytes.start;
                spans.truncate(cut);
                Ok((spans, covered_bytes))
            }
            None => Ok((self.pipeline.tokenize(&text[..stable_bytes], position)?, stable_bytes)),
        }
    }
}
