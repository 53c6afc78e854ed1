//! GGUF files with damaged headers.

use std::fs;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, Chunk};
use bulkhead_tokenizer::Manifest;
use tempfile::TempDir;

use crate::OPTIONS;
use crate::checkpoints::assert_blames;
use crate::families::fixture;
use crate::support::HostForward;

#[test]
fn a_gguf_file_that_is_unsupported_or_damaged_is_refused() {
    let (folder, original) = (TempDir::new().unwrap(), fs::read(fixture("qwen2.gguf")).unwrap());
    let path = folder.path().join("model.gguf");
    let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
    let load = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        bulkhead_model::context_tokens(&path)?;
        Manifest::read(&path)?.load_tokenizer()?;
        let model = Checkpoint::open(&path)?.load(&runtime, OPTIONS)?;
        model.forward(
            &[Chunk { tokens: &[0], position: 0, block_table: &[0], logits: 1, ..Chunk::default() }],
            &mut |_, _, _| {},
        )
    };
    let after = |text: &str| {
        original.windows(text.len()).position(|bytes| bytes == text.as_bytes()).unwrap() + text.len()
    };
    let changed = |at: usize, new: &[u8]| [&original[..at], new, &original[at + new.len()..]].concat();

    // A key is followed by its type and a string's length, and a matrix's name by its rank and its shape.
    for (at, new, cause) in [
        (
            after("general.architecture") + 12,
            &b"mamba"[..],
            "\"mamba\" is not supported; the supported ones are gemma2, gemma3",
        ),
        (after("tokenizer.ggml.pre") + 12, b"bloom", "\"bloom\" is not supported"),
        (
            after("token_embd.weight") + 20,
            &[16],
            "\"IQ2_XXS\" is not supported; the supported ones are F32, F16, BF16, Q8_0",
        ),
        (after("blk.1.attn_q.bia"), b"z", "blk.1.attn_q.biaz is not supported"),
        (after("tokenizer.ggml.tokens") + 8, &[0xff; 8], "the limit is"),
    ] {
        assert_blames(load(&changed(at, new)), "model.gguf", cause);
    }
    assert_blames(load(&original[..original.len() - 40]), "model.gguf", "the file is cut short");
    assert_blames(load(&original[..1000]), "model.gguf", "the header is cut short");

    let tensors = after("token_embd.weight");
    for at in (0..after("tokenizer.ggml.tokens") + 40).chain(tensors - 30..tensors + 200) {
        for byte in [0, 0xff] {
            assert!(
                load(&changed(at, &[byte])).err().is_none_or(|error| error.is_callers()),
                "{byte} at {at}"
            );
        }
    }
}
