//! `bulkhead bench`.

mod api;
mod engine;
mod figures;
mod prompt;
mod serve;
mod soak;
mod swap;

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
        Command::Soak(args) => soak::run(&args),
    }
}
