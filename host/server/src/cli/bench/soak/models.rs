//! The models and adapters that the soak asks for, and what it learns of each on an idle server.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bulkhead_engine::unstable;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::cli::bench::api::Api;
use crate::cli::bench::prompt;

const ADAPTERS_PER_MODEL: usize = 3;
const ADAPTER_RANK: usize = 8;
/// Requests are sized to a model's context, but a longer one than this does not make them longer.
const MAX_CONTEXT_TOKENS: u64 = 1024;
/// A short prompt must be longer than a KV page, or the prefix cache would have no part in the soak.
const MIN_CONTEXT_TOKENS: u64 = 400;
const STORY: &str = "A lighthouse keeper has to climb the stairs every evening, trim the wick, wind the clockwork \
                     that turns the lens, and write the weather in a book. On the first night of the storm, she";

/// The bases, and after them their adapters.
pub struct Models {
    all: Vec<Model>,
    base_count: usize,
    /// Whether the back end promises the same reply under any load.
    is_exact: bool,
}

#[derive(Clone)]
pub struct Model {
    pub name: String,
    pub source: String,
    pub adapter: Option<PathBuf>,
    pub has_chat_template: bool,
    /// The length of the longest short prompt, which is a tenth of the context.
    pub short_tokens: usize,
    tokens_per_word: f64,
    /// What the idle server replied, if it must always reply so.
    greedy_reply: Option<Value>,
}

impl Models {
    /// Tries each name and source alone, so that a model that cannot work at all is not mistaken for a fault
    /// under load.
    pub async fn try_alone(
        admin: &Api,
        bases: impl Iterator<Item = (&String, &String)>,
    ) -> anyhow::Result<Self> {
        let is_exact =
            admin.get("status").await?["backend"].as_str().is_some_and(|name| name.starts_with("cpu"));
        let mut all = Vec::new();
        for (name, source) in bases {
            let model = Model::try_alone(admin, name, source, is_exact).await;
            all.push(model.with_context(|| format!("{name} does not work alone"))?);
        }
        Ok(Self { base_count: all.len(), all, is_exact })
    }

    /// Writes adapters with random weights into `folder`, for each base that takes adapters.
    pub async fn write_adapters(&mut self, folder: &Path) -> anyhow::Result<()> {
        for base in self.bases().to_vec() {
            for number in 1..=ADAPTERS_PER_MODEL {
                let name = format!("{}-adapter-{number}", base.name);
                let (source, path, seed) = (base.source.clone(), folder.join(&name), self.all.len() as u64);
                let adapter = Some(path.clone());
                let write = move || unstable::write_adapter(&source, &path, ADAPTER_RANK, seed);
                if let Err(error) = tokio::task::spawn_blocking(write).await? {
                    eprintln!("{} is soaked without adapters: {error}", base.name);
                    break;
                }
                self.all.push(Model { name, adapter, ..base.clone() });
            }
        }
        Ok(())
    }

    /// Tries each adapter alone, once the server knows them.
    pub async fn try_adapters(&mut self, admin: &Api) -> anyhow::Result<()> {
        for model in &mut self.all[self.base_count..] {
            let reply =
                model.greedy(admin).await.with_context(|| format!("{} does not work alone", model.name))?;
            // Until now an adapter has had its base's reply.
            ensure!(model.greedy_reply.as_ref() != Some(&reply), "{} replies as its base does", model.name);
            model.greedy_reply = self.is_exact.then_some(reply);
        }
        Ok(())
    }

    pub fn all(&self) -> &[Model] {
        &self.all
    }

    pub fn bases(&self) -> &[Model] {
        &self.all[..self.base_count]
    }

    pub fn adapters(&self) -> &[Model] {
        &self.all[self.base_count..]
    }
}

impl Model {
    async fn try_alone(admin: &Api, name: &str, source: &str, is_exact: bool) -> anyhow::Result<Self> {
        const SAMPLE_WORDS: usize = 64;
        admin.post("models/load", &json!({ "model": name })).await?;
        let sample = prompt::words(&mut StdRng::seed_from_u64(0), SAMPLE_WORDS);
        let tokenized = admin.post("tokenize", &json!({ "model": name, "prompt": sample })).await?;
        let count = |key: &str| tokenized[key].as_u64().with_context(|| format!("/tokenize gave no {key}"));
        let context_tokens = count("max_model_len")?.min(MAX_CONTEXT_TOKENS);
        ensure!(context_tokens >= MIN_CONTEXT_TOKENS, "its context is under {MIN_CONTEXT_TOKENS} tokens");
        let mut model = Self {
            name: name.into(),
            source: source.into(),
            adapter: None,
            has_chat_template: admin.get(&format!("models/{name}")).await?["has_chat_template"] == true,
            short_tokens: context_tokens as usize / 10,
            tokens_per_word: count("count")? as f64 / SAMPLE_WORDS as f64,
            greedy_reply: None,
        };
        model.greedy_reply = is_exact.then_some(model.greedy(admin).await?);
        Ok(model)
    }

    /// Random words, of a random length in about that range of tokens.
    pub fn random_prompt(&self, tokens: Range<usize>, random: &mut impl Rng) -> String {
        let words = self.words_in(random.random_range(tokens));
        prompt::words(random, words)
    }

    /// A short prompt that is always the same.
    pub fn story(&self) -> String {
        STORY.split(' ').take(self.words_in(self.short_tokens)).collect::<Vec<_>>().join(" ")
    }

    pub async fn check_greedy_reply(&self, api: &Api) -> anyhow::Result<()> {
        let reply = self.greedy(api).await?;
        let alone = self.greedy_reply.as_ref().unwrap_or(&reply);
        ensure!(reply == *alone, "{} replied {reply}, but alone {alone}", self.name);
        Ok(())
    }

    pub async fn unload(&self, admin: &Api) -> anyhow::Result<()> {
        admin.post("models/unload", &json!({ "model": self.name })).await.map(drop)
    }

    /// The tokens with their log-probabilities, which tell two adapters apart even where their texts agree.
    async fn greedy(&self, api: &Api) -> anyhow::Result<Value> {
        let parameters = json!({ "max_new_tokens": self.short_tokens / 6, "details": true });
        let body = json!({ "model": self.name, "inputs": self.story(), "parameters": parameters });
        Ok(api.post("generate", &body).await?["details"]["tokens"].take())
    }

    fn words_in(&self, tokens: usize) -> usize {
        (tokens as f64 / self.tokens_per_word).ceil() as usize
    }
}
