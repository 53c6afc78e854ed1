//! The sandbox with real plugins, a real child process and SmolLM2's tokenizer.

mod builtins;
#[path = "../common/mod.rs"]
mod common;
mod compiler;
#[path = "../../../../tests/plugins/costly.rs"]
mod costly;
mod fixtures;
mod model;
mod priority;
mod rogues;

use libtest_mimic::{Arguments, Trial};

fn main() {
    bulkhead_sandbox::run_compiler_if_asked();
    let needs_proc = |trial: Trial| trial.with_ignored_flag(!cfg!(target_os = "linux"));
    let priority = priority::trials().into_iter().map(needs_proc).collect();
    let trials = [builtins::trials(), compiler::trials(), priority, rogues::trials()];
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().flatten().collect()).exit();
}
