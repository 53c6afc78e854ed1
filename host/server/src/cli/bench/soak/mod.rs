//! `bulkhead bench soak`: starts a server, runs every kind of request against it at once, and checks that
//! it holds up.

mod clients;
mod memory;
mod report;
mod server;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bulkhead_engine::parse_duration;
use futures::future::join_all;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::clients::Clients;
use self::memory::{MemoryHistory, MemorySample};
use self::report::{Leftovers, Report};
use self::server::Server;
use self::workload::Workload;
use super::figures::progress_bar;
use crate::cli::settings::DEFAULT_MODEL;
use crate::process_memory::ProcessMemory;
use crate::units::{parse_size, size};

const MODELS: [&str; 3] = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"];
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// How long the server gets to notice the last client that hung up.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// How long the clients keep asking
    #[arg(long, value_name = "TIME", default_value = "20m", value_parser = parse_duration)]
    duration: Duration,
    /// The models to mix
    #[arg(long, value_name = "SOURCE", default_values = MODELS)]
    model: Vec<String>,
    /// The budget. It should hold the largest model, and not all of them
    #[arg(long, value_name = "SIZE", default_value = "960MiB", value_parser = parse_size)]
    memory: u64,
    /// A request that takes longer has hung
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = parse_duration)]
    timeout: Duration,
    /// Where to write the plot of resident memory, as SVG
    #[arg(long, value_name = "FILE", default_value = "soak.svg")]
    plot: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// More flags for `bulkhead serve`
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the soak stops its server and removes its folder.
    let report = tokio::select! {
        biased;
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
        report = soak(&args) => report?,
    };
    let (printed, faults) = (report.print(args.json), report.faults());
    ensure!(faults.is_empty(), "the soak failed:\n  {}", faults.join("\n  "));
    Ok(printed?)
}

async fn soak(args: &Args) -> anyhow::Result<Report> {
    // Open the file now, so that a wrong path does not waste the run.
    let cannot_plot = || format!("cannot write the --plot to {}", args.plot.display());
    let mut plot = File::options().create(true).append(true).open(&args.plot).with_context(cannot_plot)?;
    let names: Vec<_> = (1..=args.model.len()).map(|number| format!("model-{number}")).collect();
    let models = names.iter().zip(&args.model).map(|(name, source)| format!("--model={name}={source}"));
    let flags = models.chain([format!("--memory={}", args.memory)]).chain(args.flags.iter().cloned());
    let server = Server::start(flags).await?;
    let clients = Clients::prepare(server.api.clone(), names, args.timeout).await?;

    let end = Instant::now().checked_add(args.duration).context("--duration is too long")?;
    let mut history = MemoryHistory::new(args.memory, args.duration);
    let server_error = tokio::select! {
        _ = join_all(Workload::ALL.map(|workload| clients.repeat(workload, end))) => None,
        error = watch(&server, args, &mut history) => Some(error),
    };
    let status = match server_error {
        Some(error) => Err(error),
        None => settle(&server).await,
    };
    let svg = history.plot()?;
    plot.set_len(0).and_then(|()| plot.write_all(svg.as_bytes())).with_context(cannot_plot)?;

    let mut report = Report {
        seconds: history.elapsed().as_secs(),
        budget_bytes: args.memory,
        peak_resident_bytes: history.peak_bytes,
        clients: clients.into_stats(),
        ..Report::default()
    };
    match status {
        Ok(status) => report.read_final_status(&status),
        Err(error) => report.server_error = Some(format!("{error:#}")),
    }
    report.panic = server.panic();
    Ok(report)
}

/// Samples memory and shows progress, until the server stops answering.
async fn watch(server: &Server, args: &Args, history: &mut MemoryHistory) -> anyhow::Error {
    let bar = progress_bar(args.duration.as_secs(), "{msg}");
    loop {
        match sample(server).await {
            Ok(sample) => history.add(sample),
            Err(error) => return error,
        }
        bar.set_position(history.elapsed().as_secs());
        bar.set_message(format!("peak {} of {}", size(history.peak_bytes), size(args.memory)));
        sleep(SAMPLE_INTERVAL).await;
    }
}

async fn sample(server: &Server) -> anyhow::Result<MemorySample> {
    let charged_bytes = server.status().await?["memory"]["used"].as_u64().unwrap_or_default();
    let ProcessMemory { resident_bytes, peak_bytes } = server.memory()?;
    Ok(MemorySample { charged_bytes, resident_bytes, peak_bytes })
}

/// Waits until the server holds nothing for requests or the timeout passes, and returns its last status.
async fn settle(server: &Server) -> anyhow::Result<Value> {
    let started = Instant::now();
    loop {
        let status = server.status().await?;
        if Leftovers::of(&status) == Some(Leftovers::default()) || started.elapsed() > SETTLE_TIMEOUT {
            return Ok(status);
        }
        sleep(SAMPLE_INTERVAL).await;
    }
}
