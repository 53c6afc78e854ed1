//! The files that llama.cpp's converter wrote in `scripts/tiny/gguf_families.py`, against the folders they came from.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, DType, LoadOptions};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::OPTIONS;
use crate::checkpoints::assert_blames;
use crate::families::{fixture, run, with};
use crate::tiny::random_tokens;

/// Sums in another order may round a cached key or value to another f16.
const TOLERANCE: f32 = 1e-3;

#[derive(Deserialize)]
pub struct Twin {
    pub checkpoint: String,
    pub settings: Value,
}

/// By the name of the converted file.
pub fn twins() -> BTreeMap<String, Twin> {
    serde_json::from_slice(&fs::read(fixture("gguf/twins.json")).unwrap()).unwrap()
}

pub fn converted(name: &str) -> PathBuf {
    fixture("gguf").join(format!("{name}.gguf"))
}

/// The logits of a sequence that is longer than every window, and of one that is short enough for LongRoPE's first
/// frequencies.
fn logits(path: &Path) -> Vec<f32> {
    let checkpoint = Checkpoint::open(path).unwrap();
    let options = LoadOptions { dtype: Some(DType::F32), ..OPTIONS };
    let model = checkpoint.load(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap(), options).unwrap();
    let logits = run(&checkpoint, &model, &[random_tokens(1, 60), random_tokens(2, 12)], 0, 60).concat();
    assert_eq!(logits.len(), 72);
    logits.concat()
}

/// A copy of a file in which the first `old` has become `new`, which is as long.
fn edited(folder: &TempDir, name: &str, old: &[u8], new: &[u8]) -> PathBuf {
    let (mut bytes, path) = (fs::read(converted(name)).unwrap(), folder.path().join("model.gguf"));
    let at = bytes.windows(old.len()).position(|window| window == old);
    let at = at.unwrap_or_else(|| panic!("{name} has no {}", old.escape_ascii()));
    bytes[at..at + old.len()].copy_from_slice(new);
    fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn every_architecture_gives_the_logits_of_its_twin() {
    let twins = twins();
    assert_eq!(twins.len() + 1, fs::read_dir(fixture("gguf")).unwrap().count());
    let mut wrong = Vec::new();
    for (name, twin) in twins {
        let (file, folder) = (converted(&name), with(&twin.checkpoint, twin.settings));
        let context = |path: &Path| Checkpoint::open(path).unwrap().context_tokens();
        assert_eq!(context(&file), context(folder.path()), "{name}");
        let (actual, expected) = (logits(&file), logits(folder.path()));
        assert_eq!(actual.len(), expected.len(), "{name}");
        let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        if worst.is_nan() || worst > TOLERANCE {
            wrong.push((name, worst));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn a_file_from_before_a_key_existed_gives_the_same_logits() {
    let folder = TempDir::new().unwrap();
    for (name, key) in [
        ("gemma3", "rope.freq_base_swa"),
        ("gpt-oss", "rope.scaling.yarn_truncate"),
        ("mixtral-separate", "rope.dimension_count"),
        ("qwen35", "attention.recurrent_layers"),
        ("smollm3", "attention.rope_pattern"),
    ] {
        let older = edited(&folder, name, key.as_bytes(), key.to_uppercase().as_bytes());
        assert!(logits(&older) == logits(&converted(name)), "{name}");
    }
}

#[test]
fn an_error_names_the_key_and_not_the_setting_that_it_stands_for() {
    let folder = TempDir::new().unwrap();
    for (name, key, old, new, cause) in [
        ("mixtral", "expert_used_count", 2, 5, "llama.expert_used_count must be from 1 to 4"),
        ("granite", "head_count_kv", 2, 3, "head_count_kv (3) must divide granite.attention.head_count (4)"),
        ("gemma4", "shared_kv_layers", 2, 5, "gemma4.attention.shared_kv_layers (5) leaves no layer"),
        ("gemma4", "value_length_swa", 16, 8, "gemma4.attention.value_length_swa"),
        (
            "lfm2",
            "block_count",
            4,
            3,
            "lfm2.attention.head_count_kv must be a single value, or a number for each",
        ),
        ("phi3", "dimension_count", 6, 8, "the tensor rope_factors_short.weight must be 4 positive numbers"),
        ("qwen35", "ssm.inner_size", 96, 97, "qwen35.ssm.inner_size must be a multiple"),
        ("qwen35", "nextn_predict_layers", 1, 5, "qwen35.nextn_predict_layers leaves no layer"),
        ("gemma2", "block_count", 2, 1, "the tensor blk.1.attn_k.weight is not supported"),
    ] {
        // The number 4 is the type of a `u32`.
        let [old, new] =
            [old, new].map(|value: u32| [key.as_bytes(), &4u32.to_le_bytes(), &value.to_le_bytes()].concat());
        assert_blames(Checkpoint::open(&edited(&folder, name, &old, &new)), "model.gguf", cause);
    }
}

/// Reading such a tensor as it is would permute the values along with the queries and keys.
#[test]
fn fused_projections_are_refused_where_only_some_are_permuted() {
    let folder = TempDir::new().unwrap();
    let fused = edited(&folder, "granite", b"blk.0.ffn_down.weight", b"blk.0.attn_qkv.weight");
    assert_blames(Checkpoint::open(&fused), "model.gguf", "without --fuse-qkv");
}
