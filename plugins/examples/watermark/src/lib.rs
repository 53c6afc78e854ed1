//! Marks text by favouring a secret quarter of the vocabulary, chosen anew by each token.
//!
//! Whoever has the `key` can count a text's favoured tokens. Unmarked text has about a quarter.

use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Result, export_filter};

struct Watermark {
    config: Config,
    tokens: Vec<Token>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    key: u64,
    /// Added to the logit of a favoured token. More is easier to detect and costs more quality.
    strength: f32,
}

impl Filter for Watermark {
    type Config = Config;
    type Params = Empty;

    fn init(config: Config, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Watermark { config, tokens: vocabulary.text_tokens().map(|(token, _)| token).collect() })
    }

    fn start(&self, request: Request<Empty>) -> Result<impl Sequence> {
        let Config { key, strength } = self.config;
        let mut previous = request.prompt.last().copied().unwrap_or(0);
        Ok(move |appended: &[Token]| {
            previous = appended.last().copied().unwrap_or(previous);
            let favoured = self.tokens.iter().filter(|&&token| is_favoured(key, previous, token));
            Ok(Constraint::all().with_bias(favoured.map(|&token| (token, strength))))
        })
    }
}

/// The hash is quick, not cryptographic: enough marked text would give the key away.
fn is_favoured(key: u64, previous: Token, token: Token) -> bool {
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(key) ^ u64::from(previous)) ^ u64::from(token)) >> 62 == 0
}

export_filter!(Watermark);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_key_finds_the_mark() -> Result<()> {
        let filter = Watermark::init(Config { key: 7, strength: 2.0 }, bulkhead_sdk::testing::vocabulary())?;
        let mut sequence = filter.start(Request::new(Empty {}))?;
        // With equal logits, a model would choose a token that has a bias.
        let mut text = vec![0];
        for step in 0..200 {
            let constraint = sequence.step(&text[step..])?;
            text.extend((step as Token..).take(100).find(|&token| constraint.bias(token) == 2.0));
        }
        let count = |key| text.windows(2).filter(|pair| is_favoured(key, pair[0], pair[1])).count();
        assert_eq!(count(7), 200);
        assert!((25..75).contains(&count(8)), "{}", count(8));
        Ok(())
    }
}
