//! The check at start-up. Each fast kernel must agree with its plain twin, or the twin takes its place.
//!
//! It guards against a driver or a GPU on which the kernels have never run.

mod attention;
mod context;
mod low_rank;
mod product;
mod sampling;

use std::fmt;
use std::sync::Arc;

use context::{CheckContext, CheckFailure};

use crate::attention::AttentionKernels;
use crate::driver::MemoryPool;
use crate::error::Error;
use crate::low_rank::LowRankKernels;
use crate::product::MatrixKernels;
use crate::rows::RowKernels;
use crate::sampling::SamplingKernel;
use crate::staged::StagedStream;

/// Names kernels to do without, with commas between them.
const SKIP_VARIABLE: &str = "BULKHEAD_SKIP_KERNELS";

/// A family of kernels that pass or fail together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Rope, and the write of keys and values to their pages. Nothing can take its place.
    Store,
    /// Paged attention on tensor cores.
    Attention,
    /// Products with weights in floats.
    Product,
    /// Products with quantized weights.
    Quantized,
    /// Biases, penalties, the mask, the cuts and the draw. Its twin runs on the host.
    Sampling,
    /// The low-rank products of adapters.
    Adapter,
}

/// How a family of kernels did.
#[derive(Clone, Debug)]
pub struct KernelCheck {
    /// The family.
    pub kernel: Kernel,
    /// Why the family is not used, or `None` if it passed.
    pub fault: Option<String>,
}

impl Kernel {
    /// In the order in which they are checked.
    pub const ALL: [Self; 6] =
        [Self::Store, Self::Attention, Self::Product, Self::Quantized, Self::Sampling, Self::Adapter];
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Checks every family, and removes the fast kernels of those that fail.
pub(crate) fn run(
    pool: &Arc<MemoryPool>,
    stream: &mut StagedStream,
    (matrices, attention, low_rank, rows, sampler): (
        &mut MatrixKernels,
        &mut AttentionKernels,
        &mut LowRankKernels,
        &RowKernels,
        &SamplingKernel,
    ),
) -> Result<Vec<KernelCheck>, Error> {
    let (skipped, mut context, mut checks) =
        (skipped_kernels()?, CheckContext::new(pool, stream), Vec::new());
    for kernel in Kernel::ALL {
        let is_quantized = kernel == Kernel::Quantized;
        let result = match kernel {
            Kernel::Store => attention::check_store(&mut context, rows),
            _ if skipped.contains(&kernel) => Err(CheckFailure(format!("{SKIP_VARIABLE} names it"))),
            Kernel::Attention => attention::check(&mut context, attention),
            Kernel::Product | Kernel::Quantized => product::check(&mut context, matrices, rows, is_quantized),
            Kernel::Sampling => sampling::check(&mut context, sampler),
            Kernel::Adapter => low_rank::check(&mut context, low_rank, rows),
        };
        // After a bad address, CUDA fails everything until the process ends.
        context.end().map_err(|cause| {
            let remedy = if kernel == Kernel::Store {
                String::new()
            } else {
                format!("; add {kernel} to {SKIP_VARIABLE}")
            };
            Error::Unsupported(format!("the GPU stopped in the {kernel} kernel ({cause}){remedy}"))
        })?;
        let fault = result.err().map(|CheckFailure(fault)| fault);
        match (kernel, &fault) {
            (_, None) | (Kernel::Sampling, _) => {}
            (Kernel::Store, Some(fault)) => {
                return Err(Error::Unsupported(format!(
                    "the store kernel does not work on this GPU: {fault}"
                )));
            }
            (Kernel::Attention, _) => attention.flash.clear(),
            (Kernel::Adapter, _) => low_rank.fast = None,
            (Kernel::Product | Kernel::Quantized, _) => {
                let family = matrices.by_encoding.iter_mut();
                family
                    .filter(|&(&encoding, _)| product::is_quantized(encoding) == is_quantized)
                    .for_each(|(_, functions)| functions.remove_tiles());
            }
        }
        checks.push(KernelCheck { kernel, fault });
    }
    Ok(checks)
}

/// The kernels that the environment says to do without. It fails if a name is unknown.
pub fn skipped_kernels() -> Result<Vec<Kernel>, Error> {
    let names = std::env::var(SKIP_VARIABLE).unwrap_or_default();
    let kernels = names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(|name| {
        Kernel::ALL.into_iter().find(|kernel| kernel.to_string().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let known = Kernel::ALL.map(|kernel| kernel.to_string()).join(", ");
                Error::Unsupported(format!("{SKIP_VARIABLE} has {name:?}, but the kernels are {known}"))
            },
        )
    });
    kernels.collect()
}
