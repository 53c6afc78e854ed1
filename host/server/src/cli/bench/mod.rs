//! `bulkhead bench`.

mod swap;

use std::io::{self, Write, stdout};

use bulkhead_engine::tools;

use super::settings::Local;
use super::table::print_json;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Tokens per second of the forward pass, with no sampling and no HTTP
    Engine {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        local: Local,
    },
    /// Time from a request to its reply, with another model in the way
    Swap(Box<swap::Args>),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Engine { json, local } => Ok(print(&tools::bench_engine(&local.engine()?, None)?, 1, json)?),
        Command::Swap(args) => super::block_on(swap::run(*args)),
    }
}

fn print(figures: &[(impl AsRef<str>, f64)], decimals: usize, json: bool) -> io::Result<()> {
    if json {
        let scale = 10f64.powi(decimals as i32);
        return print_json(
            &figures.iter().map(|(name, value)| (name.as_ref(), (value * scale).round() / scale)).collect(),
        );
    }
    figures
        .iter()
        .try_for_each(|(name, value)| writeln!(stdout(), "{:16} {value:9.decimals$}", name.as_ref()))
}
