//! Allows only a verbatim quote from `source`, in whole words.

use bulkhead_sdk::filter::{ByteFilter, Bytewise, Request};
use bulkhead_sdk::{Empty, Error, Result, export_filter};

struct Quote {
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
        let source = request.params.source.as_bytes();
        let starts_word = |&at: &usize| in_word(&source[at]) && !source[..at].last().is_some_and(in_word);
        let mut candidates: Vec<_> = (0..source.len()).filter(starts_word).map(|at| &source[at..]).collect();
        if candidates.is_empty() {
            return Err(Error::invalid("`source` has no words; give the text to quote from"));
        }
        candidates.sort_unstable();
        Ok(Quote { candidates: candidates.leak(), written: 0 })
    }

    fn next(&self, byte: u8) -> Option<Self> {
        let first = self.candidates.partition_point(|rest| rest.get(self.written) < Some(&byte));
        let end = self.candidates.partition_point(|rest| rest.get(self.written) <= Some(&byte));
        (first < end).then(|| Quote { candidates: &self.candidates[first..end], written: self.written + 1 })
    }

    fn may_end(&self) -> bool {
        self.candidates.iter().any(|rest| !rest.get(self.written).is_some_and(in_word))
    }
}

/// Bytes beyond ASCII count as letters, so a quote never splits a character.
fn in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || !byte.is_ascii()
}

export_filter!(Bytewise<Quote>);
