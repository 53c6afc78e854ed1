//! What can go wrong with a download, sorted by whose fault it is.

/// A failure to fetch a model.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The source is malformed, or names a model that does not exist or is not accessible.
    #[error("{0}")]
    Input(String),
    /// A downloaded file is broken, or asks for something that is not supported.
    #[error(transparent)]
    Checkpoint(#[from] bulkhead_checkpoint::Error),
    /// The Hub could not be reached, or the cache could not be written. Trying again may help.
    #[error("cannot download {file}: {cause}")]
    Download {
        /// The repository and the file.
        file: String,
        /// What went wrong.
        cause: String,
    },
}

impl Error {
    /// Whether the fault is the caller's, so that trying again cannot help.
    pub fn is_callers(&self) -> bool {
        match self {
            Self::Input(_) => true,
            Self::Checkpoint(error) => error.is_callers(),
            Self::Download { .. } => false,
        }
    }
}
