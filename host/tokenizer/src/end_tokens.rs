//! The end tokens of a folder: all those that any of its files names.
//!
//! No one file can be relied on. Phi-1.5 names its end token only in `tokenizer_config.json`, and many chat
//! models name the end of a turn in one file and the end of a text in another.

use std::path::Path;

use bulkhead_checkpoint::Error;
use bulkhead_checkpoint::files::{self, CONFIG, GENERATION_CONFIG, TOKENIZER};
use serde::Deserialize;

use crate::lookup::find_ids;
use crate::segment::Token;

/// The fields of `config.json` that all families share. `generation_config.json` has the first too.
#[derive(Default, Deserialize)]
struct Config {
    eos_token_id: Option<OneOrMany>,
    vocab_size: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token id or a list of them")]
enum OneOrMany {
    One(Token),
    Many(Vec<Token>),
}

/// Returns the ids in order. `eos_texts` has the `eos_token` of each file that gives the token as text.
pub(crate) fn read(folder: &Path, eos_texts: Vec<&str>) -> Result<Vec<Token>, Error> {
    let config: Config = files::read_json(&folder.join(CONFIG))?;
    let generation: Config = files::read_optional_json(&folder.join(GENERATION_CONFIG))?;
    let is_outside = |id: Token| config.vocab_size.is_some_and(|size| id as usize >= size);

    // A tokenizer may have gained tokens that the model has no logits for, and so can never generate.
    let mut end_tokens = find_ids(&folder.join(TOKENIZER), eos_texts)?;
    end_tokens.retain(|&id| !is_outside(id));

    for (file, ids) in [(CONFIG, &config.eos_token_id), (GENERATION_CONFIG, &generation.eos_token_id)] {
        match ids {
            Some(OneOrMany::One(id)) => end_tokens.push(*id),
            Some(OneOrMany::Many(ids)) => end_tokens.extend(ids),
            None => {}
        }
        if let Some(id) = end_tokens.iter().find(|&&id| is_outside(id)) {
            return Err(Error::in_file(
                &folder.join(file),
                format!("eos_token_id {id} is outside the vocabulary"),
            ));
        }
    }
    end_tokens.sort_unstable();
    end_tokens.dedup();
    Ok(end_tokens)
}
