//! `bulkhead bench soak`: starts a server, runs every kind of request against it at once, and checks that
//! it holds up.

mod clients;
mod config_file;
mod memory;
mod models;
mod report;
mod server;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bulkhead_engine::parse_duration;
use clap::value_parser;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::clients::{Clients, Goal};
use self::config_file::ConfigFile;
use self::memory::{MemoryHistory, MemorySample};
use self::models::Models;
use self::report::{Growth, Leftovers, Report};
use self::server::Server;
use crate::cli::settings::DEFAULT_MODEL;
use crate::process_memory::ProcessMemory;
use crate::units::{parse_size, size};

const MODELS: [&str; 3] = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"];
const DEFAULT_DURATION: Duration = Duration::from_secs(20 * 60);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// How long the server gets to notice the last client that hung up.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the server gets to free what it has unloaded, which it does on another thread.
const RECLAIM_WAIT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// How long the clients keep asking [default: 20m, or until the --requests are made]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// End after this many requests, and check that resident memory has not grown since the --baseline
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    requests: Option<u64>,
    /// After how many of the --requests resident memory is first measured
    #[arg(long, value_name = "N", default_value_t = 10_000, requires = "requests")]
    baseline: u64,
    /// Clients for each kind of short request without plugins; every other kind has one
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=128))]
    clients: u16,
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

pub fn run(args: &Args) -> anyhow::Result<()> {
    // The clients share one thread, which leaves the server most of the machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // Dropping the soak stops its server and removes its folder.
        tokio::select! {
            biased;
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
            report = soak(args) => report,
        }
    })?;
    let (printed, faults) = (report.print(args.json), report.faults());
    ensure!(faults.is_empty(), "the soak failed:\n  {}", faults.join("\n  "));
    Ok(printed?)
}

async fn soak(args: &Args) -> anyhow::Result<Report> {
    // Open the file now, so that a wrong path does not waste the run.
    let cannot_plot = || format!("cannot write the --plot to {}", args.plot.display());
    let mut plot = File::options().create(true).append(true).open(&args.plot).with_context(cannot_plot)?;
    let folder = tempfile::tempdir()?;
    let mut flags = args.flags.clone();
    let config = ConfigFile::create(folder.path(), &mut flags)?;
    let names: Vec<_> = (1..=args.model.len()).map(|number| format!("model-{number}")).collect();
    let models = names.iter().zip(&args.model).map(|(name, source)| format!("--model={name}={source}"));
    let flags = models.chain([format!("--memory={}", args.memory)]).chain(flags);
    let server = Server::start(folder.path(), flags).await?;

    let mut models = Models::try_alone(&server.api, names.iter().zip(&args.model)).await?;
    models.write_adapters(folder.path()).await?;
    config.reload(&server.api, &models, &mut rand::rng()).await?;
    models.try_adapters(&server.api).await?;
    let clients = Clients::new(server.api.clone(), config, models, args.timeout).await?;

    let duration = args.duration.or(args.requests.is_none().then_some(DEFAULT_DURATION));
    let deadline =
        duration.map(|duration| Instant::now().checked_add(duration).context("--duration is too long"));
    let goal = Goal { requests: args.requests, deadline: deadline.transpose()? };
    let mut history = MemoryHistory::new(args.memory);
    let mut report =
        Report { budget_bytes: args.memory, wanted_requests: args.requests, ..Report::default() };
    let server_error = tokio::select! {
        outcome = exercise(&server, &clients, args, goal, &mut report) => outcome.err(),
        error = watch(&server, &clients, &mut history) => Some(error),
    };
    let svg = history.plot()?;
    plot.set_len(0).and_then(|()| plot.write_all(svg.as_bytes())).with_context(cannot_plot)?;

    Ok(Report {
        seconds: history.elapsed().as_secs(),
        requests: clients.requests(),
        adapters: clients.models.adapters().len(),
        peak_resident_bytes: history.peak_bytes,
        clients: clients.into_stats(),
        server_error: server_error.map(|error| format!("{error:#}")),
        panic: server.panic(),
        ..report
    })
}

/// Runs the clients, with a rest at the baseline if they go past it, and reads the server's totals.
async fn exercise(
    server: &Server,
    clients: &Clients,
    args: &Args,
    goal: Goal,
    report: &mut Report,
) -> anyhow::Result<()> {
    let baseline = Goal { requests: goal.requests.map(|requests| requests.min(args.baseline)), ..goal };
    clients.run(args.clients.into(), baseline).await;
    if !clients.has_reached(goal) {
        let baseline_requests = clients.requests();
        let baseline_resident_bytes = resident_at_rest(server, &clients.models).await?;
        eprintln!("{baseline_requests} requests: {} resident at rest", size(baseline_resident_bytes));
        clients.run(args.clients.into(), goal).await;
        let final_resident_bytes = resident_at_rest(server, &clients.models).await?;
        report.growth = Some(Growth { baseline_requests, baseline_resident_bytes, final_resident_bytes });
    }
    let status = settle(server).await?;
    report.read_totals(&status, &server.api.get("plugins").await?, &server.api.get("usage").await?);
    Ok(())
}

/// Unloads the models first, since the figure would otherwise depend on which of them were asked last.
async fn resident_at_rest(server: &Server, models: &Models) -> anyhow::Result<u64> {
    settle(server).await?;
    for model in models.bases() {
        model.unload(&server.api).await?;
    }
    sleep(RECLAIM_WAIT).await;
    Ok(server.memory()?.resident_bytes)
}

/// Samples memory and prints progress, until the server stops answering.
async fn watch(server: &Server, clients: &Clients, history: &mut MemoryHistory) -> anyhow::Error {
    let mut print_at = Duration::ZERO;
    loop {
        let sample = match sample(server).await {
            Ok(sample) => sample,
            Err(error) => return error,
        };
        history.add(sample);
        if history.elapsed() >= print_at {
            print_at += PROGRESS_INTERVAL;
            let (seconds, requests) = (history.elapsed().as_secs(), clients.requests());
            let (resident, peak) = (size(sample.resident_bytes), size(sample.peak_bytes));
            eprintln!("{seconds} s, {requests} requests: {resident} resident, {peak} at the peak");
        }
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
