//! The sandbox with real plugins, a real child process and SmolLM2's tokenizer.

mod builtins;
#[path = "../common/mod.rs"]
mod common;
mod compiler;
mod fixtures;
mod model;
mod rogues;

use libtest_mimic::Arguments;

fn main() {
    bulkhead_sandbox::run_helper_if_asked();
    let trials = [builtins::trials(), compiler::trials(), rogues::trials()];
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().flatten().collect()).exit();
}
