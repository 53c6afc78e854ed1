//! The kernels, and a call of one as plain data.

use std::fmt;

use bytemuck::Pod;
use candle_core::{Result, bail};

use super::Gpu;
use crate::DType;

/// Threads that run in step.
pub(super) const WARP: usize = 32;

/// What does a job better than tensor operations do. Each can be done without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Rope, and the write of keys and values to their pages.
    Store,
    /// Paged attention.
    Attention,
    /// cuBLAS's product of 16-bit numbers with a result in `f32`, which candle does not offer.
    Product,
    /// Products with quantized weights.
    Quantized,
    /// Biases, penalties, the mask, the cuts and the draw.
    Sampling,
}

/// A call of a `__global__` function. Each takes one structure.
pub struct Launch<'a> {
    /// Whose source has the function.
    pub kernel: Kernel,
    /// Its name there.
    pub function: &'static str,
    /// The grid has one dimension.
    pub blocks: u32,
    /// So has a block.
    pub threads: u32,
    /// The structure.
    pub arguments: &'a [u8],
}

/// `C = Aᵀ B + beta C`, with the matrices in columns, as BLAS has them. `C` is in `f32`.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// Of `A` and `B`.
    pub dtype: DType,
    /// `A` is `k` by `m`, and `B` is `k` by `n`. Neither has gaps between its columns.
    pub m_n_k: [i32; 3],
    /// The addresses of `A`, `B` and `C`.
    pub matrices: [u64; 3],
    /// From one column of `C` to the next.
    pub c_stride: i32,
    /// With 0, `C` is not read.
    pub beta: f32,
}

/// Runs kernels in order with candle's operations.
pub trait Launcher: Send + Sync {
    /// # Safety
    /// The arguments are what the function expects, with addresses of tensors that are alive.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// # Safety
    /// The addresses are those of tensors that are alive, and as large as the shapes say.
    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()>;
}

impl Kernel {
    /// All of them.
    pub const ALL: [Self; 5] = [Self::Store, Self::Attention, Self::Product, Self::Quantized, Self::Sampling];

    /// Its source in CUDA C++, unless it is a library's.
    pub fn source(self) -> Option<String> {
        let own = match self {
            Self::Store => include_str!("store.cu"),
            Self::Attention => include_str!("attention.cu"),
            Self::Product => return None,
            Self::Quantized => include_str!("quantized.cu"),
            Self::Sampling => include_str!("sampling.cu"),
        };
        Some([include_str!("common.cuh"), own].concat())
    }

    /// The functions of that source that are launched.
    pub fn functions(self) -> &'static [&'static str] {
        match self {
            Self::Store => &["store"],
            Self::Attention => &["attend", "merge"],
            Self::Product => &[],
            Self::Quantized => &["multiply", "widen"],
            Self::Sampling => &["sample"],
        }
    }

    pub(super) fn call<'a>(
        self,
        function: &'static str,
        grid: (usize, usize),
        arguments: &'a impl Pod,
    ) -> Launch<'a> {
        let (blocks, threads) = (narrow(grid.0), narrow(grid.1));
        Launch { kernel: self, function, blocks, threads, arguments: bytemuck::bytes_of(arguments) }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Gpu {
    /// A simulated device has none unless it was given a [`Launcher`].
    pub fn has_kernels(&self) -> bool {
        self.driver.launcher().is_some()
    }

    pub(super) fn launcher(&self) -> Result<&dyn Launcher> {
        let Some(launcher) = self.driver.launcher() else { bail!("this device runs no kernels") };
        Ok(launcher)
    }
}

/// Kernels count in 32 bits.
pub(super) fn narrow<T: TryFrom<usize>>(count: usize) -> T {
    T::try_from(count).unwrap_or_else(|_| panic!("{count} is too large for a kernel"))
}
