//! Failures, sorted by whose fault they are.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The longest message that a plugin can put in an error.
const MAX_MESSAGE_BYTES: usize = 2048;

/// Why the sandbox could not do what was asked.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The caller's params, upload, config or limits are wrong.
    #[error("{0}")]
    Invalid(String),
    /// An upload or a config is over its size limit.
    #[error("{0}")]
    TooLarge(String),
    /// The plugin trapped, exceeded a limit, or returned an invalid value or an error of its own.
    #[error("plugin `{plugin}` failed: {cause}")]
    Failed {
        /// The plugin's name.
        plugin: String,
        /// What went wrong.
        cause: String,
    },
    /// A queue is full. The same call may succeed later.
    #[error("{0}")]
    Busy(String),
    /// An instance [on trial](crate::Prepared::on_trial) needs more memory than it was tried with.
    #[error("the plugin needs its whole memory limit")]
    TrialTooSmall,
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

/// An [`Error`] without the plugin's name. The name is added last, because several names may share
/// the same code and so the result of one compile job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fault {
    Invalid(String),
    Failed(String),
    Busy(String),
    Internal(String),
}

impl Fault {
    pub(crate) fn for_plugin(self, plugin: &str) -> Error {
        match self {
            Fault::Invalid(cause) => {
                Error::Invalid(format!("plugin `{plugin}`: {}", truncate_message(cause)))
            }
            Fault::Failed(cause) => {
                Error::Failed { plugin: plugin.to_owned(), cause: truncate_message(cause) }
            }
            Fault::Busy(cause) => Error::Busy(format!("plugin `{plugin}` cannot run now: {cause}")),
            Fault::Internal(cause) => {
                Error::Internal(format!("cannot run plugin `{plugin}`: {}", truncate_message(cause)))
            }
        }
    }

    pub(crate) fn internal(error: impl std::fmt::Display) -> Fault {
        Fault::Internal(format!("{error:#}"))
    }
}

/// Bounds text that comes from a plugin before it goes into an error or a log.
pub(crate) fn truncate_message(text: String) -> String {
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    format!("{}…", &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)])
}
