//! `bulkhead bench serve`: a load generator for any OpenAI-compatible server.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bulkhead_engine::parse_duration;
use clap::value_parser;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{StatusCode, Url};
use serde_json::{Map, Value, json};

use super::api::{Api, StatusError, StreamStats};
use super::figures::{percentile, print_figures, progress_bar};
use super::prompt;
use crate::cli::remote::parse_url;

const WARM_UP_TOKENS: u32 = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The server, with or without /v1
    #[arg(long, env = "BULKHEAD_URL", default_value = "http://127.0.0.1:8080", value_parser = parse_url)]
    url: Url,
    /// The server's API key
    // The key is not read from the environment, since the server may be someone else's.
    #[arg(long)]
    key: Option<String>,
    /// [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Requests under way at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=4096))]
    clients: u32,
    /// Requests in all [default: four for each client]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    requests: Option<u32>,
    /// About how long each prompt is
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(20..=1_000_000))]
    prompt_tokens: u32,
    /// The limit of each reply
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u32).range(1..))]
    output_tokens: u32,
    /// Use /v1/chat/completions, not /v1/completions
    #[arg(long)]
    chat: bool,
    /// Fields to set in each request, such as '{"temperature": 0}'
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = parse_object)]
    extra_body: Map<String, Value>,
    /// How long one request may take
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    _ = rlimit::increase_nofile_limit(u64::from(args.clients) * 2);
    let figures = measure(&args).await.map_err(|error| match StatusError::status_of(&error) {
        Some(StatusCode::UNAUTHORIZED) => error.context("the server needs a key that it knows; give --key"),
        _ => error,
    })?;
    Ok(print_figures(&figures, 1, args.json)?)
}

async fn measure(args: &Args) -> anyhow::Result<Vec<(&'static str, f64)>> {
    let api = Api::new(args.url.clone(), args.key.clone())?;
    let model = match &args.model {
        Some(model) => model.clone(),
        None => args.with_timeout(first_model(&api)).await.context("cannot choose a --model")?,
    };
    let requests = args.requests.unwrap_or(4 * args.clients);
    let bar = progress_bar(requests.into(), "{pos}/{len} requests");
    // This warm-up request may have to wait for the model to load.
    args.generate(&api, &model, WARM_UP_TOKENS).await?;

    bar.reset();
    let started = Instant::now();
    let replies = stream::iter(0..requests).map(|_| args.generate(&api, &model, args.output_tokens));
    let replies = replies.buffer_unordered(args.clients as usize).inspect_ok(|_| bar.inc(1));
    let replies: Vec<_> = replies.try_collect().await?;
    let elapsed = started.elapsed();
    bar.finish_and_clear();

    if replies.iter().any(|reply| reply.output_tokens.is_none() && !reply.arrivals.is_empty()) {
        tracing::warn!("the server reports no usage, so each event with text counts as one token");
    }
    summarize(&replies, elapsed)
}

impl Args {
    async fn generate(&self, api: &Api, model: &str, max_tokens: u32) -> anyhow::Result<StreamStats> {
        let mut body = json!({
            "model": model, "max_tokens": max_tokens, "temperature": 0.7, "top_p": 0.95,
            "stream": true, "stream_options": { "include_usage": true },
        });
        let prompt = prompt::fresh(&mut rand::rng(), self.prompt_tokens as usize);
        let path = if self.chat {
            body["messages"] = json!([{ "role": "user", "content": prompt }]);
            "v1/chat/completions"
        } else {
            body["prompt"] = prompt.into();
            "v1/completions"
        };
        for (key, value) in &self.extra_body {
            body[key] = value.clone();
        }
        self.with_timeout(api.stream(path, &body)).await
    }

    async fn with_timeout<T>(&self, request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let late = || format!("a request took over the --timeout of {:?}", self.timeout);
        tokio::time::timeout(self.timeout, request).await.ok().with_context(late)?
    }
}

async fn first_model(api: &Api) -> anyhow::Result<String> {
    let models = api.get("v1/models").await?;
    Ok(models["data"][0]["id"].as_str().context("the server lists none")?.into())
}

fn summarize(replies: &[StreamStats], elapsed: Duration) -> anyhow::Result<Vec<(&'static str, f64)>> {
    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    let tokens = |reply: &StreamStats| reply.output_tokens.unwrap_or(reply.arrivals.len() as u64) as f64;
    let mut firsts: Vec<_> =
        replies.iter().filter_map(|reply| reply.arrivals.first().copied().map(ms)).collect();
    ensure!(!firsts.is_empty(), "no reply had any text");
    let mut gaps = Vec::new();
    for reply in replies {
        // An event may hold several tokens, and does not say how many.
        let tokens_in_event = (tokens(reply) / reply.arrivals.len() as f64).max(1.0);
        gaps.extend(reply.arrivals.windows(2).map(|pair| ms(pair[1] - pair[0]) / tokens_in_event));
    }

    let (requests, seconds) = (replies.len() as f64, elapsed.as_secs_f64());
    let output_tokens: f64 = replies.iter().map(tokens).sum();
    let prompt_tokens: Option<f64> = replies.iter().map(|reply| Some(reply.prompt_tokens? as f64)).sum();
    let figures = [
        ("requests", Some(requests)),
        ("seconds", Some(seconds)),
        ("mean_prompt_tokens", prompt_tokens.map(|tokens| tokens / requests)),
        ("mean_output_tokens", Some(output_tokens / requests)),
        ("output_tokens_per_second", Some(output_tokens / seconds)),
        ("first_token_p50_ms", percentile(&mut firsts, 50)),
        ("first_token_p99_ms", percentile(&mut firsts, 99)),
        ("between_tokens_p50_ms", percentile(&mut gaps, 50)),
        ("between_tokens_p99_ms", percentile(&mut gaps, 99)),
    ];
    Ok(figures.into_iter().filter_map(|(name, figure)| Some((name, figure?))).collect())
}

fn parse_object(text: &str) -> Result<Map<String, Value>, String> {
    let fields: Map<_, _> =
        serde_json::from_str(text).map_err(|error| format!("it is not a JSON object: {error}"))?;
    if fields.get("n").is_some_and(|n| n != 1) {
        return Err("`n` would mix the times of several replies; raise --clients instead".into());
    }
    Ok(fields)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_that_holds_four_tokens_counts_as_four() {
        let mut reply = StreamStats::default();
        reply.arrivals = [100, 140, 180, 580].map(Duration::from_millis).into();
        reply.output_tokens = Some(16);
        assert_eq!(
            summarize(&[reply], Duration::from_secs(2)).unwrap()[2..],
            [
                ("mean_output_tokens", 16.0),
                ("output_tokens_per_second", 8.0),
                ("first_token_p50_ms", 100.0),
                ("first_token_p99_ms", 100.0),
                ("between_tokens_p50_ms", 10.0),
                ("between_tokens_p99_ms", 100.0),
            ]
        );
    }
}
