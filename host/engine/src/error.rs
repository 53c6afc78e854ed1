//! One error type, sorted by whose fault the failure is.

use std::fmt::Display;

/// A failure, with a message that names its cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    field: Option<&'static str>,
}

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, a plugin's parameters, an upload or a checkpoint is wrong.
    Invalid,
    /// The request or model can never fit the model's context or the memory budget.
    DoesNotFit,
    /// No model or plugin has that name.
    NotFound,
    /// It is over a size limit.
    TooLarge,
    /// A router turned the request away.
    Rejected,
    /// Something else depends on what was to be removed.
    Conflict,
    /// A plugin trapped, passed a limit, returned nonsense or allowed no token.
    Plugin,
    /// The queue is full, or another process has the GPU's memory. Try again later.
    Overloaded,
    /// A model could not be downloaded. Trying again may help.
    Download,
    /// A bug, or a failure of the system underneath.
    Internal,
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The field of the request that is at fault, if it is one field. The message has it in backticks.
    pub fn field(&self) -> Option<&str> {
        self.field
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), field: None }
    }

    pub(crate) fn invalid(field: &'static str, problem: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, format!("`{field}` {problem}")).at(field)
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Says that parameters which a plugin refused were not the caller's.
    pub(crate) fn in_options_of(mut self, model: &str) -> Self {
        if self.kind == ErrorKind::Invalid {
            self.message += &format!(" (it is set in the options of model {})", quoted(model));
        }
        self
    }

    pub(crate) fn at(self, field: &'static str) -> Self {
        Self { field: Some(field), ..self }
    }
}

impl From<bulkhead_models::Error> for Error {
    fn from(error: bulkhead_models::Error) -> Self {
        let kind = match &error {
            _ if error.is_callers() => ErrorKind::Invalid,
            bulkhead_models::Error::Download { .. } => ErrorKind::Download,
            bulkhead_models::Error::OutOfDeviceMemory => ErrorKind::Overloaded,
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<bulkhead_sandbox::Error> for Error {
    fn from(error: bulkhead_sandbox::Error) -> Self {
        use bulkhead_sandbox::Error::*;
        let kind = match &error {
            Invalid(_) => ErrorKind::Invalid,
            Unknown(_) => ErrorKind::NotFound,
            TooLarge(_) => ErrorKind::TooLarge,
            Failed { .. } => ErrorKind::Plugin,
            Busy(_) => ErrorKind::Overloaded,
            Internal(_) => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

/// A caller's text as it may appear in a message: quoted, escaped and short.
pub(crate) fn quoted(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
