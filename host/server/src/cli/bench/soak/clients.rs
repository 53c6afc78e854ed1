//! What the soak's clients ask for, and what each must get.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::config_file::{ConfigFile, ROUTER};
use super::models::{Model, Models};
use super::workload::{Workload, WorkloadStats};
use crate::cli::bench::api::{Api, StatusError};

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
const SAMPLERS: [&str; 3] = ["top-n-sigma", "xtc", "mirostat"];
/// For models that have no chat template.
const CHAT_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";
const HUGE_BODY_BYTES: usize = 5 << 20;
/// How often a client that pauses checks whether the soak has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The clients stop at whichever of these comes first.
#[derive(Clone, Copy)]
pub struct Goal {
    pub requests: Option<u64>,
    pub deadline: Option<Instant>,
}

pub struct Clients {
    admin: Api,
    teams: Vec<Api>,
    config: ConfigFile,
    pub models: Models,
    timeout: Duration,
    /// A round counts as one request, although that of `upload` makes several.
    requests: Cell<u64>,
    team_rounds: Cell<usize>,
    stats: RefCell<BTreeMap<Workload, WorkloadStats>>,
}

impl Clients {
    pub async fn new(
        admin: Api,
        config: ConfigFile,
        models: Models,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        upload(&admin, "rogue", ROGUE.into()).await?;
        let teams = config.team_keys.iter().map(|key| admin.with_key(key)).collect();
        let (requests, team_rounds, stats) = Default::default();
        Ok(Self { admin, teams, config, models, timeout, requests, team_rounds, stats })
    }

    /// Runs `light_clients` clients for each light workload, and one for each of the others.
    pub async fn run(&self, light_clients: usize, goal: Goal) {
        let applies =
            |workload: &Workload| *workload != Workload::Adapter || !self.models.adapters().is_empty();
        let clients =
            |workload: Workload| vec![workload; if workload.is_light() { light_clients } else { 1 }];
        join_all(
            Workload::ALL
                .into_iter()
                .filter(applies)
                .flat_map(clients)
                .map(|workload| self.repeat(workload, goal)),
        )
        .await;
    }

    /// How many requests have been started.
    pub fn requests(&self) -> u64 {
        self.requests.get()
    }

    pub fn has_reached(&self, goal: Goal) -> bool {
        goal.requests.is_some_and(|requests| self.requests() >= requests)
            || goal.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    pub fn into_stats(self) -> BTreeMap<Workload, WorkloadStats> {
        self.stats.into_inner()
    }

    /// Runs a workload at least once, and then again until the goal is reached.
    async fn repeat(&self, workload: Workload, goal: Goal) {
        loop {
            let number = self.requests.replace(self.requests() + 1);
            let started = Instant::now();
            let outcome = timeout(self.timeout, self.perform(workload, number)).await.ok();
            self.stats.borrow_mut().entry(workload).or_default().add(outcome, started.elapsed());
            let resume_at = Instant::now() + workload.pause();
            while Instant::now() < resume_at && !self.has_reached(goal) {
                sleep(POLL_INTERVAL).await;
            }
            if self.has_reached(goal) {
                return;
            }
        }
    }

    /// The request's `number` decides its team, and seeds everything else about it.
    async fn perform(&self, workload: Workload, number: u64) -> anyhow::Result<()> {
        let (api, random) =
            (&self.teams[number as usize % self.teams.len()], &mut StdRng::seed_from_u64(number));
        let models = match workload {
            Workload::Adapter => self.models.adapters(),
            Workload::Team | Workload::Chat | Workload::Stream | Workload::Sampler | Workload::Disconnect => {
                self.models.all()
            }
            _ => self.models.bases(),
        };
        let model = models.choose(random).context("there is no model")?;
        let short_tokens = model.short_tokens;
        let prompt = model.random_prompt(short_tokens / 5..short_tokens, random);
        let max_tokens = random.random_range(short_tokens / 10..short_tokens / 2);
        let mut body = json!({ "model": model.name, "prompt": prompt, "max_tokens": max_tokens });
        match workload {
            Workload::Plain | Workload::Adapter => model.check_greedy_reply(api).await?,
            Workload::Team => self.probe_prefix_cache(model, body).await?,
            Workload::Chat => {
                let messages = json!([{ "role": "user", "content": prompt }]);
                let jinja = json!({ "name": "jinja", "params": { "source": CHAT_TEMPLATE } });
                let template = (!model.has_chat_template).then_some(jinja);
                let chat = json!({ "model": model.name, "messages": messages, "template": template, "max_tokens": max_tokens });
                expect_finished(&api.post("v1/chat/completions", &chat).await?)?;
            }
            Workload::Stream => {
                body["stream"] = true.into();
                api.stream("v1/completions", &body).await?;
            }
            Workload::Router => {
                body["model"] = ROUTER.into();
                let reply = api.post("v1/completions", &body).await?;
                ensure!(models.iter().any(|model| reply["model"] == model.name), "no model served {reply}");
            }
            Workload::Sampler => {
                body["sampler"] = json!({ "name": SAMPLERS.choose(random) });
                expect_finished(&api.post("v1/completions", &body).await?)?;
            }
            Workload::Schema => ask_for_json(api, body, random).await?,
            Workload::LongPrompt => {
                body["prompt"] = model.random_prompt(2 * short_tokens..short_tokens * 17 / 2, random).into();
                (body["echo"], body["logprobs"]) = (random.random_bool(0.3).into(), 5.into());
                api.post("v1/completions", &body).await?;
            }
            Workload::HugeBody => {
                body["prompt"] = format!("{prompt} ").repeat(HUGE_BODY_BYTES / (prompt.len() + 1)).into();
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
                body["max_tokens"] = 16.into();
                expect_status(424, api.post("v1/completions", &body).await)?;
            }
            Workload::Upload => upgrade_and_roll_back(&self.admin, body, random).await?,
            Workload::Unload => model.unload(&self.admin).await?,
            Workload::Reload => self.config.reload(&self.admin, &self.models, random).await?,
            Workload::Disconnect => {
                (body["max_tokens"], body["stream"]) = ((5 * short_tokens).into(), true.into());
                body["filters"] = json!([{ "name": "length", "params": { "min_tokens": 5 * short_tokens } }]);
                // Every doubling from 1 ms to 8 s is as likely, so that a model of any speed is caught at each stage.
                let hang_up_after = Duration::from_secs_f64(8.0 / random.random_range(0.0..13f64).exp2());
                timeout(hang_up_after, api.stream("v1/completions", &body)).await.ok().transpose()?;
            }
        }
        Ok(())
    }

    /// The teams take turns to send the same text. Each uses a salt once, and all use the same salts, so a
    /// cached token can only have come from another team or another salt.
    async fn probe_prefix_cache(&self, model: &Model, mut body: Value) -> anyhow::Result<()> {
        let round = self.team_rounds.replace(self.team_rounds.get() + 1);
        let (api, salt) = (&self.teams[round % self.teams.len()], round / self.teams.len());
        (body["prompt"], body["cache_salt"]) = (model.story().into(), salt.to_string().into());
        let reply = api.post("v1/completions", &body).await?;
        let cached_tokens = &reply["usage"]["prompt_tokens_details"]["cached_tokens"];
        ensure!(*cached_tokens == 0, "{cached_tokens} tokens came from the cache of another team or salt");
        Ok(())
    }
}

/// Takes a plugin through its life, with a refused upload and a refused config on the way.
async fn upgrade_and_roll_back(admin: &Api, mut body: Value, random: &mut StdRng) -> anyhow::Result<()> {
    expect_status(422, upload(admin, "guest", ROGUE[..ROGUE.len() / 2].into()).await)?;
    let old = upload(admin, "guest", ROGUE.into()).await?["digest"].take();
    let new = upload(admin, "guest", new_version(random)).await?["digest"].take();
    // The filter leaks 4 MiB a step, so eight steps stay within an instance's limit.
    body["filters"] = json!([{ "name": "guest", "params": { "do": "leak" } }]);
    body["max_tokens"] = 8.into();
    let expect_version = async |digest: &Value| {
        let used = admin.post("v1/completions", &body).await?["plugins"][0]["digest"].take();
        ensure!(used == *digest, "the plugin ran as {used}, but its current version is {digest}");
        Ok(())
    };
    expect_version(&new).await?;
    let bad_config = admin.request(Method::PUT, "plugins/guest/config").json(&json!({ "do": "panic" }));
    expect_status(422, admin.call(bad_config).await)?;
    admin.call(admin.request(Method::POST, "plugins/guest/rollback")).await?;
    expect_version(&old).await?;
    if random.random() {
        admin.call(admin.request(Method::DELETE, "plugins/guest")).await?;
    }
    Ok(())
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

fn expect_finished(reply: &Value) -> anyhow::Result<()> {
    ensure!(reply["choices"][0]["finish_reason"].is_string(), "the reply is unfinished: {reply}");
    Ok(())
}

fn expect_status(status: u16, outcome: anyhow::Result<Value>) -> anyhow::Result<()> {
    match outcome {
        Ok(_) => bail!("a request that must get {status} succeeded"),
        Err(error) if StatusError::status_of(&error).is_some_and(|got| got == status) => Ok(()),
        Err(error) => Err(error.context(format!("a request must get {status}"))),
    }
}
