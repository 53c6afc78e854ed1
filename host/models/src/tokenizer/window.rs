//! Tokenizing a text of any length through a small window.
//!
//! What follows a window can change only the tokens near its end. So those are thrown away, and the
//! next window starts where the last good word ended.

use std::ops::ControlFlow;

use super::pipeline::{Piece, Place};
use super::{Located, Segment, Sink, Tokenizer};
use crate::Error;

const WINDOW_BYTES: usize = 8 << 10;

/// The end of a window that is not trusted. It is several times the longest token of real vocabularies.
const MARGIN_BYTES: usize = 1 << 10;

/// A stretch of the text that the segments make together.
#[derive(Default)]
pub(super) struct Window {
    pub text: String,
    /// For each byte, whether it came from markup.
    pub is_markup: Vec<bool>,
}

impl Tokenizer {
    /// Gives every token of `segments` to `sink`, which may break off. From [`Place::Continuation`],
    /// no space is put in front of any of the text.
    pub(super) fn scan(
        &self,
        segments: &[Segment<'_>],
        start: Place,
        sink: Sink<'_>,
    ) -> Result<ControlFlow<()>, Error> {
        let after_added = if start == Place::Continuation { start } else { Place::AfterAdded };
        let (mut window, mut place, mut offset) = (Window::default(), start, 0);
        let mut unread = Unread { current: Segment::Text(""), later: segments.iter() };
        loop {
            let is_last = unread.fill(&mut window);
            let trusted = if is_last {
                window.text.len()
            } else {
                window.text.floor_char_boundary(WINDOW_BYTES - MARGIN_BYTES)
            };

            let mut tokens: Vec<Located> = Vec::new();
            let mut done = 0;
            while let Some((token, bytes)) =
                self.added.find(&window, done).filter(|(_, bytes)| bytes.start < trusted)
            {
                tokens.extend(located(self.pipeline.split(&window.text[done..bytes.start], place)?, done));
                (done, place) = (bytes.end, after_added);
                tokens.push((token, bytes));
            }
            if is_last {
                tokens.extend(located(self.pipeline.split(&window.text[done..], place)?, done));
            } else if done == 0 {
                let pieces;
                (pieces, done) = self.settled(&window.text, trusted, place)?;
                tokens.extend(located(pieces, 0));
                place = Place::Continuation;
            }

            let flow = tokens
                .into_iter()
                .try_for_each(|(token, bytes)| sink(token, offset + bytes.start..offset + bytes.end));
            if is_last || flow.is_break() {
                return Ok(flow);
            }
            window.text.drain(..done);
            window.is_markup.drain(..done);
            offset += done;
        }
    }

    /// The pieces of an unfinished text that nothing after it will change, and the bytes they cover.
    fn settled(&self, text: &str, trusted: usize, place: Place) -> Result<(Vec<Piece>, usize), Error> {
        let mut pieces = self.pipeline.split(text, place)?;
        // A cut between two tokens that share a character would lose or repeat part of it.
        let cuts = (1..pieces.len()).rev().filter(|&i| {
            (MARGIN_BYTES..=trusted).contains(&pieces[i].bytes.start)
                && pieces[i - 1].bytes.end <= pieces[i].bytes.start
        });
        // Inside a word longer than the window, merges never cross the boundary of a token they end up with.
        match cuts.clone().find(|&i| pieces[i].starts_word).or(cuts.clone().next()) {
            Some(cut) => {
                let covered = pieces[cut].bytes.start;
                pieces.truncate(cut);
                Ok((pieces, covered))
            }
            None => Ok((self.pipeline.split(&text[..trusted], place)?, trusted)),
        }
    }
}

fn located(pieces: Vec<Piece>, offset: usize) -> impl Iterator<Item = Located> {
    pieces.into_iter().map(move |piece| (piece.token, offset + piece.bytes.start..offset + piece.bytes.end))
}

/// The text that has not been in a window yet.
struct Unread<'a> {
    current: Segment<'a>,
    later: std::slice::Iter<'a, Segment<'a>>,
}

impl Unread<'_> {
    /// Tops `window` up, and returns whether it now holds all that is left.
    fn fill(&mut self, window: &mut Window) -> bool {
        loop {
            let is_markup = matches!(self.current, Segment::Markup(_));
            let (Segment::Markup(rest) | Segment::Text(rest)) = &mut self.current;
            let taken;
            (taken, *rest) = rest.split_at(rest.floor_char_boundary(WINDOW_BYTES - window.text.len()));
            window.text.push_str(taken);
            window.is_markup.resize(window.text.len(), is_markup);
            if !rest.is_empty() {
                return false;
            }
            let Some(&next) = self.later.next() else { return true };
            self.current = next;
        }
    }
}
