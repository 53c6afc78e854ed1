//! What a back end provides so that models can be sized and loaded on its device.

use std::any::Any;
use std::sync::Arc;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_kernels::{DType, Encoding};

use crate::adapter::{self, AdapterFootprint, AdapterReader, Update};
use crate::architecture::{Architecture, UnbatchedFamily};
use crate::error::Error;
use crate::footprint::Footprint;
use crate::model::Model;

/// A back end on one device, with its threads. All the models on that device share it.
pub trait Runtime: Send + Sync {
    /// Names the back end and its hardware, such as `cpu (avx2, 2 threads)`.
    fn describe(&self) -> String;

    /// Whether it can run a model of this architecture, with matrices that are held in this way.
    fn supports(&self, plan: &LoadPlan<'_>) -> bool;

    /// Whether its sums have an order that does not depend on the other rows of a pass.
    fn is_batch_invariant(&self) -> bool;

    /// How many threads should read the weights.
    fn load_threads(&self) -> usize;

    /// Whether it takes matrices of [super-blocks](bulkhead_kernels::SuperBlock), or needs them flattened.
    fn keeps_super_blocks(&self) -> bool;

    /// The memory that [`Runtime::load`] and the loaded model will take, with that of the reader.
    fn footprint(&self, plan: &LoadPlan<'_>) -> Footprint;

    /// Reads the weights onto the device and allocates the workspace. A failure leaves nothing behind.
    fn load(&self, plan: &LoadPlan<'_>, reader: &Reader<'_>) -> Result<Model, Error>;

    /// Whether its device's memory is the host's.
    fn is_on_host(&self) -> bool {
        false
    }

    /// The memory that an adapter with these updates takes, apart from that of the reader. It fails if the back end
    /// cannot run such an adapter.
    fn adapter_footprint(&self, _updates: &[Update]) -> Result<AdapterFootprint, Error> {
        Err(adapter::unsupported())
    }

    /// Reads an adapter onto the device. A pass gets the result back from [`Adapter::weights`](crate::Adapter::weights).
    fn load_adapter(&self, _reader: &AdapterReader<'_>) -> Result<Arc<dyn Any + Send + Sync>, Error> {
        Err(adapter::unsupported())
    }

    /// Measures how fast the hardware can go at best.
    fn measure_peak(&self, _peak: Peak) -> Result<f64, Error> {
        Err(Peak::not_measured())
    }
}

/// Everything that decides what a loaded model looks like.
pub struct LoadPlan<'a> {
    /// The model.
    pub architecture: &'a Architecture,
    /// The family, if candle-transformers runs the model. The architecture then gives only the sizes and the
    /// tensors.
    pub unbatched: Option<&'a UnbatchedFamily>,
    /// How each of the architecture's matrices is to be held.
    pub submatrices: Vec<Vec<Submatrix>>,
    /// What the caller asked for.
    pub options: LoadOptions,
}

/// How to load a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadOptions {
    /// The type to round the matrices to. `None` keeps the checkpoint's type.
    pub dtype: Option<DType>,
    /// Whether to hold the matrices in 8 bits instead. Neither this nor `dtype` changes a matrix that the
    /// checkpoint has quantized already.
    pub q8: bool,
    /// The most tokens in one pass.
    pub step_tokens: usize,
    /// The most sequences in one pass. A GPU keeps room for this many rows of logits, and computes any further rows
    /// in turns.
    pub step_sequences: usize,
}

/// A limit of the hardware.
#[derive(Clone, Copy, Debug)]
pub enum Peak {
    /// The bytes that can be read from memory in a second.
    Bandwidth,
    /// The multiplications and additions in a second, with weights in this encoding.
    Arithmetic(Encoding),
}

impl Peak {
    /// The error of a back end that cannot measure its hardware.
    pub fn not_measured() -> Error {
        Error::Input("the hardware's limits are measured only for the cpu back end".to_owned())
    }
}
