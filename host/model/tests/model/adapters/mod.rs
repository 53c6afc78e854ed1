//! The adapters that `peft` wrote in `scripts/tiny/adapters.py`, against what it computes with them.

mod files;

use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_kernels::Isa;
use bulkhead_model::bench::write_adapter;
use bulkhead_model::{
    Adapter, AdapterCheckpoint, Checkpoint, Chunk, DType, LoadOptions, Model, Runtime, Token,
};
use serde::Deserialize;
use tempfile::TempDir;

use crate::OPTIONS;
use crate::families::{fixture, run_adapted, with};
use crate::gguf_families::{converted, twins};
use crate::pair::{distance, logits_of};

const IN_F32: LoadOptions = LoadOptions { dtype: Some(DType::F32), ..OPTIONS };

/// As shares of the largest number. With floats, only keys, values and the adapter are rounded. The `cpu` back
/// end rounds the inputs of a quantized matrix to 8 bits.
const FLOAT_TOLERANCE: f32 = 0.003;
const QUANTIZED_TOLERANCE: f32 = 0.04;

/// One adapter, and what `peft` computes with it.
#[derive(Deserialize)]
pub struct Case {
    pub adapter: String,
    pub base: String,
    tokens: Vec<Token>,
    /// The start of each row of logits, or of an encoder's mean hidden state.
    outputs: Vec<Vec<f32>>,
}

pub fn adapter_fixture(name: &str) -> PathBuf {
    fixture("../adapters").join(name)
}

pub fn cases() -> Vec<Case> {
    let lines = fs::read_to_string(adapter_fixture("outputs.jsonl")).unwrap();
    let cases = Vec::from_iter(lines.lines().map(|line| serde_json::from_str(line).unwrap()));
    assert_eq!(cases.len(), 20);
    cases
}

pub fn load_adapter(folder: &Path, base: &Checkpoint, runtime: &dyn Runtime) -> Adapter {
    AdapterCheckpoint::open(folder, base).unwrap().load(runtime).unwrap()
}

/// An adapter of random weights on all of a folder's linear modules.
pub fn random_adapter(base: &Checkpoint, rank: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_adapter(base, folder.path(), rank, 7).unwrap();
    folder
}

impl Case {
    pub fn open_base(&self) -> Checkpoint {
        Checkpoint::open(&fixture(&self.base)).unwrap()
    }

    /// The rows that the case's tokens give with each adapter, from passes that take `chunk_tokens` of each sequence.
    pub fn run(
        &self,
        base: &Checkpoint,
        model: &Model,
        adapters: &[Option<&Adapter>],
        chunk_tokens: usize,
    ) -> Vec<Vec<Vec<f32>>> {
        let has_both = base.start_token().is_some();
        let encoder_tokens = if has_both || base.only_encodes() { self.tokens.len() } else { 0 };
        let sequences = vec![self.tokens.repeat(1 + usize::from(has_both)); adapters.len()];
        run_adapted(base, model, &sequences, adapters, encoder_tokens, chunk_tokens)
    }

    pub fn distance_from_peft(&self, rows: &[Vec<f32>]) -> f32 {
        let recorded = rows.iter().flat_map(|row| &row[..self.outputs[0].len()]);
        distance(&Vec::from_iter(recorded.copied()), &self.outputs.concat())
    }
}

fn runtime(backend: BackendKind) -> CpuRuntime {
    CpuRuntime::new(backend, 2).unwrap()
}

#[test]
fn every_adapter_gives_what_peft_does_beside_a_sequence_without_it() {
    let mut wrong = Vec::new();
    for backend in [BackendKind::Cpu, BackendKind::Candle] {
        let runtime = runtime(backend);
        for case in cases() {
            let base = case.open_base();
            let adapter = load_adapter(&adapter_fixture(&case.adapter), &base, &runtime);
            let rows = case.run(&base, &base.load(&runtime, IN_F32).unwrap(), &[None, Some(&adapter)], 18);
            let [without, with] = [0, 1].map(|sequence| case.distance_from_peft(&rows[sequence]));
            let is_quantized = case.base.starts_with("gptq") || case.base.ends_with(".gguf");
            let tolerance = if is_quantized { QUANTIZED_TOLERANCE } else { FLOAT_TOLERANCE };
            if with > tolerance || without < 3.0 * tolerance {
                wrong.push((backend, case.adapter, with, without));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn a_base_that_is_quantized_as_it_loads_takes_the_same_adapter() {
    let (runtime, case) = (runtime(BackendKind::Cpu), &cases()[0]);
    let base = case.open_base();
    let adapter = load_adapter(&adapter_fixture(&case.adapter), &base, &runtime);
    let model = base.load(&runtime, LoadOptions { q8: true, ..OPTIONS }).unwrap();
    let rows = case.run(&base, &model, &[None, Some(&adapter)], 20);
    let [without, with] = [0, 1].map(|sequence| case.distance_from_peft(&rows[sequence]));
    assert!(with < QUANTIZED_TOLERANCE && without > 3.0 * QUANTIZED_TOLERANCE, "{with} and {without}");
}

#[test]
fn a_row_is_bit_identical_whatever_adapters_the_other_rows_have() {
    let names = ["llama3-patterns", "llama3-embedding", "t5", "bert", "gemma4", "llama.gguf"];
    for case in cases().into_iter().filter(|case| names.contains(&case.adapter.as_str())) {
        let base = case.open_base();
        let other = if case.base.ends_with(".gguf") { None } else { Some(random_adapter(&base, 17)) };
        for isa in Isa::available() {
            let runtime = CpuRuntime::with_isa(isa, 2).unwrap();
            let model = base.load(&runtime, OPTIONS).unwrap();
            let own = load_adapter(&adapter_fixture(&case.adapter), &base, &runtime);
            let other = other.as_ref().map(|folder| load_adapter(folder.path(), &base, &runtime));
            let adapters = [Some(&own), Some(&own), None, other.as_ref(), Some(&own)];
            let alone = adapters.map(|adapter| case.run(&base, &model, &[adapter], 40).remove(0));
            // With 7 tokens of each sequence, a pass has more rows of logits than the workspace holds.
            for chunk_tokens in [1, 7, 20] {
                let together = case.run(&base, &model, &adapters, chunk_tokens);
                assert!(together == alone, "{} on {} in chunks of {chunk_tokens}", case.adapter, isa.name());
            }
        }
    }
}

/// llama.cpp's converter renames, fuses, splits and reorders the tensors that an adapter was trained on.
#[test]
fn an_adapter_does_to_a_gguf_file_what_it_does_to_the_folder() {
    let (runtime, case, mut wrong) = (runtime(BackendKind::Cpu), &cases()[0], Vec::new());
    for (name, twin) in twins() {
        let folder = with(&twin.checkpoint, twin.settings);
        let bases = [folder.path(), &converted(&name)].map(|path| Checkpoint::open(path).unwrap());
        let files = random_adapter(&bases[0], 8);
        let [expected, actual] = bases.map(|base| {
            let adapter = load_adapter(files.path(), &base, &runtime);
            case.run(&base, &base.load(&runtime, IN_F32).unwrap(), &[None, Some(&adapter)], 20)
        });
        let [without, with] =
            [0, 1].map(|sequence| distance(&actual[sequence].concat(), &expected[1].concat()));
        if with > 1e-3 || without < 1e-2 {
            wrong.push((name, with, without));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn a_pass_refuses_an_adapter_of_another_model_or_back_end() {
    let [llama, wide] = ["llama3", "gptq-act-order"].map(|name| Checkpoint::open(&fixture(name)).unwrap());
    let (cpu, candle) = (runtime(BackendKind::Cpu), runtime(BackendKind::Candle));
    let model = llama.load(&cpu, OPTIONS).unwrap();
    for (adapter, cause) in [
        (load_adapter(&adapter_fixture("gptq-act-order"), &wide, &cpu), "is for another model"),
        (load_adapter(&adapter_fixture("llama3"), &llama, &candle), "on another back end"),
    ] {
        let chunk = Chunk { tokens: &[1], block_table: &[0], adapter: Some(&adapter), ..Chunk::default() };
        let error = logits_of(&model, &[chunk]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
