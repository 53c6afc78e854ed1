//! Short ways to build, start and call plugins.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use bulkhead_sandbox::harness::{self, CaseResult, Subject, Summary, Walks};
use bulkhead_sandbox::*;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::model::{MODEL, config, filter_request};

/// Shared, so that tests which need the same snapshot wait for one job.
pub static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| Sandbox::new(config()).unwrap());

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub const EXAMPLES: [&str; 6] = ["by-price", "digits", "few-shot", "select", "verbatim", "watermark"];

/// An example or a rogue plugin, built from source.
pub fn built(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wasm");
        let mut cargo = Command::new(repository().join("scripts/wasm-cargo"));
        cargo
            .current_dir(repository().join("plugins"))
            .args(["build", "--quiet", "--release", "--target-dir"])
            .arg(&target);
        let names = EXAMPLES.iter().chain(&["rogue-filter", "rogue-template", "rogue-router"]);
        cargo.args(names.map(|name| format!("--package={name}")));
        assert!(cargo.status().unwrap().success(), "the test plugins do not build");
        target.join("wasm32-unknown-unknown/release")
    });
    FOLDER.join(name.replace('-', "_")).with_extension("wasm")
}

pub fn builtin_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("builtins/{name}.wasm"))
}

pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

pub fn builtin(name: &str) -> Plugin {
    SANDBOX.resolve(name).unwrap()
}

fn init(plugin: &Plugin) -> Init {
    match plugin.kind() {
        Kind::Filter => Init::Filter(MODEL.tokenizer.clone()),
        Kind::Template => Init::Template(MODEL.template_model.clone()),
        Kind::Router => Init::Router,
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

pub async fn render(
    sandbox: &Sandbox,
    plugin: &Plugin,
    params: Value,
    contents: &[&str],
) -> Result<Prompt, Error> {
    let request = TemplateRequest {
        params_json: params.to_string(),
        messages: contents.iter().map(|content| Message::new("user", *content)).collect(),
        tools_json: None,
        add_generation_prompt: true,
        unix_time: 0,
    };
    let (prepared, image) = load(sandbox, plugin).await?;
    Ok(prepared.render(&image, request).await?.0)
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

pub fn subject(plugin: Plugin) -> Subject {
    Subject { init: init(&plugin), plugin, walks: Walks::default() }
}

pub async fn run_cases(subject: &Subject, cases: &str) -> Result<(Vec<CaseResult>, Summary), Error> {
    let mut results = Vec::new();
    let summary = harness::run(&SANDBOX, subject, cases, &mut |result| results.push(result.clone())).await?;
    Ok((results, summary))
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
