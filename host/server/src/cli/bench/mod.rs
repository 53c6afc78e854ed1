//! `bulkhead bench`.

mod api;
mod engine;
mod prompt;
mod serve;
mod soak;
mod swap;

use std::io::{self, Write, stdout};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::table::print_json;
use crate::runtime::block_on;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Tokens per second of the forward pass, with no sampling and no HTTP
    Engine(engine::Args),
    /// Throughput and latency of any OpenAI-compatible server
    Serve(Box<serve::Args>),
    /// Time from a request to its reply, with another model in the way
    Swap(Box<swap::Args>),
    /// Check that a server stays sound and inside its budget under a long, hostile load
    Soak(soak::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Engine(args) => engine::run(args),
        Command::Serve(args) => block_on(serve::run(*args)),
        Command::Swap(args) => block_on(swap::run(*args)),
        Command::Soak(args) => block_on(soak::run(args)),
    }
}

fn print(figures: &[(impl AsRef<str>, f64)], decimals: usize, json: bool) -> io::Result<()> {
    if json {
        let scale = 10f64.powi(decimals as i32);
        return print_json(
            &figures.iter().map(|(name, value)| (name.as_ref(), (value * scale).round() / scale)).collect(),
        );
    }
    let width = figures.iter().map(|(name, _)| name.as_ref().len()).max().unwrap_or(0);
    figures
        .iter()
        .try_for_each(|(name, value)| writeln!(stdout(), "{:width$} {value:9.decimals$}", name.as_ref()))
}

/// Shown only on a terminal, with `label` in indicatif's template syntax.
fn progress_bar(length: u64, label: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{elapsed_precise}} {{wide_bar}} {label}"));
    let bar = ProgressBar::new(length).with_style(style.expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_secs(1));
    bar.with_finish(ProgressFinish::AndClear)
}

/// The least of `values` that at least `percent` of them do not exceed.
fn percentile(values: &mut [f64], percent: usize) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values[(values.len() * percent).div_ceil(100).checked_sub(1)?])
}
