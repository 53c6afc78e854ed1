//! The crate's tests, in one binary because linking takes longer than most of them.

mod bench;
mod checkpoints;
mod cuda;
mod device;
mod families;
mod forward;
mod generation;
mod gguf;
mod hub;
mod pair;
mod reference;
mod sampling;
mod tiny;
mod tokenizer;

use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_models::{Files, LoadOptions, fetch};
use proptest::test_runner::{Config, RngSeed};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const OPTIONS: LoadOptions = LoadOptions { dtype: None, q8: false, step_tokens: 192, step_sequences: 40 };

fn smollm2() -> PathBuf {
    fetch(SMOLLM2, None, Files::All, Arc::new(|_| {})).unwrap()
}

/// The same cases in every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
