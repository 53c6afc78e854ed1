//! Keeps `phrases` out of the output, however they are tokenized.
//!
//! A token completes a phrase in one of two ways: the token holds the whole phrase, or it starts with
//! the rest of a phrase that the output has begun.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Error, Result, export_filter};

const MAX_TOTAL_BYTES: usize = 64 << 10;

struct Ban(Vocabulary);

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    phrases: Vec<String>,
}

impl Filter for Ban {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Ban(vocabulary))
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        let phrases = request.params.phrases;
        check(&phrases)?;
        let without_phrases = self.tokens_without(&phrases)?;
        let longest = phrases.iter().map(String::len).max().unwrap_or(0);
        let mut tail = Vec::new();
        Ok(move |appended: &[Token]| {
            tail.extend(appended.iter().flat_map(|&token| self.0.text(token)));
            tail.drain(..tail.len().saturating_sub(longest));
            let mut allowed = without_phrases.clone();
            for phrase in phrases.iter().map(String::as_bytes) {
                for begun in (1..phrase.len()).filter(|&length| tail.ends_with(&phrase[..length])) {
                    self.0.starting_with(&phrase[begun..]).for_each(|token| forbid(&mut allowed, token));
                }
            }
            Ok(Constraint::bits(allowed))
        })
    }
}

impl Ban {
    /// A mask of the tokens that hold no whole phrase.
    fn tokens_without(&self, phrases: &[String]) -> Result<Vec<u32>> {
        // A DFA for many phrases would outgrow this plugin's small memory limit.
        let kind = Some(AhoCorasickKind::ContiguousNFA);
        let finder =
            AhoCorasick::builder().kind(kind).prefilter(false).build(phrases).map_err(Error::invalid)?;
        let mut mask = vec![u32::MAX; self.0.size().div_ceil(32) as usize];
        for (token, _) in self.0.text_tokens().filter(|(_, text)| finder.is_match(text)) {
            forbid(&mut mask, token);
        }
        Ok(mask)
    }
}

fn check(phrases: &[String]) -> Result<()> {
    if let Some(index) = phrases.iter().position(String::is_empty) {
        return Err(Error::invalid(format!("`phrases[{index}]` is empty, which would ban every text")));
    }
    match phrases.iter().map(String::len).sum::<usize>() {
        0..=MAX_TOTAL_BYTES => Ok(()),
        bytes => Err(Error::invalid(format!("`phrases` has {bytes} bytes; give at most {MAX_TOTAL_BYTES}"))),
    }
}

fn forbid(mask: &mut [u32], token: Token) {
    mask[token as usize / 32] &= !(1 << (token % 32));
}

export_filter!(Ban);
