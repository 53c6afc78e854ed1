//! What can go wrong, sorted by whose fault it is.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A failure to fetch, load or run a model.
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
    /// An argument makes no sense, or names a model that cannot be had.
    #[error("{0}")]
    Input(String),
    /// The Hub could not be reached, or its answer could not be kept. Trying again may help.
    #[error("cannot download {file}: {cause}")]
    Download {
        /// The repository and the file.
        file: String,
        /// What went wrong.
        cause: String,
    },
    /// The device had no room. A load has left nothing behind, and a pass can be run again.
    #[error("the GPU is out of memory")]
    OutOfDeviceMemory,
    /// The system refused memory or a thread, or there is a bug.
    #[error("{0}")]
    Internal(String),
}

impl From<bulkhead_cuda::Error> for Error {
    fn from(error: bulkhead_cuda::Error) -> Self {
        use bulkhead_cuda::Error::{Driver, NoDriver, OutOfMemory, TooLarge, Unsupported};
        match error {
            NoDriver | Unsupported(_) => Self::Input(error.to_string()),
            OutOfMemory => Self::OutOfDeviceMemory,
            TooLarge(_) | Driver { .. } => Self::Internal(error.to_string()),
        }
    }
}

impl Error {
    /// Whether the remedy is a different request or checkpoint.
    pub fn is_callers(&self) -> bool {
        matches!(self, Self::Checkpoint { .. } | Self::Input(_))
    }

    pub(crate) fn in_file(file: &Path, cause: impl Display) -> Self {
        Self::Checkpoint { file: file.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn no_memory(cause: std::io::Error) -> Self {
        Self::Internal(format!("the system refused memory: {cause}"))
    }
}
