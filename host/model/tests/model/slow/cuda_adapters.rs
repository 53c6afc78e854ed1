//! Adapters on the `cuda` back end: their results, their launches and their memory.

use std::path::Path;
use std::thread;

use bulkhead_model::{Adapter, AdapterCheckpoint, Checkpoint, Chunk, DType, Error, LoadOptions, Runtime};

use crate::OPTIONS;
use crate::adapters::{Case, adapter_fixture, cases, load_adapter, random_adapter};
use crate::families::fixture;
use crate::gpu::{GPU, held_bytes, on_own_gpu, twin};
use crate::pair::{distance, logits_of};
use crate::slow::cuda_layers::F32;
use crate::slow::device::leave_free;
use crate::tiny::{Tiny, random_tokens};

/// They differ in their ranks and in their targets.
const OF_LLAMA: [&str; 4] = ["llama3", "llama3-patterns", "llama3-layer", "llama3-embedding"];

/// NVIDIA's driver rounds an allocation up to this, and the stand-in does not.
const GRANULE_BYTES: u64 = 512;

fn open(name: &str, base: &Checkpoint) -> AdapterCheckpoint {
    AdapterCheckpoint::open(&adapter_fixture(name), base).unwrap()
}

fn llama() -> Checkpoint {
    Checkpoint::open(&fixture("llama3")).unwrap()
}

/// How far `runtime` is from `peft`, with the adapter and without it, for two sequences in one batch.
pub fn distances_from_peft(runtime: &dyn Runtime, name: &str, options: LoadOptions) -> [f32; 2] {
    let case = cases().into_iter().find(|case| case.adapter == name).unwrap();
    let base = case.open_base();
    let adapter = load_adapter(&adapter_fixture(name), &base, runtime);
    let rows = case.run(&base, &base.load(runtime, options).unwrap(), &[Some(&adapter), None], 19);
    [0, 1].map(|sequence| case.distance_from_peft(&rows[sequence]))
}

/// A new sequence on a page of its own.
fn chunk<'a>(tokens: &'a [u32], page: &'a [u32], adapter: Option<&'a Adapter>) -> Chunk<'a> {
    Chunk { tokens, block_table: page, logits: tokens.len(), adapter, ..Chunk::default() }
}

fn distance_from_twin(base: &Checkpoint, adapter: &Path, options: LoadOptions) -> f32 {
    let [ours, expected] = [&*GPU as &dyn Runtime, &twin()].map(|runtime| {
        let (model, adapter) = (base.load(runtime, options).unwrap(), load_adapter(adapter, base, runtime));
        logits_of(&model, &[chunk(&[1, 2, 3], &[0], Some(&adapter))]).unwrap()
    });
    distance(&ours, &expected)
}

#[test]
fn every_adapter_gives_what_peft_does_beside_a_sequence_without_it() {
    for Case { adapter, base, .. } in cases() {
        let tolerance = if base.starts_with("gptq") || base.ends_with(".gguf") { 1e-2 } else { 3e-3 };
        let [with, without] = distances_from_peft(&*GPU, &adapter, F32);
        assert!(with < tolerance && without > 3.0 * tolerance, "{adapter}: {with} and {without}");
    }
}

#[test]
fn a_base_that_is_rounded_or_quantized_as_it_loads_takes_the_same_adapter() {
    // In f16, T5 and Gemma scale the inputs of some products down.
    for (name, dtype, q8, tolerance) in [
        ("llama3", DType::Bf16, false, 4e-2),
        ("llama3-embedding", DType::F16, true, 4e-2),
        ("t5", DType::F16, false, 1e-2),
        ("gemma4", DType::F16, false, 1e-2),
    ] {
        let [with, without] =
            distances_from_peft(&*GPU, name, LoadOptions { dtype: Some(dtype), q8, ..OPTIONS });
        assert!(with < tolerance && without > 3.0 * tolerance, "{name}: {with} and {without}");
    }
}

#[test]
fn the_largest_ranks_match_the_twin_and_larger_ones_are_refused() {
    // The tiny Llama has room for ranks that add up to 256, which its queries, keys and values share.
    let base = llama();
    let [fitting, larger] = [80, 81].map(|rank| random_adapter(&base, rank));
    let error = distance_from_twin(&base, fitting.path(), F32);
    assert!(error < 3e-3, "it is off by {error}");

    let error = AdapterCheckpoint::open(larger.path(), &base).unwrap().footprint(&*GPU).unwrap_err();
    assert!(error.is_callers() && error.to_string().contains("add up to 264"), "{error}");
}

#[test]
fn matrices_that_are_wider_than_a_block_match_the_twin() {
    // Each warp of `shrink` takes five steps or more, the last of which is ragged, and `expand` needs several blocks.
    let folder = Tiny::with_heads(21, 7, 62).write();
    let base = Checkpoint::open(folder.path()).unwrap();
    let adapter = random_adapter(&base, 16);
    for (dtype, tolerance) in [(DType::F32, 3e-3), (DType::F16, 1e-2), (DType::Bf16, 4e-2)] {
        let error = distance_from_twin(&base, adapter.path(), LoadOptions { dtype: Some(dtype), ..OPTIONS });
        assert!(error < tolerance, "{dtype} is off by {error}");
    }
}

#[test]
fn a_row_is_bit_identical_whichever_adapters_share_its_batch() {
    let (base, pages) = (llama(), Vec::from_iter((0..10).map(|page| [page])));
    let adapters = OF_LLAMA.map(|name| open(name, &base).load(&*GPU).unwrap());
    let choices = [2, 4, 0, 0, 1, 3, 4, 1, 2, 3].map(|index| adapters.get(index));
    let (model, tokens) = (base.load(&*GPU, OPTIONS).unwrap(), random_tokens(0, 19));
    let run = |chunks: &[Chunk<'_>]| logits_of(&model, chunks).unwrap();
    let prompts =
        Vec::from_iter(choices.iter().zip(&pages).map(|(&adapter, page)| chunk(&tokens, page, adapter)));
    let alone = Vec::from_iter(prompts.chunks(1).map(run));
    assert!((0..5).all(|i| alone[i + 1] != alone[i] || i == 2), "each adapter has an effect of its own");
    assert!(run(&prompts) == alone.concat());

    // The graph for four rows is recorded with few targets, and then serves more. Two rows come without an adapter
    // and then with one.
    let width = alone[0].len() / tokens.len();
    let steps: [&[usize]; 6] =
        [&[0, 1, 6, 8], &[5, 4, 2], &[1, 6], &[8, 1], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], &[3]];
    for (position, sequences) in (1..).zip(steps) {
        let next = |&i: &usize| Chunk { tokens: &tokens[position..][..1], position, logits: 1, ..prompts[i] };
        let expected = sequences.iter().flat_map(|&i| &alone[i][position * width..][..width]);
        assert!(run(&Vec::from_iter(sequences.iter().map(next))).iter().eq(expected), "{sequences:?}");
    }
}

#[test]
fn the_number_of_adapters_adds_no_launch_and_a_decode_step_is_one_graph() {
    on_own_gpu(|runtime, gpu| {
        let (base, pages) = (llama(), [[0], [1], [2], [3]]);
        let model = base.load(runtime, OPTIONS).unwrap();
        let step = |tokens: &[u32], adapters: [Option<&Adapter>; 4]| {
            let chunks = [0, 1, 2, 3].map(|i| chunk(tokens, &pages[i], adapters[i]));
            let before = gpu.counts();
            model.step(&chunks, &mut |_| Ok(())).unwrap();
            gpu.counts() - before
        };
        let without = step(&[1, 2], [None; 4]).kernel_launches;
        let adapters = ["llama3", "llama3", "llama3-patterns", "llama3-layer"]
            .map(|name| open(name, &base).load(runtime).unwrap());
        let [first, .., last] = adapters.each_ref().map(Some);
        let batches = [[None; 4], [None, last, None, None], [first; 4], adapters.each_ref().map(Some)];
        // Each product that an adapter targets takes two launches, and each of the two layers has four products.
        assert_eq!(batches.map(|batch| step(&[1, 2], batch).kernel_launches - without), [0, 2, 16, 16]);

        for batch in batches {
            let steady = step(&[1], batch);
            assert_eq!((steady.graph_launches, steady.kernel_launches, steady.allocations), (1, 0, 0));
            assert_eq!(steady.copies_to_device, 1);
        }
    });
}

#[test]
fn an_adapter_takes_its_footprint_on_its_own_gpu_even_during_a_pass() {
    on_own_gpu(|runtime, gpu| {
        let base = llama();
        let model = base.load(runtime, OPTIONS).unwrap();
        let run = |adapter: &Adapter| logits_of(&model, &[chunk(&[1], &[0], Some(adapter))]);
        for checkpoint in OF_LLAMA.map(|name| open(name, &base)) {
            let (before, needed_bytes) =
                (held_bytes(runtime), checkpoint.footprint(runtime).unwrap().device_bytes);
            leave_free(runtime, gpu, needed_bytes - GRANULE_BYTES);
            assert!(matches!(checkpoint.load(runtime), Err(Error::OutOfDeviceMemory)));
            assert_eq!(gpu.free_bytes(), needed_bytes - GRANULE_BYTES);
            leave_free(runtime, gpu, needed_bytes);
            let adapter = checkpoint.load(runtime).unwrap();
            assert_eq!((held_bytes(runtime) - before).next_multiple_of(GRANULE_BYTES), needed_bytes);
            drop(adapter);
            assert_eq!(held_bytes(runtime), before);
        }
        gpu.take_memory(0);

        let checkpoint = open("llama3", &base);
        let first = checkpoint.load(runtime).unwrap();
        gpu.pause_at("expand");
        thread::scope(|scope| {
            let passing = scope.spawn(|| run(&first).unwrap());
            gpu.wait_until_paused();
            drop(checkpoint.load(runtime));
            let second = checkpoint.load(runtime);
            assert!(!passing.is_finished());
            gpu.resume();
            assert!(run(&second.unwrap()).unwrap() == passing.join().unwrap());
        });

        for (other, cause) in [(&*GPU as &dyn Runtime, "another GPU"), (&twin(), "another back end")] {
            let error = run(&checkpoint.load(other).unwrap()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
}
