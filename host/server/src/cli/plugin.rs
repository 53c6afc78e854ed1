//! `bulkhead plugin`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bulkhead_engine::Engine;
use bulkhead_engine::tools::{self, Outcome, size};
use serde_json::json;

use super::settings::Local;
use super::table::{print_json, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a plugin over cases, with a model's tokenizer and no weights
    Test(TestArgs),
}

#[derive(clap::Args)]
struct TestArgs {
    /// A .wasm file, or the name of a built-in or uploaded plugin
    plugin: String,
    /// One JSON object a line; with none, only `init` is run
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,
    /// Print {"id", "outcome"} for each case, and the summary on standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    local: Local,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        Command::Test(args) => super::block_on(test(args)),
    }
}

async fn test(args: TestArgs) -> anyhow::Result<()> {
    let read = |path: &PathBuf| {
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let cases = args.cases.as_ref().map(read).transpose()?.unwrap_or_default();
    let engine = Engine::new(args.local.engine()?)?;
    let summary = tools::test_plugin(&engine, &args.plugin, &cases, &mut |case| {
        if args.json {
            _ = print_json(&json!({ "id": case.id, "outcome": case.outcome, "detail": case.detail }));
        } else if case.outcome != Outcome::Pass {
            _ = writeln!(
                stdout(),
                "{} {}: {}",
                case.outcome,
                text(&json!(case.id)),
                text(&json!(case.detail))
            );
        }
    })
    .await?;

    let counts = summary.counts.iter().filter(|(_, count)| *count > 0);
    let outcomes: Vec<_> = counts.clone().map(|(outcome, count)| format!("{count} {outcome}")).collect();
    let report = match outcomes.is_empty() {
        true => "`init` succeeded; give --cases to test more".into(),
        false => format!(
            "{}\n{} steps: p50 {:.1?}, p99 {:.1?}; peak memory {}",
            outcomes.join(", "),
            summary.steps,
            summary.step_p50,
            summary.step_p99,
            size(summary.peak_bytes)
        ),
    };
    if args.json {
        eprintln!("{report}")
    } else {
        writeln!(stdout(), "{report}")?
    }
    let others: usize = counts.filter(|(outcome, _)| *outcome != Outcome::Pass).map(|(_, count)| count).sum();
    ensure!(others == 0, "{others} of the cases did not pass");
    Ok(())
}
