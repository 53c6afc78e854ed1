//! Measures peak memory bandwidth and arithmetic throughput: the roofline that benchmarks compare with.

use std::array::from_fn;
use std::hint::black_box;
use std::io;
use std::time::Instant;

use crate::isa::with_simd;
use crate::linear::PREFETCH_BYTES;
use crate::simd::{LANES, Simd, prefetch};
use crate::{DType, Encoding, Kernels, Mapping};

/// Far more than a CPU's cache holds.
const READ_BYTES: usize = 512 << 20;
const READ_TASK_BYTES: usize = 1 << 18;

/// A few milliseconds of multiplying for each thread.
const THREAD_TASKS: usize = 64;
const TASK_STEPS: usize = 1 << 14;

/// Only the fastest round counts, since whatever else the machine does can only slow a round.
const ROUNDS: usize = 10;

impl Kernels {
    /// Measures how fast memory is read, with whichever number of streams for each thread is fastest.
    pub fn peak_bytes_per_second(&self) -> io::Result<f64> {
        let mut block = Mapping::huge(READ_BYTES)?;
        // Untouched pages would all be one page of zeros.
        block.get_mut::<u8>().fill(1);
        let lines = |task: usize| &block.get::<u8>()[task * READ_TASK_BYTES..][..READ_TASK_BYTES];
        let tasks = READ_BYTES / READ_TASK_BYTES;
        let seconds = [
            self.best_seconds(tasks, &|task| with_simd!(self.isa, s => read::<_, 1>(s, lines(task)))),
            self.best_seconds(tasks, &|task| with_simd!(self.isa, s => read::<_, 2>(s, lines(task)))),
            self.best_seconds(tasks, &|task| with_simd!(self.isa, s => read::<_, 4>(s, lines(task)))),
        ];
        Ok(READ_BYTES as f64 / seconds.into_iter().fold(f64::MAX, f64::min))
    }

    /// Measures multiplications and additions a second, with this encoding's instruction and all operands in
    /// registers.
    pub fn peak_operations_per_second(&self, encoding: Encoding) -> f64 {
        let tasks = THREAD_TASKS * self.pool.threads();
        let task = || with_simd!(self.isa, s => multiply(s, encoding));
        (tasks * task()) as f64 / self.best_seconds(tasks, &|_| _ = task())
    }

    fn best_seconds(&self, tasks: usize, job: &(dyn Fn(usize) + Sync)) -> f64 {
        let _awake = self.pool.keep_awake();
        let round = |_| {
            let start = Instant::now();
            self.pool.run(tasks, job);
            start.elapsed().as_secs_f64()
        };
        (0..ROUNDS).map(round).fold(f64::MAX, f64::min)
    }
}

#[inline(always)]
fn read<S: Simd, const STREAMS: usize>(s: S, bytes: &[u8]) {
    let lines: &[[f32; LANES]] = bytemuck::cast_slice(bytes);
    let (steps, mut largest) = (lines.len() / STREAMS, [s.splat(0.0); STREAMS]);
    for step in 0..steps {
        for (stream, largest) in largest.iter_mut().enumerate() {
            let line = &lines[stream * steps + step];
            prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES / STREAMS));
            *largest = s.max(s.load(line), *largest);
        }
    }
    black_box(largest);
}

/// Returns the number of operations done.
#[inline(always)]
fn multiply<S: Simd>(s: S, encoding: Encoding) -> usize {
    // Enough independent sums to fill the multipliers, and few enough to stay in registers.
    if const { S::REGISTERS >= 32 } {
        multiply_sums::<S, 24>(s, encoding)
    } else {
        multiply_sums::<S, 6>(s, encoding)
    }
}

#[inline(always)]
fn multiply_sums<S: Simd, const SUMS: usize>(s: S, encoding: Encoding) -> usize {
    // The compiler must not see that the operands repeat, or it would multiply them once.
    let words: [[u32; SUMS]; 4] = black_box(from_fn(|_| [0x3c00_3c00; SUMS]));
    let w = black_box([0x3c00_3c00; LANES]);
    macro_rules! repeat {
        ($zero:expr, $sum:ident, $x:ident => $next:expr) => {{
            let mut sums = [$zero; SUMS];
            for _ in 0..TASK_STEPS / words.len() {
                for words in black_box(&words) {
                    for ($sum, &$x) in sums.iter_mut().zip(words) {
                        *$sum = $next;
                    }
                }
            }
            black_box(&{ sums });
        }};
    }
    let (bytes, floats) = (s.load_words(&w), s.load_high_bf16(&w));
    let terms = match encoding {
        Encoding::Quantized(_) => {
            repeat!(s.splat_word(0), sum, x => s.dot_bytes(*sum, bytes, x));
            4
        }
        Encoding::Float(DType::Bf16) if S::HAS_BF16_DOT => {
            repeat!(s.splat(0.0), sum, x => s.dot_bf16(*sum, &w, x));
            2
        }
        Encoding::Float(_) => {
            repeat!(s.splat(0.0), sum, x => s.mul_add(floats, s.splat(f32::from_bits(x)), *sum));
            1
        }
    };
    2 * terms * LANES * SUMS * TASK_STEPS
}
