//! Keeps control tokens that a caller spells from being taken for the template's own.
//!
//! Before rendering, each is swapped for a private-use character, which survives trimming, slicing
//! and `tojson`. Afterwards each such character becomes a `text` segment with the original in it.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use aho_corasick::{AhoCorasick, MatchKind};
use bulkhead_sdk::template::Prompt;
use bulkhead_sdk::{Error, Result};
use serde_json::Value;

const SENTINELS: RangeInclusive<char> = '\u{F0000}'..='\u{10FFFF}';

pub fn is_sentinel(character: char) -> bool {
    SENTINELS.contains(&character)
}

pub struct ControlTokens {
    finder: AhoCorasick,
    sorted: Vec<String>,
}

impl ControlTokens {
    pub fn new(mut tokens: Vec<String>) -> Result<ControlTokens> {
        tokens.retain(|token| !token.is_empty());
        tokens.sort();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&tokens);
        Ok(ControlTokens { finder: finder.map_err(Error::failed)?, sorted: tokens })
    }

    /// Where `text` ends in the beginning of a control token, which the next string could complete.
    fn unfinished(&self, text: &str) -> Option<usize> {
        let earliest = text.ceil_char_boundary(text.len().saturating_sub(self.finder.max_pattern_len()));
        // Letters are left alone, or a role would no longer equal its name.
        let starts = text[earliest..].char_indices().filter(|(_, first)| !first.is_alphanumeric());
        starts.map(|(offset, _)| earliest + offset).find(|&start| {
            let next = self.sorted.partition_point(|token| token.as_str() < &text[start..]);
            self.sorted.get(next).is_some_and(|token| token.starts_with(&text[start..]))
        })
    }
}

/// The swaps of one request.
pub struct Shield<'a> {
    control_tokens: &'a ControlTokens,
    sentinels: HashMap<String, char>,
    originals: HashMap<char, String>,
    unused: RangeInclusive<char>,
}

impl<'a> Shield<'a> {
    pub fn new(control_tokens: &'a ControlTokens) -> Self {
        Shield { control_tokens, sentinels: HashMap::new(), originals: HashMap::new(), unused: SENTINELS }
    }

    /// A caller's value as a template may see it. Keys are covered too.
    pub fn cover(&mut self, value: Value) -> Result<minijinja::Value> {
        match value {
            Value::String(text) => Ok(self.cover_text(&text)?.into()),
            Value::Array(items) => items.into_iter().map(|item| self.cover(item)).collect(),
            Value::Object(map) => {
                map.into_iter().map(|(key, value)| Ok((self.cover_text(&key)?, self.cover(value)?))).collect()
            }
            scalar => Ok(minijinja::Value::from_serialize(scalar)),
        }
    }

    pub fn prompt(&self, rendered: &str) -> Prompt {
        let (mut prompt, mut copied) = (Prompt::new(), 0);
        for (index, character) in rendered.char_indices().filter(|&(_, character)| is_sentinel(character)) {
            if let Some(original) = self.originals.get(&character) {
                prompt.markup(&rendered[copied..index]).text(original);
                copied = index + character.len_utf8();
            }
        }
        prompt.markup(&rendered[copied..]);
        prompt
    }

    /// Undoes the swaps in an error message.
    pub fn restore(&self, text: &str) -> String {
        text.chars()
            .map(|character| self.originals.get(&character).cloned().unwrap_or(character.into()))
            .collect()
    }

    fn cover_text(&mut self, text: &str) -> Result<String> {
        let (mut covered, mut copied) = (String::with_capacity(text.len()), 0);
        let tokens = self.control_tokens;
        for found in tokens.finder.find_iter(text) {
            self.copy(&text[copied..found.start()], &mut covered)?;
            covered.push(self.sentinel(&text[found.range()])?);
            copied = found.end();
        }
        // Templates trim, so trailing space does not keep two strings apart.
        let (rest, space) = text[copied..].split_at(text[copied..].trim_end().len());
        let (plain, unfinished) = rest.split_at(tokens.unfinished(rest).unwrap_or(rest.len()));
        self.copy(plain, &mut covered)?;
        if !unfinished.is_empty() {
            covered.push(self.sentinel(unfinished)?);
        }
        Ok(covered + space)
    }

    /// A caller's own private-use characters are swapped too, so that none is taken for a sentinel.
    fn copy(&mut self, text: &str, covered: &mut String) -> Result<()> {
        let mut copied = 0;
        for (index, character) in text.match_indices(is_sentinel) {
            covered.push_str(&text[copied..index]);
            covered.push(self.sentinel(character)?);
            copied = index + character.len();
        }
        covered.push_str(&text[copied..]);
        Ok(())
    }

    fn sentinel(&mut self, original: &str) -> Result<char> {
        if let Some(&sentinel) = self.sentinels.get(original) {
            return Ok(sentinel);
        }
        let exhausted = || Error::invalid("the messages use nearly every private-use character; remove some");
        let sentinel = self.unused.next().ok_or_else(exhausted)?;
        self.sentinels.insert(original.to_owned(), sentinel);
        self.originals.insert(sentinel, original.to_owned());
        Ok(sentinel)
    }
}
