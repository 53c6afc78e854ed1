//! What experts, sliding layers and recurrent layers promise beyond giving the right logits.

use std::fs;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, Chunk, DType, KvKind, LoadOptions, Model, PAGE_TOKENS, Runtime};
use safetensors::SafeTensors;
use serde_json::json;

use crate::OPTIONS;
use crate::families::{NEWER_LAYERS, fixture, with};
use crate::pair::{Pair, distance, logits_of};
use crate::tiny::{logits, logits_in_slot, random_tokens};

const BACKENDS: [BackendKind; 2] = [BackendKind::Cpu, BackendKind::Candle];

fn on(backend: BackendKind) -> CpuRuntime {
    CpuRuntime::new(backend, 1).unwrap()
}

fn load(name: &str, runtime: &dyn Runtime) -> Model {
    let options = LoadOptions { dtype: Some(DType::F32), ..OPTIONS };
    Checkpoint::open(&fixture(name)).unwrap().load(runtime, options).unwrap()
}

#[test]
fn the_kernels_agree_with_their_twin_on_a_ragged_batch() {
    for name in NEWER_LAYERS.into_iter().filter(|name| !name.ends_with("mxfp4")) {
        let pair = Pair::of(&Checkpoint::open(&fixture(name)).unwrap());
        let [ours, twin] = BACKENDS.map(|backend| pair.run(&load(name, &on(backend))));
        assert!(distance(&ours, &twin) < 1e-3, "{name}: {}", distance(&ours, &twin));
    }
}

#[test]
fn a_sliding_layer_never_reads_a_page_that_has_left_its_window() {
    for name in ["mistral", "gemma4", "gpt_oss"] {
        BACKENDS.into_iter().for_each(|backend| assert_freed_sliding_pages_are_not_read(name, &on(backend)));
    }
}

pub fn assert_freed_sliding_pages_are_not_read(name: &str, runtime: &dyn Runtime) {
    let tokens = random_tokens(0, 150);
    let footprint = Checkpoint::open(&fixture(name)).unwrap().footprint(runtime, OPTIONS);
    let (window_tokens, model) = (footprint.sliding.unwrap().window_tokens, load(name, runtime));
    let (pages, mut freed, mut all) = ([0, 1, 2, 3, 4], 0, Vec::new());
    for position in (0..tokens.len()).step_by(10) {
        let chunk = |freed: usize| Chunk {
            tokens: &tokens[position..][..10],
            position,
            block_table: &pages,
            sliding_table: &pages[freed..],
            freed_sliding_pages: freed,
            logits: 10,
            ..Chunk::default()
        };
        while (freed + 1) * PAGE_TOKENS + window_tokens - 1 <= position {
            assert!(model.remove_page(KvKind::Sliding, pages[freed]).is_some());
            freed += 1;
        }
        assert!(logits_of(&model, &[chunk(freed + 1)]).unwrap_err().is_callers());
        all.extend(logits_of(&model, &[chunk(freed)]).unwrap());
    }
    assert!(
        freed >= 3 && all == logits(&load(name, runtime), &tokens, 10).concat(),
        "{name} on {}",
        runtime.describe()
    );
}

#[test]
fn a_window_as_long_as_the_context_needs_no_pages_of_its_own() {
    let sliding = |window_tokens: usize| {
        let checkpoint =
            Checkpoint::open(with("gemma2", json!({ "sliding_window": window_tokens })).path()).unwrap();
        checkpoint.footprint(&CpuRuntime::new(BackendKind::Cpu, 1).unwrap(), OPTIONS).sliding
    };
    assert!(sliding(399).is_some() && sliding(400).is_none());
}

/// Gemma 4's sliding layers keep their own pages whatever the window, because their heads differ from the others'.
#[test]
fn no_window_is_longer_than_the_context() {
    for window in [json!(null), json!(u64::MAX)] {
        let folder = with("gemma4-experts", json!({ "sliding_window": window }));
        let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
        let footprint = Checkpoint::open(folder.path()).unwrap().footprint(&runtime, OPTIONS);
        assert_eq!(footprint.sliding.unwrap().window_tokens, 400);
    }
}

#[test]
fn several_sequences_go_on_from_one_saved_state() {
    for name in ["qwen3_5", "lfm2"] {
        BACKENDS
            .into_iter()
            .for_each(|backend| assert_sequences_go_on_from_a_saved_state(name, &on(backend)));
    }
}

pub fn assert_sequences_go_on_from_a_saved_state(name: &str, runtime: &dyn Runtime) {
    const SAVED: u32 = 9;
    let tokens = random_tokens(0, 40);
    let model = load(name, runtime);
    let first = Chunk { tokens: &tokens[..32], block_table: &[0], state_slot: Some(0), ..Chunk::default() };
    let rest = |slot: u32, block_table| Chunk {
        tokens: &tokens[32..],
        position: 32,
        block_table,
        state_slot: Some(slot),
        logits: 8,
        ..Chunk::default()
    };
    logits_of(&model, &[Chunk { save_state_to: Some(SAVED), ..first }]).unwrap();
    let expected = logits_of(&model, &[rest(0, &[0, 1])]).unwrap();
    assert!(expected == logits_in_slot(&load(name, runtime), Some(3), &tokens, 32)[32..].concat());

    // Slot 0 has moved on, so the same tokens cannot run in it again until it is restored.
    assert!(logits_of(&model, &[rest(0, &[0, 1])]).unwrap_err().is_callers());
    let restored =
        [rest(0, &[0, 1]), rest(1, &[0, 2])].map(|chunk| Chunk { restore_state_from: Some(SAVED), ..chunk });
    let together = logits_of(&model, &restored).unwrap();
    assert!(distance(&together, &expected.repeat(2)) < 1e-4, "{name} on {}", runtime.describe());

    assert!(model.remove_state_slot(SAVED).is_some());
    assert!(logits_of(&model, &restored).unwrap_err().is_callers());
}

/// An expert whose result overflows would spoil the logits if it were run, even with a weight of zero.
#[test]
fn an_expert_that_no_row_chooses_is_not_run() {
    let logits_with = |router_bias: f32| {
        let folder = with("gpt_oss", json!({}));
        let path = folder.path().join("model.safetensors");
        let mut file = fs::read(&path).unwrap();
        let (header_bytes, header) = SafeTensors::read_metadata(&file).unwrap();
        let mut fill_first_expert = |tensor: &str, number: f32| {
            let (start, end) = header.info(&format!("model.layers.0.mlp.{tensor}")).unwrap().data_offsets;
            let numbers = file[8 + header_bytes + start..][..(end - start) / 4].as_chunks_mut().0;
            numbers.fill(((number.to_bits() >> 16) as u16).to_le_bytes());
        };
        fill_first_expert("router.bias", router_bias);
        fill_first_expert("experts.gate_up_proj_bias", 1e3);
        fill_first_expert("experts.down_proj", 3e38);
        fs::write(&path, file).unwrap();
        let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
        logits(&Checkpoint::open(folder.path()).unwrap().load(&runtime, OPTIONS).unwrap(), &[1, 2, 3], 3)
            .concat()
    };
    assert!(logits_with(-1e3).iter().all(|logit| logit.is_finite()));
    assert!(logits_with(1e3).iter().all(|logit| logit.is_nan()));
}

#[test]
fn yarn_lengthens_a_context_that_its_settings_left_as_it_was() {
    let context_tokens =
        |settings| Checkpoint::open(with("qwen3-yarn", settings).path()).unwrap().context_tokens();
    assert_eq!(context_tokens(json!({ "max_position_embeddings": 100 })), 400);
    assert_eq!(context_tokens(json!({ "max_position_embeddings": 100, "rope_scaling": null })), 100);
    assert_eq!(Checkpoint::open(&fixture("phi3")).unwrap().context_tokens(), 4000);
}
