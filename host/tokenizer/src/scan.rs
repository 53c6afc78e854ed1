//! Tokenizing a text of any length through two windows.
//!
//! One runs ahead to the next added token, and the other tokenizes the text before it. What follows
//! a window can change only the tokens near its end. So those are thrown away, and the next window
//! starts where the last good word ended.

use std::ops::ControlFlow;

use bulkhead_checkpoint::Error;

use crate::pipeline::{Piece, Place};
use crate::segment::{Segment, Sink};
use crate::tokenizer::Tokenizer;
use crate::window::{MARGIN_BYTES, Window};

impl Tokenizer {
    /// Gives every token of `segments` to `sink`, which may break off. From [`Place::Verbatim`],
    /// no space is put in front of any of the text.
    pub(super) fn scan(
        &self,
        segments: &[Segment<'_>],
        start: Place,
        sink: Sink<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let (mut ahead, mut window) = (Window::new(segments), Window::new(segments));
        let (mut offset, mut place) = (0, start);
        let later = |place| if start == Place::Verbatim { start } else { place };
        loop {
            let added = self.added.find(&mut ahead, offset);
            let end = added.as_ref().map_or(ahead.end(), |(_, bytes)| bytes.start);
            while offset < end {
                if end > window.end() {
                    window.slide_to(offset);
                }
                let (pieces, covered_bytes) = match end <= window.end() {
                    true => (self.pipeline.split(window.text(offset..end), place)?, end - offset),
                    false => self.settled(&window, place)?,
                };
                let mut pieces = pieces.into_iter();
                if pieces
                    .try_for_each(|Piece { token, bytes, .. }| {
                        sink(token, offset + bytes.start..offset + bytes.end)
                    })
                    .is_break()
                {
                    return Ok(ControlFlow::Break(()));
                }
                (offset, place) = (offset + covered_bytes, later(Place::Continuation));
            }

            let Some((token, bytes)) = added else { return Ok(ControlFlow::Continue(())) };
            (offset, place) = (bytes.end, later(Place::AfterAdded));
            if sink(token, bytes).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }

    /// The pieces of a window that nothing after it will change, and the bytes they cover.
    fn settled(&self, window: &Window<'_>, place: Place) -> Result<(Vec<Piece>, usize), Error> {
        let (text, trusted_bytes) =
            (window.text(window.start..window.end()), window.trusted_end() - window.start);
        let mut pieces = self.pipeline.split(text, place)?;
        // A cut between two tokens that share a character would lose or repeat part of it.
        let cuts = (1..pieces.len()).rev().filter(|&i| {
            let start = pieces[i].bytes.start;
            (MARGIN_BYTES..=trusted_bytes).contains(&start) && pieces[i - 1].bytes.end <= start
        });
        // Inside a word longer than the window, merges never cross the boundary of a token they end up with.
        match cuts.clone().find(|&i| pieces[i].starts_word).or(cuts.clone().next()) {
            Some(cut) => {
                let covered_bytes = pieces[cut].bytes.start;
                pieces.truncate(cut);
                Ok((pieces, covered_bytes))
            }
            None => Ok((self.pipeline.split(&text[..trusted_bytes], place)?, trusted_bytes)),
        }
    }
}
