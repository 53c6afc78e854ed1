//! What can go wrong, sorted by whose fault it is.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A failure to check, load or run a model.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A file of a checkpoint is missing, broken or asks for something that is not supported.
    #[error("{}: {cause}", file.display())]
    Checkpoint {
        /// The file at fault.
        file: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// An argument makes no sense.
    #[error("{0}")]
    Input(String),
    /// The device had no room. A load has left nothing behind, and a pass can be run again.
    #[error("the GPU is out of memory")]
    OutOfDeviceMemory,
    /// The system refused memory or a thread, or there is a bug.
    #[error("{0}")]
    Internal(String),
}

impl From<bulkhead_checkpoint::Error> for Error {
    fn from(error: bulkhead_checkpoint::Error) -> Self {
        match error {
            bulkhead_checkpoint::Error::File { file, cause } => Self::Checkpoint { file, cause },
            bulkhead_checkpoint::Error::Input(message) => Self::Input(message),
            bulkhead_checkpoint::Error::Internal(message) => Self::Internal(message),
        }
    }
}

impl Error {
    /// Whether the remedy is a different request or checkpoint.
    pub fn is_callers(&self) -> bool {
        matches!(self, Self::Checkpoint { .. } | Self::Input(_))
    }

    pub(crate) fn in_file(file: &Path, cause: impl Display) -> Self {
        bulkhead_checkpoint::Error::in_file(file, cause).into()
    }

    /// Reports an allocation of host memory that failed.
    pub fn no_memory(cause: std::io::Error) -> Self {
        bulkhead_checkpoint::Error::no_memory(cause).into()
    }
}
