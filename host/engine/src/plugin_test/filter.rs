//! A filter's case: texts that it must accept and texts that it must reject.

use std::collections::VecDeque;

use bulkhead_sandbox::{Constraint, Ending, Error, Filter, FilterRequest, Token, Vocabulary};
use serde::Deserialize;

use super::outcome::{Outcome, Verdict};
use super::runner::{Runner, Setup};

/// How much of a text is shown before the place where it was rejected.
const CONTEXT_BYTES: usize = 60;
const SHOWN_TOKENS: usize = 12;
const DEFAULT_MAX_TOKENS: u32 = 1 << 16;

#[derive(Default, Deserialize)]
pub(super) struct FilterCase {
    accept: Option<Vec<String>>,
    reject: Option<Vec<String>>,
    prompt: Option<String>,
    team: Option<String>,
    max_tokens: Option<u32>,
}

impl FilterCase {
    pub(super) const KEYS: &[&str] = &["prompt", "team", "max_tokens", "accept", "reject"];

    pub(super) fn has_expectation(&self) -> bool {
        self.accept.is_some() || self.reject.is_some()
    }

    /// The texts to reject are tried first, because wrongly accepting a text is the worse fault.
    pub(super) async fn run(&self, runner: &mut Runner<'_>, setup: &Setup) -> Verdict {
        // A case with no texts still shows whether its params are refused.
        self.start(runner, setup, 0).await?;
        for text in self.reject.iter().flatten() {
            let filter = self.start(runner, setup, 0).await?;
            if find_rejection(runner, filter, text.as_bytes()).await?.is_none() {
                return Ok(Some((Outcome::WronglyAccepted, format!("it allowed {}", excerpt(text)))));
            }
        }
        for text in self.accept.iter().flatten() {
            let filter = self.start(runner, setup, 0).await?;
            if let Some(rejection) = find_rejection(runner, filter, text.as_bytes()).await? {
                return Ok(Some((Outcome::WronglyRejected, rejection)));
            }
        }
        Ok(None)
    }

    pub(super) async fn start(
        &self,
        runner: &mut Runner<'_>,
        setup: &Setup,
        seed: u64,
    ) -> Result<Filter, Error> {
        let (prepared, image) = runner.load(&setup.plugin).await?;
        let tokenizer = runner.tokenizer()?;
        let prompt = tokenizer.encoder.encode(self.prompt.as_deref().unwrap_or_default().as_bytes());
        let max_tokens = self.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let request = FilterRequest {
            params_json: setup.params_json.clone(),
            prompt,
            max_tokens,
            seed,
            team: self.team.clone(),
        };
        prepared.start_filter(&image, tokenizer, request).await
    }
}

/// Feeds a filter the text and then an end token. Returns where and why the filter rejected the
/// text, or `None` if it allowed every token.
///
/// The text is split by the model's tokenizer. But where the filter forces a token that matches the
/// text, the server would append that token, so it is taken here too and the rest is tokenized again.
/// An accepted text is therefore always one that generation could produce.
async fn find_rejection(
    runner: &mut Runner<'_>,
    mut filter: Filter,
    text: &[u8],
) -> Result<Option<String>, Error> {
    let tokenizer = runner.tokenizer()?;
    let vocabulary = &tokenizer.vocabulary;
    let (mut written, mut appended) = (0, None);
    let mut planned = VecDeque::from(tokenizer.encoder.encode(text));
    loop {
        let rest = text.get(written..).unwrap_or_default();
        let position = || describe_position(&text[..text.len() - rest.len()], CONTEXT_BYTES);
        let constraint = runner.step(&mut filter, appended).await.map_err(|error| match error {
            Error::Failed { plugin, cause } => {
                Error::Failed { plugin, cause: format!("{}: {cause}", position()) }
            }
            error => error,
        })?;
        let refusal = |what: &str| {
            format!(
                "{} it did not allow {what}, only {}",
                position(),
                describe_allowed(&constraint, vocabulary)
            )
        };
        if rest.is_empty() {
            let Some(&end) = vocabulary.end_tokens().iter().find(|&&end| constraint.allows(end)) else {
                return Ok(Some(refusal("the end")));
            };
            let answer = filter.finish_with_verdict(&[end], Ending::EndToken).await;
            runner.log = filter.usage().log;
            return Ok(answer?.err().map(|refusal| format!("`finish` refused it: {refusal}")));
        }

        let continues_text = |&token: &u32| {
            let bytes = vocabulary.token_bytes(token);
            !bytes.is_empty() && rest.starts_with(bytes) && !vocabulary.special_tokens().contains(&token)
        };
        let token = match (planned.pop_front(), constraint.only_token().filter(continues_text)) {
            (Some(token), _) if constraint.allows(token) => token,
            (_, Some(forced)) => {
                planned = tokenizer.encoder.encode(&rest[vocabulary.token_bytes(forced).len()..]).into();
                forced
            }
            (Some(token), None) => return Ok(Some(refusal(&quoted(vocabulary.token_bytes(token))))),
            (None, None) => {
                return Ok(Some(format!("{} comes a byte that the model has no token for", position())));
            }
        };
        written += vocabulary.token_bytes(token).len();
        appended = Some(token);
    }
}

fn excerpt(text: &str) -> String {
    let head = &text[..text.floor_char_boundary(200)];
    format!("{head:?}{}", if head.len() < text.len() { "…" } else { "" })
}

/// Describes a position in a text by quoting up to `max_bytes` of what comes before it.
pub(super) fn describe_position(written: &[u8], max_bytes: usize) -> String {
    let shown = &written[written.len().saturating_sub(max_bytes)..];
    match written.len() {
        0 => "at the start".into(),
        length => format!("after {}{}", if shown.len() < length { "…" } else { "" }, quoted(shown)),
    }
}

/// Lists what a constraint allows. The shortest tokens are shown, since longer ones mostly extend them.
fn describe_allowed(constraint: &Constraint, vocabulary: &Vocabulary) -> String {
    let (ends, mut tokens): (Vec<_>, Vec<_>) = (0..vocabulary.size() as Token)
        .filter(|&token| constraint.allows(token))
        .partition(|token| vocabulary.end_tokens().contains(token));
    tokens.sort_by_key(|&token| vocabulary.token_bytes(token).len());
    let shown = tokens.iter().take(SHOWN_TOKENS).map(|&token| quoted(vocabulary.token_bytes(token)));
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
