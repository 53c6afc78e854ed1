//! Checked access to the `tokenizer.ggml.*` keys of a GGUF header.

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::unsupported;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::rebuilt::MAX_TOKEN_BYTES;
use crate::segment::Token;
use crate::stages::Words;

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";

/// A file names its pre-tokenizer in `tokenizer.ggml.pre`, and leaves the reader to know the rules. Each entry has
/// the names, the words, whether a word that is a token skips the merges, and whether a BOS is added by default.
///
/// llama.cpp skips no merges for `smaug-bpe` and `gpt-4o`, but the tokenizers of SmolLM3 and gpt-oss do.
const BPE_TYPES: [(&[&str], Words, bool, bool); 9] = [
    (&["gpt-2", "phi-2", "granite-docling"], Words::Gpt2, false, false),
    (&["smollm", "refact", "starcoder"], Words::StarCoder, false, false),
    (&["llama-bpe", "llama3", "llama-v3", "lfm2"], Words::Llama3, true, true),
    (&["smaug-bpe"], Words::Llama3, true, false),
    (&["dbrx"], Words::Llama3, false, false),
    (&["qwen2", "deepseek-r1-qwen"], Words::Qwen2, false, false),
    (&["qwen35"], Words::Qwen35, false, false),
    (&["tekken", "pixtral"], Words::Tekken, true, true),
    (&["gpt-4o"], Words::Gpt4o, true, false),
];

/// The ids that llama.cpp assumes for a SentencePiece vocabulary whose file does not give them.
const SENTENCEPIECE_IDS: [(&str, Token); 3] = [("unknown", 0), ("bos", 1), ("eos", 2)];

/// The kinds of `tokenizer.ggml.model`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenizerType {
    /// Pieces with scores, from which the merges follow.
    SentencePiece,
    /// SentencePiece's pieces, with a list of merges.
    Gemma4,
    ByteLevel {
        words: Words,
        ignore_merges: bool,
        adds_bos: bool,
    },
}

/// The values of `tokenizer.ggml.token_type`. Byte tokens count as normal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenType {
    Normal,
    Unknown,
    Control,
    UserDefined,
    Unused,
}

pub(crate) struct GgufVocabulary<'a> {
    pub(super) header: &'a Header,
    pub(super) tokenizer_type: TokenizerType,
}

impl<'a> GgufVocabulary<'a> {
    pub(crate) fn new(header: &'a Header) -> Result<Self, String> {
        let name = |key: &str| header.settings[key].as_str().unwrap_or("(none)");
        let tokenizer_type = match (name("tokenizer.ggml.model"), name("tokenizer.ggml.pre")) {
            ("llama", _) => TokenizerType::SentencePiece,
            ("gemma4", _) => TokenizerType::Gemma4,
            ("gpt2", pre) => match BPE_TYPES.iter().find(|known| known.0.contains(&pre)) {
                Some(&(_, words, ignore_merges, adds_bos)) => {
                    TokenizerType::ByteLevel { words, ignore_merges, adds_bos }
                }
                None => {
                    let supported = BPE_TYPES.iter().flat_map(|known| known.0).copied();
                    return Err(unsupported("tokenizer.ggml.pre", pre, supported));
                }
            },
            (other, _) => {
                return Err(unsupported("tokenizer.ggml.model", other, ["llama", "gpt2", "gemma4"]));
            }
        };
        Ok(Self { header, tokenizer_type })
    }

    /// Whether this is Phi-3's vocabulary, whose control tokens take in the whitespace after them. GGUF has no
    /// way to say so.
    pub(super) fn is_phi3(&self) -> bool {
        self.tokenizer_type == TokenizerType::SentencePiece
            && self.header.settings["general.architecture"] == "phi3"
    }

    /// Covers all that the tokenizer is built from.
    pub(crate) fn digest(&self) -> [u8; 32] {
        Sha256::new_with_prefix(self.header.tokenizer_digest)
            .chain_update([u8::from(self.is_phi3())])
            .finalize()
            .into()
    }

    /// Each token's text, in order of id.
    pub(super) fn texts(&self) -> Result<impl Iterator<Item = Result<String, String>>, String> {
        Ok(self.header.elements(TOKENS)?.map(|text| match text? {
            Value::String(text) if text.len() <= MAX_TOKEN_BYTES => Ok(text),
            _ => Err(format!("{TOKENS} must be strings of at most {MAX_TOKEN_BYTES} bytes")),
        }))
    }

    pub(super) fn types(&self) -> Result<Vec<TokenType>, String> {
        self.per_token("tokenizer.ggml.token_type", |number| {
            Some(match number.as_u64()? {
                2 => TokenType::Unknown,
                3 => TokenType::Control,
                4 => TokenType::UserDefined,
                5 => TokenType::Unused,
                _ => TokenType::Normal,
            })
        })
    }

    /// A score that is not finite counts as the worst.
    pub(super) fn scores(&self) -> Result<Vec<f64>, String> {
        self.per_token("tokenizer.ggml.scores", |score| Some(score.as_f64().unwrap_or(f64::MIN)))
    }

    /// The id of a role such as `bos` or `fim_pad`. As in llama.cpp, an id outside the vocabulary is ignored.
    pub(super) fn token_id(&self, role: &str) -> Option<Token> {
        let given = self.header.settings[format!("tokenizer.ggml.{role}_token_id")].as_u64();
        let default = SENTENCEPIECE_IDS
            .iter()
            .find(|default| default.0 == role && self.tokenizer_type == TokenizerType::SentencePiece)
            .map(|default| default.1.into());
        given.into_iter().chain(default).find(|&id| id < self.token_count()).map(|id| id as Token)
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.header.settings[format!("tokenizer.ggml.{name}")].as_bool().unwrap_or(default)
    }

    fn token_count(&self) -> u64 {
        self.header.array(TOKENS).map_or(0, |array| array.len)
    }

    /// Reads an array that has an element for each token. As in llama.cpp, any further elements are ignored.
    fn per_token<T>(&self, key: &str, convert: impl Fn(Value) -> Option<T>) -> Result<Vec<T>, String> {
        let count = self.token_count();
        let invalid = || format!("{key} must have a number for each of the {count} tokens");
        let mut elements = self.header.elements(key)?;
        (0..count).map(|_| convert(elements.next().ok_or_else(invalid)??).ok_or_else(invalid)).collect()
    }
}
