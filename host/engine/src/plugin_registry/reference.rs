//! How a plugin is named: `NAME`, or `NAME@sha256:DIGEST` for one of its versions.

use crate::error::{Error, ErrorKind};

const MAX_NAME_BYTES: usize = 64;

/// Splits a reference into its name and, if it has one, its digest.
pub(super) fn split(reference: &str) -> Result<(&str, Option<&str>), Error> {
    match reference.split_once('@') {
        None => Ok((reference, None)),
        Some((name, digest)) if hex_part(digest).is_some() => Ok((name, Some(digest))),
        Some(_) => Err(Error::new(
            ErrorKind::Invalid,
            format!(
                "`{reference:.160}` does not name a plugin; write NAME, or NAME@sha256: and 64 lowercase hex digits"
            ),
        )),
    }
}

/// A plugin's name becomes a file's name, so it must not be a path.
pub(super) fn check_name(name: &str) -> Result<(), Error> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain
        && name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
    {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Invalid,
        format!(
            "`{name:.80}` cannot be a plugin's name; use up to {MAX_NAME_BYTES} ASCII letters, digits, `.`, `_` \
         and `-`, starting with a letter or digit"
        ),
    ))
}

/// The hexadecimal part of a well-formed digest.
pub(super) fn hex_part(digest: &str) -> Option<&str> {
    let is_hex =
        |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    digest.strip_prefix("sha256:").filter(is_hex)
}

pub(super) fn unknown_version(name: &str, digest: &str, current: &str) -> Error {
    let message = format!("plugin `{name}` has no version {digest}; its current one is {current}");
    Error::new(ErrorKind::NotFound, message)
}
