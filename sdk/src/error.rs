use std::fmt;

/// The result of a plugin's method.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plugin ends its request. The caller reads the message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The caller's parameters are wrong, so the request is refused as invalid.
    InvalidParams(String),
    /// The plugin cannot go on, so the request fails.
    Failed(String),
}

impl Error {
    /// Blames the caller. Say which parameter is wrong and what would be right.
    pub fn invalid(message: impl fmt::Display) -> Error {
        Error::InvalidParams(message.to_string())
    }

    /// Blames the plugin.
    pub fn failed(message: impl fmt::Display) -> Error {
        Error::Failed(message.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Error::InvalidParams(message) | Error::Failed(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Error {}
