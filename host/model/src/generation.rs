//! What `generation_config.json` says about choosing tokens.
//!
//! The file holds only its publisher's suggestions, so nothing in it stops a load. Whatever is damaged or has no
//! counterpart here is left out, with a warning.

use std::path::Path;

use bulkhead_checkpoint::Settings;
use bulkhead_checkpoint::files::{self, CONFIG, GENERATION_CONFIG};
use bulkhead_checkpoint::gguf::Header;
use bulkhead_kernels::{LOGIT_LIMIT, clamp_logit};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::Error;
use crate::token::Token;
use crate::token_rules::TokenRules;

/// Settings that have no counterpart here, each with the number that switches it off. Null, false and an empty
/// list switch any of them off too.
const NOT_APPLIED: [(&str, Option<f64>); 17] = [
    ("num_beams", Some(1.0)),
    ("num_return_sequences", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("guidance_scale", Some(1.0)),
    ("top_h", None),
    ("exponential_decay_length_penalty", None),
    ("dola_layers", None),
    ("force_words_ids", None),
    ("constraints", None),
    ("token_healing", None),
    ("watermarking_config", None),
    // `transformers` 5 applies this only to Whisper.
    ("forced_decoder_ids", None),
];

/// The `top_k` that `transformers` uses when a file asks for sampling and does not set it.
const TRANSFORMERS_TOP_K: usize = 50;

/// Every byte of a reply is compared with every stop string.
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1 << 10;

/// The most suppressed tokens that are read from a GGUF file.
const MAX_GGUF_TOKENS: u64 = 1 << 16;

/// A cause may quote the file, whose strings can be megabytes long.
const MAX_WARNING_BYTES: usize = 300;

/// A checkpoint's settings for generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    /// For requests that leave these out.
    pub defaults: Defaults,
    /// For every draw.
    pub rules: TokenRules,
    /// A reply ends at these too.
    pub stop_strings: Vec<String>,
    /// What was left out, and why.
    pub warnings: Vec<String>,
    /// With an encoder, the token that the output starts from.
    pub(crate) start_token: Option<Token>,
}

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

impl GenerationConfig {
    /// Reads the settings of a folder whose model has `logits_len` logits. A GGUF file has only `suppress_tokens`.
    pub fn read(path: &Path, logits_len: usize) -> Self {
        let mut reader = Reader { file: CONFIG, json: Value::Null, logits_len, warnings: Vec::new() };
        if path.is_dir() {
            reader.open(path);
        } else if let Ok(header) = Header::read(path) {
            reader.open_gguf(&header);
        }
        for (name, off) in NOT_APPLIED {
            let value = &reader.json[name];
            let is_empty = value.is_null() || value == false || value.as_array().is_some_and(Vec::is_empty);
            if !is_empty && (off.is_none() || value.as_f64() != off) {
                reader.warn(format!("{name} is not applied"));
            }
        }
        // The tokenizer's manifest has the end tokens. They are read here only to warn of those that it leaves out.
        reader.tokens("eos_token_id");
        Self {
            defaults: reader.defaults(),
            rules: reader.rules(),
            stop_strings: reader.stop_strings(),
            start_token: reader.token("decoder_start_token_id"),
            warnings: reader.warnings,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it has the wrong type")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

/// Reads settings one by one, so that a bad value costs only its own setting.
struct Reader {
    file: &'static str,
    json: Value,
    logits_len: usize,
    warnings: Vec<String>,
}

impl Reader {
    /// Checkpoints from before `generation_config.json` existed keep the same settings in `config.json`.
    fn open(&mut self, folder: &Path) {
        for file in [GENERATION_CONFIG, CONFIG].into_iter().filter(|file| folder.join(file).exists()) {
            self.file = file;
            match files::read_json(&folder.join(file)).map_err(Error::from) {
                Ok(json) => {
                    self.json = json;
                    break;
                }
                Err(Error::Checkpoint { cause, .. }) => self.warn(format!("the file is ignored: {cause}")),
                Err(other) => self.warn(format!("the file is ignored: {other}")),
            }
        }
        // A multimodal checkpoint keeps them with its text model's settings.
        if let Some(Value::Object(text_config)) = self.json.get_mut("text_config").map(Value::take) {
            for (name, value) in text_config {
                if self.json[&name].is_null() {
                    self.json[name] = value;
                }
            }
        }
    }

    fn open_gguf(&mut self, header: &Header) {
        const KEY: &str = "tokenizer.ggml.suppress_tokens";
        self.file = "the GGUF file";
        let Some(array) = header.array(KEY) else { return };
        if array.len > MAX_GGUF_TOKENS || array.size_bytes > 8 * MAX_GGUF_TOKENS {
            return self.warn(format!("{KEY} is ignored: it may have {MAX_GGUF_TOKENS} ids"));
        }
        match header.elements(KEY).and_then(Iterator::collect) {
            Ok(tokens) => self.json["suppress_tokens"] = tokens,
            Err(cause) => self.warn(format!("{KEY} is ignored: {cause}")),
        }
    }

    fn defaults(&mut self) -> Defaults {
        let always = Defaults {
            repetition_penalty: self.number("repetition_penalty", 100.0).filter(|&penalty| penalty > 0.0),
            max_new_tokens: self.count("max_new_tokens"),
            ..Defaults::default()
        };
        // `transformers` reads the rest only when it samples.
        if self.get("do_sample") != Some(true) {
            return always;
        }
        Defaults {
            temperature: self.number("temperature", 100.0),
            top_k: if self.json.get("top_k").is_some() {
                self.count("top_k")
            } else {
                Some(TRANSFORMERS_TOP_K)
            },
            top_p: self.number("top_p", 1.0),
            min_p: self.number("min_p", 1.0),
            typical_p: self.number("typical_p", 1.0).filter(|&mass| mass > 0.0),
            ..always
        }
    }

    fn rules(&mut self) -> TokenRules {
        let mut bad_words: Vec<Vec<Token>> = self.get("bad_words_ids").unwrap_or_default();
        self.keep_in_vocabulary("bad_words_ids", &mut bad_words, Vec::as_slice);
        TokenRules {
            bad_words,
            sequence_bias: self.sequence_bias(),
            suppressed: self.tokens("suppress_tokens"),
            suppressed_at_start: self.tokens("begin_suppress_tokens"),
            forced_bos: self.token("forced_bos_token_id"),
            forced_eos: self.tokens("forced_eos_token_id"),
            min_length: self.get("min_length").unwrap_or(0),
            min_new_tokens: self.get("min_new_tokens"),
        }
    }

    fn sequence_bias(&mut self) -> Vec<(Vec<Token>, f32)> {
        const NAME: &str = "sequence_bias";
        let entries: Vec<(Vec<Token>, Value)> = self.get(NAME).unwrap_or_default();
        let with_number = |(sequence, bias): (_, Value)| match bias.as_str() {
            Some("Infinity") => Some((sequence, LOGIT_LIMIT)),
            Some("-Infinity") => Some((sequence, -LOGIT_LIMIT)),
            _ => Some((sequence, clamp_logit(bias.as_f64()? as f32))),
        };
        let mut entries = entries.into_iter().map(with_number).collect::<Option<_>>().unwrap_or_else(|| {
            self.warn(format!("{NAME} is ignored: each bias must be a number"));
            Vec::new()
        });
        self.keep_in_vocabulary(NAME, &mut entries, |entry| entry.0.as_slice());
        entries
    }

    fn stop_strings(&mut self) -> Vec<String> {
        let mut strings: Vec<String> = self.list("stop_strings");
        let listed = strings.len();
        strings.retain(|string| (1..=MAX_STOP_BYTES).contains(&string.len()));
        strings.truncate(MAX_STOP_STRINGS);
        if strings.len() < listed {
            self.warn(format!(
                "stop_strings is cut to at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes"
            ));
        }
        strings
    }

    fn token(&mut self, name: &str) -> Option<Token> {
        let mut token = Vec::from_iter(self.get(name));
        self.keep_in_vocabulary(name, &mut token, std::slice::from_ref);
        token.pop()
    }

    fn tokens(&mut self, name: &str) -> Vec<Token> {
        let mut tokens = self.list(name);
        self.keep_in_vocabulary(name, &mut tokens, std::slice::from_ref);
        tokens
    }

    fn keep_in_vocabulary<T>(&mut self, name: &str, entries: &mut Vec<T>, tokens_of: fn(&T) -> &[Token]) {
        let logits_len = self.logits_len;
        let outside =
            |entry: &T| tokens_of(entry).iter().copied().find(|&token| token as usize >= logits_len);
        if let Some(token) = entries.iter().find_map(outside) {
            self.warn(format!("{name} has ids outside the vocabulary, such as {token}, which are ignored"));
            entries.retain(|entry| outside(entry).is_none());
        }
    }

    fn number(&mut self, name: &str, most: f32) -> Option<f32> {
        let number = self.get(name)?;
        let is_in_range = (0.0..=most).contains(&number);
        if !is_in_range {
            self.warn(format!("{name} is ignored: it must be from 0 to {most}, and is {number}"));
        }
        is_in_range.then_some(number)
    }

    fn count(&mut self, name: &str) -> Option<usize> {
        self.get(name).filter(|&count| count > 0)
    }

    fn list<T: DeserializeOwned>(&mut self, name: &str) -> Vec<T> {
        match self.get(name) {
            Some(OneOrMany::One(entry)) => vec![entry],
            Some(OneOrMany::Many(entries)) => entries,
            None => Vec::new(),
        }
    }

    fn get<T: DeserializeOwned>(&mut self, name: &str) -> Option<T> {
        Settings { json: &self.json }.get(name).unwrap_or_else(|cause| {
            self.warn(format!("a setting is ignored: {cause}"));
            None
        })
    }

    fn warn(&mut self, warning: String) {
        let warning = &warning[..warning.floor_char_boundary(MAX_WARNING_BYTES)];
        self.warnings.push(format!("{}: {warning}", self.file));
    }
}
