//! The normalizers, pre-tokenizers and decoders of well-known tokenizers, as `tokenizer.json` writes them.
//!
//! Other formats only name these stages, or imply them. Each function returns an object with a key for each stage.

use serde::Serialize;
use serde_json::{Value, json};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const WORD_PREFIX: &str = r"[^\r\n\p{L}\p{N}]?";
const WHITESPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// How a byte-level BPE tokenizer splits a text into words, named after the first model to do it that way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) enum Words {
    Gpt2,
    /// GPT-2's words, after NFC.
    GptNeoX,
    /// GPT-2's words, with each digit apart.
    StarCoder,
    Llama3,
    Qwen2,
    /// Qwen2's words, in which a combining mark stays with its letter.
    Qwen35,
    Tekken,
    Gpt4o,
}

/// Where a SentencePiece tokenizer puts a space in front of the text.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SpacePrefix {
    Never,
    /// At the start and after each added token, as SentencePiece does when it is given the parts one by one.
    Always,
    /// In the same places, unless a space is there already.
    WhereMissing,
    /// At the start, unless a space is there already.
    First,
    /// Before each word. Spaces only separate the words, and leave no tokens.
    EachWord,
    /// The same, where any whitespace separates words.
    EachWordOfAnyWhitespace,
}

pub(crate) fn byte_level(words: Words, add_prefix_space: bool) -> Value {
    let pattern = words.pattern();
    let to_bytes = json!({
        "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false,
        "use_regex": pattern.is_none(),
    });
    let first = match pattern {
        Some(pattern) => Some(split(json!({"Regex": pattern}), "Isolated")),
        None => (words == Words::StarCoder).then(|| json!({"type": "Digits", "individual_digits": true})),
    };
    let steps = Vec::from_iter(first.into_iter().chain([to_bytes]));
    let composes = matches!(words, Words::GptNeoX | Words::Qwen2 | Words::Qwen35);
    json!({
        "normalizer": composes.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    })
}

/// `first` is a normalizer that runs before the spaces are dealt with.
pub(crate) fn sentencepiece(first: Option<Value>, prefix: SpacePrefix) -> Value {
    let escape = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let metaspace = |scheme: &str, split: bool| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split});
    let each_word = |separate: Value| (vec![], vec![separate, metaspace("always", true)]);
    let (normalizers, pre_tokenizers) = match prefix {
        SpacePrefix::Never => (vec![escape], vec![]),
        SpacePrefix::Always => (vec![json!({"type": "Prepend", "prepend": "▁"}), escape], vec![]),
        SpacePrefix::WhereMissing => (vec![], vec![metaspace("always", false)]),
        SpacePrefix::First => (vec![], vec![metaspace("first", false)]),
        SpacePrefix::EachWord => each_word(split(json!({"String": " "}), "Removed")),
        SpacePrefix::EachWordOfAnyWhitespace => each_word(json!({"type": "WhitespaceSplit"})),
    };
    let normalizers = Vec::from_iter(first.into_iter().chain(normalizers));
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "decoder": {"type": "Strip", "content": " ", "start": u8::from(prefix != SpacePrefix::Never), "stop": 0},
    })
}

fn split(pattern: Value, behavior: &str) -> Value {
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false})
}

impl Words {
    /// `None` for GPT-2's pattern, which is built into the `ByteLevel` step.
    fn pattern(self) -> Option<String> {
        const ONE_DIGIT: &str = r"\p{N}";
        const THREE_DIGITS: &str = r"\p{N}{1,3}";
        let by_letters = |letter: &str, number: &str| {
            format!(
                r"{CONTRACTION}|{WORD_PREFIX}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{WHITESPACE}"
            )
        };
        // A capital after a small letter starts a new word.
        let by_case = |suffix: &str, number: &str| {
            let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
            let word = format!("{WORD_PREFIX}{upper}*{lower}+{suffix}|{WORD_PREFIX}{upper}+{lower}*{suffix}");
            format!(r"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITESPACE}")
        };
        match self {
            Self::Gpt2 | Self::GptNeoX | Self::StarCoder => None,
            Self::Llama3 => Some(by_letters(r"\p{L}", THREE_DIGITS)),
            Self::Qwen2 => Some(by_letters(r"\p{L}", ONE_DIGIT)),
            Self::Qwen35 => Some(by_letters(r"\p{L}\p{M}", ONE_DIGIT)),
            Self::Tekken => Some(by_case("", ONE_DIGIT)),
            Self::Gpt4o => Some(by_case(&format!("{CONTRACTION}?"), THREE_DIGITS)),
        }
    }
}
