//! What the soak's clients ask for, and what each must get.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::workload::{Workload, WorkloadStats};
use crate::cli::bench::api::{Api, StatusError};
use crate::cli::bench::prompt;

/// A filter that misbehaves on request. `scripts/build-plugins` builds it from `tests/plugins/rogue-filter`.
const ROGUE: &[u8] = include_bytes!("rogue-filter.wasm");
const MISBEHAVIOURS: [&str; 10] = [
    "loop",
    "hog",
    "recurse",
    "panic",
    "log-flood",
    "host-calls",
    "oversized",
    "out-of-range",
    "nan-bias",
    "empty",
];
/// A prompt of this length and its reply fit the shortest context of the default models.
const LONG_PROMPT_TOKENS: usize = 900;
const HUGE_BODY_BYTES: usize = 5 << 20;

pub struct Clients {
    api: Api,
    models: Vec<String>,
    chat_models: Vec<String>,
    /// Each model's greedy reply on an idle server, if the back end promises the same reply under any load.
    greedy_replies: BTreeMap<String, Value>,
    timeout: Duration,
    stats: RefCell<BTreeMap<Workload, WorkloadStats>>,
}

impl Clients {
    /// Tries each model alone, so that a model that cannot work at all is not mistaken for a fault under
    /// load.
    pub async fn prepare(api: Api, models: Vec<String>, timeout: Duration) -> anyhow::Result<Self> {
        let is_exact =
            api.get("status").await?["backend"].as_str().is_some_and(|name| name.starts_with("cpu"));
        let (mut chat_models, mut greedy_replies) = (Vec::new(), BTreeMap::new());
        for model in &models {
            let reply = greedy(&api, model).await.with_context(|| format!("{model} does not work alone"))?;
            greedy_replies.extend(is_exact.then(|| (model.clone(), reply)));
            if api.post("apply-template", &chat(model, "Hi")).await.is_ok() {
                chat_models.push(model.clone());
            }
        }
        ensure!(!chat_models.is_empty(), "no --model can render a chat");
        upload(&api, "rogue", ROGUE.into()).await?;
        Ok(Self { api, models, chat_models, greedy_replies, timeout, stats: RefCell::default() })
    }

    /// Runs a workload at least once, and then again until `end`.
    pub async fn repeat(&self, workload: Workload, end: Instant) {
        let mut random = StdRng::seed_from_u64(workload as u64);
        loop {
            let started = Instant::now();
            let outcome = timeout(self.timeout, self.perform(workload, &mut random)).await.ok();
            self.stats.borrow_mut().entry(workload).or_default().add(outcome, started.elapsed());
            sleep_until(end.min(Instant::now() + workload.pause())).await;
            if Instant::now() >= end {
                return;
            }
        }
    }

    pub fn into_stats(self) -> BTreeMap<Workload, WorkloadStats> {
        self.stats.into_inner()
    }

    async fn perform(&self, workload: Workload, random: &mut StdRng) -> anyhow::Result<()> {
        let api = &self.api;
        let models = if workload == Workload::Chat { &self.chat_models } else { &self.models };
        let model = models.choose(random).context("there is no model")?;
        let prompt_tokens = random.random_range(20..100);
        let prompt = prompt::fresh(random, prompt_tokens);
        let mut body = json!({ "model": model, "prompt": prompt, "max_tokens": random.random_range(8..48) });
        match workload {
            Workload::Plain => {
                let reply = greedy(api, model).await?;
                let alone = self.greedy_replies.get(model).unwrap_or(&reply);
                ensure!(reply == *alone, "{model} replied {reply}, but alone {alone}");
            }
            Workload::Chat => {
                let reply = api.post("v1/chat/completions", &chat(model, &prompt)).await?;
                ensure!(reply["choices"][0]["finish_reason"].is_string(), "the reply is unfinished: {reply}");
            }
            Workload::Stream => {
                body["stream"] = true.into();
                api.stream("v1/completions", &body).await?;
            }
            Workload::Schema => ask_for_json(api, body, random).await?,
            Workload::LongPrompt => {
                let prompt_tokens = random.random_range(200..LONG_PROMPT_TOKENS);
                body["prompt"] = prompt::fresh(random, prompt_tokens).into();
                (body["echo"], body["logprobs"]) = (random.random_bool(0.3).into(), 5.into());
                api.post("v1/completions", &body).await?;
            }
            Workload::HugeBody => {
                body["prompt"] = prompt.repeat(HUGE_BODY_BYTES / prompt.len()).into();
                if random.random() {
                    expect_status(400, api.post("v1/completions", &body).await)?;
                } else {
                    body["truncate"] = 64.into();
                    api.post("v1/completions", &body).await?;
                }
            }
            Workload::RoguePlugin => {
                let params =
                    json!({ "do": MISBEHAVIOURS.choose(random), "after": random.random_range(0..4) });
                // The reply must last until the filter misbehaves.
                let length = json!({ "name": "length", "params": { "min_tokens": 8 } });
                body["filters"] = json!([{ "name": "rogue", "params": params }, length]);
                expect_status(424, api.post("v1/completions", &body).await)?;
            }
            Workload::Upload => {
                expect_status(422, upload(api, "guest", ROGUE[..ROGUE.len() / 2].into()).await)?;
                upload(api, "guest", new_version(random)).await?;
                // The filter leaks 4 MiB a step, so eight steps stay within an instance's limit.
                body["filters"] = json!([{ "name": "guest", "params": { "do": "leak" } }]);
                body["max_tokens"] = 8.into();
                api.post("v1/completions", &body).await?;
                if random.random() {
                    api.call(api.request(Method::DELETE, "plugins/guest")).await?;
                }
            }
            Workload::Unload => _ = api.post("models/unload", &json!({ "model": model })).await?,
            Workload::Disconnect => {
                (body["max_tokens"], body["stream"]) = (500.into(), true.into());
                body["filters"] = json!([{ "name": "length", "params": { "min_tokens": 500 } }]);
                let hang_up_after = Duration::from_millis(random.random_range(1..8000));
                timeout(hang_up_after, api.stream("v1/completions", &body)).await.ok().transpose()?;
            }
        }
        Ok(())
    }
}

async fn greedy(api: &Api, model: &str) -> anyhow::Result<Value> {
    let inputs = "A lighthouse keeper has to climb the stairs every evening, trim the wick, wind the clockwork \
                  that turns the lens, and write the weather in a book. On the first night of the storm, she";
    let body = json!({ "model": model, "inputs": inputs, "parameters": { "max_new_tokens": 16 } });
    Ok(api.post("generate", &body).await?["generated_text"].take())
}

fn chat(model: &str, content: &str) -> Value {
    json!({ "model": model, "messages": [{ "role": "user", "content": content }], "max_tokens": 32 })
}

/// No two schemas are the same, so that a cache of them would grow.
async fn ask_for_json(api: &Api, mut body: Value, random: &mut StdRng) -> anyhow::Result<()> {
    let (key, least) = (format!("key{}", random.random::<u32>()), random.random_range(0..1000));
    let properties = json!({ &key: { "type": "integer", "minimum": least, "maximum": least + 9 } });
    let schema = json!({ "type": "object", "properties": properties, "required": [&key], "additionalProperties": false });
    body["response_format"] = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    // This is enough for all the whitespace that the model may add.
    body["max_tokens"] = 200.into();
    let text = api.post("v1/completions", &body).await?["choices"][0]["text"].take();
    let reply: Value = serde_json::from_str(text.as_str().unwrap_or_default()).unwrap_or_default();
    let fits = (least..=least + 9).any(|number| reply == json!({ &key: number }));
    ensure!(fits, "{text} does not fit {schema}");
    Ok(())
}

async fn upload(api: &Api, name: &str, wasm: Vec<u8>) -> anyhow::Result<Value> {
    api.call(api.request(Method::PUT, &format!("plugins/{name}")).body(wasm)).await
}

/// The rogue filter with a custom section added, which gives it a digest that was never compiled.
fn new_version(random: &mut StdRng) -> Vec<u8> {
    let (section_id, section_bytes, name_bytes) = (0, 10, 1);
    [ROGUE, &[section_id, section_bytes, name_bytes, b'v'], &random.random::<[u8; 8]>()].concat()
}

fn expect_status(status: u16, outcome: anyhow::Result<Value>) -> anyhow::Result<()> {
    match outcome {
        Ok(_) => bail!("a request that must get {status} succeeded"),
        Err(error) if StatusError::status_of(&error).is_some_and(|got| got == status) => Ok(()),
        Err(error) => Err(error.context(format!("a request must get {status}"))),
    }
}
