//! Sizes and durations as people type them.

use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serializer};

/// Longer ones would overflow a clock that they are added to.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Reads `8GiB`, `8 GB`, `512mb` or a number of bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| format!("{text:?} is not a size such as 512MiB or 8GiB"))
}

/// Reads `90s`, `1.5s`, `5m`, `1h 30m` or a number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // To humantime, `5M` is five months.
    match seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok()) {
        Some(duration) if duration <= MAX_DURATION => Ok(duration),
        Some(_) => Err(format!("{text:?} is longer than 100 years")),
        None => Err(format!("{text:?} is not a duration such as 500ms, 90s or 5m")),
    }
}

/// Writes a size for people.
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

/// For `deserialize_with` on a timeout, which may be `never`.
pub(crate) fn read_timeout<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let parse = |text: &str| {
        if text.trim().eq_ignore_ascii_case("never") { Ok(None) } else { parse_duration(text).map(Some) }
    };
    Ok(read(from, parse)?.flatten())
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

fn read<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    let text = match serde_json::Value::deserialize(from)? {
        serde_json::Value::Null => return Ok(None),
        serde_json::Value::String(text) => text,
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
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "-1", "soon", "inf", "1e400", "1e18", "101y"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
