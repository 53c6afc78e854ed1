//! Products with quantized weights against plain arithmetic, on every instruction set.
//!
//! Nothing here needs candle, so `scripts/check-neon` runs it too.

use std::array::from_fn;

use bulkhead_kernels::Quant::*;
use bulkhead_kernels::{
    Encoding, GROUP_COLUMNS, Group, Isa, Kernels, Mapping, Matrix, Quant, SUPER_BLOCK_GROUPS, SuperBlock,
    ThreadPool,
};
use bytemuck::cast_slice;
use half::f16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Each format with the bits of a code, and those that a weight takes in memory.
const FORMATS: [(Quant, u32, f64); 9] = [
    (Q8, 8, 8.5),
    (Q6, 6, 7.0),
    (Q5, 5, 5.5),
    (Q4, 4, 4.5),
    (Q5Offset, 5, 6.0),
    (Q4Offset, 4, 5.0),
    (Q6K, 6, 6.5625),
    (Q5K, 5, 5.5),
    (Q4K, 4, 4.5),
];
const OUTPUTS: usize = 37;
const COLUMNS: usize = 2 * SUPER_BLOCK_GROUPS * GROUP_COLUMNS;

#[test]
fn packed_weights_take_their_bits_and_read_back_exactly() {
    for (quant, code_bits, weight_bits) in FORMATS {
        let weights = Weights::new(quant, code_bits);
        assert_eq!((8 * weights.encoding.packed_row_bytes(COLUMNS)) as f64, weight_bits * COLUMNS as f64);
        let mut table = vec![f32::NAN; OUTPUTS * COLUMNS];
        kernels(Isa::PORTABLE).embed(weights.matrix(), &Vec::from_iter(0..OUTPUTS as u32), &mut table);
        assert!(table == weights.numbers, "{quant:?}");
    }
}

#[test]
fn a_product_is_that_of_the_weights_and_the_rounded_inputs() {
    let x = inputs(19);
    for (quant, code_bits, _) in FORMATS {
        let weights = Weights::new(quant, code_bits);
        for isa in Isa::available() {
            let (out, rounded) = (product(&kernels(isa), &x, weights.matrix()), rounded(isa, quant, &x));
            for (i, &actual) in out.iter().enumerate() {
                let (x, w) = (&rounded[i / OUTPUTS * COLUMNS..], &weights.numbers[i % OUTPUTS * COLUMNS..]);
                let terms = (0..COLUMNS).map(|column| x[column] * f64::from(w[column]));
                let (expected, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
                let error = (f64::from(actual) - expected).abs();
                assert!(
                    error <= 2e-6 * size,
                    "{} {quant:?}: number {i} is {actual}, not {expected}",
                    isa.name()
                );
            }
        }
    }
}

#[test]
fn a_row_s_product_is_the_same_in_any_batch() {
    let x = inputs(67);
    for (quant, code_bits, _) in FORMATS {
        let weights = Weights::new(quant, code_bits);
        for kernels in Isa::available().map(kernels) {
            let whole = product(&kernels, &x, weights.matrix());
            for rows in [1, 2, 3, 8, 9, 64, 65] {
                let last = product(&kernels, &x[x.len() - rows * COLUMNS..], weights.matrix());
                assert!(whole.ends_with(&last), "{} {quant:?}, {rows} rows", kernels.isa.name());
            }
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row_alone() {
    for (quant, code_bits, _) in FORMATS {
        let (weights, mut x) = (Weights::new(quant, code_bits), inputs(3));
        (x[5], x[COLUMNS + 300]) = (f32::NAN, f32::INFINITY);
        for isa in Isa::available() {
            let out = product(&kernels(isa), &x, weights.matrix());
            assert!(
                out.iter().enumerate().all(|(i, sum)| sum.is_nan() == (i < 2 * OUTPUTS)),
                "{}",
                isa.name()
            );
        }
    }
}

#[test]
fn a_matrix_can_permute_its_inputs_and_write_only_some_outputs() {
    let (x, order) = (inputs(9).split_off(8 * COLUMNS), Vec::from_iter((0..COLUMNS as u32).rev()));
    let backwards = Vec::from_iter(x.iter().rev().copied());
    for (quant, code_bits, _) in FORMATS {
        let weights = Weights::new(quant, code_bits);
        let band = weights.matrix().starting_at(2).with_column_order(Some(&order));
        assert!(band.covering(0..2).is_none() && band.covering(2 + OUTPUTS..99).is_none());
        for kernels in Isa::available().map(kernels) {
            let whole = product(&kernels, &x, weights.matrix());
            for (outputs, rows) in [(0..99, 0..OUTPUTS), (3..7, 0..5), (36..38, 32..36)] {
                let (mut out, mut expected) = ([7.0; OUTPUTS + 3], [7.0; OUTPUTS + 3]);
                kernels.linear(&backwards, band.covering(outputs).unwrap(), &mut [0; COLUMNS / 2], &mut out);
                expected[2..][rows.clone()].copy_from_slice(&whole[rows]);
                assert_eq!(out, expected);
            }
        }
    }
}

struct Weights {
    encoding: Encoding,
    packed: Mapping,
    numbers: Vec<f32>,
}

impl Weights {
    /// The first rows have only the most extreme codes, signed or not, where a sum of 16 bits would overflow first.
    fn new(quant: Quant, code_bits: u32) -> Self {
        let (mut random, most) = (StdRng::seed_from_u64(0), u8::MAX >> (8 - code_bits));
        let extremes = [0, most / 2, most / 2 + 1, most];
        let mut source: Vec<u8> = Vec::new();
        for block in 0..OUTPUTS * 2 {
            let factors = [(); 2].map(|()| random.random_range(-0.01..0.01));
            let factors = if quant == Q6K { [factors[0]; 2] } else { factors };
            let group = |_| {
                let codes =
                    from_fn(|_| extremes.get(block / 2).copied().unwrap_or(random.random_range(0..=most)));
                (codes, from_fn(|_| random.random_range(if quant == Q6K { -128..=127 } else { 0..=63 })))
            };
            let super_block = SuperBlock::new(factors.map(f16::from_f32), group);
            match quant.has_super_blocks() {
                true => source.extend(cast_slice::<_, u8>(&[super_block])),
                false => source.extend(cast_slice::<Group, u8>(&super_block.flatten())),
            }
        }
        let encoding = Encoding::Quantized(quant);
        let (mut packed, mut numbers) = (
            Mapping::new(Matrix::size_bytes(encoding, OUTPUTS, COLUMNS)).unwrap(),
            vec![0.0; OUTPUTS * COLUMNS],
        );
        Matrix::pack(encoding, COLUMNS, &source, packed.get_mut());
        encoding.dequantize(&source, &mut numbers);
        Self { encoding, packed, numbers }
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.encoding, OUTPUTS, COLUMNS, self.packed.get())
    }
}

/// The first rows bring a pair of products, or the eight or sixteen of a narrow sum, as near to overflow as can be.
fn inputs(rows: usize) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(1);
    let number = |i: usize| match (i / COLUMNS, i % GROUP_COLUMNS) {
        (0, _) => 1.0,
        (1, _) => -1.0,
        (3, 0 | 1) => 1.0,
        (4, 2) => -1.0,
        (4, 3) => 1.0,
        (2..=4, _) => 0.0,
        // All eight of these are rounded up.
        (5, column) => {
            if column == 0 {
                30.7
            } else {
                31.52
            }
        }
        _ => random.random_range(-1.0..1.0f32).powi(3),
    };
    (0..rows * COLUMNS).map(number).collect()
}

/// Each group in 8 bits. Beside 8-bit weights, AVX2 also bounds each pair and each narrow sum.
fn rounded(isa: Isa, quant: Quant, x: &[f32]) -> Vec<f64> {
    let round = |group: &[f32]| {
        let pair = |first: usize| group[first].abs() + group[first + 1].abs();
        let narrow_sum =
            |first: usize| (pair(first) + pair(first + 8)) + (pair(first + 4) + pair(first + 12));
        let largest = if isa.name() == "avx2" && quant == Q8 {
            let narrow_sums = [0, 2, 16, 18].map(|first| narrow_sum(first) * (127.0 / 251.0));
            let pairs = group.chunks(2).flat_map(|pair| [pair[0], pair[1], pair[0] + pair[1]]);
            pairs.map(f32::abs).chain(narrow_sums).fold(1e-9, f32::max)
        } else {
            group.iter().map(|x| x.abs()).fold(1e-9, f32::max)
        };
        let code = |x: &f32| f64::from((x * (127.0 / largest)).round_ties_even());
        Vec::from_iter(group.iter().map(|x| code(x) * f64::from(largest / 127.0)))
    };
    x.chunks(GROUP_COLUMNS).flat_map(round).collect()
}

fn product(kernels: &Kernels, x: &[f32], w: Matrix<'_>) -> Vec<f32> {
    let mut out = vec![f32::NAN; x.len() / COLUMNS * OUTPUTS];
    kernels.linear(x, w, &mut vec![0; x.len() / 2], &mut out);
    out
}

fn kernels(isa: Isa) -> Kernels {
    Kernels { isa, pool: ThreadPool::new(3).unwrap() }
}
