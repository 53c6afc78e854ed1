//! Reads two things that clients send and `serde_json` refuses: `16.0` for an integer, and half an emoji.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapDeserializer;
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde_json::Error;
use serde_json::value::RawValue;

/// A field's value. Where an integer is expected, here or in a nested struct, a float without a fraction
/// is read as that integer. Free-form values, such as schemas and tool arguments, stay as they were sent.
pub struct Field<'a>(pub &'a RawValue);

impl Field<'_> {
    fn integral_float(&self) -> Option<i64> {
        let text = Some(self.0.get()).filter(|text| text.contains(['.', 'e', 'E']))?;
        exact_integer(text.parse().ok()?)
    }
}

/// The integer that equals `number`, if there is one.
pub fn exact_integer(number: f64) -> Option<i64> {
    (number.fract() == 0.0 && number.abs() < i64::MAX as f64).then_some(number as i64)
}

macro_rules! read_integers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.integral_float() {
                Some(integer) => visitor.visit_i64(integer),
                // For 128 bits, `serde_json` would stop at the point and take `1.5` for 1.
                None if self.0.get().parse::<i128>().is_err() => self.0.deserialize_any(visitor),
                None => self.0.$method(visitor),
            }
        }
    )*};
}

macro_rules! read_unchanged {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, Error> {
            self.0.$method($($name,)* visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = Error;

    read_integers! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
    }

    read_unchanged! {
        deserialize_any() deserialize_ignored_any()
        deserialize_newtype_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    serde::forward_to_deserialize_any! {
        bool f32 f64 char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map identifier
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.get() == "null" { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if !self.0.get().starts_with('{') {
            return self.0.deserialize_struct(name, names, visitor);
        }
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(self.0.get())?;
        visitor.visit_map(MapDeserializer::new(fields.into_iter().map(|(name, value)| (name, Field(value)))))
    }
}

impl<'de> IntoDeserializer<'de, Error> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Rewrites JSON text with U+FFFD for each lone surrogate, which JavaScript writes when a string was cut
/// inside an emoji. The result is never longer. Returns `None` if the text has no surrogates, or has a
/// malformed string that the parser will report.
pub fn replace_lone_surrogates(json: &[u8]) -> Option<Vec<u8>> {
    let may_have_surrogates = |text: &&str| text.contains(r"\ud") || text.contains(r"\uD");
    let mut rest = str::from_utf8(json).ok().filter(may_have_surrogates)?;
    let mut rewritten = Vec::with_capacity(json.len());
    while let Some(quote) = rest.find('"') {
        let (before, from_quote) = rest.split_at(quote);
        let string: &RawValue = serde_json::Deserializer::from_str(from_quote).into_iter().next()?.ok()?;
        rewritten.extend(before.as_bytes());
        if may_have_surrogates(&string.get()) {
            serde_json::to_writer(&mut rewritten, &string.deserialize_bytes(LossyString).ok()?).ok()?;
        } else {
            rewritten.extend(string.get().as_bytes());
        }
        rest = &from_quote[string.get().len()..];
    }
    rewritten.extend(rest.as_bytes());
    Some(rewritten)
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
                    serde_json::to_string(&char).unwrap().replace(r#"\""#, r"\u0022").replace('"', "")
                }
                _ if rng.random() => format!(r"\u{unit:04X}"),
                _ => format!(r"\u{unit:04x}"),
            };
            let escaped: String = text.iter().map(escape).collect();
            let json = format!(r#"{{"{escaped}": [1.0, "\"", "{escaped}"]}}"#).into_bytes();
            let rewritten = replace_lone_surrogates(&json).unwrap_or(json.clone());
            let text = String::from_utf16_lossy(&text);
            let parsed: serde_json::Value = serde_json::from_slice(&rewritten).unwrap();
            assert_eq!(parsed, serde_json::json!({ &text: [1.0, "\"", text] }), "{escaped}");
            assert!(rewritten.len() <= json.len());
        }
    }
}
