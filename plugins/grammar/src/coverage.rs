//! Detects a grammar that needs text which the vocabulary cannot write. T5, for example, has no `{`, `<` or line break.

use std::collections::HashSet;

use llguidance::TokenParser;
use llguidance::api::StopReason;

use crate::tokens::Tokens;

/// The search must stay well inside the time limit of `start`.
const MAX_TEXTS: usize = 256;
const MAX_CHOICES: usize = 64;

/// Refuses a grammar if every path through it needs text that the vocabulary lacks. A grammar with
/// too many paths to try is accepted.
pub fn check(parser: &TokenParser, tokens: &Tokens) -> Result<(), String> {
    let (mut open, mut seen) = (vec![(parser.clone(), Vec::new())], HashSet::new());
    let mut missing = None;
    while let Some((mut parser, text)) = open.pop() {
        if let Some(character) = tokens.first_missing(&parser.force_bytes()) {
            missing = Some(character);
            continue;
        }
        let mask = match parser.compute_mask() {
            Ok(mask) if mask.num_set() <= MAX_CHOICES && seen.len() < MAX_TEXTS => mask,
            Err(_) if parser.stop_reason() == StopReason::NoExtensionBias => continue,
            _ => return Ok(()),
        };
        for token in mask.iter() {
            if tokens.vocabulary.end().contains(&token) {
                return Ok(());
            }
            let text = [&text, tokens.vocabulary.bytes(token)].concat();
            if seen.insert(text.clone()) {
                let mut parser = parser.clone();
                if parser.consume_token(token).is_err() || parser.is_accepting() {
                    return Ok(());
                }
                open.push((parser, text));
            }
        }
    }
    Err(message(missing))
}

/// The message for a parser that failed because no token writes the text that must come next.
pub fn explain(parser: &TokenParser, tokens: &Tokens) -> Option<String> {
    let missing = tokens.first_missing(parser.parser.currently_forced_bytes());
    (missing.is_some() || parser.stop_reason() == StopReason::NoExtensionBias).then(|| message(missing))
}

fn message(missing: Option<char>) -> String {
    let text = missing.map_or("text".into(), |character| format!("{:?}", character.to_string()));
    format!(
        "it needs {text}, which this model's vocabulary cannot spell; change the grammar, or use another model"
    )
}
