//! A filter's case: texts that it must accept and texts that it must reject.

use std::collections::VecDeque;

use serde::Deserialize;

use super::{Bench, Outcome, Verdict};
use crate::{Constraint, Ending, Error, Filter, FilterRequest, Token, Vocabulary};

/// How much of a text is shown before the place where it was rejected.
const CONTEXT_BYTES: usize = 60;
const SHOWN_TOKENS: usize = 12;
const DEFAULT_MAX_TOKENS: u32 = 1 << 16;

#[derive(Default, Deserialize)]
pub(super) struct Case {
    accept: Option<Vec<String>>,
    reject: Option<Vec<String>>,
    prompt: Option<String>,
    max_tokens: Option<u32>,
}

impl Case {
    pub(super) const KEYS: [&str; 7] = ["id", "params", "config", "prompt", "max_tokens", "accept", "reject"];

    pub(super) fn is_complete(&self) -> bool {
        self.accept.is_some() || self.reject.is_some()
    }

    /// Rejections go first, because a wrong acceptance is the worse fault.
    pub(super) async fn run(&self, bench: &mut Bench<'_>, case: &super::Case) -> Verdict {
        // A case with no texts still shows whether its params are refused.
        self.start(bench, case, 0).await?;
        for text in self.reject.iter().flatten() {
            let filter = self.start(bench, case, 0).await?;
            if objection(bench, filter, text.as_bytes()).await?.is_none() {
                return Ok(Some((Outcome::WronglyAccepted, format!("it allowed {}", excerpt(text)))));
            }
        }
        for text in self.accept.iter().flatten() {
            let filter = self.start(bench, case, 0).await?;
            if let Some(objection) = objection(bench, filter, text.as_bytes()).await? {
                return Ok(Some((Outcome::WronglyRejected, objection)));
            }
        }
        Ok(None)
    }

    pub(super) async fn start(
        &self,
        bench: &mut Bench<'_>,
        case: &super::Case,
        seed: u64,
    ) -> Result<Filter, Error> {
        let (prepared, image) = bench.load(&case.plugin).await?;
        let tokenizer = bench.tokenizer()?;
        let prompt = tokenizer.encoder.encode(self.prompt.as_deref().unwrap_or_default().as_bytes());
        let max_tokens = self.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let request = FilterRequest { params_json: case.params_json.clone(), prompt, max_tokens, seed };
        prepared.start_filter(&image, tokenizer, request).await
    }
}

/// Feeds a filter the text and then an end token. Gives `None` if it allows them all.
///
/// The text is cut as the model's tokenizer cuts it. But where the filter allows just one token,
/// and that spells what comes next, the server would append it, so it is taken here too and the
/// rest is cut anew. An accepted text is therefore always one that generation could produce.
async fn objection(bench: &mut Bench<'_>, mut filter: Filter, text: &[u8]) -> Result<Option<String>, Error> {
    let tokenizer = bench.tokenizer()?;
    let vocabulary = &tokenizer.vocabulary;
    let (mut written, mut appended) = (0, None);
    let mut planned = VecDeque::from(tokenizer.encoder.encode(text));
    loop {
        let rest = text.get(written..).unwrap_or_default();
        let place = || after(&text[..text.len() - rest.len()], CONTEXT_BYTES);
        let constraint = bench.step(&mut filter, appended).await.map_err(|error| match error {
            Error::Failed { plugin, cause } => {
                Error::Failed { plugin, cause: format!("{}: {cause}", place()) }
            }
            error => error,
        })?;
        let refusal = |what: &str| {
            format!("{} it did not allow {what}, only {}", place(), allowed(&constraint, vocabulary))
        };
        if rest.is_empty() {
            let Some(&end) = vocabulary.end.iter().find(|&&end| constraint.allows(end)) else {
                return Ok(Some(refusal("the end")));
            };
            let answer = filter.judge(&[end], Ending::EndToken).await;
            bench.log = filter.usage().log;
            return Ok(answer?.err().map(|refusal| format!("`finish` refused it: {refusal}")));
        }

        let continues_text = |&token: &u32| {
            let spelling = vocabulary.spelling(token);
            !spelling.is_empty() && rest.starts_with(spelling) && !vocabulary.special.contains(&token)
        };
        let token = match (planned.pop_front(), constraint.only_token().filter(continues_text)) {
            (Some(token), _) if constraint.allows(token) => token,
            (_, Some(forced)) => {
                planned = tokenizer.encoder.encode(&rest[vocabulary.spelling(forced).len()..]).into();
                forced
            }
            (Some(token), None) => return Ok(Some(refusal(&quoted(vocabulary.spelling(token))))),
            (None, None) => {
                return Ok(Some(format!("{} comes a byte that the model has no token for", place())));
            }
        };
        written += vocabulary.spelling(token).len();
        appended = Some(token);
    }
}

fn excerpt(text: &str) -> String {
    let head = &text[..text.floor_char_boundary(200)];
    format!("{head:?}{}", if head.len() < text.len() { "…" } else { "" })
}

/// Names a place in a text by up to `max_bytes` of what came before it.
pub(super) fn after(written: &[u8], max_bytes: usize) -> String {
    let shown = &written[written.len().saturating_sub(max_bytes)..];
    match written.len() {
        0 => "at the start".into(),
        length => format!("after {}{}", if shown.len() < length { "…" } else { "" }, quoted(shown)),
    }
}

/// What a constraint allows. The shortest tokens say the most, so they are the ones shown.
fn allowed(constraint: &Constraint, vocabulary: &Vocabulary) -> String {
    let (ends, mut tokens): (Vec<_>, Vec<_>) = (0..vocabulary.size() as Token)
        .filter(|&token| constraint.allows(token))
        .partition(|token| vocabulary.end.contains(token));
    tokens.sort_by_key(|&token| vocabulary.spelling(token).len());
    let shown = tokens.iter().take(SHOWN_TOKENS).map(|&token| quoted(vocabulary.spelling(token)));
    let list: Vec<_> = ends.first().map(|_| "the end".to_owned()).into_iter().chain(shown).collect();
    match tokens.len().saturating_sub(SHOWN_TOKENS) {
        0 => list.join(", "),
        more => format!("{} and {more} more", list.join(", ")),
    }
}

/// A token may hold part of a character, which is shown as `\xNN`.
fn quoted(bytes: &[u8]) -> String {
    let pieces = bytes.utf8_chunks().map(|chunk| {
        let valid = format!("{:?}", chunk.valid());
        format!("{}{}", &valid[1..valid.len() - 1], chunk.invalid().escape_ascii())
    });
    format!("\"{}\"", pieces.collect::<String>())
}
