//! Allows exactly `count` ASCII digits, then the end.

use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Result, export_filter, log};

struct Digits {
    vocabulary: Vocabulary,
    /// The tokens that spell nothing but digits.
    numbers: Vec<Token>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    count: usize,
}

impl Filter for Digits {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
        let numbers = vocabulary.text_tokens().filter(|(_, text)| text.iter().all(u8::is_ascii_digit));
        Ok(Digits { numbers: numbers.map(|(token, _)| token).collect(), vocabulary })
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        if let Some(team) = &request.team {
            log(format!("for team {team}"));
        }
        let length = |token: &Token| self.vocabulary.text(*token).len();
        let mut left = request.params.count;
        Ok(move |appended: &[Token]| {
            left -= appended.iter().map(length).sum::<usize>();
            Ok(match left {
                0 => Constraint::only(self.vocabulary.end()),
                _ => Constraint::only(self.numbers.iter().filter(|token| length(token) <= left)),
            })
        })
    }
}

export_filter!(Digits);
