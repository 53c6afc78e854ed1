//! The `bulkhead` command: the server, and the tools that go with it.

mod cli;
mod flags;
mod http;
mod process_memory;
mod runtime;
mod type_errors;
mod units;

use std::process::ExitCode;

fn main() -> ExitCode {
    bulkhead_engine::init();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of our output has gone, as after `| head`. That is not a failure.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", flags::message_with_causes(&error));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
