//! What `generation_config.json` says about choosing tokens.

use std::path::Path;

use bulkhead_checkpoint::Settings;
use bulkhead_checkpoint::files::{self, CONFIG, GENERATION_CONFIG};
use serde_json::Value;

use crate::error::Error;

/// Settings that change what `transformers` generates and have no counterpart here, each with the number that
/// switches it off. Null, false and an empty list switch any of them off too.
const UNSUPPORTED: [(&str, Option<f64>); 19] = [
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("guidance_scale", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("dola_layers", None),
    ("stop_strings", None),
    ("bad_words_ids", None),
    ("sequence_bias", None),
    ("suppress_tokens", None),
    ("begin_suppress_tokens", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
];

/// The `top_k` that `transformers` uses when a file asks for sampling and does not set it.
const TRANSFORMERS_TOP_K: usize = 50;

/// What a model's publisher suggests where a request does not say. [`crate::Sampling`] explains each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "they are named as in `Sampling`")]
pub struct Defaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

impl Defaults {
    /// Reads the defaults of a folder. A GGUF file has none.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if path.is_file() {
            return Ok(Self::default());
        }
        // Checkpoints from before `generation_config.json` existed keep the same settings in `config.json`.
        let file = path.join(if path.join(GENERATION_CONFIG).exists() { GENERATION_CONFIG } else { CONFIG });
        Self::parse(&files::read_json(&file)?).map_err(|cause| Error::in_file(&file, cause))
    }

    fn parse(json: &Value) -> Result<Self, String> {
        for (name, off) in UNSUPPORTED {
            let value = &json[name];
            let is_empty = value.is_null() || value == false || value.as_array().is_some_and(Vec::is_empty);
            if !is_empty && (off.is_none() || value.as_f64() != off) {
                return Err(format!(
                    "{name} is not supported; serve a copy of the folder whose file does not set it"
                ));
            }
        }
        let config = Settings { json };
        let number = |name: &str, most: f32| match config.get::<f32>(name)? {
            Some(value) if !(0.0..=most).contains(&value) => {
                Err(format!("{name} must be from 0 to {most}, and is {value}"))
            }
            value => Ok(value),
        };
        let count = |name| config.get(name).map(|count| count.filter(|&count: &usize| count > 0));
        let always = Self {
            repetition_penalty: number("repetition_penalty", 100.0)?.filter(|&penalty| penalty > 0.0),
            max_new_tokens: count("max_new_tokens")?,
            ..Self::default()
        };
        // `transformers` reads the rest only when it samples.
        if !config.flag("do_sample", false)? {
            return Ok(always);
        }
        Ok(Self {
            temperature: number("temperature", 100.0)?,
            top_k: if json.get("top_k").is_some() { count("top_k")? } else { Some(TRANSFORMERS_TOP_K) },
            top_p: number("top_p", 1.0)?,
            min_p: number("min_p", 1.0)?,
            typical_p: number("typical_p", 1.0)?.filter(|&mass| mass > 0.0),
            ..always
        })
    }
}
