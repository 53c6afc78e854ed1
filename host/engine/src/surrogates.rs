//! Repairs JSON in which a string was cut inside an emoji, which `serde_json` refuses to read as text.

use std::fmt;

use serde::de::{Deserializer, Visitor};
use serde_json::value::RawValue;

/// Rewrites JSON text with U+FFFD for each lone surrogate, which JavaScript writes when a string was cut
/// inside an emoji. The result is never longer. Returns `None` if the text has no surrogates, or has a
/// malformed string that the parser will report.
pub fn replace_lone_surrogates(json: &str) -> Option<String> {
    let may_have_surrogates = |text: &&str| text.contains(r"\ud") || text.contains(r"\uD");
    let mut rest = Some(json).filter(may_have_surrogates)?;
    let mut rewritten = String::with_capacity(json.len());
    while let Some(quote) = rest.find('"') {
        let (before, from_quote) = rest.split_at(quote);
        let string: &RawValue = serde_json::Deserializer::from_str(from_quote).into_iter().next()?.ok()?;
        rewritten += before;
        if may_have_surrogates(&string.get()) {
            rewritten += &serde_json::to_string(&string.deserialize_bytes(LossyString).ok()?).ok()?;
        } else {
            rewritten += string.get();
        }
        rest = &from_quote[string.get().len()..];
    }
    Some(rewritten + rest)
}

/// `serde_json` accepts lone surrogates in a string that is read as bytes, and gives them in WTF-8.
struct LossyString;

impl Visitor<'_> for LossyString {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, wtf8: &[u8]) -> Result<String, E> {
        // Each of a surrogate's three bytes is invalid by itself, so only the first is replaced.
        const FIRST_BYTE: u8 = 0xed;
        let replacement = |invalid: &[u8]| if invalid == [FIRST_BYTE] { "\u{fffd}" } else { "" };
        Ok(wtf8.utf8_chunks().flat_map(|chunk| [chunk.valid(), replacement(chunk.invalid())]).collect())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn escapes_read_as_lossy_utf16() {
        let mut rng = StdRng::seed_from_u64(15);
        let units = [0xd83d, 0xde00, 0xdbff, 0xdc00, 0xd7ff, 0, 0x0a, 0x22, 0x5c, 0x75, 0x64, 0xe9];
        for _ in 0..2000 {
            let length = rng.random_range(0..8);
            let text: Vec<u16> = (0..length).map(|_| *units.choose(&mut rng).unwrap()).collect();
            let escape = |&unit: &u16| match char::from_u32(unit.into()) {
                Some(char) if rng.random() => {
                    let quoted = serde_json::to_string(&char).unwrap();
                    quoted[1..quoted.len() - 1].to_owned()
                }
                _ if rng.random() => format!(r"\u{unit:04X}"),
                _ => format!(r"\u{unit:04x}"),
            };
            let escaped: String = text.iter().map(escape).collect();
            let json = format!(r#"{{"{escaped}": [1.0, "\"", "{escaped}"]}}"#);
            let rewritten = replace_lone_surrogates(&json).unwrap_or(json.clone());
            let text = String::from_utf16_lossy(&text);
            let parsed: serde_json::Value = serde_json::from_str(&rewritten).unwrap();
            assert_eq!(parsed, serde_json::json!({ &text: [1.0, "\"", text] }), "{escaped}");
            assert!(rewritten.len() <= json.len());
        }
    }
}
