//! A filter's case: texts that it must accept and texts that it must reject.

use std::collections::VecDeque;

use serde::Deserialize;

use super::{Bench, Outcome, Verdict};
use crate::{Ending, Error, Filter, FilterRequest};

#[derive(Deserialize)]
pub(super) struct Case {
    accept: Option<Vec<String>>,
    reject: Option<Vec<String>>,
    prompt: Option<String>,
}

impl Case {
    pub(super) fn is_complete(&self) -> bool {
        self.accept.is_some() || self.reject.is_some()
    }

    /// Rejections go first, because a wrong acceptance is the worse fault.
    pub(super) async fn run(&self, bench: &mut Bench<'_>, case: &super::Case) -> Verdict {
        let (prepared, image) = bench.load(&case.plugin).await?;
        let tokenizer = &bench.subject.tokenizer;
        let prompt = tokenizer.encoder.encode(self.prompt.as_deref().unwrap_or_default().as_bytes());
        let request =
            FilterRequest { params_json: case.params_json.clone(), prompt, max_tokens: u32::MAX, seed: 0 };
        let start = || prepared.start_filter(&image, tokenizer.clone(), request.clone());

        // A case with no texts still shows whether its params are refused.
        start().await?;
        for text in self.reject.iter().flatten() {
            if objection(bench, start().await?, text.as_bytes()).await?.is_none() {
                return Ok(Some((Outcome::WronglyAccepted, format!("it allowed {}", excerpt(text)))));
            }
        }
        for text in self.accept.iter().flatten() {
            if let Some(objection) = objection(bench, start().await?, text.as_bytes()).await? {
                return Ok(Some((Outcome::WronglyRejected, objection)));
            }
        }
        Ok(None)
    }
}

/// Feeds a filter the text and then an end token. Gives `None` if it allows them all.
///
/// The text is cut as the model's tokenizer cuts it. But where the filter allows just one token,
/// and that spells what comes next, the server would append it, so it is taken here too and the
/// rest is cut anew. An accepted text is therefore always one that generation could produce.
async fn objection(bench: &mut Bench<'_>, mut filter: Filter, text: &[u8]) -> Result<Option<String>, Error> {
    let tokenizer = &bench.subject.tokenizer;
    let vocabulary = &tokenizer.vocabulary;
    let (mut written, mut appended) = (0, None);
    let mut planned = VecDeque::from(tokenizer.encoder.encode(text));
    loop {
        let cpu_before = filter.usage().cpu;
        let constraint = filter.step(appended.as_slice()).await?;
        bench.record(&filter.usage(), cpu_before);

        let rest = text.get(written..).unwrap_or_default();
        let after = || {
            let before = String::from_utf8_lossy(&text[..text.len() - rest.len()]);
            format!("after {:?}", &before[before.ceil_char_boundary(before.len().saturating_sub(60))..])
        };
        if rest.is_empty() {
            let Some(&end) = vocabulary.end.iter().find(|&&end| constraint.allows(end)) else {
                return Ok(Some(format!("{} it did not allow the end", after())));
            };
            return match filter.finish(&[end], Ending::EndToken).await {
                Err(Error::Invalid(cause) | Error::Failed { cause, .. }) => {
                    Ok(Some(format!("`finish` failed: {cause}")))
                }
                outcome => outcome.map(|()| None),
            };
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
            (Some(token), None) => {
                let spelling = String::from_utf8_lossy(vocabulary.spelling(token));
                return Ok(Some(format!("{} it did not allow {spelling:?}", after())));
            }
            (None, None) => {
                return Ok(Some(format!("{} comes a byte that the model has no token for", after())));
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
