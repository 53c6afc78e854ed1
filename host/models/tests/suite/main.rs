//! The crate's tests, in one binary because linking takes longer than most of them.

mod reference;

use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_models::{Files, LoadOptions, fetch};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const OPTIONS: LoadOptions = LoadOptions { dtype: None, step_tokens: 192 };

fn smollm2() -> PathBuf {
    fetch(SMOLLM2, None, Files::All, Arc::new(|_| {})).unwrap()
}
