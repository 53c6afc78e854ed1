//! Products of rows in `f32` with weights as they are held, summed in `f32`.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor};

use super::driver::{Address, address};
use super::launch::{WARP, narrow};
use super::packed::Format;
use super::{Gemm, Gpu, Kernel, Packed};
use crate::{Encoding, Quant};

// As in quantized.cu.
const RUN: usize = 8;
const MAX_ROWS: usize = 8;

const THREADS: usize = 128;

/// The most that quantized weights take while they are widened for cuBLAS.
pub const WIDENED_BYTES: usize = 32 << 20;

/// Where products go: some columns of a matrix in `f32`.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// It has a row for each of `x`, and shares its memory with no other tensor.
    pub matrix: &'a Tensor,
    /// The column of the first output.
    pub first_output: usize,
    /// Whether the products are added to what is there.
    pub adds: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WeightsArguments {
    low: Address,
    high: Address,
    factors: Address,
    outputs: u32,
    columns: u32,
    low_bits: u32,
    high_bits: u32,
    scales: u32,
    has_offset: u32,
    zero: f32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MultiplyArguments {
    weights: WeightsArguments,
    x: Address,
    out: Address,
    rows: u32,
    out_width: u32,
    adds: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WidenArguments {
    weights: WeightsArguments,
    out: Address,
}

impl Packed {
    /// Those that [`Gpu::product`] uses for these weights.
    pub fn kernels(&self) -> &'static [Kernel] {
        match self.encoding {
            Encoding::Float(_) => &[Kernel::Product],
            Encoding::Quantized(_) => &[Kernel::Product, Kernel::Quantized],
        }
    }

    fn arguments(&self, quant: Quant) -> Result<WeightsArguments> {
        let Format { low_bits, high_bits, zero, scales, has_offset } = Format::of(quant);
        let [outputs, columns, low_bits, high_bits, scales] =
            [self.rows(), self.columns, low_bits, high_bits, scales].map(narrow);
        // Where there are no high bits, the kernel does not look at that address.
        let [low, high, factors] = [0, 1, self.planes.len() - 1].map(|plane| address(&self.planes[plane]));
        let (low, high, factors, has_offset) = (low?, high?, factors?, has_offset.into());
        Ok(WeightsArguments {
            low,
            high,
            factors,
            outputs,
            columns,
            low_bits,
            high_bits,
            scales,
            has_offset,
            zero,
            unused: 0,
        })
    }
}

impl Gpu {
    /// `x wᵀ`. Where cuBLAS does it, `x` is first rounded to the weights' type, or to bf16 if they are quantized.
    pub fn product(&self, x: &Tensor, w: &Packed, target: Target<'_>) -> Result<()> {
        let ((rows, columns), (out_rows, out_width)) = (x.dims2()?, target.matrix.dims2()?);
        assert!(columns == w.columns && rows == out_rows && target.first_output + w.rows() <= out_width);
        assert!(x.dtype() == DType::F32 && target.matrix.dtype() == DType::F32);
        match w.encoding {
            Encoding::Float(dtype) => {
                self.gemm(dtype, &x.to_dtype(w.planes[0].dtype())?, &w.planes[0], target)
            }
            // The kernel loads four numbers at once.
            Encoding::Quantized(quant) if rows <= MAX_ROWS && address(x)?.is_multiple_of(16) => {
                let arguments = MultiplyArguments {
                    weights: w.arguments(quant)?,
                    x: address(x)?,
                    out: target.address()?,
                    rows: narrow(rows),
                    out_width: narrow(out_width),
                    adds: target.adds.into(),
                    unused: 0,
                };
                let grid = (w.rows().div_ceil(THREADS / WARP), THREADS);
                // SAFETY: the shapes were checked above, and every tensor is borrowed.
                unsafe { self.launcher()?.launch(&Kernel::Quantized.call("multiply", grid, &arguments)) }
            }
            Encoding::Quantized(quant) => {
                // cuBLAS is fastest where sizes and addresses are round.
                let tile_rows = 1 << (WIDENED_BYTES / size_of::<u16>() / columns).max(1).ilog2();
                let x = x.to_dtype(DType::BF16)?;
                w.tiles(tile_rows).enumerate().try_for_each(|(index, tile)| {
                    let target = Target { first_output: target.first_output + index * tile_rows, ..target };
                    self.gemm(crate::DType::Bf16, &x, &self.widen(&tile?, quant)?, target)
                })
            }
        }
    }

    fn widen(&self, w: &Packed, quant: Quant) -> Result<Tensor> {
        let out = self.unwritten((w.rows(), w.columns), DType::BF16)?;
        let arguments = WidenArguments { weights: w.arguments(quant)?, out: address(&out)? };
        let grid = ((out.elem_count() / RUN).div_ceil(THREADS), THREADS);
        // SAFETY: `out` has a number for each weight.
        unsafe { self.launcher()?.launch(&Kernel::Quantized.call("widen", grid, &arguments))? };
        Ok(out)
    }

    /// To BLAS a matrix in rows is its transpose, so it is asked for `(x wᵀ)ᵀ = (wᵀ)ᵀ xᵀ`.
    fn gemm(&self, dtype: crate::DType, x: &Tensor, w: &Tensor, target: Target<'_>) -> Result<()> {
        let gemm = Gemm {
            dtype,
            m_n_k: [w.dim(0)?, x.dim(0)?, x.dim(1)?].map(narrow),
            matrices: [address(w)?, address(x)?, target.address()?],
            c_stride: narrow(target.matrix.dim(1)?),
            beta: f32::from(u8::from(target.adds)),
        };
        // SAFETY: `product` checked the shapes, and every tensor is borrowed.
        unsafe { self.launcher()?.gemm(&gemm) }
    }
}

impl Target<'_> {
    fn address(self) -> Result<Address> {
        Ok(address(self.matrix)? + (self.first_output * size_of::<f32>()) as Address)
    }
}
