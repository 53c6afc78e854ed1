//! The sandbox with real plugins, a real child process and SmolLM2's tokenizer.

mod builtins;
mod cases;
mod compiler;
mod corpus;
mod fixtures;
mod model;
mod rogues;
mod store;

use libtest_mimic::{Arguments, Trial};

fn main() {
    bulkhead_sandbox::run_helper_if_asked();
    let corpus = corpus::trials().into_iter().map(|trial| trial.with_ignored_flag(true)).collect();
    let trials =
        [builtins::trials(), cases::trials(), compiler::trials(), rogues::trials(), store::trials(), corpus];
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().flatten().collect()).exit();
}

fn trial<F: Future<Output = ()> + 'static>(name: String, test: fn() -> F) -> Trial {
    Trial::test(name, move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(test());
        Ok(())
    })
}

/// Lists a module's async tests. One that is left out is dead code, which the linter reports.
#[macro_export]
macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        pub fn trials() -> Vec<libtest_mimic::Trial> {
            let module = module_path!().trim_start_matches("sandbox::");
            vec![$($crate::trial(format!("{module}::{}", stringify!($test)), $test)),*]
        }
    };
}
