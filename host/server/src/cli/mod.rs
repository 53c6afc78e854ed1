//! The command line.

mod arguments;
mod bench;
mod doctor;
mod log;
mod model;
mod plugin;
mod progress;
mod reload;
mod remote;
mod run;
mod serve;
mod settings;
mod table;

use clap::{Parser, Subcommand};

use crate::runtime::block_on;

/// An LLM inference server with bounded memory and sandboxed plugins.
#[derive(Parser)]
#[command(name = "bulkhead", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP
    Serve(Box<serve::Args>),
    /// Print one reply, with no server
    Run(run::Args),
    /// Show a server's models, memory and requests
    Ps(model::PsArgs),
    /// Manage a server's models
    Model(model::Args),
    /// Test and manage plugins
    Plugin(plugin::Args),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Command),
    /// Check this machine's processor, memory and GPUs
    Doctor,
}

pub fn run() -> anyhow::Result<()> {
    let Cli { command } = arguments::parse();
    let _log = log::start(if matches!(command, Command::Serve(_)) { "info" } else { "warn" })?;
    match command {
        Command::Serve(args) => {
            arguments::warn_of_service_link();
            block_on(serve::run(*args))
        }
        Command::Run(args) => block_on(run::run(args)),
        Command::Ps(args) => model::ps(&args),
        Command::Model(args) => model::run(args),
        Command::Plugin(args) => plugin::run(args),
        Command::Bench(command) => bench::run(command),
        Command::Doctor => doctor::run(),
    }
}
