//! What a plugin's `init` learns about a model.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::digest::{Key, key_of};
use crate::{Kind, Token};

/// The argument of `init`. There is one snapshot for each plugin, config and argument.
#[derive(Clone)]
pub enum Init {
    /// For a filter.
    Filter(Tokenizer),
    /// For a template.
    Template(Arc<TemplateModel>),
    /// For a router, which belongs to no model.
    Router,
}

/// What a filter can know and ask about a model's tokens.
#[derive(Clone)]
pub struct Tokenizer {
    /// Given to `init`.
    pub vocabulary: Arc<Vocabulary>,
    /// Answers the plugin's calls of `encode`.
    pub encoder: Arc<dyn Encoder>,
}

/// A model's way of cutting text into tokens.
pub trait Encoder: Send + Sync {
    /// The tokens for these bytes as a continuation of text, with no leading space added and no
    /// control token recognised. Stops before the first byte that has no token.
    fn encode(&self, bytes: &[u8]) -> Vec<Token>;
}

/// A model's tokens and the bytes that they spell.
#[derive(Serialize, Deserialize)]
pub struct Vocabulary {
    pub(crate) bytes: Vec<u8>,
    pub(crate) offsets: Vec<u32>,
    pub(crate) special: Vec<Token>,
    pub(crate) end: Vec<Token>,
    key: Key,
}

impl Vocabulary {
    /// Token `i` spells `bytes[offsets[i]..offsets[i + 1]]`. `special` lists the control tokens,
    /// and `end` the tokens that end a sequence.
    pub fn new(bytes: Vec<u8>, offsets: Vec<u32>, special: Vec<Token>, end: Vec<Token>) -> Vocabulary {
        let flat = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let key = key_of([&bytes, &flat(&offsets), &flat(&special), &flat(&end)]);
        Vocabulary { bytes, offsets, special, end, key }
    }

    /// How many tokens there are.
    pub fn size(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    /// The control tokens.
    pub fn special_tokens(&self) -> &[Token] {
        &self.special
    }

    /// The tokens that end a sequence.
    pub fn end_tokens(&self) -> &[Token] {
        &self.end
    }

    /// What a token spells, which is nothing for an id out of range.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        let offset = |index: usize| self.offsets.get(index).map(|&offset| offset as usize);
        let range = offset(token as usize).zip(offset(token as usize + 1));
        range.and_then(|(start, end)| self.bytes.get(start..end)).unwrap_or_default()
    }
}

/// What a checkpoint says about its prompts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TemplateModel {
    /// The checkpoint's Jinja source, where it has one.
    pub chat_template: Option<String>,
    /// Such as `("bos_token", "<s>")`.
    pub named_tokens: Vec<(String, String)>,
    /// How each control token is spelled.
    pub special_tokens: Vec<String>,
}

/// An [`Init`] without its encoder, so that it can be sent to another process.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Argument {
    Filter(Arc<Vocabulary>),
    Template(Arc<TemplateModel>),
    Router,
}

impl Init {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Init::Filter(_) => Kind::Filter,
            Init::Template(_) => Kind::Template,
            Init::Router => Kind::Router,
        }
    }

    pub(crate) fn key(&self) -> Key {
        match self {
            Init::Filter(tokenizer) => tokenizer.vocabulary.key,
            Init::Template(model) => key_of([
                key_of(&model.chat_template),
                key_of(model.named_tokens.iter().flat_map(|(name, token)| [name, token])),
                key_of(&model.special_tokens),
            ]),
            Init::Router => key_of(["router"]),
        }
    }

    pub(crate) fn argument(&self) -> Argument {
        match self {
            Init::Filter(tokenizer) => Argument::Filter(tokenizer.vocabulary.clone()),
            Init::Template(model) => Argument::Template(model.clone()),
            Init::Router => Argument::Router,
        }
    }

    pub(crate) fn encoder(&self) -> Option<Arc<dyn Encoder>> {
        match self {
            Init::Filter(tokenizer) => Some(tokenizer.encoder.clone()),
            Init::Template(_) | Init::Router => None,
        }
    }
}
