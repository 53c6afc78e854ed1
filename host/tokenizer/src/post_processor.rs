//! The special tokens that a tokenizer puts around a text.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{Encoding, PostProcessor, PostProcessorWrapper};

use crate::pipeline::sequence_steps;
use crate::segment::Token;

/// Returns the tokens that go before a text and those that go after it, found by running the post-processor on
/// a text of one placeholder token.
///
/// `add_bos_token` and `add_eos_token` in `tokenizer_config.json` play no part. `transformers` 5 also ignores
/// them wherever there is a `tokenizer.json`.
pub(crate) fn prefix_and_suffix(mut json: Value) -> tokenizers::Result<(Vec<Token>, Vec<Token>)> {
    const PLACEHOLDER: Token = Token::MAX;
    let Some(processor) = Option::<PostProcessorWrapper>::deserialize(&json)? else {
        return Ok(Default::default());
    };
    sequence_steps(&mut json, "processors").iter().try_for_each(check_template)?;
    let text = Encoding::from_tokens(vec![tokenizers::Token::new(PLACEHOLDER, "x".to_owned(), (0, 1))], 0);
    let processed = processor.process(text, None, true)?;
    match Vec::from_iter(processed.get_ids().split(|&id| id == PLACEHOLDER))[..] {
        [prefix, suffix] => Ok((prefix.to_vec(), suffix.to_vec())),
        _ => Err("its template must have the text exactly once".into()),
    }
}

/// The `tokenizers` crate accepts a template that refers to something it does not have, and panics on using it.
fn check_template(step: &Value) -> Result<(), String> {
    for piece in step["single"].as_array().into_iter().flatten() {
        if let Some(name) = piece["SpecialToken"]["id"].as_str()
            && step["special_tokens"].get(name).is_none()
        {
            return Err(format!("its template uses {name:?}, which is missing from its special_tokens"));
        }
        if piece["Sequence"]["id"] == "B" {
            return Err("its template for a single text uses a second text".to_owned());
        }
    }
    Ok(())
}
