//! A small view that slides forwards over the one string that some segments make together.

use std::ops::Range;

use crate::segment::Segment;

const WINDOW_BYTES: usize = 8 << 10;

/// The end of a window, whose tokens may change with what follows. It is several times the longest
/// token of real vocabularies.
pub(super) const MARGIN_BYTES: usize = 1 << 10;

/// Offsets count from the start of the first segment.
pub(super) struct Window<'a> {
    pub start: usize,
    text: String,
    /// For each byte, whether it came from markup.
    is_markup: Vec<bool>,
    /// The character that slid out last.
    before: Option<char>,
    /// What is left of the segment that the window ends in.
    current: Segment<'a>,
    later: std::slice::Iter<'a, Segment<'a>>,
    /// Whether it reaches the end of the last segment.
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

    /// Where the margin starts. The last window has none.
    pub(super) fn trusted_end(&self) -> usize {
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

    /// Slides only if it must, so that `offset` lies before the margin.
    pub(super) fn reach(&mut self, offset: usize) {
        if offset >= self.trusted_end() && !self.is_last {
            self.slide_to(offset);
        }
    }

    pub(super) fn slide_to(&mut self, offset: usize) {
        while self.start < offset && !self.text.is_empty() {
            let gone_bytes = (offset - self.start).min(self.text.len());
            self.before = self.text.drain(..gone_bytes).next_back();
            self.is_markup.drain(..gone_bytes);
            self.start += gone_bytes;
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
