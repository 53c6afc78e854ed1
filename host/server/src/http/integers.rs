//! Reads `16.0` as an integer. Some clients have only floats, and `serde_json` refuses them.

use std::collections::BTreeMap;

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
