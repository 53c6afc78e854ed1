//! One error type, sorted by whose fault the failure is.

use std::fmt::{self, Display};

use crate::request::Origin;
use crate::setting::Setting;

/// A failure, with a message that names its cause and, where there is one, the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Vec<MessagePart>,
    field: Option<&'static str>,
    setting: Option<Setting>,
    exceeded_context_tokens: Option<usize>,
    plugin: Option<Box<str>>,
}

/// Settings are kept apart from the text, which may quote a caller, so that they can be renamed safely.
#[derive(Clone, Debug)]
enum MessagePart {
    Text(String),
    Setting(Setting),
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
    /// A router turned the request away, its team may not use the model, or it would replace a locked template.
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

    /// The field of the request, the model's options or the configuration that is at fault, if a single
    /// field is. The message has its name in backticks.
    ///
    /// A field of the configuration is given here without its unit, as `memory` for `memory_bytes`, and
    /// `devices` is given as `device`. The message and [`setting`](Self::setting) name the exact field.
    pub fn field(&self) -> Option<&str> {
        self.field
    }

    /// The setting whose value [`Engine::new`](crate::Engine::new) refused, if that is the cause.
    pub fn setting(&self) -> Option<Setting> {
        self.setting
    }

    /// If the prompt is too long whatever the reply's limit, the length that the model's context, the
    /// settings or the memory budget allow. A shorter prompt may succeed.
    pub fn exceeded_context_tokens(&self) -> Option<usize> {
        self.exceeded_context_tokens
    }

    /// The name of the plugin that failed, or that refused its parameters or its config.
    pub fn plugin(&self) -> Option<&str> {
        self.plugin.as_deref()
    }

    /// The message, with each setting that it mentions written as `name` returns it.
    ///
    /// ```
    /// # fn show(error: bulkhead_engine::Error) {
    /// eprintln!("{}", error.message_with(|setting| format!("MYAPP_{}", setting.field().to_uppercase())));
    /// # }
    /// ```
    pub fn message_with(&self, mut name: impl FnMut(Setting) -> String) -> String {
        let mut message = String::new();
        for part in &self.message {
            match part {
                MessagePart::Text(text) => message += text,
                MessagePart::Setting(setting) => message += &name(*setting),
            }
        }
        message
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: Vec::new(),
            field: None,
            setting: None,
            exceeded_context_tokens: None,
            plugin: None,
        }
        .and_text(message)
    }

    /// A field of a request, or of a model's options, has a wrong value.
    pub(crate) fn invalid(field: &'static str, problem: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, format!("`{field}` {problem}")).at(field)
    }

    /// A setting has a wrong value.
    pub(crate) fn invalid_setting(setting: Setting, problem: impl Display) -> Self {
        let message = vec![MessagePart::Setting(setting), MessagePart::Text(format!(" {problem}"))];
        Self {
            message,
            field: Some(setting.short_name()),
            setting: Some(setting),
            ..Self::new(ErrorKind::Invalid, "")
        }
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Appends text to the message.
    pub(crate) fn and_text(mut self, text: impl Display) -> Self {
        self.message.push(MessagePart::Text(text.to_string()));
        self
    }

    /// Appends the name of a setting to the message. Formatting the setting into the text instead would
    /// keep the server from showing it as a flag.
    pub(crate) fn and_setting(mut self, setting: Setting) -> Self {
        self.message.push(MessagePart::Setting(setting));
        self
    }

    /// Appends the message of another error.
    pub(crate) fn and_error(mut self, other: &Self) -> Self {
        self.message.extend_from_slice(&other.message);
        self
    }

    /// Records which plugin was running, if the failure can be that plugin's.
    pub(crate) fn of_plugin(self, name: &str) -> Self {
        match self.kind {
            ErrorKind::Invalid | ErrorKind::Plugin => Self { plugin: Some(name.into()), ..self },
            _ => self,
        }
    }

    /// Says where the parameters that a plugin refused came from, since the caller may not have sent them.
    pub(crate) fn set_by(self, origin: &Origin) -> Self {
        let (holder, name) = match (self.kind, origin) {
            (ErrorKind::Invalid, Origin::Model(name)) => ("model", name),
            (ErrorKind::Invalid, Origin::Team(name)) => ("team", name),
            _ => return self,
        };
        self.and_text(format!(" (it is set in the options of {holder} {})", quoted(name)))
    }

    /// Records that the prompt is too long for a context of this length.
    pub(crate) fn exceeding_context(self, tokens: usize) -> Self {
        Self { exceeded_context_tokens: Some(tokens), ..self }
    }

    /// Records which field is at fault.
    pub(crate) fn at(self, field: &'static str) -> Self {
        Self { field: Some(field), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message_with(|setting| match self.setting {
            Some(at_fault) if at_fault == setting => format!("`{}`", setting.field()),
            _ => setting.to_string(),
        }))
    }
}

impl std::error::Error for Error {}

impl From<bulkhead_hub::Error> for Error {
    fn from(error: bulkhead_hub::Error) -> Self {
        let kind = match &error {
            _ if error.is_callers() => ErrorKind::Invalid,
            bulkhead_hub::Error::Download { .. } => ErrorKind::Download,
            _ => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<bulkhead_tokenizer::Error> for Error {
    fn from(error: bulkhead_tokenizer::Error) -> Self {
        bulkhead_model::Error::from(error).into()
    }
}

impl From<bulkhead_model::Error> for Error {
    fn from(error: bulkhead_model::Error) -> Self {
        let kind = match &error {
            _ if error.is_callers() => ErrorKind::Invalid,
            bulkhead_model::Error::OutOfDeviceMemory => ErrorKind::Overloaded,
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
            TooLarge(_) => ErrorKind::TooLarge,
            Failed { plugin, .. } => return Self::new(ErrorKind::Plugin, &error).of_plugin(plugin),
            Busy(_) => ErrorKind::Overloaded,
            TrialTooSmall | Internal(_) => ErrorKind::Internal,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renaming_a_setting_leaves_a_callers_words_alone() {
        let error = Error::new(ErrorKind::DoesNotFit, "\"`Config::memory_bytes`\" is too large; raise ")
            .and_setting(Setting::MemoryBytes)
            .and_text(" or ")
            .and_setting(Setting::IntakeBytes);
        assert_eq!(
            error.to_string(),
            "\"`Config::memory_bytes`\" is too large; raise `Config::memory_bytes` or `Limits::intake_bytes`"
        );
        assert_eq!(
            error.message_with(|setting| setting.field().to_uppercase()),
            "\"`Config::memory_bytes`\" is too large; raise MEMORY_BYTES or INTAKE_BYTES"
        );
    }
}
