//! The true bytes of each token.

use std::collections::HashMap;

use tokenizers::{Model, ModelWrapper};

use crate::added::AddedToken;
use crate::segment::Token;

/// What every token spells, which need not be whole UTF-8.
#[derive(Debug)]
pub struct Vocabulary {
    /// Token `i` spells `bytes[offsets[i]..offsets[i + 1]]`.
    pub bytes: Vec<u8>,
    /// One more than there are tokens.
    pub offsets: Vec<u32>,
    /// The control tokens, sorted. They spell their names but are not text. An id that the
    /// tokenizer leaves unused is one too, and spells nothing.
    pub special: Vec<Token>,
    byte_tokens: [Option<Token>; 256],
}

/// How a tokenizer's file writes bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// Each byte as a printable character, as GPT-2 does.
    ByteLevel,
    /// Text with `▁` for a space, and `<0xC3>` for a lone byte, as SentencePiece does.
    Pieces,
}

impl Vocabulary {
    /// How many tokens there are.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A token's bytes. An id outside the vocabulary has none.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }

    /// Whether it is a control token.
    pub fn is_special(&self, token: Token) -> bool {
        self.special.binary_search(&token).is_ok()
    }

    /// The token that spells this byte alone.
    pub(super) fn byte_token(&self, byte: u8) -> Option<Token> {
        self.byte_tokens[usize::from(byte)]
    }

    pub(super) fn new(
        model: &ModelWrapper,
        added: &[AddedToken],
        spelling: Spelling,
    ) -> Result<Self, String> {
        let entries = model.get_vocab_size() + added.len();
        let added: HashMap<Token, &AddedToken> = added.iter().map(|token| (token.id, token)).collect();
        // Ids may have gaps, but one huge id must not make a huge table.
        let ids = 0..2 * entries as Token;
        let (mut len, mut model_tokens) = (0, 0);
        for id in ids.clone() {
            let in_model = model.id_to_token(id).is_some();
            model_tokens += usize::from(in_model);
            len = if in_model || added.contains_key(&id) { id + 1 } else { len };
        }
        if len == 0 || model_tokens != model.get_vocab_size() || added.keys().any(|id| !ids.contains(id)) {
            return Err(format!("its {entries} tokens do not have distinct ids near that number"));
        }

        let mut vocabulary =
            Self { bytes: Vec::new(), offsets: vec![0], special: Vec::new(), byte_tokens: [None; 256] };
        for id in 0..len {
            let (bytes, is_special) = match (added.get(&id), model.id_to_token(id)) {
                (Some(token), _) => (token.content.clone().into_bytes(), token.special),
                (None, Some(written)) => (spelling.bytes(&written), false),
                (None, None) => (Vec::new(), true),
            };
            match bytes[..] {
                _ if is_special => vocabulary.special.push(id),
                // The last wins, so a real piece is preferred to the `<0x41>` that comes before it.
                [byte] => vocabulary.byte_tokens[usize::from(byte)] = Some(id),
                _ => {}
            }
            vocabulary.bytes.extend(bytes);
            vocabulary.offsets.push(vocabulary.bytes.len() as u32);
        }
        Ok(vocabulary)
    }
}

impl Spelling {
    fn bytes(self, written: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => {
                written.chars().map(char_to_byte).collect::<Option<_>>().unwrap_or_else(|| written.into())
            }
            Self::Pieces => {
                let digits = written
                    .strip_prefix("<0x")
                    .and_then(|rest| rest.strip_suffix('>'))
                    .filter(|hex| hex.len() == 2);
                match digits.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => written.replace('▁', " ").into_bytes(),
                }
            }
        }
    }
}

/// A printable byte stands for itself. The others, in order, take the characters from U+0100 on.
pub(super) fn byte_to_char(byte: u8) -> char {
    let unprintable_before = match byte {
        0x00..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 33,
        0xad => 67,
        _ => return char::from(byte),
    };
    char::from_u32(0x100 + u32::from(unprintable_before)).expect("these are Latin letters")
}

pub(super) fn char_to_byte(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
