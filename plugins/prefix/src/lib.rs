//! Makes the output start with one of `strings`.
//!
//! Every tokenization of a string is allowed, so that another filter on the request can force one.

use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Error, Result, export_filter};

const MAX_STRINGS: usize = 4096;
const MAX_TOTAL_BYTES: usize = 64 << 10;

struct Prefix(Vocabulary);

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    strings: Vec<String>,
}

impl Filter for Prefix {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Prefix(vocabulary))
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        let mut strings = request.params.strings;
        self.check(&strings)?;
        strings.sort();
        strings.dedup();
        let mut written = 0;
        let mut satisfied = strings.iter().any(String::is_empty);
        Ok(move |appended: &[Token]| {
            for &token in appended {
                if satisfied {
                    break;
                }
                let text = self.0.text(token);
                strings.retain(|string| string.as_bytes()[written..].iter().zip(text).all(|(a, b)| a == b));
                written += text.len();
                satisfied = strings.iter().any(|string| string.len() <= written);
            }
            if satisfied {
                return Ok(Constraint::all());
            }
            let rests = strings.iter().map(|string| &string.as_bytes()[written..]);
            Ok(Constraint::only(
                rests.flat_map(|rest| self.0.prefixes_of(rest).chain(self.0.starting_with(rest))),
            ))
        })
    }
}

impl Prefix {
    fn check(&self, strings: &[String]) -> Result<()> {
        let (count, bytes) = (strings.len(), strings.iter().map(String::len).sum::<usize>());
        if count == 0 || count > MAX_STRINGS || bytes > MAX_TOTAL_BYTES {
            return Err(Error::invalid(format!(
                "`strings` has {count} strings and {bytes} bytes; \
                 give 1 to {MAX_STRINGS} strings of at most {MAX_TOTAL_BYTES} bytes together"
            )));
        }
        let encoded_bytes = |string: &str| -> usize {
            self.0.encode(string.as_bytes()).into_iter().map(|token| self.0.bytes(token).len()).sum()
        };
        match strings.iter().position(|string| encoded_bytes(string) < string.len()) {
            Some(index) => {
                Err(Error::invalid(format!("`strings[{index}]` has a byte that this model cannot write")))
            }
            None => Ok(()),
        }
    }
}

export_filter!(Prefix);
