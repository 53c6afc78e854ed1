//! Allows only a verbatim quote from `source`, in whole words.

use bulkhead_sdk::filter::{ByteFilter, Bytewise, Request};
use bulkhead_sdk::{Empty, Error, Result, export_filter};

struct Quote {
    source: &'static str,
    /// The source from each place where the quote may have begun. They are sorted, so those that
    /// go on with the same byte lie together.
    candidates: &'static [&'static [u8]],
    written: usize,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    source: String,
}

impl ByteFilter for Quote {
    type Config = Empty;
    type Params = Params;

    fn start(_: &Empty, request: &'static Request<Params>) -> Result<Self> {
        let source = request.params.source.as_str();
        let starts = source.char_indices().filter(|&(at, char)| !char.is_whitespace() && is_edge(source, at));
        let mut candidates: Vec<_> = starts.map(|(at, _)| &source.as_bytes()[at..]).collect();
        if candidates.is_empty() {
            return Err(Error::invalid("`source` has no words; give the text to quote from"));
        }
        candidates.sort_unstable();
        Ok(Quote { source, candidates: candidates.leak(), written: 0 })
    }

    fn next(&self, byte: u8) -> Option<Self> {
        let first = self.candidates.partition_point(|rest| rest.get(self.written) < Some(&byte));
        let end = self.candidates.partition_point(|rest| rest.get(self.written) <= Some(&byte));
        let (candidates, written) = (&self.candidates[first..end], self.written + 1);
        (first < end).then_some(Quote { candidates, written, ..*self })
    }

    fn may_end(&self) -> bool {
        let ends_well = |rest: &&[u8]| is_edge(self.source, self.source.len() - rest.len() + self.written);
        self.written > 0 && self.candidates.iter().any(ends_well)
    }
}

/// Whether a cut here splits no word. `can't` and `1,000.50` are one word each.
fn is_edge(source: &str, at: usize) -> bool {
    let Some((before, after)) = source.split_at_checked(at) else { return false };
    let joins = |char| "'’,.-".contains(char);
    let ends_word = |text: &str| text.ends_with(char::is_alphanumeric);
    let starts_word = |text: &str| text.starts_with(char::is_alphanumeric);
    !(ends_word(before) && starts_word(after.strip_prefix(joins).unwrap_or(after))
        || before.strip_suffix(joins).is_some_and(ends_word) && starts_word(after))
}

export_filter!(Bytewise<Quote>);
