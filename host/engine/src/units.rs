//! Sizes and durations as people type them.

use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serializer};
use serde_json::Value;

use crate::error::{Error, ErrorKind};

/// A longer duration could overflow the clock time that it is added to.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Reads a duration in the syntax of a model's `idle_timeout`: `90s`, `1.5s`, `5m`, `1h 30m` or a number
/// of seconds. Units are not case-sensitive, and the longest duration is 100 years.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // Without lowercasing, humantime would read `5M` as five months.
    let problem = match seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok()) {
        Some(duration) if duration <= MAX_DURATION => return Ok(duration),
        Some(_) => "is longer than 100 years",
        None => "is not a duration such as 500ms, 90s or 5m",
    };
    Err(Error::new(ErrorKind::Invalid, format!("{text:?} {problem}")))
}

/// Writes a size for people, such as `1.5 GiB`.
pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// For `deserialize_with` on a timeout, which may be a duration, a number of seconds, `never` or null.
pub(crate) fn read_timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let duration = match Value::deserialize(from)? {
        Value::Null => return Ok(None),
        Value::String(text) if text.trim().eq_ignore_ascii_case("never") => return Ok(None),
        Value::String(text) => parse_duration(&text),
        other => parse_duration(&other.to_string()),
    };
    duration.map(Some).map_err(D::Error::custom)
}

pub(crate) fn write_duration<S: Serializer>(duration: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
    match duration {
        Some(duration) => to.collect_str(&humantime::format_duration(*duration)),
        None => to.serialize_none(),
    }
}

/// For `deserialize_with`, where `null` means the default.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        for (text, ms) in [
            ("90s", 90_000),
            ("1.5s", 1500),
            ("5m", 300_000),
            ("5M", 300_000),
            ("2 Minutes", 120_000),
            ("0", 0),
            ("0.25", 250),
            ("1m 1s", 61_000),
        ] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(ms), "{text}");
        }
        for text in ["", "-1", "soon", "inf", "1e400", "1e18", "101y"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
