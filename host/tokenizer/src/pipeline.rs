//! The normalizer, pre-tokenizer and model of `tokenizer.json`, for text without added tokens.

use std::ops::Range;
use std::sync::Arc;

use bulkhead_checkpoint::Error;
use serde_json::Value;
use tokenizers::normalizer::Range as Within;
use tokenizers::{
    Model, ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use crate::segment::Token;
use crate::vocabulary::{TokenFormat, Vocabulary, byte_to_char, char_to_byte};

/// Where a piece of text is in the prompt, which decides whether the tokenizer puts a space in front of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TextPosition {
    Start,
    AfterAddedToken,
    /// After the point where the previous window was cut.
    Continuation,
    /// Anywhere in a text that must decode to exactly the same bytes, so that no space is added or dropped.
    Verbatim,
}

/// A token, and its byte range in the text.
pub(super) struct TokenSpan {
    pub token: Token,
    pub bytes: Range<usize>,
    pub starts_word: bool,
}

pub(super) struct Pipeline {
    /// One for each [`TextPosition`].
    preprocessors: [Preprocessor; 4],
    model: ModelWrapper,
    vocabulary: Arc<Vocabulary>,
    format: TokenFormat,
    /// Whether the model silently skips the bytes that it has no token for.
    skips_bytes: bool,
}

/// The stages that come before the model.
struct Preprocessor {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl Pipeline {
    pub(super) fn new(
        normalizer: &Value,
        pre_tokenizer: &Value,
        model: ModelWrapper,
        vocabulary: Arc<Vocabulary>,
        format: TokenFormat,
    ) -> Result<Self, serde_json::Error> {
        let preprocessor = |position| Preprocessor::new(normalizer.clone(), pre_tokenizer.clone(), position);
        let preprocessors = [
            preprocessor(TextPosition::Start)?,
            preprocessor(TextPosition::AfterAddedToken)?,
            preprocessor(TextPosition::Continuation)?,
            preprocessor(TextPosition::Verbatim)?,
        ];
        let has_no_unknown = matches!(&model, ModelWrapper::BPE(bpe) if bpe.unk_token.is_none());
        let skips_bytes = format == TokenFormat::ByteLevel && has_no_unknown;
        Ok(Self { preprocessors, model, vocabulary, format, skips_bytes })
    }

    pub(super) fn tokenize(&self, text: &str, position: TextPosition) -> Result<Vec<TokenSpan>, Error> {
        let mut spans = Vec::new();
        if !text.is_empty() {
            self.preprocessors[position as usize]
                .for_each_word(text, |word| self.tokenize_word(word, &mut spans))
                .map_err(|cause| Error::Input(format!("the text cannot be tokenized: {cause}")))?;
        }
        Ok(spans)
    }

    fn tokenize_word(
        &self,
        mut word: NormalizedString,
        spans: &mut Vec<TokenSpan>,
    ) -> tokenizers::Result<()> {
        // The model would skip bytes that have no token too, but would then report wrong offsets for the rest.
        let has_token = |c| char_to_byte(c).and_then(|byte| self.vocabulary.byte_token(byte)).is_some();
        if self.skips_bytes && !word.get().chars().all(has_token) {
            word.filter(has_token);
        }
        let (origin, first) = (word.offsets_original().0, spans.len());
        let mut push = |token, (start, end): (usize, usize)| {
            let within = word.get().floor_char_boundary(start)..word.get().ceil_char_boundary(end);
            let bytes = word.convert_offsets(Within::Normalized(within)).unwrap_or_default();
            spans.push(TokenSpan {
                token,
                bytes: origin + bytes.start..origin + bytes.end,
                starts_word: spans.len() == first,
            });
        };
        for token in self.model.tokenize(word.get())? {
            // A Unigram model, or BPE with `ignore_merges`, can match a control token in ordinary text, because
            // the token is in the model's vocabulary too. Such a match is tokenized character by character.
            let (at, end) = token.offsets;
            let is_control_in_text = self.vocabulary.is_special(token.id)
                && word.get().as_bytes().get(at..end) == Some(self.vocabulary.token_bytes(token.id));
            if !is_control_in_text {
                push(token.id, token.offsets);
                continue;
            }
            for (start, c) in token.value.char_indices() {
                let parts = self.model.tokenize(c.encode_utf8(&mut [0; 4]))?;
                for part in parts.iter().filter(|part| part.id != token.id) {
                    push(part.id, (at + start, at + start + c.len_utf8()));
                }
            }
        }
        Ok(())
    }

    /// Tokenizes bytes that are not valid UTF-8. Only a byte-level model can, so any other returns no tokens.
    pub(super) fn merge_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        if self.format != TokenFormat::ByteLevel {
            return Vec::new();
        }
        let word: String = bytes.iter().map(|&byte| byte_to_char(byte)).collect();
        self.model.tokenize(&word).unwrap_or_default().into_iter().map(|token| token.id).collect()
    }
}

impl Preprocessor {
    /// Switches off whatever would put a space in front of a text at `position`.
    fn new(
        mut normalizer: Value,
        mut pre_tokenizer: Value,
        position: TextPosition,
    ) -> Result<Self, serde_json::Error> {
        if let (TextPosition::Verbatim, Some(Value::Array(steps))) =
            (position, pre_tokenizer.get_mut("pretokenizers"))
        {
            let removes_matches = |step: &Value| step["behavior"] == "Removed" && step["invert"] == false;
            steps.retain(|step| step["type"] != "WhitespaceSplit" && !removes_matches(step));
        }
        let continues = matches!(position, TextPosition::Continuation | TextPosition::Verbatim);
        if continues {
            for step in sequence_steps(&mut normalizer, "normalizers")
                .iter_mut()
                .filter(|step| step["type"] == "Prepend")
            {
                *step = serde_json::json!({"type": "Sequence", "normalizers": []});
            }
        }
        for (i, step) in sequence_steps(&mut pre_tokenizer, "pretokenizers").iter_mut().enumerate() {
            // A later step puts its space in front of every word, and not just the first.
            let omits_space = (continues && i == 0)
                || (position != TextPosition::Start && step["prepend_scheme"] == "first");
            match step["type"].as_str() {
                Some("Metaspace") if omits_space => {
                    step["prepend_scheme"] = "never".into();
                    step["add_prefix_space"] = false.into();
                }
                Some("ByteLevel") if omits_space => step["add_prefix_space"] = false.into(),
                _ => {}
            }
        }
        Ok(Self {
            normalizer: serde_json::from_value(normalizer)?,
            pre_tokenizer: serde_json::from_value(pre_tokenizer)?,
        })
    }

    fn for_each_word(
        &self,
        text: &str,
        mut f: impl FnMut(NormalizedString) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let mut normalized = NormalizedString::from(text);
        if let Some(normalizer) = &self.normalizer {
            normalizer.normalize(&mut normalized)?;
        }
        let mut words = PreTokenizedString::from(normalized);
        if let Some(pre_tokenizer) = &self.pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        // Only `split` hands out the words with their alignments, so each word is "split" into nothing.
        words.split(|_, word| f(word).map(|()| None::<NormalizedString>))
    }
}

/// The steps of a stage such as the normalizer. A `Sequence` has them under the key `list`, and any other stage
/// is its own single step.
pub(super) fn sequence_steps<'a>(stage: &'a mut Value, list: &str) -> &'a mut [Value] {
    if stage[list].is_array() {
        return stage[list].as_array_mut().map_or(&mut [], Vec::as_mut_slice);
    }
    std::slice::from_mut(stage)
}
