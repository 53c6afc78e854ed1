//! The end tokens of a folder: all those that any of its files names.
//!
//! No one file can be relied on. Phi-1.5 names its end token only in `tokenizer_config.json`, and many chat
//! models name the end of a turn in one file and the end of a text in another.

use std::path::Path;

use bulkhead_checkpoint::Error;
use bulkhead_checkpoint::files::{self, CONFIG, GENERATION_CONFIG};
use serde::Deserialize;

use crate::segment::Token;

/// The fields of `config.json` that all families share.
#[derive(Default, Deserialize)]
struct Config {
    eos_token_id: Option<OneOrMany>,
    vocab_size: Option<usize>,
    /// Where a multimodal checkpoint keeps the settings of its text model.
    text_config: Option<Box<Config>>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<OneOrMany>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token id or a list of them")]
enum OneOrMany {
    One(Token),
    Many(Vec<Token>),
}

/// Returns the ids in order. `named` has the id of each `eos_token` that the tokenizer's files give as text.
pub(crate) fn read(folder: &Path, named: Vec<Token>) -> Result<Vec<Token>, Error> {
    let config: Config = files::read_json(&folder.join(CONFIG))?;
    let text_config = config.text_config.unwrap_or_default();
    let vocab_size = text_config.vocab_size.or(config.vocab_size);
    let is_outside = |id: Token| vocab_size.is_some_and(|size| id as usize >= size);

    let mut end_tokens = [ids(config.eos_token_id), ids(text_config.eos_token_id)].concat();
    if let Some(id) = end_tokens.iter().find(|&&id| is_outside(id)) {
        return Err(Error::in_file(
            &folder.join(CONFIG),
            format!("eos_token_id {id} is outside the vocabulary"),
        ));
    }
    // Nothing in this file stops a load. The reader of its other settings warns of what is left out here.
    let generation: GenerationConfig =
        files::read_optional_json(&folder.join(GENERATION_CONFIG)).unwrap_or_default();
    // A tokenizer may have gained tokens that the model has no logits for, and so can never generate.
    end_tokens.extend(named.into_iter().chain(ids(generation.eos_token_id)).filter(|&id| !is_outside(id)));
    end_tokens.sort_unstable();
    end_tokens.dedup();
    Ok(end_tokens)
}

fn ids(setting: Option<OneOrMany>) -> Vec<Token> {
    match setting {
        Some(OneOrMany::One(id)) => vec![id],
        Some(OneOrMany::Many(ids)) => ids,
        None => Vec::new(),
    }
}
