//! Rebuilding the `tokenizer.json` that a GGUF vocabulary was converted from.

use std::collections::HashMap;

use serde_json::Value;

use crate::added_tokens::AddedToken;
use crate::estimate::Estimate;
use crate::gguf::special_tokens::SpecialTokens;
use crate::gguf::vocabulary::{GgufVocabulary, MERGES, TOKENS, TokenType, TokenizerType};
use crate::rebuilt::{MAX_MERGES_PER_TOKEN, Model, Rebuilt, merges_by_score};
use crate::segment::Token;
use crate::stages::{self, SpacePrefix};

/// The added tokens of Phi-3 that leave the whitespace after them alone.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Estimates the memory for converting the vocabulary and loading the result.
pub(crate) fn estimate(vocabulary: &GgufVocabulary<'_>) -> Estimate {
    let header = vocabulary.header;
    let [(tokens, tokens_bytes), (mut merges, mut merges_bytes)] =
        [TOKENS, MERGES].map(|key| header.array(key).map_or((0, 0), |array| (array.len, array.size_bytes)));
    if vocabulary.tokenizer_type == TokenizerType::SentencePiece {
        (merges, merges_bytes) = (MAX_MERGES_PER_TOKEN * tokens, MAX_MERGES_PER_TOKEN * tokens_bytes);
    }
    // The arrays are held beside the JSON for a while, and escaping makes the JSON longer than they are.
    Estimate::of_json(vocabulary.digest(), 2 * (tokens + merges), 3 * (tokens_bytes + merges_bytes))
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
        merges_by_score(tokens.iter().map(|token| token.0).zip(vocabulary.scores()?), &vocab)?
    } else {
        listed_merges = vocabulary.header.elements(MERGES)?.collect::<Result<_, _>>()?;
        let pairs = listed_merges.iter().map(|merge| merge.as_str()?.split_once(' '));
        pairs.collect::<Option<_>>().ok_or_else(|| format!("{MERGES} must be pairs of tokens"))?
    };
    let added = tokens.iter().zip(0..).filter(|(token, _)| token.1 != TokenType::Normal);
    let added_tokens = added.map(|(&(text, token_type), id)| added_token(vocabulary, id, text, token_type));

    let (stages, ignore_merges, adds_bos) = match vocabulary.tokenizer_type {
        TokenizerType::SentencePiece => {
            let has_prefix = vocabulary.flag("add_space_prefix", true);
            let prefix = if has_prefix { SpacePrefix::Always } else { SpacePrefix::Never };
            (stages::sentencepiece(None, prefix), false, vocabulary.flag("add_bos_token", true))
        }
        // The first files of Gemma 4 wrongly ask for no BOS, and llama.cpp overrides them.
        TokenizerType::Gemma4 => (stages::sentencepiece(None, SpacePrefix::Never), false, true),
        TokenizerType::ByteLevel { words, ignore_merges, adds_bos } => {
            (stages::byte_level(words, false), ignore_merges, vocabulary.flag("add_bos_token", adds_bos))
        }
    };
    let unknown = tokens.iter().find(|token| is_sentencepiece && token.1 == TokenType::Unknown);
    let model = Model::Bpe {
        vocab,
        merges,
        unk_token: unknown.map(|token| token.0),
        fuse_unk: false,
        byte_fallback: is_sentencepiece || vocabulary.tokenizer_type == TokenizerType::Gemma4,
        ignore_merges,
    };
    let bos = vocabulary.token_id("bos").filter(|_| adds_bos);
    let eos = vocabulary.token_id("eos").filter(|_| vocabulary.flag("add_eos_token", false));
    Rebuilt { stages, bos, eos, added_tokens: added_tokens.collect(), model }.into_json()
}

fn added_token(vocabulary: &GgufVocabulary<'_>, id: Token, text: &str, token_type: TokenType) -> AddedToken {
    // The converter retypes Gemma 4's `<|tool_call>`, `<channel|>` and the like, only so that llama.cpp prints them.
    // They must stay control tokens, or a message could forge them.
    let is_retyped = vocabulary.tokenizer_type == TokenizerType::Gemma4
        && (text.starts_with("<|") || text.ends_with("|>"));
    AddedToken {
        rstrip: vocabulary.is_phi3() && !PHI3_UNSTRIPPED.contains(&text),
        ..AddedToken::new(id, text, token_type != TokenType::UserDefined || is_retyped)
    }
}

fn is_padding(text: &str, token_type: TokenType) -> bool {
    token_type == TokenType::Unused || (token_type == TokenType::UserDefined && text.starts_with("[PAD"))
}
