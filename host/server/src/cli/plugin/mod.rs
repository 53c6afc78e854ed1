//! `bulkhead plugin`.

mod build;
mod files;
mod manage;
mod new;
mod test;

use std::io::{Write, stdout};
use std::path::PathBuf;

use super::remote::Remote;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write a working plugin to start from
    New(new::Args),
    /// Compile a plugin's crate, and print the path of its .wasm file
    Build {
        /// The crate's folder
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Run a plugin over cases, with a model's tokenizer and no weights
    Test(test::Args),
    /// Upload a plugin to a server
    Push(manage::PushArgs),
    /// Go back to the code, config and limits that a plugin had before its last change
    Rollback {
        /// The plugin's name on the server
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
    /// List a server's plugins
    Ls {
        /// Print the server's /plugins as it is
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        remote: Remote,
    },
    /// Remove a plugin from a server
    Rm {
        /// NAME with all its versions, or one old NAME@sha256:DIGEST
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
}

pub fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        Command::New(args) => new::run(&args),
        Command::Build { dir } => Ok(writeln!(stdout(), "{}", build::run(&dir)?.wasm.display())?),
        Command::Test(args) => test::run(args),
        Command::Push(args) => manage::push(&args),
        Command::Rollback { name, remote } => manage::roll_back(&remote, &name),
        Command::Ls { json, remote } => manage::list(&remote, json),
        Command::Rm { name, remote } => manage::remove(&remote, &name),
    }
}
