//! Each quantized format against what `transformers` generates from its dequantized weights.

use crate::reference::{REPACKED_TOLERANCE, TOLERANCE, assert_matches, cases};
use crate::support::*;

/// Serves each checkpoint that `scripts/tiny/formats.py` writes.
pub fn assert_every_format_matches(server: &Server, tolerance: f64) {
    let cases = cases("tiny/formats/greedy.jsonl");
    assert_eq!(cases.len(), 14);
    for case in &cases {
        let name = case["model"].text();
        let source = tiny(&format!("formats/{name}"));
        server.put(&format!("/models/{name}"), &json!({ "source": source, "dtype": "f32" })).ok();
        assert_matches(server, case, tolerance);
    }
}

#[test]
fn on_candle() {
    let server = Server::start("", &["--model", &tiny("gpt2"), "--backend", "candle"]);
    assert_every_format_matches(&server, REPACKED_TOLERANCE);
}

/// This back end rounds the input of a quantized matrix to 8 bits.
#[test]
fn on_cpu() {
    let server = Server::start("", &["--model", &tiny("gpt2"), "--backend", "cpu"]);
    assert_every_format_matches(&server, TOLERANCE);
}
