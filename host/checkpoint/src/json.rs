//! Parsing JSON as Python writes it, within fixed limits.
//!
//! Python's `json` module writes `Infinity`, `-Infinity` and `NaN`, which `serde_json` refuses. JSON5 has all
//! three. The `json5` crate limits neither nesting nor size, so the visitor here does.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Map, Value};

const MAX_DEPTH: usize = 64;

/// A value takes about 100 bytes of memory, and may take only two in the file. The largest real files list
/// some thousands of added tokens, with seven values each.
const MAX_VALUES: usize = 1 << 18;

/// A [`Value`] cannot hold these numbers, and null would read as an absent setting. So they become strings.
pub(crate) const NON_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// Parses a document that must be an object.
pub(crate) fn parse_object(bytes: &[u8]) -> Result<Value, String> {
    match parse(bytes)? {
        Document(object @ Value::Object(_)) => Ok(object),
        _ => Err("it is not a JSON object".to_owned()),
    }
}

/// `T` has to limit the nesting and the memory that it takes.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let text = str::from_utf8(bytes).map_err(|cause| format!("it is not UTF-8 text: {cause}"))?;
    json5::from_str(text).map_err(|cause| cause.to_string())
}

/// Any value within the limits.
pub(crate) struct Document(Value);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        LimitedValue { depth: 0, value_count: &Cell::new(0) }.deserialize(deserializer).map(Self)
    }
}

#[derive(Clone, Copy)]
struct LimitedValue<'a> {
    depth: usize,
    /// The values of the whole document so far.
    value_count: &'a Cell<usize>,
}

impl<'de> DeserializeSeed<'de> for LimitedValue<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.value_count.update(|count| count + 1);
        if self.depth > MAX_DEPTH {
            return Err(Error::custom(format_args!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        if self.value_count.get() > MAX_VALUES {
            return Err(Error::custom(format_args!("it has more than {MAX_VALUES} values")));
        }
        deserializer.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> Visitor<'de> for LimitedValue<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number_value(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Value, A::Error> {
        let mut array = Vec::new();
        while let Some(element) = elements.next_element_seed(self)? {
            array.push(element);
        }
        // A vector starts with room for four, which would multiply the cost of a file of tiny arrays.
        array.shrink_to_fit();
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key()? {
            object.insert(key, entries.next_value_seed(self)?);
        }
        Ok(object.into())
    }
}

/// A number, or one of [`NON_FINITE`].
pub(crate) fn number_value(number: f64) -> Value {
    let [infinity, negative_infinity, nan] = NON_FINITE;
    match number {
        f64::INFINITY => infinity.into(),
        f64::NEG_INFINITY => negative_infinity.into(),
        _ if number.is_nan() => nan.into(),
        _ => number.into(),
    }
}
