//! The CUDA kernels' own source, executed on the CPU through `shim.h`.
//!
//! The simulated device launches them as a GPU would, so the code that builds their arguments, the
//! start-up check and the whole forward pass are the ones that run there.

#![allow(unsafe_code, reason = "it stands in for a driver, which is given addresses")]

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::{env, fs, slice};

use bulkhead_kernels::cuda::{Gemm, Gpu, Kernel, Launch, Launcher};
use bulkhead_kernels::{Draw, Edit};
use bulkhead_models::{
    BackendKind, Checkpoint, Chunk, DType, Error, Isa, LoadOptions, Logits, Runtime, Sampling,
};
use candle_core::bail;
use libloading::Library;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::device::{CAPACITY_BYTES, Pair, VARIANTS, distance, logits_of};
use crate::families::fixture;
use crate::sampling::finite;
use crate::{OPTIONS, seeded};

/// The shim's state is global. Misaligned loads and bad shifts, which a GPU would punish, end the tests.
static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let mut source = include_str!("shim.h").to_owned();
    for kernel in Kernel::ALL {
        let exports: String = kernel.functions().iter().map(|name| format!("EXPORT({name})\n")).collect();
        source +=
            &format!("namespace of_{kernel} {{\n{}\n{exports}}}\n", kernel.source().unwrap_or_default());
    }
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["kernels.cpp", "kernels.so"].map(|name| folder.path().join(name));
    fs::write(&input, source).unwrap();
    let status = Command::new(env::var_os("CXX").unwrap_or("c++".into()))
        .args(["-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"])
        .args(["-U_FORTIFY_SOURCE", "-fsanitize=alignment,bounds,shift,float-cast-overflow"])
        .args(["-fsanitize-undefined-trap-on-error", "-o"])
        .args([&output, &input])
        .status();
    assert!(status.expect("these tests need a C++ compiler").success());
    // SAFETY: it was just built from our own source.
    Mutex::new(unsafe { Library::new(&output) }.unwrap())
});

/// Runs what `gate` lets through. That gets each function's name, and may fail or skip the call.
struct Shim<F>(F);

impl<F: Fn(&str) -> candle_core::Result<bool> + Send + Sync> Launcher for Shim<F> {
    unsafe fn launch(&self, launch: &Launch<'_>) -> candle_core::Result<()> {
        type Function = unsafe extern "C" fn(u32, u32, *const u8, usize) -> *const c_char;
        if !self.0(launch.function)? {
            return Ok(());
        }
        let library = LIBRARY.lock().unwrap();
        // SAFETY: `EXPORT` gives the function this type, and it returns null or a literal.
        unsafe {
            let function = library.get::<Function>(format!("launch_{}", launch.function).as_bytes()).unwrap();
            let fault =
                function(launch.blocks, launch.threads, launch.arguments.as_ptr(), launch.arguments.len());
            assert!(fault.is_null(), "{}: {:?}", launch.function, CStr::from_ptr(fault));
        }
        Ok(())
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> candle_core::Result<()> {
        if !self.0("gemm")? {
            return Ok(());
        }
        let ([m, n, k], [a, b, c]) = (gemm.m_n_k.map(|size| size as usize), gemm.matrices);
        let [a, b] = [(a, m * k), (b, n * k)].map(|(address, len)| {
            let mut numbers = vec![0.0f32; len];
            // SAFETY: the caller's.
            let bytes = unsafe { slice::from_raw_parts(address as *const u8, len * gemm.dtype.size_bytes()) };
            gemm.dtype.convert(bytes, DType::F32, bytemuck::cast_slice_mut(&mut numbers));
            numbers
        });
        for (column, b) in b.chunks(k).enumerate() {
            for (row, a) in a.chunks(k).enumerate() {
                let sum: f32 = a.iter().zip(b).map(|(a, b)| a * b).sum();
                // SAFETY: the caller's.
                unsafe {
                    let c = (c as *mut f32).add(column * gemm.c_stride as usize + row);
                    c.write(if gemm.beta == 0.0 { sum } else { sum + gemm.beta * c.read() });
                }
            }
        }
        Ok(())
    }
}

fn emulated(gate: impl Fn(&str) -> candle_core::Result<bool> + Send + Sync + 'static) -> Runtime {
    Runtime::simulated_with(Arc::new(Shim(gate)), CAPACITY_BYTES, 1).unwrap()
}

fn refused(runtime: &Runtime) -> Vec<Kernel> {
    assert_eq!(runtime.kernel_checks().len(), Kernel::ALL.len());
    runtime.kernel_checks().iter().filter(|check| check.fault.is_some()).map(|check| check.kernel).collect()
}

/// Its steps are short, since every load runs the longest.
const SHORT: LoadOptions = LoadOptions { step_tokens: 64, ..OPTIONS };

/// How far a model on `runtime` is from the twin.
fn error_of(runtime: &Runtime, name: &str, options: LoadOptions) -> f32 {
    let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
    let run = |runtime| Pair::of(&checkpoint).run(&checkpoint.load(runtime, options).unwrap());
    distance(&run(runtime), &run(&Runtime::new(BackendKind::Candle, 1).unwrap()))
}

#[test]
fn every_kernel_passes_the_start_up_check() {
    let runtime = emulated(|_| Ok(true));
    assert_eq!(refused(&runtime), [], "{:?}", runtime.kernel_checks());
}

#[test]
fn every_family_matches_the_twin() {
    let launched = Arc::new(Mutex::new(Vec::new()));
    let runtime = emulated({
        let launched = launched.clone();
        move |function| {
            launched.lock().unwrap().push(function.to_owned());
            Ok(true)
        }
    });
    launched.lock().unwrap().clear();
    for (name, q8) in VARIANTS {
        // In f32 nothing is rounded that the twin does not round, unless the weights are quantized.
        let is_exact = !q8 && !name.contains("gptq") && !name.ends_with(".gguf");
        let exact = is_exact.then_some((DType::F32, 2e-3));
        for (dtype, tolerance) in exact.into_iter().chain([(DType::Bf16, 4e-2)]) {
            let error = error_of(&runtime, name, LoadOptions { dtype: Some(dtype), q8, ..SHORT });
            assert!(error < tolerance, "{name} in {dtype} is off by {error}");
        }
    }
    for function in ["store", "attend", "merge", "gemm", "multiply", "widen"] {
        assert!(launched.lock().unwrap().iter().any(|name| name == function), "{function} never ran");
    }
}

#[test]
fn a_pass_launches_as_much_for_many_sequences_as_for_one() {
    let launches = Arc::new(AtomicUsize::new(0));
    let runtime = emulated({
        let launches = launches.clone();
        move |_| {
            launches.fetch_add(1, Ordering::Relaxed);
            Ok(true)
        }
    });
    let model = Checkpoint::open(&fixture("mistral")).unwrap().load(&runtime, SHORT).unwrap();
    let pages = Vec::from_iter((0..20).map(|page| [page]));
    let chunk = |pages| Chunk { tokens: &[1, 2], position: 0, pages, logits: 1, input: &[] };
    let chunks: Vec<_> = pages.iter().map(|pages| chunk(&pages[..])).collect();
    let [one, many] = [1, 20].map(|count| {
        launches.store(0, Ordering::Relaxed);
        logits_of(&model, &chunks[..count]).unwrap();
        launches.load(Ordering::Relaxed)
    });
    assert!(one > 0 && one == many, "{one} and {many}");
}

#[test]
fn a_kernel_that_is_wrong_or_fails_is_done_without() {
    for (broken, expected) in [
        ("store", &[Kernel::Store][..]),
        ("merge", &[Kernel::Attention]),
        ("gemm", &[Kernel::Product, Kernel::Quantized]),
        ("multiply", &[Kernel::Quantized]),
        ("sample", &[Kernel::Sampling]),
    ] {
        let runtime = emulated(move |function| match function {
            "multiply" if function == broken => bail!("it does not compile"),
            _ => Ok(function != broken),
        });
        assert_eq!(refused(&runtime), expected);
        let error = error_of(&runtime, "llama.gguf", SHORT);
        assert!(error < 4e-2, "without {broken} it is off by {error}");
    }
}

#[test]
fn an_encoder_goes_on_after_running_out_of_memory_anywhere() {
    let countdown = Arc::new(AtomicUsize::new(usize::MAX));
    let runtime = emulated({
        let countdown = countdown.clone();
        move |_| match countdown.fetch_sub(1, Ordering::Relaxed) {
            0 => bail!("CUDA_ERROR_OUT_OF_MEMORY"),
            _ => Ok(true),
        }
    });
    let checkpoint = Checkpoint::open(&fixture("t5")).unwrap();
    let (pair, model) = (Pair::of(&checkpoint), checkpoint.load(&runtime, SHORT).unwrap());
    let (expected, mut failures) = (pair.run(&model), 0);
    let retried = pair.run_with(|chunks| {
        // Each attempt gets a little further than the one before.
        let attempts = (0..).step_by(3).map(|launches| {
            countdown.store(launches, Ordering::Relaxed);
            logits_of(&model, chunks)
        });
        let mut results = attempts.inspect(|result| failures += usize::from(result.is_err()));
        results.find(|result| !matches!(result, Err(Error::OutOfDeviceMemory))).unwrap().unwrap()
    });
    assert!(failures > 20 && retried == expected);
}

#[test]
fn a_warm_up_that_takes_more_than_the_footprint_is_reported() {
    let (on_launch, unplanned) = (Arc::new(Mutex::new(None::<Runtime>)), Mutex::new(None));
    let runtime = emulated({
        let on_launch = on_launch.clone();
        move |_| {
            if let Some(runtime) = on_launch.lock().unwrap().take() {
                *unplanned.lock().unwrap() = runtime.hold_on_simulated(1 << 20);
                // What another process takes meanwhile is not the model's.
                runtime.take_from_simulated(4 << 20);
            }
            Ok(true)
        }
    });
    *on_launch.lock().unwrap() = Some(runtime.clone());
    let model = Checkpoint::open(&fixture("mistral")).unwrap().load(&runtime, SHORT).unwrap();
    assert_eq!(model.excess_bytes(), 1 << 20);
}

#[test]
fn kept_logits_are_sampled_by_the_kernel_as_on_the_host() {
    let draws = Arc::new(AtomicUsize::new(0));
    let runtime = emulated({
        let draws = draws.clone();
        move |function| {
            draws.fetch_add((function == "sample").into(), Ordering::Relaxed);
            Ok(true)
        }
    });
    let model = Checkpoint::open(&fixture("mistral")).unwrap().load(&runtime, SHORT).unwrap();
    let chunks = [Chunk { tokens: &[1, 2, 3], position: 0, pages: &[0], logits: 1, input: &[] }];
    let (row, mut kept) = (logits_of(&model, &chunks).unwrap(), Logits::new(100));
    model.step(&chunks, &mut |_, _, row| row.keep(&mut kept)).unwrap();
    draws.store(0, Ordering::Relaxed);
    for seed in 0..10 {
        let sampling = Sampling {
            temperature: 0.9,
            repetition_penalty: 1.5,
            frequency_penalty: 0.3,
            seed,
            ..Sampling::default()
        };
        let (mask, bias, tokens) = (Some(&[0xf0f0_ffff, 0, !0][..]), [(3, 2.0), (500, 9.0)], [1, 2, 3, 3]);
        let expected = sampling.sample(&row[..100], mask, &bias, &tokens, 2);
        assert_eq!(kept.sample(&sampling, mask, &bias, &tokens, 2).unwrap(), expected);
    }
    assert_eq!(draws.load(Ordering::Relaxed), 10);
}

pub static GPU: LazyLock<Gpu> =
    LazyLock::new(|| Gpu::simulated(CAPACITY_BYTES, Some(Arc::new(Shim(|_: &str| Ok(true))))).unwrap());

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_kernel_and_every_instruction_set_draw_the_same_token(
        logits in prop_oneof![
            3 => vec(-12.0..12.0f32, 1..3000),
            1 => vec((-2..2i8).prop_map(f32::from), 1..3000),
            1 => vec(prop_oneof![proptest::num::f32::ANY, finite()], 1..70),
        ],
        mask in proptest::option::of(vec(prop_oneof![any::<u32>(), Just(0)], 0..100)),
        edits in vec((any::<bool>(), -3.0..3.0f32, prop_oneof![9 => 0.0..2.0f32, 1 => finite()]), 0..40),
        [temperature, repetition_penalty] in [(), ()].map(|()| prop_oneof![6 => 0.2..3.0f32, 1 => finite()]),
        top_k in prop_oneof![Just(0), 1..1000usize],
        [top_p, min_p, typical_p] in [1.0f32, 0.0, 1.0].map(|off| prop_oneof![4 => Just(off), 4 => 0.0..1.0f32, 1 => finite()]),
        random in prop_oneof![8 => any::<u64>(), 1 => Just(0), 1 => Just(u64::MAX)],
    ) {
        let edits = (0..logits.len() as u32).step_by(3).zip(edits).map(|(token, (is_repeated, bias, penalty))| {
            let mut edit = Edit::of(token);
            (edit.bias, edit.penalty) = (bias, penalty);
            is_repeated.then(|| edit.repeat());
            edit
        });
        let (edits, mask) = (edits.collect(), mask.as_deref());
        let draw = Draw { edits, repetition_penalty, mask, temperature, top_k, top_p, min_p, typical_p, random };
        let token = GPU.draw(&candle_core::Tensor::new(&logits[..], GPU.device()).unwrap(), &draw).unwrap();
        for isa in Isa::available() {
            prop_assert_eq!(isa.draw(&logits, draw.clone()), token, "{}", isa.name());
        }
    }
}
