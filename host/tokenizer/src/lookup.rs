//! Finding a few tokens' ids in `tokenizer.json`, without the memory that loading the tokenizer takes.

use std::fmt;
use std::io::{BufReader, Read};
use std::path::Path;

use bulkhead_checkpoint::{Error, files};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::added_tokens::AddedToken;
use crate::estimate::FILE_LIMIT_BYTES;
use crate::segment::Token;

/// Returns the ids of those of `texts` that are tokens, in no order. The file is read only until all are found,
/// which is usually among the added tokens at its start.
pub(crate) fn find_ids(path: &Path, texts: Vec<&str>) -> Result<Vec<Token>, Error> {
    search(path, Section::Root, texts)
}

/// Like [`find_ids`], for a `vocab.json`.
pub(crate) fn find_ids_in_vocab(path: &Path, texts: Vec<&str>) -> Result<Vec<Token>, Error> {
    search(path, Section::Vocab, texts)
}

fn search(path: &Path, section: Section, texts: Vec<&str>) -> Result<Vec<Token>, Error> {
    if texts.is_empty() {
        return Ok(Vec::new());
    }
    let (file, size_bytes) = files::open_within(path, FILE_LIMIT_BYTES)?;
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(file.take(size_bytes)));
    let mut search = Search { missing: texts, found: Vec::new() };
    match (SectionVisitor { section, search: &mut search }).deserialize(&mut json) {
        Err(cause) if !search.missing.is_empty() => Err(Error::in_file(path, cause)),
        _ => Ok(search.found),
    }
}

struct Search<'a> {
    missing: Vec<&'a str>,
    found: Vec<Token>,
}

impl Search<'_> {
    /// Fails once nothing is missing, because an error is the only way to stop a parser early.
    fn check<E: de::Error>(&mut self, text: &str, id: Token) -> Result<(), E> {
        if self.missing.contains(&text) {
            self.missing.retain(|&missing| missing != text);
            self.found.push(id);
        }
        if self.missing.is_empty() { Err(E::custom("the search is over")) } else { Ok(()) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Root,
    AddedTokens,
    Model,
    /// A map from text to id in BPE, and a list of texts with scores in Unigram.
    Vocab,
}

struct SectionVisitor<'s, 'a> {
    section: Section,
    search: &'s mut Search<'a>,
}

impl<'de> DeserializeSeed<'de> for SectionVisitor<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for SectionVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            let mut enter =
                |section| entries.next_value_seed(SectionVisitor { section, search: self.search });
            match (self.section, key.as_str()) {
                (Section::Root, "added_tokens") => enter(Section::AddedTokens)?,
                (Section::Root, "model") => enter(Section::Model)?,
                (Section::Model, "vocab") => enter(Section::Vocab)?,
                (Section::Vocab, text) => self.search.check(text, entries.next_value()?)?,
                _ => _ = entries.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        if self.section == Section::AddedTokens {
            while let Some(token) = elements.next_element::<AddedToken>()? {
                self.search.check(&token.content, token.id)?;
            }
            return Ok(());
        }
        let mut id = 0;
        while let Some((text, IgnoredAny)) = elements.next_element::<(String, IgnoredAny)>()? {
            self.search.check(&text, id)?;
            id += 1;
        }
        Ok(())
    }
}
