//! Models in a device's memory, on the simulated one: the results, the meter, and running out.

use std::thread;
use std::time::{Duration, Instant};

use bulkhead_models::{
    BackendKind, Checkpoint, Chunk, Error, LoadOptions, Logits, Model, Runtime, Sampling, Token, score,
};

use crate::OPTIONS;
use crate::families::fixture;
use crate::tiny::{VOCABULARY, random_tokens};

pub const CAPACITY_BYTES: u64 = 1 << 30;

/// Each way of holding weights and of attending, and whether to quantize.
pub const VARIANTS: [(&str, bool); 11] = [
    ("mistral", false),
    ("qwen3", true),
    ("phi", false),
    ("gpt2", true),
    ("gpt_neox", false),
    ("t5", false),
    ("t5", true),
    ("gptq-act-order", false),
    ("llama.gguf", false),
    ("qwen2.gguf", false),
    ("gemma2", false),
];

const PAGES: [[u32; 4]; 2] = [[7, 2, 5, 0], [1, 6, 3, 4]];

/// Two sequences that run side by side, in chunks of different lengths.
pub struct Pair {
    tokens: [Vec<Token>; 2],
    input_tokens: usize,
}

impl Pair {
    const STEPS: [usize; 6] = [30, 25, 18, 1, 2, 1];

    pub fn of(checkpoint: &Checkpoint) -> Self {
        let tokens = [0, 1].map(|seed| random_tokens(seed, 80));
        Self { tokens, input_tokens: if checkpoint.start_token().is_some() { 60 } else { 0 } }
    }

    /// All the logits. `attempt` gets each step, and runs it as often as it likes.
    pub fn run_with(&self, mut attempt: impl FnMut(&[Chunk<'_>]) -> Vec<f32>) -> Vec<f32> {
        let (mut all, mut positions) = (Vec::new(), [0, 0]);
        for len in Self::STEPS {
            let chunks = [0, 1].map(|i| {
                let (position, end) = (positions[i], positions[i] + len + 3 * i * usize::from(len == 30));
                positions[i] = end;
                Chunk {
                    tokens: &self.tokens[i][position..end],
                    position,
                    pages: &PAGES[i],
                    logits: end.saturating_sub(self.input_tokens.max(position)).min(4),
                    input: &self.tokens[i][..self.input_tokens],
                }
            });
            all.extend(attempt(&chunks));
        }
        all
    }

    pub fn run(&self, model: &Model) -> Vec<f32> {
        self.run_with(|chunks| logits_of(model, chunks).unwrap())
    }
}

pub fn logits_of(model: &Model, chunks: &[Chunk<'_>]) -> Result<Vec<f32>, Error> {
    let mut all = Vec::new();
    model.forward(chunks, &mut |_, _, logits| all.extend(logits)).map(|()| all)
}

/// The largest difference, as a share of the largest number.
pub fn distance(ours: &[f32], expected: &[f32]) -> f32 {
    assert!(ours.len() == expected.len() && ours.iter().all(|x| x.is_finite()));
    let largest = |numbers: &mut dyn Iterator<Item = f32>| numbers.map(f32::abs).reduce(f32::max).unwrap();
    largest(&mut ours.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

fn simulated() -> Runtime {
    Runtime::simulated(CAPACITY_BYTES, 2).unwrap()
}

fn used_bytes(runtime: &Runtime) -> u64 {
    CAPACITY_BYTES - runtime.device_memory().unwrap().free_bytes
}

#[test]
fn weights_on_a_device_give_what_widened_ones_do_and_stay_within_the_footprint() {
    let (device, host) = (simulated(), Runtime::new(BackendKind::Candle, 2).unwrap());
    assert_eq!(host.device_memory(), None);
    for (name, q8) in VARIANTS {
        let (checkpoint, options) =
            (Checkpoint::open(&fixture(name)).unwrap(), LoadOptions { q8, ..OPTIONS });
        let (pair, footprint) = (Pair::of(&checkpoint), checkpoint.footprint(&device, options));
        let model = checkpoint.load(&device, options).unwrap();
        assert_eq!((used_bytes(&device), model.excess_bytes()), (footprint.weights_bytes, 0), "{name}");

        // Only the footprint is left, with three pages for each sequence.
        let needed_bytes = footprint.weights_bytes + footprint.workspace_bytes + 6 * footprint.page_bytes;
        device.take_from_simulated(CAPACITY_BYTES - needed_bytes);
        let distance = distance(&pair.run(&model), &pair.run(&checkpoint.load(&host, options).unwrap()));
        assert!(distance < 1e-3, "{name} is off by {distance}");
        device.take_from_simulated(0);

        assert!(used_bytes(&device) > footprint.weights_bytes);
        PAGES.concat().into_iter().for_each(|page| model.free_page(page));
        assert_eq!(used_bytes(&device), footprint.weights_bytes, "{name}");
        drop(model);
        assert_eq!(used_bytes(&device), 0, "{name}");
    }
}

#[test]
fn quantized_weights_stay_quantized() {
    let (device, host) = (simulated(), Runtime::new(BackendKind::Cpu, 1).unwrap());
    let checkpoint = Checkpoint::open(&crate::smollm2()).unwrap();
    for q8 in [false, true] {
        let [device, host] =
            [&device, &host].map(|runtime| checkpoint.footprint(runtime, LoadOptions { q8, ..OPTIONS }));
        assert!(device.weights_bytes.abs_diff(host.weights_bytes) < host.weights_bytes / 50);
        assert!(device.host_bytes > 0 && host.host_bytes == 0);
    }
}

#[test]
fn a_load_without_room_leaves_nothing() {
    let device = simulated();
    for name in ["mistral", "gemma2"] {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        // Too little for the weights, and then for the warm-up.
        for free_bytes in [100, checkpoint.footprint(&device, OPTIONS).weights_bytes + 100] {
            device.take_from_simulated(CAPACITY_BYTES - free_bytes);
            assert!(matches!(checkpoint.load(&device, OPTIONS), Err(Error::OutOfDeviceMemory)));
            assert_eq!(device.device_memory().unwrap().free_bytes, free_bytes);
        }
    }
}

#[test]
fn a_pass_that_ran_out_of_memory_can_be_run_again() {
    let device = simulated();
    for name in ["mistral", "t5", "gemma2"] {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        let (pair, model) = (Pair::of(&checkpoint), checkpoint.load(&device, OPTIONS).unwrap());
        let retried = pair.run_with(|chunks| {
            device.take_from_simulated(CAPACITY_BYTES);
            assert!(matches!(logits_of(&model, chunks), Err(Error::OutOfDeviceMemory)));
            device.take_from_simulated(0);
            // This one fails as late as it can.
            let late = model.step(chunks, &mut |chunk, _, _| match chunk {
                0 => Ok(()),
                _ => Err(Error::OutOfDeviceMemory),
            });
            assert_eq!(late.is_err(), chunks[1].logits > 0);
            if late.is_ok() { Vec::new() } else { logits_of(&model, chunks).unwrap() }
        });
        assert!(retried == pair.run(&model), "{name}");
    }
}

#[test]
fn kept_logits_outlive_the_model_and_are_charged() {
    let (checkpoint, device) = (Checkpoint::open(&fixture("mistral")).unwrap(), simulated());
    let sampling = Sampling { temperature: 1.0, seed: 3, ..Sampling::default() };
    let mut kept = Logits::new(VOCABULARY);
    assert!(kept.sample(&sampling, None, &[], &[], 0).is_err());
    for runtime in [&Runtime::new(BackendKind::Cpu, 1).unwrap(), &device, &device] {
        let model = checkpoint.load(runtime, OPTIONS).unwrap();
        let chunks = [Chunk { tokens: &[1, 2, 3], position: 0, pages: &[0], logits: 1, input: &[] }];
        let row = &logits_of(&model, &chunks).unwrap()[..VOCABULARY];
        let expected = score(row, 5, 3);
        let result = model.step(&chunks, &mut |_, _, row| {
            assert_eq!(row.score(VOCABULARY, 5, 3)?, expected);
            assert!(row.keep(&mut Logits::new(1 << 20)).unwrap_err().is_callers());
            row.keep(&mut kept)
        });
        result.unwrap();
        drop(model);
        assert_eq!(kept.score(5, 3).unwrap(), expected);
        assert_eq!(
            kept.sample(&sampling, None, &[], &[], 0).unwrap(),
            sampling.sample(row, None, &[], &[], 0)
        );
    }
    assert_eq!(used_bytes(&device), 4 * VOCABULARY as u64);
    drop(kept);
    assert_eq!(used_bytes(&device), 0);
}

#[test]
fn a_load_allocates_while_another_model_is_in_a_pass() {
    let (checkpoint, device) = (Checkpoint::open(&fixture("mistral")).unwrap(), simulated());
    let first = checkpoint.load(&device, OPTIONS).unwrap();
    let chunks = [Chunk { tokens: &[1], position: 0, pages: &[0], logits: 1, input: &[] }];
    let weights_bytes = checkpoint.footprint(&device, OPTIONS).weights_bytes;
    let second = thread::scope(|scope| {
        let mut loading = None;
        let result = first.step(&chunks, &mut |_, _, _| {
            let (before_bytes, deadline) = (used_bytes(&device), Instant::now() + Duration::from_secs(60));
            loading = Some(scope.spawn(|| checkpoint.load(&device, OPTIONS)));
            while used_bytes(&device) < before_bytes + weights_bytes {
                assert!(Instant::now() < deadline, "the load waits for the pass");
                thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        });
        result.and_then(|()| loading.unwrap().join().unwrap()).unwrap()
    });
    assert_eq!(second.excess_bytes(), 0);
    assert!(logits_of(&second, &chunks).unwrap() == logits_of(&first, &chunks).unwrap());
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_build_without_cuda_says_so() {
    let Err(Error::Input(message)) = Runtime::cuda(0, 1) else { panic!("it should be refused") };
    assert!(message.contains("--features cuda") && Runtime::cuda_devices() == 0, "{message}");
}
