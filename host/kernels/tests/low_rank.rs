//! Low-rank products on every instruction set, against the same sums in `f64`.

use bulkhead_kernels::{Isa, Kernels, LowRank, LowRankInput, LowRankShape, MAX_RANK, Mapping, ThreadPool};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const ROWS: usize = 9;
const FIRST_OUTPUT: usize = 3;

fn numbers(len: usize, magnitude: f32) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(len as u64);
    (0..len).map(|_| random.random_range(-magnitude..magnitude)).collect()
}

#[test]
fn a_product_adds_to_its_own_rows_and_columns_at_any_size_and_magnitude() {
    let sizes = [(1, 1, 1, 0), (16, 64, 32, 0), (3, 37, 17, -30), (33, 20, 70, 20), (MAX_RANK, 6, 5, 0)];
    for (rank, inputs, outputs, exponent) in sizes {
        let (shape, width) = (LowRankShape { rank, inputs, outputs }, FIRST_OUTPUT + outputs + 2);
        let (a, b) =
            (numbers(rank * inputs, 2f32.powi(exponent)), numbers(outputs * rank, 2f32.powi(-exponent)));
        let mut packed = Mapping::new(shape.size_bytes()).unwrap();
        shape.pack(&a, &b, 0.5, packed.get_mut());
        let w = LowRank { shape, packed: packed.get(), first_output: FIRST_OUTPUT };

        let (x, before) = (numbers(ROWS * inputs, 1.0), numbers(ROWS * width, 1.0));
        let mut expected = Vec::from_iter(before.iter().map(|&number| f64::from(number)));
        for row in (0..ROWS).filter(|&row| row != 1) {
            for (inner, a) in a.chunks(inputs).enumerate() {
                let reduced: f64 = a.iter().zip(&x[row * inputs..]).map(|(&a, &x)| f64::from(a * x)).sum();
                for (sum, b) in expected[row * width + FIRST_OUTPUT..].iter_mut().zip(b.chunks(rank)) {
                    *sum += 0.5 * f64::from(b[inner]) * reduced;
                }
            }
        }
        let added: f64 = expected.iter().zip(&before).map(|(sum, &old)| (sum - f64::from(old)).powi(2)).sum();
        for isa in Isa::available() {
            let (kernels, mut out) = (Kernels { isa, pool: ThreadPool::new(3).unwrap() }, before.clone());
            kernels.add_low_rank(LowRankInput::Rows(&x), &[(0..1, w), (2..ROWS, w)], width, &mut out);
            let mut error = 0.0;
            for ((&ours, &before), &expected) in out.iter().zip(&before).zip(&expected) {
                assert!(ours == before || expected != f64::from(before), "{shape:?} wrote elsewhere");
                error += (f64::from(ours) - expected).powi(2);
            }
            // Rounding both matrices to bf16 would give about 0.002.
            let error = (error / added).sqrt();
            assert!(error < 5e-4, "{shape:?} is off by {error} on {}", isa.name());
        }
    }
}

#[test]
#[should_panic(expected = "is_sorted_by")]
fn products_that_would_race_are_refused() {
    let shape = LowRankShape { rank: 1, inputs: 2, outputs: 2 };
    let packed = Mapping::new(shape.size_bytes()).unwrap();
    let w = LowRank { shape, packed: packed.get(), first_output: 0 };
    let kernels = Kernels { isa: Isa::PORTABLE, pool: ThreadPool::new(1).unwrap() };
    kernels.add_low_rank(LowRankInput::Tokens(&[0; 3]), &[(0..2, w), (1..3, w)], 2, &mut [0.0; 6]);
}
