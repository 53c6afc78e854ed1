//! `bulkhead bench swap`: a server that holds one model at a time is asked for two in turn.

use std::time::Instant;

use anyhow::{Context, ensure};
use bulkhead_engine::{Engine, ModelOptions};
use reqwest::Url;
use serde_json::json;
use tokio::net::TcpListener;

use super::api::Api;
use super::figures::{percentile, print_figures};
use crate::cli::remote::parse_url;
use crate::cli::settings::local::LocalSettings;
use crate::http::access::Access;
use crate::http::app::{App, Limits};
use crate::http::listen;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    local: LocalSettings,
    /// The model that is loaded when --model is asked for
    #[arg(long, value_name = "SOURCE", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    other: String,
    /// Also measure this OpenAI-compatible server, which must hold one model at a time
    #[arg(long, value_name = "URL", value_parser = parse_url, requires_all = ["peer_model", "peer_other"])]
    peer: Option<Url>,
    /// The peer's name for --model
    #[arg(long, value_name = "NAME", requires = "peer")]
    peer_model: Option<String>,
    /// The peer's name for --other
    #[arg(long, value_name = "NAME", requires = "peer")]
    peer_other: Option<String>,
    /// How many swaps to take the median of, after a first swap that fills the page cache
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Target {
    api: Api,
    model: String,
    other: String,
    seconds: Vec<f64>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut config = args.local.engine_config()?;
    config.data_dir = None;
    config.max_loaded_models = Some(1);
    config.models[0].0 = "model".into();
    config.models.push(("other".into(), ModelOptions::new(args.other)));
    let engine = Engine::new(config.clone())?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let api = Api::new(format!("http://{}", listener.local_addr()?).parse()?, None)?;
    let app = App::new(engine.clone(), config, Limits::default(), Access::new(Vec::new(), Vec::new(), true));
    tokio::spawn(listen::serve(listener, app, std::future::pending()));

    let mut targets = vec![Target { api, model: "model".into(), other: "other".into(), seconds: Vec::new() }];
    if let (Some(url), Some(model), Some(other)) = (args.peer, args.peer_model, args.peer_other) {
        targets.push(Target { api: Api::new(url, None)?, model, other, seconds: Vec::new() });
    }
    for _ in 0..=args.rounds {
        for target in &mut targets {
            generate_one_token(&target.api, &target.other).await?;
            let started = Instant::now();
            generate_one_token(&target.api, &target.model).await?;
            target.seconds.push(started.elapsed().as_secs_f64());
        }
    }
    ensure!(
        engine.model("model")?.loads > args.rounds.into(),
        "--model and --other are the same weights, so nothing swapped"
    );

    let medians: Vec<_> =
        targets.iter_mut().filter_map(|target| percentile(&mut target.seconds[1..], 50)).collect();
    let mut figures = vec![("swap_seconds", medians[0])];
    figures.extend(
        medians.get(1).into_iter().flat_map(|&peer| [("peer_seconds", peer), ("ratio", medians[0] / peer)]),
    );
    Ok(print_figures(&figures, 3, args.json)?)
}

async fn generate_one_token(api: &Api, model: &str) -> anyhow::Result<()> {
    let request =
        json!({ "model": model, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0 });
    api.post("v1/completions", &request).await.with_context(|| format!("cannot ask {model:?}"))?;
    Ok(())
}
