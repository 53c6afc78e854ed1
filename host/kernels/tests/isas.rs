//! Every instruction set against `portable`, which `twin.rs` checks against candle.
//!
//! Nothing here needs candle, so `scripts/check-neon` can build it for another CPU in a minute.

use std::array::from_fn;

use bulkhead_kernels::{
    Activation, Attention, AttentionWindow, Bias, ConvShape, DType, Decay, DeltaHeads, Encoding, HeadColumns,
    Heads, Isa, Kernels, KvLayer, Mapping, Matrix, Normalization, PAGE_TOKENS, ScaleGrowth, Scoring, Span,
    States, ThreadPool,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

#[test]
fn the_chosen_instruction_set_exists_and_all_pass_the_start_up_check() {
    assert!(Isa::available().any(|isa| Ok(isa) == Isa::chosen()), "{:?}", Isa::chosen());
    assert!(Isa::available().all(Isa::passes_self_check));
}

#[test]
fn float_products() {
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let w = numbers(131 * 70);
        let mut source = vec![0; w.len() * dtype.size_bytes()];
        DType::F32.convert(bytemuck::cast_slice(&w), dtype, &mut source);
        check_products(Encoding::Float(dtype), 70, &source, &numbers(27 * 70));
    }
}

#[test]
fn attention() {
    let bias = Bias { buckets: &[0, 1, 2, 3, 4], weights: &numbers(5 * 7) };
    for (queries, kv, dim, tokens, window) in
        [(6, 2, 64, 300, 300), (7, 1, 24, 70, 9), (1, 1, 80, 1100, 1050)]
    {
        let heads = Heads { queries, kv, dim, f32_keys: dim == 80, f32_values: tokens > 500 };
        let how = Attention {
            layer: KvLayer::full(1),
            sinks: (dim == 64).then_some(&[-3.0, 0.0, 1.0, 2.0, 5.0, 90.0]),
            window: AttentionWindow::Causal(window),
            scoring: Scoring {
                scale: 0.3,
                growth: (dim == 64).then_some(ScaleGrowth { rate: 0.2, period_tokens: 50 }),
                soft_cap: (dim == 64).then_some(1.5),
            },
            bias: (dim == 24).then_some(bias),
        };
        let (qkv, table) =
            (numbers(tokens * heads.qkv_width()), Vec::from_iter((0..tokens.div_ceil(PAGE_TOKENS)).rev()));
        compare(2e-5, |kernels| {
            let mut pages: Vec<_> =
                table.iter().map(|_| Mapping::new(heads.page_bytes(2)).unwrap()).collect();
            let span =
                |position, rows| [Span { position, rows, block_table: table.clone(), ..Span::default() }];
            // What a reused page still holds must not matter.
            kernels.store(heads, KvLayer::full(1), &span(0, tokens), &vec![f32::NAN; qkv.len()], &mut pages);
            let mut attend = |position: usize, rows: usize| {
                let x = &qkv[position * heads.qkv_width()..][..rows * heads.qkv_width()];
                let mut out = vec![f32::NAN; rows * queries * dim];
                kernels.store(heads, KvLayer::full(1), &span(position, rows), x, &mut pages);
                kernels.attend(heads, how, &span(position, rows), &pages, x, &mut out);
                out
            };
            let whole = attend(0, tokens - 1);
            for rows in 1..=13 {
                assert_eq!(attend(tokens - 1 - rows, rows), whole[whole.len() - rows * queries * dim..]);
            }
            whole
        });
    }
}

#[test]
fn a_position_bias_is_that_of_each_key_s_bucket() {
    let (heads, tokens) = (Heads { queries: 2, kv: 2, dim: 2, f32_keys: false, f32_values: true }, 300);
    // The queries are zero, so the bias alone weighs the values, which are their positions.
    let x = Vec::from_iter(
        (0..tokens).flat_map(|at| from_fn::<_, 12, _>(|i| if i < 8 { 0.0 } else { at as f32 })),
    );
    let spans =
        [Span { rows: tokens, encoder_tokens: tokens, block_table: (0..10).collect(), ..Span::default() }];
    for reach in [0, 3, 128, 400] {
        let (buckets, weights) = (Vec::from_iter((0..=2 * reach).map(|i| i * 5 % 9)), numbers(9 * 2));
        let how = Attention {
            layer: KvLayer::full(0),
            window: AttentionWindow::EncoderInput,
            scoring: Scoring::scaled(1.0),
            bias: Some(Bias { buckets: &buckets, weights: &weights }),
            sinks: None,
        };
        for isa in Isa::available() {
            let kernels = Kernels { isa, pool: ThreadPool::new(1).unwrap() };
            let mut pages = Vec::from_iter((0..10).map(|_| Mapping::new(heads.page_bytes(1)).unwrap()));
            let mut out = vec![f32::NAN; tokens * 4];
            kernels.store(heads, how.layer, &spans, &x, &mut pages);
            kernels.attend(heads, how, &spans, &pages, &x, &mut out);
            for (i, actual) in out.iter().step_by(2).enumerate() {
                let weight = |key| weights[Bias::bucket(&buckets, i / 2, key) as usize * 2 + i % 2].exp();
                let weighted: f32 = (0..tokens).map(|key| weight(key) * key as f32).sum();
                let expected = weighted / (0..tokens).map(weight).sum::<f32>();
                assert!((actual - expected).abs() < 3e-3, "{}: {actual}, not {expected}", isa.name());
            }
        }
    }
}

#[test]
fn recurrent_mixers_give_the_same_rows_wherever_chunks_are_cut() {
    let heads = DeltaHeads { keys: 2, values: 6, key_dim: 34, value_dim: 22, is_tiled: false };
    let conv = ConvShape { channels: heads.qkv_width(), taps: 4, activation: Some(Activation::Silu) };
    let (tokens, width, weights) = (11, heads.input_width(), numbers(conv.taps * conv.channels));
    let (input, bias) = (numbers(tokens * width), numbers(conv.channels));
    let decay = Decay { rates: &[-0.01, -0.1, -0.5, -1.0, -3.0, -200.0], biases: &numbers(heads.values) };
    compare(1e-5, |kernels| {
        let mut pages = [Mapping::new((conv.state_len() + heads.state_len()) * size_of::<f32>()).unwrap()];
        let mut run = |chunk_tokens: usize| {
            // What a reused slot still holds must not matter.
            pages[0].get_mut().fill(f32::NAN);
            let (mut x, mut out) = (input.clone(), vec![f32::NAN; tokens * heads.value_width()]);
            let chunks =
                x.chunks_mut(chunk_tokens * width).zip(out.chunks_mut(chunk_tokens * heads.value_width()));
            for (i, (x, out)) in chunks.enumerate() {
                let spans = &[Span { position: i * chunk_tokens, rows: x.len() / width, ..Span::default() }];
                kernels.convolve(
                    conv,
                    &weights,
                    Some(&bias),
                    States { spans, pages: &mut pages, offset: 0 },
                    x,
                );
                kernels.delta_rule(
                    heads,
                    decay,
                    States { spans, pages: &mut pages, offset: conv.state_len() },
                    x,
                    out,
                );
            }
            out
        };
        let whole = run(tokens);
        assert!(run(1) == whole && run(2) == whole && run(5) == whole);
        whole
    });
}

#[test]
fn rowwise() {
    let (rows, width) = (5, 54);
    let (x, weight) = (Vec::from_iter(numbers(rows * 4 * width).iter().map(|x| 30.0 * x)), numbers(width));
    for subtracts_mean in [false, true] {
        compare(1e-6, |kernels| {
            let mut out = vec![f32::NAN; x.len()];
            kernels.norm(Normalization { subtracts_mean, epsilon: 1e-2 }, &x, &weight, &mut out);
            out
        });
    }
    use Activation::*;
    for function in [Silu, Gelu, GeluTanh, Relu, Sigmoid, ClampedSwiglu { alpha: 1.7, limit: 7.0 }] {
        compare(5e-6, |kernels| {
            let mut out = vec![f32::NAN; x.len() / 2];
            kernels.activate(function, &x, width, &mut out);
            out
        });
    }
    compare(0.0, |kernels| {
        let (heads, mut qkv) = (HeadColumns { start: width, count: 2, dim: width }, x.clone());
        kernels.rope(heads, &numbers(rows * 38), 4 * width, &mut qkv);
        qkv
    });
    compare(1e-6, |kernels| {
        let mut weights = [&[f32::NAN, f32::NEG_INFINITY], &x[..]].concat();
        let max = kernels.isa.max(&weights);
        let sum = kernels.isa.exp_and_sum(&mut weights, max, 0.5);
        [weights, vec![max, sum]].concat()
    });
}

/// Multiplies the first row of `x`, then the first two, and so on, which covers every shape of tile.
fn check_products(encoding: Encoding, columns: usize, source: &[u8], x: &[f32]) {
    let outputs = source.len() / encoding.row_bytes(columns);
    let mut packed = Mapping::new(Matrix::size_bytes(encoding, outputs, columns)).unwrap();
    Matrix::pack(encoding, columns, source, packed.get_mut());
    let w = Matrix::new(encoding, outputs, columns, packed.get());
    compare(2e-5, |kernels| {
        let product = |x: &[f32]| {
            let mut out = vec![f32::NAN; x.len() / columns * outputs];
            kernels.linear(x, w, &mut vec![0; x.len() / 2], &mut out);
            out
        };
        let whole = product(x);
        for rows in 1..x.len() / columns {
            assert_eq!(product(&x[..rows * columns]), whole[..rows * outputs], "{encoding:?}, {rows} rows");
        }
        whole
    });
}

#[track_caller]
fn compare(tolerance: f32, run: impl Fn(&Kernels) -> Vec<f32>) {
    let expected = run(&Kernels { isa: Isa::PORTABLE, pool: ThreadPool::new(1).unwrap() });
    for isa in Isa::available() {
        let actual = run(&Kernels { isa, pool: ThreadPool::new(3).unwrap() });
        for (i, (a, b)) in actual.iter().zip(&expected).enumerate() {
            assert!(
                (a - b).abs() <= tolerance * (1.0 + b.abs()),
                "{}: number {i} is {a}, not {b}",
                isa.name()
            );
        }
    }
}

/// Numbers from -1 to 1 that are exact in bf16, so that rounding the inputs changes nothing.
fn numbers(len: usize) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(len as u64);
    (0..len).map(|_| f32::from(random.random_range(-255..=255i16)) / 256.0).collect()
}
