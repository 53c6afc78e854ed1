//! Every kernel against candle's tensor operations, on every instruction set, at awkward sizes.

use bulkhead_kernels::{
    Activation, Attention, AttentionWindow, DType, Encoding, HeadColumns, Heads, Isa, Kernels, KvLayer,
    Mapping, Matrix, Normalization, PAGE_TOKENS, Scoring, Span, ThreadPool,
};
use candle_core::{D, Device, Result, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const DTYPES: [(DType, candle_core::DType); 3] = [
    (DType::Bf16, candle_core::DType::BF16),
    (DType::F16, candle_core::DType::F16),
    (DType::F32, candle_core::DType::F32),
];

#[test]
fn linear_and_embed() -> Result<()> {
    for (dtype, twin_dtype) in DTYPES {
        for (outputs, inputs) in [(1, 2), (15, 34), (17, 6), (64, 64), (131, 270)] {
            let w = random(&[outputs, inputs]);
            let packed = pack(&w, dtype);
            let (matrix, w) =
                (Matrix::new(Encoding::Float(dtype), outputs, inputs, packed.get()), rounded(&w, twin_dtype));
            for kernels in all_kernels() {
                let (tokens, mut out) = ([outputs as u32 - 1, 0, outputs as u32 / 2], vec![0.0; 3 * inputs]);
                kernels.embed(matrix, &tokens, &mut out);
                assert_close(&kernels, &out, &w.index_select(&Tensor::new(&tokens, &Device::Cpu)?, 0)?, 0.0);

                for rows in [1, 2, 3, 4, 5, 6, 7, 13, 50] {
                    let x = random(&[rows, inputs]);
                    let rounds_input = dtype == DType::Bf16 && kernels.isa.name() == "avx512";
                    let expected =
                        if rounds_input { rounded(&x, twin_dtype) } else { x.clone() }.matmul(&w.t()?)?;
                    let (x, mut scratch, mut out) =
                        (flat(&x), vec![0; rows * inputs / 2], vec![f32::NAN; rows * outputs]);
                    kernels.linear(&x, matrix, &mut scratch, &mut out);
                    assert_close(&kernels, &out, &expected, 2e-5);

                    let mut alone = vec![0.0; outputs];
                    kernels.linear(&x[(rows - 1) * inputs..], matrix, &mut scratch, &mut alone);
                    assert_eq!(alone, out[(rows - 1) * outputs..]);

                    kernels.add_linear(&x, matrix, &mut scratch, &mut out);
                    assert_close(&kernels, &out, &(expected * 2.0)?, 4e-5);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn attention() -> Result<()> {
    for (queries, kv, dim, tokens, window) in [
        (1, 1, 2, 5, 5),
        (6, 2, 64, 300, 300),
        (7, 1, 24, 70, 9),
        (2, 2, 80, 530, 530),
        (1, 1, 8, 600, 270),
        (50, 1, 16, 33, 33),
    ] {
        let heads = Heads { queries, kv, dim, f32_keys: dim == 80, f32_values: tokens > 500 };
        let qkv = (random(&[tokens, heads.qkv_width()]) * 2.0)?;
        let part = |start, count| {
            qkv.reshape((tokens, (), dim))?.narrow(1, start, count)?.transpose(0, 1)?.contiguous()
        };
        let cached = |start| {
            let is_wide = if start == queries { heads.f32_keys } else { heads.f32_values };
            let dtype = if is_wide { candle_core::DType::F32 } else { candle_core::DType::F16 };
            let heads = rounded(&part(start, kv)?, dtype).unsqueeze(1)?;
            heads.repeat((1, queries / kv, 1, 1))?.reshape((queries, tokens, dim))
        };
        let is_seen = |i: usize| i % tokens <= i / tokens && i / tokens - i % tokens < window;
        let mask = (0..tokens * tokens).map(|i| if is_seen(i) { 0.0 } else { -1e30f32 });
        let mask = Tensor::from_vec(mask.collect(), (tokens, tokens), &Device::Cpu)?;
        let how = Attention {
            layer: KvLayer::full(1),
            sinks: None,
            window: AttentionWindow::Causal(window),
            scoring: Scoring::scaled((dim as f32).sqrt().recip()),
            bias: None,
        };
        let scores = (part(0, queries)?.matmul(&cached(queries)?.t()?)? / (dim as f64).sqrt())?
            .broadcast_add(&mask)?;
        let expected =
            candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&cached(queries + kv)?)?.transpose(0, 1)?;

        for kernels in all_kernels() {
            let table: Vec<usize> = (0..tokens.div_ceil(PAGE_TOKENS)).rev().collect();
            let mut pages: Vec<_> =
                table.iter().map(|_| Mapping::new(heads.page_bytes(2)).unwrap()).collect();
            let mut attend = |qkv: &[f32], chunk_tokens: usize| {
                let mut out = vec![f32::NAN; tokens * queries * dim];
                let chunks = qkv
                    .chunks(chunk_tokens * heads.qkv_width())
                    .zip(out.chunks_mut(chunk_tokens * queries * dim));
                for (i, (qkv, out)) in chunks.enumerate() {
                    let spans = [Span {
                        position: i * chunk_tokens,
                        rows: qkv.len() / heads.qkv_width(),
                        block_table: table.clone(),
                        ..Span::default()
                    }];
                    kernels.store(heads, KvLayer::full(1), &spans, qkv, &mut pages);
                    kernels.attend(heads, how, &spans, &pages, qkv, out);
                }
                out
            };
            let whole = attend(&flat(&qkv), tokens);
            assert_close(&kernels, &whole, &expected, 2e-5);
            for (chunk_tokens, left_behind) in [(1, f32::NAN), (37, f32::INFINITY)] {
                attend(&vec![left_behind; qkv.elem_count()], tokens);
                assert_eq!(attend(&flat(&qkv), chunk_tokens), whole, "{}", kernels.isa.name());
            }
        }
    }
    Ok(())
}

#[test]
fn rowwise() -> Result<()> {
    for kernels in all_kernels() {
        for (rows, width) in [(1, 2), (3, 30), (9, 64), (5, 250)] {
            let (x, weight, mut out) = (random(&[rows, width]), random(&[width]), vec![0.0; rows * width]);
            kernels.norm(
                Normalization { subtracts_mean: false, epsilon: 1e-2 },
                &flat(&x),
                &flat(&weight),
                &mut out,
            );
            assert_close(&kernels, &out, &candle_nn::ops::rms_norm(&x, &weight, 1e-2)?, 1e-6);
            kernels.norm(
                Normalization { subtracts_mean: true, epsilon: 1e-2 },
                &flat(&x),
                &flat(&weight),
                &mut out,
            );
            assert_close(
                &kernels,
                &out,
                &candle_nn::ops::layer_norm(&x, &weight, &weight.zeros_like()?, 1e-2)?,
                1e-6,
            );

            let x = (x * 9.0)?;
            for (function, expected) in [
                (Activation::Gelu, x.gelu_erf()?),
                (Activation::GeluTanh, x.gelu()?),
                (Activation::Relu, x.relu()?),
                (Activation::Sigmoid, candle_nn::ops::sigmoid(&x)?),
            ] {
                kernels.activate(function, &flat(&x), width, &mut out);
                assert_close(&kernels, &out, &expected, 1e-6);
            }
            let mut capped = flat(&x);
            kernels.soft_cap(4.0, width, &mut capped);
            assert_close(&kernels, &capped, &((&x / 4.0)?.tanh()? * 4.0)?, 2e-6);
            for scale in [3.0, 200.0] {
                let gate_up = (random(&[rows, 2 * width]) * scale)?;
                kernels.activate(Activation::Silu, &flat(&gate_up), width, &mut out);
                assert_close(&kernels, &out, &candle_nn::ops::swiglu(&gate_up)?, 1e-6);
            }

            let (qkv, angles) = (random(&[1, rows, 4, width]), random(&[rows, width / 2]));
            let (cos, sin, mut out) = (angles.cos()?, angles.sin()?, flat(&qkv));
            kernels.rope(
                HeadColumns { start: 0, count: 3, dim: width },
                &flat(&Tensor::cat(&[&cos, &sin], 1)?),
                4 * width,
                &mut out,
            );
            let rotated = candle_nn::rotary_emb::rope_thd(&qkv.narrow(2, 0, 3)?.contiguous()?, &cos, &sin)?;
            assert_close(&kernels, &out, &Tensor::cat(&[rotated, qkv.narrow(2, 3, 1)?], 2)?, 1e-6);
        }
    }
    Ok(())
}

#[test]
fn softmax() -> Result<()> {
    for kernels in all_kernels() {
        for len in [1, 15, 16, 1001] {
            let x = (random(&[len]) * 30.0)?;
            let mut weights = [vec![f32::NAN, f32::NEG_INFINITY], flat(&x)].concat();
            let max = kernels.isa.max(&weights);
            assert_eq!(max, x.max(0)?.to_scalar::<f32>()?);
            let sum = kernels.isa.exp_and_sum(&mut weights, max, 0.5);
            assert_eq!(weights[..2], [0.0, 0.0]);
            let shares: Vec<f32> = weights[2..].iter().map(|weight| weight / sum).collect();
            assert_close(&kernels, &shares, &candle_nn::ops::softmax(&(x * 0.5)?, 0)?, 1e-6);
        }
    }
    Ok(())
}

fn all_kernels() -> impl Iterator<Item = Kernels> {
    Isa::available().map(|isa| Kernels { isa, pool: ThreadPool::new(3).unwrap() })
}

/// Seeded by the shape, so the same shape always gets the same numbers.
fn random(shape: &[usize]) -> Tensor {
    let mut random = StdRng::seed_from_u64(shape.iter().fold(0, |seed, &len| seed * 1009 + len as u64));
    let numbers = (0..shape.iter().product()).map(|_: usize| random.random_range(-1.0..1.0f32));
    Tensor::from_vec(numbers.collect(), shape, &Device::Cpu).unwrap()
}

fn flat(x: &Tensor) -> Vec<f32> {
    x.flatten_all().unwrap().to_vec1().unwrap()
}

fn rounded(x: &Tensor, dtype: candle_core::DType) -> Tensor {
    x.to_dtype(dtype).unwrap().to_dtype(candle_core::DType::F32).unwrap()
}

fn pack(w: &Tensor, dtype: DType) -> Mapping {
    let (rows, columns) = w.dims2().unwrap();
    let mut source = vec![0; rows * columns * dtype.size_bytes()];
    DType::F32.convert(bytemuck::cast_slice(&flat(w)), dtype, &mut source);
    let mut packed = Mapping::new(Matrix::size_bytes(Encoding::Float(dtype), rows, columns)).unwrap();
    Matrix::pack(Encoding::Float(dtype), columns, &source, packed.get_mut());
    packed
}

#[track_caller]
fn assert_close(kernels: &Kernels, actual: &[f32], expected: &Tensor, tolerance: f32) {
    assert_eq!(actual.len(), expected.elem_count());
    for (i, (a, b)) in actual.iter().zip(flat(expected)).enumerate() {
        let (isa, shape) = (kernels.isa.name(), expected.shape());
        assert!(
            (a - b).abs() <= tolerance * (1.0 + b.abs()),
            "{isa}: number {i} of {shape:?} is {a}, not {b}"
        );
    }
}
