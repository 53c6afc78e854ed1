//! Runs a plugin against a file of cases, as `bulkhead plugin test` does.
//!
//! Each line of the file is a JSON object. `docs/plugins.md` gives its fields for each kind.

mod bench;
mod filter;
mod router;
mod template;
mod walk;

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::bench::Bench;
pub use self::walk::{DeadEnd, Findings, Walks};
use crate::{Error, Init, Kind, Message, Plugin, Sandbox};

/// A plugin, and the model to try it with.
#[derive(Clone)]
pub struct Subject {
    /// The plugin under test.
    pub plugin: Plugin,
    /// What it is told of the model.
    pub init: Init,
    /// Taken if it is a filter.
    pub walks: Walks,
}

/// How one case went.
#[derive(Clone, Debug, Serialize)]
pub struct CaseResult {
    /// The case's `id`, or else its line.
    pub id: String,
    /// The verdict.
    pub outcome: Outcome,
    /// What went wrong, unless it passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// What the case's last instance logged.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
}

/// The verdict on a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// It did as the case expects.
    Pass,
    /// It called the case's params invalid.
    Refused,
    /// It let through what the case says to reject.
    WronglyAccepted,
    /// It rejected what the case says to let through.
    WronglyRejected,
    /// It trapped, passed a limit, or gave the wrong prompt or model.
    Failed,
}

/// How a whole file went.
#[derive(Clone, Debug)]
pub struct Summary {
    /// Every outcome, with the number of cases that had it.
    pub counts: Vec<(Outcome, usize)>,
    /// How many calls of `step`, `render` or `route` were measured.
    pub steps: usize,
    /// The median CPU time of those calls.
    pub step_p50: Duration,
    /// Their 99th percentile.
    pub step_p99: Duration,
    /// The largest that an instance grew, with its snapshot.
    pub peak_bytes: u64,
    /// What a filter's random walks found.
    pub walks: Findings,
}

/// Runs every case in order, then walks with the params of those that a filter could follow.
/// With no cases, checks that `init` succeeds and walks with no params.
///
/// A malformed line is an error before any case runs.
pub async fn run(
    sandbox: &Sandbox,
    subject: &Subject,
    cases: &str,
    on_case: &mut (dyn FnMut(&CaseResult) + Send),
) -> Result<Summary, Error> {
    let lines =
        cases.trim_start_matches('\u{feff}').lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let cases: Vec<_> =
        lines.map(|(line, number)| Case::parse(subject, line, number)).collect::<Result<_, _>>()?;
    let mut bench = Bench::new(sandbox, subject);
    let mut walkable = Vec::new();
    if cases.is_empty() {
        bench.load(&subject.plugin).await?;
        walkable.extend((subject.plugin.kind() == Kind::Filter).then(|| Case {
            id: "no params".into(),
            plugin: subject.plugin.clone(),
            params_json: "{}".into(),
            body: Body::Filter(filter::Case::default()),
        }));
    }

    let mut counts = Outcome::ALL.map(|outcome| (outcome, 0));
    for case in cases {
        let verdict = match &case.body {
            Body::Filter(body) => body.run(&mut bench, &case).await,
            Body::Template(body) => body.run(&mut bench, &case).await,
            Body::Router(body) => body.run(&mut bench, &case).await,
        };
        let (outcome, detail) = match verdict {
            Ok(None) => (Outcome::Pass, None),
            Ok(Some((outcome, detail))) => (outcome, Some(detail)),
            Err(error @ Error::Invalid(_)) => (Outcome::Refused, Some(error.to_string())),
            Err(error @ Error::Failed { .. }) => (Outcome::Failed, Some(error.to_string())),
            Err(error) => return Err(error),
        };
        counts[outcome as usize].1 += 1;
        on_case(&CaseResult { id: case.id.clone(), outcome, detail, log: std::mem::take(&mut bench.log) });
        if !matches!(outcome, Outcome::Refused | Outcome::Failed) {
            walkable.push(case);
        }
    }
    let walks = walk::run(&mut bench, &walkable).await?;

    let Bench { step_times: mut times, peak_bytes, .. } = bench;
    times.sort();
    let percentile = |percent: usize| times.get(times.len() * percent / 100).copied().unwrap_or_default();
    Ok(Summary {
        counts: counts.into(),
        steps: times.len(),
        step_p50: percentile(50),
        step_p99: percentile(99),
        peak_bytes,
        walks,
    })
}

/// `None` for a pass, or else the outcome and its detail.
type Verdict = Result<Option<(Outcome, String)>, Error>;

struct Case {
    id: String,
    /// With the case's config.
    plugin: Plugin,
    params_json: String,
    body: Body,
}

enum Body {
    Filter(filter::Case),
    Template(template::Case),
    Router(router::Case),
}

impl Case {
    fn parse(subject: &Subject, line: &str, number: usize) -> Result<Case, Error> {
        #[derive(Deserialize)]
        struct Common {
            id: Option<Value>,
            params: Option<Box<serde_json::value::RawValue>>,
            config: Option<Value>,
        }
        fn read<T: DeserializeOwned>(line: &str, number: usize) -> Result<T, Error> {
            serde_json::from_str(line).map_err(|error| {
                let cause = error.to_string().replace("at line 1 column", "at column");
                Error::Invalid(format!("line {number} of the cases: {cause}; write one JSON object a line"))
            })
        }

        let Common { id, params, config } = read(line, number)?;
        let (is_complete, body, expectation) = match subject.plugin.kind() {
            Kind::Filter => {
                let body: filter::Case = read(line, number)?;
                // A misspelled list would leave a case that cannot fail.
                let keys: serde_json::Map<String, Value> = read(line, number)?;
                if let Some(key) = keys.keys().find(|key| !filter::Case::KEYS.contains(&key.as_str())) {
                    let known = filter::Case::KEYS.join("`, `");
                    return Err(Error::Invalid(format!(
                        "line {number} of the cases: {key:?} is none of `{known}`"
                    )));
                }
                (body.is_complete(), Body::Filter(body), "`accept` or `reject`")
            }
            Kind::Template => {
                let body: template::Case = read(line, number)?;
                (body.is_complete(), Body::Template(body), "either `prompt` or `error`")
            }
            Kind::Router => {
                let body: router::Case = read(line, number)?;
                (body.is_complete(), Body::Router(body), "either `serve` or `reject`")
            }
        };
        if !is_complete {
            return Err(Error::Invalid(format!(
                "line {number} of the cases: say what to expect with {expectation}"
            )));
        }
        Ok(Case {
            id: match id {
                Some(Value::String(id)) => id,
                Some(id) => id.to_string(),
                None => format!("line {number}"),
            },
            plugin: config.map_or(Ok(subject.plugin.clone()), |config| {
                subject.plugin.with_config(&config.to_string())
            })?,
            params_json: params.map_or("{}".into(), |params| params.get().to_owned()),
            body,
        })
    }
}

/// A message in OpenAI's shape.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Turn(Message);

impl TryFrom<Value> for Turn {
    type Error = String;

    fn try_from(message: Value) -> Result<Turn, String> {
        Message::from_openai(&message).map(Turn)
    }
}

impl Outcome {
    /// In order of declaration.
    const ALL: [Outcome; 5] = [
        Outcome::Pass,
        Outcome::Refused,
        Outcome::WronglyAccepted,
        Outcome::WronglyRejected,
        Outcome::Failed,
    ];
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
