//! The check at start-up: each kernel against tensor operations on the same device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bulkhead_kernels::cuda::{self, Gpu, Kernel, Packed, Paging};
use bulkhead_kernels::{Draw, Edit, Encoding, GROUP_COLUMNS, Group, Heads, Quant, Sight, Span};
use candle_core::Tensor;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::matrix::{Held, Matrix};
use super::{Candle, Device, failed};
use crate::backend::{Attending, Backend};
use crate::decoder::{RelativeBias, VectorId};
use crate::{DType, Error, Isa, PAGE_TOKENS};

/// Names kernels to do without, with commas between them.
const SKIP_VARIABLE: &str = "BULKHEAD_SKIP_KERNELS";

/// Grouped heads that overflow a warp, with a rope over all of a head; and plain ones, with wide keys and
/// a rope over a part.
const SHAPES: [(Heads, usize); 2] = [
    (Heads { queries: 10, kv: 2, dim: 64, wide_keys: false }, 64),
    (Heads { queries: 2, kv: 2, dim: 136, wide_keys: true }, 34),
];

/// How a kernel did.
#[derive(Clone, Debug)]
pub struct KernelCheck {
    /// Which.
    pub kernel: Kernel,
    /// Why it is not used, if it is not.
    pub fault: Option<String>,
}

struct Checker<'a> {
    device: &'a Arc<Device>,
    gpu: &'a Gpu,
    random: StdRng,
}

/// The device uses no kernel until this has returned, so the back end's own operations are the twin.
pub(super) fn run(device: &Arc<Device>, gpu: &Gpu) -> Result<Vec<KernelCheck>, Error> {
    let skipped = std::env::var(SKIP_VARIABLE).unwrap_or_default();
    let skipped: Vec<_> = skipped.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let names = Kernel::ALL.map(|kernel| kernel.to_string());
    if let Some(name) = skipped.iter().find(|&name| !names.iter().any(|known| known == name)) {
        return Err(Error::Input(format!(
            "{SKIP_VARIABLE} has {name:?}, but the kernels are {}",
            names.join(", ")
        )));
    }

    let mut checker = Checker { device, gpu, random: StdRng::seed_from_u64(0) };
    // Without these, every kernel would take the blame for candle's.
    checker.numbers(1, 2).and_then(|x| device.run(|_| x.exp()?.sum_all()?.to_scalar::<f32>())).map_err(|cause| {
        Error::Input(format!(
            "candle's kernels do not run on {} ({cause}); build with CUDA_COMPUTE_CAP set to this GPU's or to 80, \
             and a toolkit no newer than the driver",
            gpu.name()
        ))
    })?;
    let check = |kernel: Kernel| {
        let result = match kernel {
            _ if skipped.contains(&&*kernel.to_string()) => {
                Err(Error::Input(format!("{SKIP_VARIABLE} names it")))
            }
            Kernel::Store => SHAPES.into_iter().try_for_each(|(heads, rotary)| checker.store(heads, rotary)),
            Kernel::Attention => SHAPES.into_iter().try_for_each(|(heads, _)| checker.attention(heads)),
            Kernel::Product => checker.product(&[DType::Bf16, DType::F16, DType::F32].map(Encoding::Float)),
            Kernel::Quantized => {
                let quants = [Quant::Q8, Quant::Q6, Quant::Q5, Quant::Q4, Quant::Q5Offset, Quant::Q4Offset];
                checker.product(&quants.map(Encoding::Quantized))
            }
            Kernel::Sampling => checker.sampling(),
        };
        // After a bad address, CUDA fails everything until the process ends.
        gpu.synchronize().map_err(|cause| {
            Error::Input(format!(
                "the {kernel} kernel stopped the GPU ({cause}); add {kernel} to {SKIP_VARIABLE}"
            ))
        })?;
        let fault = result.err().map(|cause| cause.to_string());
        if let Some(fault) = &fault {
            tracing::warn!(
                "the {kernel} kernel is not used on {}, which will be slower: {fault}",
                gpu.name()
            );
        }
        Ok(KernelCheck { kernel, fault })
    };
    Kernel::ALL.into_iter().map(check).collect()
}

impl Checker<'_> {
    fn store(&mut self, heads: Heads, rotary: usize) -> Result<(), Error> {
        let (twin, spans) = (self.backend(heads)?, spans(0));
        let rows = spans.iter().map(|span| span.rows).sum();
        let (mut x, rotations) = (self.numbers(rows, heads.qkv_width())?, self.numbers(rows, rotary)?);
        let (ours, our_x) = (self.pages(&twin)?, x.copy().map_err(failed)?);
        let mut pages = [twin.page()?, twin.page()?, twin.page()?, twin.page()?];
        for (page, ours) in pages.iter_mut().zip(&ours) {
            page.keys_values = ours.copy().map_err(failed)?;
        }

        twin.rope_and_store(&rotations, &mut x, 1, &spans, &mut pages)?;
        let paging = Paging::new(heads, &spans, ours.clone()).map_err(failed)?;
        self.gpu.store(&paging, 1, Some(&rotations), &our_x).map_err(failed)?;
        compare(&our_x, &x, 1e-5)?;
        // A number that differs in its last bit can round to another f16.
        ours.iter().zip(&pages).try_for_each(|(ours, page)| compare(ours, &page.keys_values, 2e-3))
    }

    fn attention(&mut self, heads: Heads) -> Result<(), Error> {
        let mut twin = self.backend(heads)?;
        let (tensors, weights) = (self.pages(&twin)?, self.numbers(5, heads.queries)?);
        let pages = tensors.iter().map(|tensor| {
            twin.page().map(|mut page| {
                page.keys_values = tensor.clone();
                page
            })
        });
        let pages = pages.collect::<Result<Vec<_>, _>>()?;
        let bias = RelativeBias { buckets: vec![4, 3, 3, 2, 1, 0, 1, 1, 2, 4, 4], weights: VectorId(0) };
        let our_bias = cuda::RelativeBias::new(&bias.buckets, weights.clone()).map_err(failed)?;
        twin.vectors.push(weights);

        // Where no sequence has two pages, the kernel has nothing to merge.
        let short = vec![Span { position: 0, rows: 3, input_tokens: 0, table: vec![2] }];
        for (spans, sight, has_bias) in [
            (short, Sight::Past(usize::MAX), false),
            (spans(0), Sight::Past(usize::MAX), false),
            (spans(0), Sight::Past(9), false),
            (spans(20), Sight::Past(usize::MAX), true),
            (spans(20), Sight::Input, true),
        ] {
            let x = self.numbers(spans.iter().map(|span| span.rows).sum(), heads.qkv_width())?;
            let (layer, scale, mut expected) = (1, 0.6, x.clone());
            twin.attend(
                Attending { layer, sight, scale, bias: has_bias.then_some(&bias) },
                &x,
                &spans,
                &pages,
                &mut expected,
            )?;
            let how = cuda::Attend { layer, sight, scale, bias: has_bias.then_some(&our_bias) };
            let ours = Paging::new(heads, &spans, tensors.clone())
                .and_then(|paging| self.gpu.attend(&paging, how, &x));
            compare(&ours.map_err(failed)?, &expected, 1e-4)?;
        }
        Ok(())
    }

    /// A matrix with a band in each encoding.
    fn product(&mut self, encodings: &[Encoding]) -> Result<(), Error> {
        const COLUMNS: usize = 9 * GROUP_COLUMNS;
        let bands = encodings
            .iter()
            .map(|&encoding| Ok(Held { weights: self.weights(encoding, 7, COLUMNS)?, column_order: None }));
        let matrix = Matrix(bands.collect::<Result<_, Error>>()?);
        for rows in [1, 8, 11] {
            let (x, sum) = (self.numbers(rows, COLUMNS)?, self.numbers(rows, 7 * encodings.len())?);
            let expected = self.device.run(|_| matrix.product(&x))?;
            compare(&self.device.run(|_| matrix.product_by_kernels(self.gpu, &x, None))?, &expected, 1e-2)?;
            let ours =
                self.device.run(|_| matrix.product_by_kernels(self.gpu, &x, Some(&sum.copy()?))? - &sum)?;
            compare(&ours, &expected, 1e-2)?;
        }
        Ok(())
    }

    /// Its twin is the host's sampler, which is also what stands in for it.
    fn sampling(&mut self) -> Result<(), Error> {
        const LEN: usize = 2500;
        for case in 0..8 {
            let logits: Vec<f32> = (0..LEN).map(|_| self.random.random_range(-8.0..8.0)).collect();
            let mask: Vec<u32> = (0..LEN / 32).map(|_| self.random.random()).collect();
            let mut edits = Vec::from_iter((0..LEN as u32).step_by(2).map(Edit::of));
            for edit in &mut edits {
                (edit.bias, edit.penalty) = (self.random.random(), self.random.random());
                self.random.random::<bool>().then(|| edit.repeat());
            }
            let draw = Draw {
                edits,
                repetition_penalty: 1.3,
                mask: (case % 2 == 0).then_some(&mask),
                temperature: if case < 2 { 0.0 } else { 1.2 },
                top_k: if case % 3 == 0 { 300 } else { 0 },
                top_p: if case > 3 { 0.9 } else { 1.0 },
                min_p: if case == 5 { 0.1 } else { 0.0 },
                typical_p: if case > 5 { 0.6 } else { 1.0 },
                random: self.random.random(),
            };
            let row = self.device.vector(logits.clone())?;
            let ours = self.gpu.synchronize().and_then(|()| self.gpu.draw(&row, &draw)).map_err(failed)?;
            let expected = Isa::PORTABLE.draw(&logits, draw);
            if ours != expected {
                return Err(Error::Internal(format!("it draws {ours:?} where the host draws {expected:?}")));
            }
        }
        Ok(())
    }

    /// One with two layers and no weights.
    fn backend(&self, heads: Heads) -> Result<Candle, Error> {
        Ok(Candle {
            device: self.device.clone(),
            heads,
            layers: 2,
            saved_width: 0,
            page_bytes: 0,
            allows_f16: true,
            matrices: Vec::new(),
            vectors: Vec::new(),
            biases: HashMap::new(),
            paging: Mutex::default(),
            _hold: self.device.hold(0)?,
        })
    }

    fn pages(&mut self, backend: &Candle) -> Result<Vec<Tensor>, Error> {
        let (width, dtype) = (2 * backend.heads.kv * backend.heads.dim, super::kv_dtype(backend.heads));
        (0..4)
            .map(|_| self.numbers(backend.layers * PAGE_TOKENS, width)?.to_dtype(dtype).map_err(failed))
            .collect()
    }

    /// They get there as a model's do.
    fn weights(&mut self, encoding: Encoding, rows: usize, columns: usize) -> Result<Packed, Error> {
        let weights = self.device.run(|device| Packed::zeros(encoding, rows, columns, device))?;
        let random = &mut self.random;
        let write = |staging: &mut [u8]| {
            match encoding {
                Encoding::Float(dtype) => {
                    let numbers: Vec<f32> =
                        (0..rows * columns).map(|_| random.random_range(-1.0..1.0)).collect();
                    DType::F32.convert(bytemuck::cast_slice(&numbers), dtype, staging);
                }
                Encoding::Quantized(quant) => {
                    let largest = u8::MAX >> (8 - Packed::code_bits(quant));
                    let group = |_| {
                        let factors = [(); 2].map(|()| random.random_range(-1.0..1.0) / f32::from(largest));
                        Group::new([(); GROUP_COLUMNS].map(|()| random.random_range(0..=largest)), factors)
                    };
                    Packed::pack(
                        quant,
                        &Vec::from_iter((0..rows * columns / GROUP_COLUMNS).map(group)),
                        staging,
                    );
                }
            }
            Ok(())
        };
        self.gpu
            .synchronize()
            .and_then(|()| self.gpu.upload(weights.planes(), write))
            .map_err(failed)?
            .map(|()| weights)
    }

    fn numbers(&mut self, rows: usize, width: usize) -> Result<Tensor, Error> {
        let numbers = (0..rows * width).map(|_| self.random.random_range(-1.0..1.0)).collect();
        self.device.vector(numbers)?.reshape((rows, width)).map_err(failed)
    }
}

/// A chunk that crosses into another page, and a decoding sequence that shares a page with it.
fn spans(input_tokens: usize) -> Vec<Span> {
    vec![
        Span { position: 62, rows: 4, input_tokens, table: vec![3, 0, 2] },
        Span { position: 40, rows: 1, input_tokens, table: vec![3, 1] },
    ]
}

/// `tolerance` is a share of the largest number.
fn compare(ours: &Tensor, expected: &Tensor, tolerance: f32) -> Result<(), Error> {
    let read = |x: &Tensor| x.to_dtype(candle_core::DType::F32)?.flatten_all()?.to_vec1::<f32>();
    let (ours, expected) = (read(ours).map_err(failed)?, read(expected).map_err(failed)?);
    let limit = tolerance * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    match ours.iter().zip(&expected).find(|&(a, b)| (a - b).abs() > limit || (a - b).is_nan()) {
        Some((a, b)) => Err(Error::Internal(format!("it gives {a} where tensor operations give {b}"))),
        None => Ok(()),
    }
}
