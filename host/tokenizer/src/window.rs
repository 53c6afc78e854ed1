//! A small buffer that slides forwards over a list of segments, as if they were one string.

use std::ops::Range;

use crate::segment::Segment;

const WINDOW_BYTES: usize = 8 << 10;

/// The margin is the end of a window, where tokens may change with the text that follows. It is several times
/// as long as the longest token of real vocabularies.
pub(super) const MARGIN_BYTES: usize = 1 << 10;

/// Offsets count from the start of the first segment.
pub(super) struct Window<'a> {
    pub start: usize,
    text: String,
    /// For each byte, whether it came from markup.
    is_markup: Vec<bool>,
    /// The character just before the window.
    before: Option<char>,
    /// What is left of the segment that the window ends in.
    current: Segment<'a>,
    later: std::slice::Iter<'a, Segment<'a>>,
    /// Whether the window reaches the end of the last segment.
    pub is_last: bool,
}

impl<'a> Window<'a> {
    pub(super) fn new(segments: &'a [Segment<'a>]) -> Self {
        let (text, is_markup, current, later) =
            (String::new(), Vec::new(), Segment::Text(""), segments.iter());
        let mut window = Self { start: 0, text, is_markup, before: None, current, later, is_last: false };
        window.fill();
        window
    }

    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// The last window has no margin, so this is its end.
    pub(super) fn margin_start(&self) -> usize {
        if self.is_last {
            self.end()
        } else {
            self.start + self.text.floor_char_boundary(WINDOW_BYTES - MARGIN_BYTES)
        }
    }

    pub(super) fn text(&self, bytes: Range<usize>) -> &str {
        &self.text[bytes.start - self.start..bytes.end - self.start]
    }

    pub(super) fn char_before(&self, offset: usize) -> Option<char> {
        self.text(self.start..offset).chars().next_back().or(self.before)
    }

    pub(super) fn is_markup(&self, bytes: Range<usize>) -> bool {
        !self.is_markup[bytes.start - self.start..bytes.end - self.start].contains(&false)
    }

    /// Slides the window if `offset` is not before the margin.
    pub(super) fn reach(&mut self, offset: usize) {
        if offset >= self.margin_start() && !self.is_last {
            self.slide_to(offset);
        }
    }

    pub(super) fn slide_to(&mut self, offset: usize) {
        while self.start < offset && !self.text.is_empty() {
            let dropped_bytes = (offset - self.start).min(self.text.len());
            self.before = self.text.drain(..dropped_bytes).next_back();
            self.is_markup.drain(..dropped_bytes);
            self.start += dropped_bytes;
            self.fill();
        }
    }

    fn fill(&mut self) {
        while !self.is_last {
            let is_markup = matches!(self.current, Segment::Markup(_));
            let (Segment::Markup(rest) | Segment::Text(rest)) = &mut self.current;
            let taken;
            (taken, *rest) = rest.split_at(rest.floor_char_boundary(WINDOW_BYTES - self.text.len()));
            self.text.push_str(taken);
            self.is_markup.resize(self.text.len(), is_markup);
            if !rest.is_empty() {
                return;
            }
            match self.later.next() {
                Some(&next) => self.current = next,
                None => self.is_last = true,
            }
        }
    }
}
