//! What can go wrong with a checkpoint, sorted by whose fault it is.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A failure to read a checkpoint.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A file is missing, is broken or asks for something that is not supported.
    #[error("{}: {cause}", file.display())]
    File {
        /// The file at fault.
        file: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// The caller's input is wrong, and no single file is to blame.
    #[error("{0}")]
    Input(String),
    /// The system refused memory, or there is a bug.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// Whether the remedy is a different request or checkpoint.
    pub fn is_callers(&self) -> bool {
        !matches!(self, Self::Internal(_))
    }

    /// Blames a file.
    pub fn in_file(file: &Path, cause: impl Display) -> Self {
        Self::File { file: file.to_owned(), cause: cause.to_string() }
    }

    /// Reports an allocation that failed.
    pub fn no_memory(cause: std::io::Error) -> Self {
        Self::Internal(format!("the system refused memory: {cause}"))
    }
}

/// The one wording of a refusal by name.
pub fn unsupported<'a>(what: &str, name: &str, supported: impl IntoIterator<Item = &'a str>) -> String {
    let supported = Vec::from_iter(supported).join(", ");
    format!(
        "{what} {:?} is not supported; the supported ones are {supported}",
        &name[..name.floor_char_boundary(100)]
    )
}
