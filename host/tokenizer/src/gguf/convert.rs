//! Rebuilding the `tokenizer.json` that a GGUF vocabulary was converted from.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::estimate::Estimate;
use crate::gguf::special_tokens::SpecialTokens;
use crate::gguf::vocabulary::{GgufVocabulary, MERGES, TOKENS, TokenType, TokenizerType};

/// A SentencePiece vocabulary lists no merges, so they are derived. Real ones give about two for each token.
const MAX_MERGES_PER_TOKEN: u64 = 3;

#[derive(Serialize)]
struct TokenizerJson<'a> {
    #[serde(flatten)]
    stages: Value,
    added_tokens: Vec<Value>,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    vocab: HashMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
    unk_token: Option<&'a str>,
    byte_fallback: bool,
    ignore_merges: bool,
}

/// Estimates the memory for converting the vocabulary and loading the result.
pub(crate) fn estimate(vocabulary: &GgufVocabulary<'_>) -> Estimate {
    let header = vocabulary.header;
    let [(tokens, tokens_bytes), (mut merges, mut merges_bytes)] =
        [TOKENS, MERGES].map(|key| header.array(key).map_or((0, 0), |array| (array.len, array.size_bytes)));
    if vocabulary.tokenizer_type == TokenizerType::SentencePiece {
        (merges, merges_bytes) = (MAX_MERGES_PER_TOKEN * tokens, MAX_MERGES_PER_TOKEN * tokens_bytes);
    }
    // The arrays are held beside the JSON for a while, and escaping makes the JSON longer than they are.
    Estimate::of_json(header.tokenizer_digest, 2 * (tokens + merges), 3 * (tokens_bytes + merges_bytes))
}

pub(crate) fn tokenizer_json(vocabulary: &GgufVocabulary<'_>) -> Result<Vec<u8>, String> {
    let texts = vocabulary.texts()?.collect::<Result<Vec<_>, _>>()?;
    let mut tokens: Vec<_> = texts.iter().map(String::as_str).zip(vocabulary.types()?).collect();
    for id in SpecialTokens::read(vocabulary)?.control_tokens {
        tokens[id as usize].1 = TokenType::Control;
    }
    // Converters pad the vocabulary to the width of the output layer.
    while tokens.pop_if(|&mut (text, token_type)| is_padding(text, token_type)).is_some() {}
    let vocab: HashMap<_, _> = tokens.iter().map(|token| token.0).zip(0..).collect();

    let is_sentencepiece = vocabulary.tokenizer_type == TokenizerType::SentencePiece;
    let listed_merges: Vec<Value>;
    let merges = if is_sentencepiece {
        merges_by_score(&texts[..tokens.len()], &vocabulary.scores()?, &vocab)?
    } else {
        listed_merges = vocabulary.header.elements(MERGES)?.collect::<Result<_, _>>()?;
        let pairs = listed_merges.iter().map(|merge| merge.as_str()?.split_once(' '));
        pairs.collect::<Option<_>>().ok_or_else(|| format!("{MERGES} must be pairs of tokens"))?
    };
    let added_tokens = tokens.iter().enumerate().filter(|(_, token)| token.1 != TokenType::Normal).map(
        |(id, &(text, token_type))| {
            json!({"id": id, "content": text, "special": token_type != TokenType::UserDefined})
        },
    );
    let unknown = tokens.iter().find(|token| is_sentencepiece && token.1 == TokenType::Unknown);
    let model = Bpe {
        vocab,
        merges,
        unk_token: unknown.map(|token| token.0),
        byte_fallback: is_sentencepiece,
        ignore_merges: vocabulary.tokenizer_type == TokenizerType::Llama3,
    };
    let mut stages = text_stages(vocabulary);
    stages["post_processor"] = post_processor(vocabulary);
    let json = TokenizerJson { stages, added_tokens: added_tokens.collect(), model };
    serde_json::to_vec(&json).map_err(|cause| cause.to_string())
}

fn is_padding(text: &str, token_type: TokenType) -> bool {
    token_type == TokenType::Unused || (token_type == TokenType::UserDefined && text.starts_with("[PAD"))
}

/// SentencePiece always joins the two neighbours that form the token with the best score. BPE does the same if
/// every way to form a token from two others is a merge, ranked by that token's score.
fn merges_by_score<'a>(
    texts: &'a [String],
    scores: &[f64],
    vocab: &HashMap<&str, usize>,
) -> Result<Vec<(&'a str, &'a str)>, String> {
    let mut merges = Vec::new();
    for (text, &score) in texts.iter().zip(scores) {
        let pairs = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
        merges.extend(pairs.filter_map(|pair| Some((score, (vocab.get(pair.0)?, vocab.get(pair.1)?), pair))));
        if merges.len() > MAX_MERGES_PER_TOKEN as usize * texts.len() {
            return Err(format!(
                "its vocabulary needs more than {MAX_MERGES_PER_TOKEN} merges for each token"
            ));
        }
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    Ok(merges.into_iter().map(|(.., pair)| pair).collect())
}

/// An object with the normalizer, the pre-tokenizer and the decoder, where the tokenizer has them.
fn text_stages(vocabulary: &GgufVocabulary<'_>) -> Value {
    let byte_level = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let sequence = |steps: [Value; 2]| json!({"type": "Sequence", "pretokenizers": steps});
    let split_words = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        let split =
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        sequence([split, byte_level(false)])
    };
    let replace_spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    match vocabulary.tokenizer_type {
        TokenizerType::SentencePiece if vocabulary.flag("add_space_prefix", true) => json!({
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace_spaces]},
            "decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        }),
        TokenizerType::SentencePiece => json!({"normalizer": replace_spaces}),
        TokenizerType::Llama3 => json!({"pre_tokenizer": split_words(r"\p{N}{1,3}")}),
        TokenizerType::Qwen => json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": split_words(r"\p{N}")}),
        TokenizerType::SmolLm => {
            json!({"pre_tokenizer": sequence([json!({"type": "Digits", "individual_digits": true}), byte_level(true)])})
        }
        TokenizerType::Gpt2 => json!({"pre_tokenizer": byte_level(true)}),
    }
}

/// The template always has a BOS and an EOS. The one that the file does not ask for has no ids.
fn post_processor(vocabulary: &GgufVocabulary<'_>) -> Value {
    let special_token = |role: &str, is_added_by_default| {
        let is_added = vocabulary.flag(&format!("add_{role}_token"), is_added_by_default);
        let ids = Vec::from_iter(vocabulary.token_id(role).filter(|_| is_added));
        json!({"id": role, "tokens": vec![role; ids.len()], "ids": ids})
    };
    let adds_bos = matches!(vocabulary.tokenizer_type, TokenizerType::SentencePiece | TokenizerType::Llama3);
    json!({
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": "bos", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
            {"SpecialToken": {"id": "eos", "type_id": 0}},
        ],
        "pair": [],
        "special_tokens": {"bos": special_token("bos", adds_bos), "eos": special_token("eos", false)},
    })
}
