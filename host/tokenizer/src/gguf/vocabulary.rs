//! Checked access to the `tokenizer.ggml.*` keys of a GGUF header.

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::unsupported;
use serde_json::Value;

use crate::segment::Token;

pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";

const MAX_TOKEN_BYTES: usize = 1 << 10;

/// A file names its pre-tokenizer in `tokenizer.ggml.pre`, and leaves the reader to know the rules.
const BPE_TYPES: [(&str, TokenizerType); 6] = [
    ("llama-bpe", TokenizerType::Llama3),
    ("llama3", TokenizerType::Llama3),
    ("qwen2", TokenizerType::Qwen),
    ("deepseek-r1-qwen", TokenizerType::Qwen),
    ("smollm", TokenizerType::SmolLm),
    ("gpt-2", TokenizerType::Gpt2),
];

/// The ids that llama.cpp assumes for a SentencePiece vocabulary whose file does not give them.
const SENTENCEPIECE_IDS: [(&str, Token); 3] = [("unknown", 0), ("bos", 1), ("eos", 2)];

/// SentencePiece, or byte-level BPE with one model's pre-tokenizer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenizerType {
    SentencePiece,
    Llama3,
    Qwen,
    SmolLm,
    Gpt2,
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
            ("gpt2", pre) => match BPE_TYPES.iter().find(|known| known.0 == pre) {
                Some(known) => known.1,
                None => return Err(unsupported("tokenizer.ggml.pre", pre, BPE_TYPES.map(|known| known.0))),
            },
            (other, _) => return Err(unsupported("tokenizer.ggml.model", other, ["llama", "gpt2"])),
        };
        Ok(Self { header, tokenizer_type })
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
