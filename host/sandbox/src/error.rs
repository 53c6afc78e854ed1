//! Failures, sorted by whose fault they are.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The longest message that a plugin can put in an error.
const MAX_MESSAGE_BYTES: usize = 2048;

/// Why the sandbox could not do what was asked.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The caller's params, upload, config, name or limits are wrong.
    #[error("{0}")]
    Invalid(String),
    /// An upload or a config is over its size limit.
    #[error("{0}")]
    TooLarge(String),
    /// The plugin trapped, passed a limit, returned nonsense or gave up.
    #[error("plugin `{plugin}` failed: {cause}")]
    Failed {
        /// The plugin's name.
        plugin: String,
        /// What it did.
        cause: String,
    },
    /// A queue is full. The same call may succeed later.
    #[error("{0}")]
    Busy(String),
    /// Neither the caller nor the plugin is to blame.
    #[error("{0}")]
    Internal(String),
}

impl Error {
    /// For `map_err` on a file operation.
    pub(crate) fn io(action: &str, path: &Path) -> impl Fn(io::Error) -> Error {
        move |error| Error::Internal(format!("cannot {action} {}: {error}", path.display()))
    }
}

/// An [`Error`] before it has a plugin's name. Names that share code share its faults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fault {
    Invalid(String),
    Failed(String),
    Busy(String),
    Internal(String),
}

impl Fault {
    pub(crate) fn blame(self, plugin: &str) -> Error {
        match self {
            Fault::Invalid(cause) => Error::Invalid(format!("plugin `{plugin}`: {}", clip(cause))),
            Fault::Failed(cause) => Error::Failed { plugin: plugin.to_owned(), cause: clip(cause) },
            Fault::Busy(cause) => Error::Busy(format!("plugin `{plugin}` cannot run now: {cause}")),
            Fault::Internal(cause) => {
                Error::Internal(format!("cannot run plugin `{plugin}`: {}", clip(cause)))
            }
        }
    }

    pub(crate) fn internal(error: impl std::fmt::Display) -> Fault {
        Fault::Internal(format!("{error:#}"))
    }
}

/// Shortens text that a plugin chose to a length fit for a message.
pub(crate) fn clip(text: String) -> String {
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    format!("{}…", &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)])
}
