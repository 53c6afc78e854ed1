//! `bulkhead bench soak`: everything at once against a server of its own, and a verdict on how it held.

mod clients;
mod memory;
mod server;
mod verdict;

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

use self::clients::{Act, Clients};
use self::memory::{History, Sample};
use self::server::Server;
use self::verdict::{Leftovers, Report};
use crate::cli::settings::DEFAULT_MODEL;
use crate::units::{parse_size, size};

const MODELS: [&str; 3] = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"];
const SAMPLE_EVERY: Duration = Duration::from_millis(200);
/// For the server to notice the last client that hung up.
const SETTLING: Duration = Duration::from_secs(30);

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
    // Now, so that a wrong path does not waste the run.
    let cannot_plot = || format!("cannot write the --plot to {}", args.plot.display());
    let mut plot = File::options().create(true).append(true).open(&args.plot).with_context(cannot_plot)?;
    let names: Vec<_> = (1..=args.model.len()).map(|number| format!("model-{number}")).collect();
    let models = names.iter().zip(&args.model).map(|(name, source)| format!("--model={name}={source}"));
    let flags = models.chain([format!("--memory={}", args.memory)]).chain(args.flags.iter().cloned());
    let server = Server::start(flags).await?;
    let clients = Clients::prepare(server.api.clone(), names, args.timeout).await?;

    let end = Instant::now().checked_add(args.duration).context("--duration is too long")?;
    let mut history = History::new(args.memory, args.duration);
    let trouble = tokio::select! {
        _ = join_all(Act::ALL.map(|act| clients.repeat(act, end))) => None,
        error = watch(&server, args, &mut history) => Some(error),
    };
    let status = match trouble {
        Some(error) => Err(error),
        None => settle(&server).await,
    };
    let svg = history.plot()?;
    plot.set_len(0).and_then(|()| plot.write_all(svg.as_bytes())).with_context(cannot_plot)?;

    let mut report = Report {
        seconds: history.elapsed().as_secs(),
        budget_bytes: args.memory,
        peak_resident_bytes: history.peak_bytes,
        clients: clients.tallies(),
        ..Report::default()
    };
    match status {
        Ok(status) => report.note_last(&status),
        Err(error) => report.server_error = Some(format!("{error:#}")),
    }
    report.panic = server.panic();
    Ok(report)
}

/// Samples memory and shows progress, until the server stops answering.
async fn watch(server: &Server, args: &Args, history: &mut History) -> anyhow::Error {
    let bar = super::progress_bar(args.duration.as_secs(), "{msg}");
    loop {
        match sample(server).await {
            Ok(sample) => history.add(sample),
            Err(error) => return error,
        }
        bar.set_position(history.elapsed().as_secs());
        bar.set_message(format!("peak {} of {}", size(history.peak_bytes), size(args.memory)));
        sleep(SAMPLE_EVERY).await;
    }
}

async fn sample(server: &Server) -> anyhow::Result<Sample> {
    let charged_bytes = server.status().await?["memory"]["used"].as_u64().unwrap_or_default();
    let (resident_bytes, peak_bytes) = server.resident_and_peak_bytes()?;
    Ok(Sample { charged_bytes, resident_bytes, peak_bytes })
}

/// The status once nothing is left over, or else the last.
async fn settle(server: &Server) -> anyhow::Result<Value> {
    let started = Instant::now();
    loop {
        let status = server.status().await?;
        if Leftovers::of(&status) == Some(Leftovers::default()) || started.elapsed() > SETTLING {
            return Ok(status);
        }
        sleep(SAMPLE_EVERY).await;
    }
}
