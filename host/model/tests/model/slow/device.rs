//! What a model asks of a GPU's driver, and what happens when the GPU is full, faulty or lost.
//! Each test has a GPU of its own, from the stand-in driver.

use std::thread;

use bulkhead_cuda::{CudaRuntime, Kernel};
use bulkhead_model::{Checkpoint, Chunk, Error, KvKind, LoadOptions, SavedLogits};
use stand_in_driver::Gpu;

use crate::OPTIONS;
use crate::families::fixture;
use crate::gpu::{ADA, GPU, SECOND_ADA, TURING, VARIANTS, error_of, held_bytes, on_own_gpu, open, stand_in};
use crate::pair::{PAGES, Pair, SLOTS, logits_of};
use crate::slow::cuda_adapters::distances_from_peft;
use crate::slow::cuda_layers::{F32, logits_in, wide_gemma, wide_qwen};
use crate::tiny::VOCABULARY;

/// Lets another program take all but this much.
pub fn leave_free(runtime: &CudaRuntime, gpu: &Gpu, free_bytes: u64) {
    gpu.take_memory(0);
    runtime.trim();
    gpu.take_memory(gpu.free_bytes() - free_bytes);
}

#[test]
fn a_model_stays_within_its_footprint_and_gives_it_all_back() {
    on_own_gpu(|runtime, gpu| {
        for (name, q8) in
            VARIANTS.into_iter().chain([("gemma4", false), ("gpt_oss", false), ("qwen3_5_moe", true)])
        {
            let (checkpoint, options) =
                (Checkpoint::open(&fixture(name)).unwrap(), LoadOptions { q8, ..OPTIONS });
            let footprint = checkpoint.footprint(runtime, options);
            // Only the footprint is left. Each sequence has 77 or 80 tokens, of which an encoder takes 60.
            let pair = Pair::of(&checkpoint);
            // In these two every layer slides.
            let full_bytes = if ["mistral", "phi3"].contains(&name) { 0 } else { footprint.page_bytes };
            let page_bytes = full_bytes + footprint.sliding.map_or(0, |sliding| sliding.page_bytes);
            let pages = if pair.encoder_tokens > 0 { 1 } else { 3 };
            let sequence_bytes =
                footprint.state_slot_bytes(pair.encoder_tokens).unwrap_or(0) + pages * page_bytes;
            let needed_bytes = footprint.weights_bytes + footprint.workspace_bytes + 2 * sequence_bytes;
            leave_free(runtime, gpu, needed_bytes);
            let model = checkpoint.load(runtime, options).unwrap();
            let loaded_bytes = held_bytes(runtime);

            pair.run(&model);
            assert_eq!(held_bytes(runtime), loaded_bytes + 2 * sequence_bytes, "{name}");
            assert!(gpu.free_bytes() < needed_bytes / 20, "{name} takes much less than it says");
            for kind in [KvKind::Full, KvKind::Sliding] {
                PAGES.concat().into_iter().for_each(|page| drop(model.remove_page(kind, page)));
            }
            SLOTS.into_iter().for_each(|slot| drop(model.remove_state_slot(slot)));
            assert_eq!(held_bytes(runtime), loaded_bytes, "{name}");
            drop(model);
            assert_eq!(gpu.free_bytes(), needed_bytes, "{name}");
        }
    });
}

#[test]
fn a_load_without_room_leaves_nothing() {
    let checkpoint = Checkpoint::open(&fixture("mistral")).unwrap();
    on_own_gpu(|runtime, gpu| {
        let footprint = checkpoint.footprint(runtime, OPTIONS);
        // There is too little for the workspace, and then for the weights.
        for free_bytes in [100, footprint.workspace_bytes + footprint.weights_bytes / 2] {
            leave_free(runtime, gpu, free_bytes);
            assert!(matches!(checkpoint.load(runtime, OPTIONS), Err(Error::OutOfDeviceMemory)));
            assert_eq!(gpu.free_bytes(), free_bytes);
        }
    });
}

#[test]
fn a_pass_that_ran_out_of_memory_can_be_run_again() {
    on_own_gpu(|runtime, gpu| {
        for name in ["mistral", "t5"] {
            let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
            gpu.take_memory(0);
            let (pair, model) = (Pair::of(&checkpoint), checkpoint.load(runtime, OPTIONS).unwrap());
            let (footprint, mut failures) = (checkpoint.footprint(runtime, OPTIONS), 0);
            // The pages of a state slot are the larger ones.
            let page_bytes = footprint
                .state_slot_bytes(1)
                .or(footprint.sliding.map(|sliding| sliding.page_bytes))
                .unwrap();
            let retried = pair.run_with(|chunks| {
                // Each attempt gets one page further. The last has none to allocate, and no room to keep logits.
                let mut is_late = false;
                for free_bytes in [0].into_iter().chain([page_bytes; 6]) {
                    leave_free(runtime, gpu, free_bytes);
                    let result = model.step(chunks, &mut |batch| {
                        is_late = true;
                        leave_free(runtime, gpu, 0);
                        batch.save(0, &mut SavedLogits::new(VOCABULARY))
                    });
                    match result {
                        Ok(()) => return Vec::new(),
                        Err(error) => assert!(matches!(error, Error::OutOfDeviceMemory), "{error}"),
                    }
                    failures += 1;
                    if is_late {
                        break;
                    }
                }
                logits_of(&model, chunks).unwrap()
            });
            assert!(failures > 6 && retried == pair.run(&model), "{name}");
        }
    });
}

#[test]
fn kept_logits_take_four_bytes_each() {
    on_own_gpu(|runtime, _| {
        let model = Checkpoint::open(&fixture("mistral")).unwrap().load(runtime, OPTIONS).unwrap();
        let chunks = [Chunk {
            tokens: &[1, 2, 3],
            position: 0,
            block_table: &[0],
            sliding_table: &[0],
            logits: 1,
            ..Chunk::default()
        }];
        let mut kept = SavedLogits::new(VOCABULARY);
        model.step(&chunks, &mut |batch| batch.save(0, &mut kept)).unwrap();
        drop(model);
        assert_eq!(held_bytes(runtime), 4 * VOCABULARY as u64);
    });
}

#[test]
fn a_model_loads_while_another_is_in_a_pass() {
    let checkpoint = Checkpoint::open(&fixture("mistral")).unwrap();
    let chunks = [Chunk {
        tokens: &[1],
        position: 0,
        block_table: &[0],
        sliding_table: &[0],
        logits: 1,
        ..Chunk::default()
    }];
    on_own_gpu(|runtime, gpu| {
        let first = checkpoint.load(runtime, OPTIONS).unwrap();
        gpu.pause_at("attention");
        thread::scope(|scope| {
            let passing = scope.spawn(|| logits_of(&first, &chunks).unwrap());
            gpu.wait_until_paused();
            let second = checkpoint.load(runtime, OPTIONS);
            assert!(!passing.is_finished());
            gpu.resume();
            assert!(logits_of(&second.unwrap(), &chunks).unwrap() == passing.join().unwrap());
        });
    });
}

#[test]
fn a_pass_launches_as_much_for_many_sequences_as_for_one() {
    on_own_gpu(|runtime, gpu| {
        let model = Checkpoint::open(&fixture("mistral")).unwrap().load(runtime, OPTIONS).unwrap();
        let pages = Vec::from_iter((0..20).map(|page| [page]));
        let chunk = |pages| Chunk {
            tokens: &[1, 2],
            position: 0,
            block_table: pages,
            sliding_table: pages,
            logits: 1,
            ..Chunk::default()
        };
        let chunks: Vec<_> = pages.iter().map(|pages| chunk(&pages[..])).collect();
        let [one, many] = [1, 20].map(|count| {
            let before = gpu.counts();
            model.step(&chunks[..count], &mut |_| Ok(())).unwrap();
            (gpu.counts() - before).kernel_launches
        });
        assert!(one > 0 && one == many, "{one} and {many}");
    });
}

#[test]
fn the_number_of_experts_adds_no_launch_or_allocation_and_a_decode_step_is_one_graph() {
    on_own_gpu(|runtime, gpu| {
        let counts = [12, 100].map(|experts| {
            let before = gpu.counts();
            let model =
                Checkpoint::open(wide_qwen(experts).write().path()).unwrap().load(runtime, OPTIONS).unwrap();
            let load_allocations = (gpu.counts() - before).allocations;
            let step = |position, tokens| {
                let (before, state_slot) = (gpu.counts(), Some(0));
                let chunk =
                    Chunk { tokens, position, block_table: &[0], state_slot, logits: 1, ..Chunk::default() };
                model.step(&[chunk], &mut |_| Ok(())).unwrap();
                gpu.counts() - before
            };
            let (prefill, _recording, steady) = (step(0, &[1, 2][..]), step(2, &[3]), step(3, &[4]));
            assert_eq!((steady.graph_launches, steady.kernel_launches), (1, 0));
            assert_eq!((steady.allocations, steady.bytes_to_host, prefill.bytes_to_host), (0, 0, 0));
            (load_allocations, prefill.kernel_launches)
        });
        assert_eq!(counts[0], counts[1]);
    });
}

#[test]
fn kernels_that_are_wrong_are_done_without() {
    let gpu = stand_in().unused_gpu();
    gpu.break_tensor_cores();
    let runtime = CudaRuntime::open(gpu.ordinal(), 1).unwrap();
    let refused =
        runtime.kernel_checks().iter().filter(|check| check.fault.is_some()).map(|check| check.kernel);
    assert_eq!(
        Vec::from_iter(refused),
        [Kernel::Attention, Kernel::Product, Kernel::Quantized, Kernel::Adapter]
    );
    for name in ["llama.gguf", "t5", "gpt_oss-mxfp4"] {
        let error = error_of(&runtime, name, OPTIONS);
        assert!(error < 4e-2, "{name} is off by {error}");
    }
    let [error, _] = distances_from_peft(&runtime, "llama3-patterns", OPTIONS);
    assert!(error < 4e-2, "the adapter is off by {error}");
    assert_eq!(gpu.violations(), [""; 0]);
}

#[test]
fn a_gpu_with_little_shared_memory_runs_the_tiles_that_fit() {
    let (gpu, runtime) = (stand_in().gpu(ADA), CudaRuntime::open(ADA, 1).unwrap());
    assert!(runtime.kernel_checks().iter().all(|check| check.fault.is_none()));
    assert!(error_of(&runtime, "mistral", OPTIONS) < 4e-2);
    assert_eq!(gpu.violations(), [""; 0]);
}

#[test]
fn heads_of_512_give_the_same_bits_with_little_shared_memory() {
    let (gpu, runtime) = (stand_in().gpu(SECOND_ADA), CudaRuntime::open(SECOND_ADA, 1).unwrap());
    assert!(runtime.kernel_checks().iter().all(|check| check.fault.is_none()));
    let folder = wide_gemma().write();
    let [lean, ordinary] = [&runtime, &*GPU].map(|runtime| logits_in(folder.path(), runtime, F32, 37, 36));
    assert!(lean == ordinary);
    assert_eq!(gpu.violations(), [""; 0]);
}

#[test]
fn a_gpu_that_is_too_old_or_not_there_is_refused_with_the_reason() {
    stand_in();
    for (ordinal, cause) in [(TURING, "compute capability 7.5, and 8.0"), (99, "there is no cuda:99")] {
        let Err(Error::Input(message)) = CudaRuntime::open(ordinal, 1) else {
            panic!("it should be refused")
        };
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_lost_gpu_fails_passes_and_loads() {
    let ((runtime, gpu), checkpoint) = (open(), Checkpoint::open(&fixture("mistral")).unwrap());
    let model = checkpoint.load(&runtime, OPTIONS).unwrap();
    let chunks = [Chunk {
        tokens: &[1],
        position: 0,
        block_table: &[0],
        sliding_table: &[0],
        logits: 0,
        ..Chunk::default()
    }];
    logits_of(&model, &chunks).and_then(|_| runtime.check_device()).unwrap();
    gpu.lose();
    assert!(matches!(logits_of(&model, &chunks), Err(Error::Internal(_))));
    assert!(matches!(checkpoint.load(&runtime, OPTIONS), Err(Error::Internal(_))));
    assert!(runtime.check_device().is_err());
}
