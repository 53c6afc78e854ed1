//! What can go wrong with a download, sorted by whose fault it is.

/// A failure to fetch a model.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A source makes no sense, or names a model that cannot be had.
    #[error("{0}")]
    Input(String),
    /// A file that has arrived is broken, or asks for something that is not supported.
    #[error(transparent)]
    Checkpoint(#[from] bulkhead_checkpoint::Error),
    /// The Hub could not be reached, or its answer could not be kept. Trying again may help.
    #[error("cannot download {file}: {cause}")]
    Download {
        /// The repository and the file.
        file: String,
        /// What went wrong.
        cause: String,
    },
}

impl Error {
    /// Whether the remedy is a different source.
    pub fn is_callers(&self) -> bool {
        match self {
            Self::Input(_) => true,
            Self::Checkpoint(error) => error.is_callers(),
            Self::Download { .. } => false,
        }
    }
}
