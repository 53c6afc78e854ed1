//! LoRA adapters, as PEFT saves them.
//!
//! An adapter is never merged into its base. Rows with different adapters share each product with the base's
//! weights, and each row then adds the [`Update`]s of its own adapter.

mod checkpoint;
mod config;
mod copies;
mod modules;
pub(crate) mod random;
mod reader;
mod tensors;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use bulkhead_kernels::MAX_RANK;
pub(crate) use checkpoint::refuse_as_model;
pub use checkpoint::{AdapterCheckpoint, adapter_base_name};
pub use reader::{AdapterReader, Factors};

use crate::architecture::Architecture;
use crate::error::Error;
use crate::weights::MatrixId;

/// What PEFT puts before the name that a module has in the base.
const PEFT_PREFIX: &str = "base_model.model.";

/// An adapter's weights on a device. It works with any load of its base on that device, and may outlive them all.
/// Dropping it frees its memory.
pub struct Adapter {
    updates: Arc<[Update]>,
    weights: Arc<dyn Any + Send + Sync>,
}

/// What an adapter adds to the result of one module: `out[outputs] += scale * B (A x)`.
///
/// A list of updates is sorted by target and then by outputs, and no two of them add to the same output.
#[derive(Clone, Debug)]
pub struct Update {
    /// The product that it adds to.
    pub target: Target,
    /// The rows of `A` and the columns of `B`, from 1 to [`MAX_RANK`].
    pub rank: usize,
    /// The columns of `A`.
    pub inputs: usize,
    /// The outputs that the rows of `B` add to. They are only some of the target's if it fuses several modules.
    pub outputs: Range<usize>,
    /// Multiplies the product.
    pub scale: f32,
}

/// A product of the base that an adapter can add to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    /// The tokens' embeddings, before they are scaled. `A x` is then the token's column of `A`.
    Embedding,
    /// A linear layer that every row goes through, which a routed expert is not. A tied output layer has the id of
    /// the embedding's matrix.
    Linear(MatrixId),
}

/// Adjacent rows of a batch that have the same adapter.
#[derive(Clone, Debug)]
pub struct AdapterRows<'a> {
    /// The rows.
    pub rows: Range<usize>,
    /// Their adapter.
    pub adapter: &'a Adapter,
}

/// Upper bounds on an adapter's resident memory, while it loads and afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterFootprint {
    /// The memory on the adapter's device.
    pub device_bytes: u64,
    /// The host memory that an adapter on a GPU needs besides. It is 0 on the CPU.
    pub host_bytes: u64,
}

impl Adapter {
    /// What it adds to its base.
    pub fn updates(&self) -> &Arc<[Update]> {
        &self.updates
    }

    /// What [`Runtime::load_adapter`](crate::Runtime::load_adapter) gave, if that is a `T`.
    pub fn weights<T: Any + Send + Sync>(&self) -> Result<Arc<T>, Error> {
        let weights = Arc::clone(&self.weights).downcast();
        weights.map_err(|_| Error::Input("the adapter was loaded on another back end".to_owned()))
    }

    /// Whether every update lies within a matrix of this model.
    pub(crate) fn fits(&self, model: &Architecture) -> bool {
        self.updates.iter().all(|update| {
            let shape = match update.target {
                Target::Embedding => Some([model.shape.hidden_width, model.shape.logits_len]),
                Target::Linear(id) => {
                    model.weights.matrices.get(id.0).map(|matrix| [matrix.rows(), matrix.columns])
                }
            };
            shape.is_some_and(|[outputs, inputs]| update.outputs.end <= outputs && update.inputs == inputs)
        })
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({} updates)", self.updates.len())
    }
}

impl Update {
    /// The numbers in `A` and `B` together.
    pub fn element_count(&self) -> usize {
        self.rank * (self.inputs + self.outputs.len())
    }
}

impl<'a> AdapterRows<'a> {
    /// Groups a batch's rows. Each item is a sequence's number of rows and its adapter.
    pub(crate) fn group(sequences: impl IntoIterator<Item = (usize, Option<&'a Adapter>)>) -> Vec<Self> {
        let (mut groups, mut end) = (Vec::<Self>::new(), 0);
        for (len, adapter) in sequences {
            let rows = end..end + len;
            end = rows.end;
            let Some(adapter) = adapter.filter(|_| len > 0) else { continue };
            match groups.last_mut() {
                Some(last) if last.rows.end == rows.start && std::ptr::eq(last.adapter, adapter) => {
                    last.rows.end = end;
                }
                _ => groups.push(Self { rows, adapter }),
            }
        }
        groups
    }
}

/// The error of a back end that has no adapters.
pub(crate) fn unsupported() -> Error {
    Error::Input("this back end does not support adapters; set the model's device to cpu".to_owned())
}
