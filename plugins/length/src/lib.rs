//! Keeps the number of tokens before the end token between `min_tokens` and `max_tokens`.

use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Error, Result, export_filter};

struct Length {
    end: Vec<Token>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    min_tokens: Option<u32>,
    max_tokens: Option<u32>,
}

impl Filter for Length {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Length { end: vocabulary.end().to_vec() })
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        let min = request.params.min_tokens.unwrap_or(0);
        let max = request.params.max_tokens.unwrap_or(u32::MAX);
        for (limit, name) in [(max, "`max_tokens`"), (request.max_tokens, "the request's token limit")] {
            if min > limit {
                return Err(Error::invalid(format!(
                    "`min_tokens` is {min} but {name} is {limit}; lower the first or raise the second"
                )));
            }
        }
        let mut count = 0;
        Ok(move |appended: &[Token]| {
            count += appended.len() as u32;
            Ok(if count < min {
                Constraint::except(&self.end)
            } else if count < max {
                Constraint::all()
            } else {
                Constraint::only(&self.end)
            })
        })
    }
}

export_filter!(Length);
