//! Short ways to build, start and call plugins.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use bulkhead_sandbox::*;
use serde_json::Value;

use crate::common::cache_dir;
use crate::model::{MODEL, filter_request};

/// Shared, so that tests which need the same snapshot wait for one job.
pub static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| Sandbox::new(config()).unwrap());

pub fn config() -> Config {
    Config { cache_dir: cache_dir(), limits: Limits::default() }
}

pub async fn open(sandbox: &Sandbox, file: &Path) -> Result<Plugin, Error> {
    sandbox.open("upload", file).await
}

pub fn builtin(name: &str) -> Plugin {
    SANDBOX.builtin(name).unwrap().clone()
}

fn init(plugin: &Plugin) -> Init {
    match plugin.kind() {
        Kind::Filter => Init::Filter(MODEL.tokenizer.clone()),
        Kind::Template => Init::Template(MODEL.template_model.clone()),
        Kind::Router => Init::Router,
        Kind::Sampler => Init::Sampler(MODEL.tokenizer.clone()),
        Kind::Parser => Init::Parser(Arc::new(ParserModel {
            special_tokens: MODEL.template_model.special_tokens.clone(),
            response_template_json: None,
        })),
    }
}

pub async fn load(sandbox: &Sandbox, plugin: &Plugin) -> Result<(Prepared, Image), Error> {
    let prepared = sandbox.prepare(plugin, init(plugin)).await?;
    prepared.map().map(|image| (prepared, image))
}

pub async fn start(sandbox: &Sandbox, plugin: &Plugin, params: Value) -> Result<Filter, Error> {
    let (prepared, image) = load(sandbox, plugin).await?;
    prepared.start_filter(&image, MODEL.tokenizer.clone(), filter_request(&params)).await
}

pub fn parser_request(params: &Value) -> ParserRequest {
    ParserRequest { params_json: params.to_string(), ..ParserRequest::default() }
}

pub async fn start_parser(sandbox: &Sandbox, plugin: &Plugin, params: Value) -> Result<Parser, Error> {
    let (prepared, image) = load(sandbox, plugin).await?;
    prepared.start_parser(&image, parser_request(&params)).await
}

pub async fn start_sampler(sandbox: &Sandbox, plugin: &Plugin, params: Value) -> Result<Sampler, Error> {
    let (prepared, image) = load(sandbox, plugin).await?;
    let FilterRequest { params_json, prompt, max_tokens, seed, .. } = filter_request(&params);
    let request = SamplerRequest { params_json, prompt, max_tokens, seed, temperature: 1.0 };
    prepared.start_sampler(&image, MODEL.tokenizer.clone(), request).await
}

pub async fn render(
    sandbox: &Sandbox,
    plugin: &Plugin,
    params: Value,
    contents: &[&str],
) -> Result<Prompt, Error> {
    let (prepared, image) = load(sandbox, plugin).await?;
    Ok(prompt_of(prepared.render(&image, template_request(&params, contents)).await?.0))
}

pub fn prompt_of(rendering: Rendering) -> Prompt {
    match rendering {
        Rendering::Prompt(prompt) => prompt,
        rewritten => panic!("{rewritten:?}"),
    }
}

pub fn template_request(params: &Value, contents: &[&str]) -> TemplateRequest {
    TemplateRequest {
        params_json: params.to_string(),
        messages: contents.iter().map(|content| Message::new("user", *content)).collect(),
        tools_json: None,
        add_generation_prompt: true,
        unix_time: 0,
    }
}

/// Offers the models `a`, `b` and `c`.
pub async fn route(
    sandbox: &Sandbox,
    plugin: &Plugin,
    params: Value,
    user: Option<String>,
    random: u64,
) -> Result<Decision, Error> {
    let request = RouterRequest {
        params_json: params.to_string(),
        messages: Vec::new(),
        tools_json: None,
        prompt_tokens_estimate: 1,
        max_tokens: None,
        user,
        metadata: Vec::new(),
        random,
        team: None,
    };
    let model = |name: &str| RouterModel {
        name: name.into(),
        labels: Vec::new(),
        residency: Residency::Loaded,
        context_tokens: 100,
        running: 0,
        waiting: 0,
        would_evict: Vec::new(),
    };
    let (prepared, image) = load(sandbox, plugin).await?;
    Ok(prepared.route(&image, request, ["a", "b", "c"].map(model).into()).await?.0)
}

/// Asserts an error of this variant whose message has all these parts.
#[macro_export]
macro_rules! assert_error {
    ($result:expr, $variant:ident $(, $part:expr)*) => {
        match $result {
            Err(error @ bulkhead_sandbox::Error::$variant { .. }) => {
                $(assert!(error.to_string().contains($part), "{:?} is not in: {error}", $part);)*
                assert!(error.to_string().len() < 4096);
            }
            Err(error) => panic!("expected {} with {:?}, got {error:?}", stringify!($variant), [$($part),*]),
            Ok(_) => panic!("expected {} with {:?}, got success", stringify!($variant), [$($part),*]),
        }
    };
}
