//! A real tokenizer to start from.

use bulkhead_hub::{Files, Hub};
use serde_json::Value;

pub fn tokenizer_json() -> Value {
    let folder =
        Hub::from_env().fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None, Files::Tokenizer, &|_| {});
    serde_json::from_slice(&std::fs::read(folder.unwrap().join("tokenizer.json")).unwrap()).unwrap()
}
