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
use crate::vocabulary::{Spelling, Vocabulary, byte_to_char, char_to_byte};

/// Where a text stands. Tokenizers put a space in front of some texts and not of others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Start,
    AfterAdded,
    /// Where a window was cut.
    Continuation,
    /// Anywhere in a text whose spaces must all come out as they went in.
    Verbatim,
}

pub(super) struct Piece {
    pub token: Token,
    pub bytes: Range<usize>,
    pub starts_word: bool,
}

pub(super) struct Pipeline {
    /// One for each [`Place`].
    splitters: [Splitter; 4],
    model: ModelWrapper,
    vocabulary: Arc<Vocabulary>,
    spelling: Spelling,
    /// Whether the model silently skips the bytes that it has no token for.
    skips_bytes: bool,
}

struct Splitter {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
}

impl Pipeline {
    pub(super) fn new(
        normalizer: &Value,
        pre_tokenizer: &Value,
        model: ModelWrapper,
        vocabulary: Arc<Vocabulary>,
        spelling: Spelling,
    ) -> Result<Self, serde_json::Error> {
        let splitter = |place| Splitter::new(normalizer.clone(), pre_tokenizer.clone(), place);
        let splitters = [
            splitter(Place::Start)?,
            splitter(Place::AfterAdded)?,
            splitter(Place::Continuation)?,
            splitter(Place::Verbatim)?,
        ];
        let has_no_unknown = matches!(&model, ModelWrapper::BPE(bpe) if bpe.unk_token.is_none());
        let skips_bytes = spelling == Spelling::ByteLevel && has_no_unknown;
        Ok(Self { splitters, model, vocabulary, spelling, skips_bytes })
    }

    pub(super) fn split(&self, text: &str, place: Place) -> Result<Vec<Piece>, Error> {
        let mut pieces = Vec::new();
        if !text.is_empty() {
            self.splitters[place as usize]
                .each_word(text, |word| self.split_word(word, &mut pieces))
                .map_err(|cause| Error::Input(format!("the text cannot be tokenized: {cause}")))?;
        }
        Ok(pieces)
    }

    fn split_word(&self, mut word: NormalizedString, pieces: &mut Vec<Piece>) -> tokenizers::Result<()> {
        // The model would skip them too, but then misplace the rest of the word.
        let has_token = |c| char_to_byte(c).and_then(|byte| self.vocabulary.byte_token(byte)).is_some();
        if self.skips_bytes && !word.get().chars().all(has_token) {
            word.filter(has_token);
        }
        let (origin, first) = (word.offsets_original().0, pieces.len());
        let mut push = |token, (start, end): (usize, usize)| {
            let within = word.get().floor_char_boundary(start)..word.get().ceil_char_boundary(end);
            let bytes = word.convert_offsets(Within::Normalized(within)).unwrap_or_default();
            pieces.push(Piece {
                token,
                bytes: origin + bytes.start..origin + bytes.end,
                starts_word: pieces.len() == first,
            });
        };
        for token in self.model.tokenize(word.get())? {
            // A Unigram model, or one that looks whole words up, can find a control token among its own.
            let (at, end) = token.offsets;
            let is_forged = self.vocabulary.is_special(token.id)
                && word.get().as_bytes().get(at..end) == Some(self.vocabulary.token_bytes(token.id));
            if !is_forged {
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

    /// What a byte-level model makes of bytes that are not UTF-8. Other models make nothing of them.
    pub(super) fn merge_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        if self.spelling != Spelling::ByteLevel {
            return Vec::new();
        }
        let word: String = bytes.iter().map(|&byte| byte_to_char(byte)).collect();
        self.model.tokenize(&word).unwrap_or_default().into_iter().map(|token| token.id).collect()
    }
}

impl Splitter {
    /// Switches off whatever would put a space in front of a text at `place`.
    fn new(mut normalizer: Value, mut pre_tokenizer: Value, place: Place) -> Result<Self, serde_json::Error> {
        if let (Place::Verbatim, Some(Value::Array(steps))) = (place, pre_tokenizer.get_mut("pretokenizers"))
        {
            steps.retain(|step| step["type"] != "WhitespaceSplit");
        }
        let continues = matches!(place, Place::Continuation | Place::Verbatim);
        if continues {
            for step in
                steps(&mut normalizer, "normalizers").iter_mut().filter(|step| step["type"] == "Prepend")
            {
                *step = serde_json::json!({"type": "Sequence", "normalizers": []});
            }
        }
        for (i, step) in steps(&mut pre_tokenizer, "pretokenizers").iter_mut().enumerate() {
            // A later step puts its space in front of every word, and not just the first.
            let is_off =
                (continues && i == 0) || (place != Place::Start && step["prepend_scheme"] == "first");
            match step["type"].as_str() {
                Some("Metaspace") if is_off => {
                    step["prepend_scheme"] = "never".into();
                    step["add_prefix_space"] = false.into();
                }
                Some("ByteLevel") if is_off => step["add_prefix_space"] = false.into(),
                _ => {}
            }
        }
        Ok(Self {
            normalizer: serde_json::from_value(normalizer)?,
            pre_tokenizer: serde_json::from_value(pre_tokenizer)?,
        })
    }

    fn each_word(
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
        // Splitting each word into nothing is the one way to be handed the words themselves.
        words.split(|_, word| f(word).map(|()| None::<NormalizedString>))
    }
}

/// The steps of a `Sequence`, or a lone step.
pub(super) fn steps<'a>(stage: &'a mut Value, list: &str) -> &'a mut [Value] {
    if stage[list].is_array() {
        return stage[list].as_array_mut().map_or(&mut [], Vec::as_mut_slice);
    }
    std::slice::from_mut(stage)
}
