//! What can go wrong with a checkpoint, sorted by whose fault it is.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A cause may quote the file, whose strings can be megabytes long.
const MAX_CAUSE_BYTES: usize = 1 << 10;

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

    /// An error that names the file at fault.
    pub fn in_file(file: &Path, cause: impl Display) -> Self {
        let mut cause = cause.to_string();
        if cause.len() > MAX_CAUSE_BYTES {
            cause = format!("{}…", &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)]);
        }
        Self::File { file: file.to_owned(), cause }
    }

    /// Reports an allocation that failed.
    pub fn no_memory(cause: std::io::Error) -> Self {
        Self::Internal(format!("the system refused memory: {cause}"))
    }
}

/// The message for a setting whose value is not supported, with the values that are.
pub fn unsupported<'a>(what: &str, name: &str, supported: impl IntoIterator<Item = &'a str>) -> String {
    let supported = Vec::from_iter(supported).join(", ");
    format!(
        "{what} {:?} is not supported; the supported ones are {supported}",
        &name[..name.floor_char_boundary(100)]
    )
}
