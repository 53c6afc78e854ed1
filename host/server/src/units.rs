//! Sizes and durations as people type and read them.

use std::fmt::Display;
use std::time::Duration;

use bulkhead_engine::parse_duration;
use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Reads `8GiB`, `8 GB`, `512mb` or a number of bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| format!("{text:?} is not a size such as 512MiB or 8GiB"))
}

/// Writes a size for people, such as `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// For `deserialize_with` on an optional size.
pub fn read_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    read(from, parse_size)
}

/// For `deserialize_with` on an optional duration.
pub fn read_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    read(from, parse_duration)
}

/// Parses a string, or a bare number as if it were a string.
fn read<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = match Value::deserialize(from)? {
        Value::Null => return Ok(None),
        Value::String(text) => text,
        other => other.to_string(),
    };
    parse(&text).map(Some).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("8GiB", 8 << 30),
            ("8 gib", 8 << 30),
            ("8Gi", 8 << 30),
            ("1.5\u{a0}GB", 1_500_000_000),
            ("8G", 8_000_000_000),
            ("512mb", 512_000_000),
            (" 7 ", 7),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "8 gigs", "1,5GiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
