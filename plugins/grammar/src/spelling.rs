//! Grammars that ask for text which the model cannot write. T5 has no `{`, `<` or line break.

use std::collections::HashSet;

use llguidance::TokenParser;
use llguidance::api::StopReason;

use crate::tokens::Tokens;

/// The search must stay well inside the time limit of `start`.
const MAX_TEXTS: usize = 256;
const MAX_CHOICES: usize = 64;

/// Refuses a grammar if every way through it comes to text that the vocabulary lacks. One that
/// offers too many ways to try is let through.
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
    Err(complaint(missing))
}

/// Says so if a parser has failed for want of a token.
pub fn explain(parser: &TokenParser, tokens: &Tokens) -> Option<String> {
    let missing = tokens.first_missing(parser.parser.currently_forced_bytes());
    (missing.is_some() || parser.stop_reason() == StopReason::NoExtensionBias).then(|| complaint(missing))
}

fn complaint(missing: Option<char>) -> String {
    let text = missing.map_or("text".into(), |character| format!("{:?}", character.to_string()));
    format!(
        "it needs {text}, which this model's vocabulary cannot spell; change the grammar, or use another model"
    )
}
