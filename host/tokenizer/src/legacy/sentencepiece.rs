//! A SentencePiece model, which is the `ModelProto` of `sentencepiece_model.proto`.

use std::collections::HashMap;

use crate::added_tokens::AddedToken;
use crate::legacy::protobuf::{Field, next_field};
use crate::legacy::settings::{Class, Settings};
use crate::rebuilt::{MAX_MERGES_PER_TOKEN, MAX_TOKEN_BYTES, Model, merges_by_score};
use crate::segment::Token;
use crate::stages::SpacePrefix;
use crate::{charsmap, stages};

/// Twice as many as the largest published model has.
const MAX_PIECES: usize = 1 << 20;

// The values of `ModelProto.SentencePiece.Type` that matter here.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// A node of a Unigram model's trie has a hash map, and so takes as much memory as this many JSON values.
const TRIE_NODE_VALUES: u64 = 3;
/// An added token is a JSON object, a struct and a pattern of the searcher.
pub(super) const ADDED_TOKEN_VALUES: u64 = 12;
/// The pipeline has four normalizers, each of which holds the map three times, and is made from a copy in base64.
const CHARSMAP_COPIES: u64 = 10;

pub(super) struct SentencePiece<'a> {
    pieces: Vec<Piece<'a>>,
    is_unigram: bool,
    byte_fallback: bool,
    charsmap: &'a [u8],
    add_dummy_prefix: bool,
    remove_extra_whitespaces: bool,
}

struct Piece<'a> {
    text: &'a str,
    score: f32,
    piece_type: u64,
}

impl<'a> SentencePiece<'a> {
    pub(super) fn parse(file: &'a [u8]) -> Result<Self, String> {
        let mut model = Self {
            pieces: Vec::new(),
            is_unigram: true,
            byte_fallback: false,
            charsmap: &[],
            add_dummy_prefix: true,
            remove_extra_whitespaces: true,
        };
        let mut has_normalizer = false;
        for_each_field(file, |number, field| match (number, field) {
            (1, _) if model.pieces.len() == MAX_PIECES => {
                Err(format!("it has more than {MAX_PIECES} pieces"))
            }
            (1, Field::Bytes(piece)) => Piece::parse(piece).map(|piece| model.pieces.push(piece)),
            (2, Field::Bytes(spec)) => model.read_trainer_spec(spec),
            (3, Field::Bytes(spec)) => {
                has_normalizer = true;
                model.read_normalizer_spec(spec)
            }
            _ => Ok(()),
        })?;
        // Protobuf does not mark a message's end, so a file that is cut between two fields would still parse.
        if has_normalizer { Ok(model) } else { Err(damaged("it ends before its normalizer_spec")) }
    }

    fn read_trainer_spec(&mut self, spec: &'a [u8]) -> Result<(), String> {
        for_each_field(spec, |number, field| {
            match (number, field) {
                (3, Field::Varint(model_type @ (1 | 2))) => self.is_unigram = model_type == 1,
                (3, _) => {
                    return Err(
                        "its model_type is not supported; the supported ones are unigram and bpe".into()
                    );
                }
                (24, Field::Varint(1..)) => return Err("treat_whitespace_as_suffix is not supported".into()),
                (35, Field::Varint(flag)) => self.byte_fallback = flag != 0,
                _ => {}
            }
            Ok(())
        })
    }

    fn read_normalizer_spec(&mut self, spec: &'a [u8]) -> Result<(), String> {
        for_each_field(spec, |number, field| {
            match (number, field) {
                (2, Field::Bytes(charsmap)) => self.charsmap = charsmap,
                (3, Field::Varint(flag)) => self.add_dummy_prefix = flag != 0,
                (4, Field::Varint(flag)) => self.remove_extra_whitespaces = flag != 0,
                (5, Field::Varint(0)) => {
                    return Err("a model without escape_whitespaces is not supported".into());
                }
                _ => {}
            }
            Ok(())
        })
    }

    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = (&'a str, Token)> {
        self.pieces.iter().map(|piece| piece.text).zip(0..)
    }

    /// The pieces that are matched in the raw text. A Unigram model finds its user-defined pieces by their score.
    pub(super) fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        self.pieces.iter().zip(0..).filter_map(|(piece, id)| match piece.piece_type {
            UNKNOWN | CONTROL => Some(AddedToken::new(id, piece.text, true)),
            USER_DEFINED if !self.is_unigram => Some(AddedToken::new(id, piece.text, false)),
            _ => None,
        })
    }

    /// The JSON values and bytes of a `tokenizer.json` that takes as much memory to load.
    pub(super) fn size(&self) -> (u64, u64) {
        let pieces = self.len() as u64;
        let (added, added_bytes) = self
            .added_tokens()
            .fold((0, 0), |(count, bytes), token| (count + 1, bytes + token.content.len() as u64));
        let pieces_bytes = self.pieces.iter().map(|piece| piece.text.len() as u64 + 8).sum::<u64>();
        let (values, copies) = match self.is_unigram {
            true => (3 * pieces + TRIE_NODE_VALUES * self.trie_nodes(), 1),
            false => (2 * pieces * (1 + MAX_MERGES_PER_TOKEN), 1 + MAX_MERGES_PER_TOKEN),
        };
        (
            values + ADDED_TOKEN_VALUES * added + added_bytes,
            3 * copies * pieces_bytes + CHARSMAP_COPIES * self.charsmap.len() as u64,
        )
    }

    /// The number of distinct prefixes of the pieces.
    fn trie_nodes(&self) -> u64 {
        let mut texts = Vec::from_iter(self.pieces.iter().map(|piece| piece.text));
        texts.sort_unstable();
        let shared_bytes = |a: &str, b: &str| a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
        let previous = std::iter::once(&"").chain(&texts);
        texts
            .iter()
            .zip(previous)
            .map(|(text, previous)| (text.len() - shared_bytes(text, previous)) as u64)
            .sum()
    }

    pub(super) fn model(&self, vocab: HashMap<&'a str, Token>) -> Result<Model<'a>, String> {
        let unknown = self.pieces.iter().position(|piece| piece.piece_type == UNKNOWN);
        let (unk_id, byte_fallback) = (unknown.ok_or("it has no unknown piece")?, self.byte_fallback);
        let scored = |piece: &Piece<'a>| (piece.text, f64::from(piece.score));
        if self.is_unigram {
            return Ok(Model::Unigram {
                vocab: self.pieces.iter().map(scored).collect(),
                unk_id,
                byte_fallback,
            });
        }
        let mergeable = self.pieces.iter().filter(|piece| matches!(piece.piece_type, NORMAL | USER_DEFINED));
        Ok(Model::Bpe {
            merges: merges_by_score(mergeable.map(scored), &vocab)?,
            vocab,
            unk_token: Some(self.pieces[unk_id].text),
            fuse_unk: true,
            byte_fallback,
            ignore_merges: false,
        })
    }

    /// The classes of Llama and T5 have their own rules for spaces. Any other follows those of the model file.
    pub(super) fn stages(&self, settings: &Settings) -> serde_json::Value {
        let is_llama = settings.class == Class::Llama;
        let prefix = match settings.class {
            Class::T5 => SpacePrefix::EachWordOfAnyWhitespace,
            Class::Llama if settings.add_prefix_space == Some(false) => SpacePrefix::Never,
            Class::Llama if settings.legacy == Some(true) => SpacePrefix::WhereMissing,
            Class::Llama => SpacePrefix::First,
            _ if !self.add_dummy_prefix => SpacePrefix::Never,
            _ if self.remove_extra_whitespaces => SpacePrefix::EachWord,
            _ if settings.legacy == Some(false) => SpacePrefix::First,
            _ => SpacePrefix::Always,
        };
        let normalizer =
            (!is_llama && !self.charsmap.is_empty()).then(|| charsmap::normalizer(self.charsmap));
        stages::sentencepiece(normalizer, prefix)
    }
}

impl<'a> Piece<'a> {
    fn parse(message: &'a [u8]) -> Result<Self, String> {
        let (mut text, mut score, mut piece_type) = (&[][..], 0.0, NORMAL);
        for_each_field(message, |number, field| {
            match (number, field) {
                (1, Field::Bytes(bytes)) => text = bytes,
                (2, Field::Float(number)) => score = number,
                (3, Field::Varint(number)) => piece_type = number,
                _ => {}
            }
            Ok(())
        })?;
        match str::from_utf8(text) {
            Ok(text) if (1..=MAX_TOKEN_BYTES).contains(&text.len()) && score.is_finite() => {
                Ok(Self { text, score, piece_type })
            }
            _ => {
                Err(format!("each piece must have 1 to {MAX_TOKEN_BYTES} bytes of UTF-8 and a finite score"))
            }
        }
    }
}

fn for_each_field<'a>(
    mut message: &'a [u8],
    mut read: impl FnMut(u64, Field<'a>) -> Result<(), String>,
) -> Result<(), String> {
    while let Some((number, field)) = next_field(&mut message).map_err(damaged)? {
        read(number, field)?;
    }
    Ok(())
}

fn damaged(cause: &str) -> String {
    format!("it is damaged, or is not a SentencePiece model: {cause}")
}
