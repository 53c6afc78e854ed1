//! Checked access to the keys of a file's architecture, such as `llama.block_count`. An error names the key.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use bulkhead_checkpoint::Settings;
use bulkhead_checkpoint::gguf::Header;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::families::config::MAX_COUNT;

/// The most that an array of a number for each layer can take.
const MAX_ARRAY_BYTES: u64 = 8 * MAX_COUNT as u64;

/// The methods take a key without the architecture's name in front.
pub(super) struct Keys<'a> {
    pub header: &'a Header,
    architecture: &'a str,
    /// The layers that the model runs.
    pub layers: usize,
    /// Those and the layers after them, which draft further tokens and are not loaded.
    pub blocks: usize,
    /// The keys and the tensors that were asked for.
    read: RefCell<HashSet<&'static str>>,
    /// The key or tensor that each setting of `config.json` came from.
    sources: RefCell<HashMap<&'static str, String>>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(header: &'a Header, architecture: &'a str) -> Result<Self, String> {
        let (read, sources) = Default::default();
        let keys = Self { header, architecture, layers: 0, blocks: 0, read, sources };
        let blocks = keys.get("block_count")?.filter(|blocks| (1..=MAX_COUNT).contains(blocks));
        let blocks =
            blocks.ok_or_else(|| keys.error("block_count", &format!("must be from 1 to {MAX_COUNT}")))?;
        match keys.get("nextn_predict_layers")?.unwrap_or(0) {
            drafting if drafting < blocks => Ok(Self { layers: blocks - drafting, blocks, ..keys }),
            _ => Err(keys.error("nextn_predict_layers", "leaves no layer to run")),
        }
    }

    pub(super) fn error(&self, key: &str, cause: &str) -> String {
        format!("{} {cause}", self.full_key(key))
    }

    pub(super) fn was_read(&self, name: &str) -> bool {
        self.read.borrow().contains(name)
    }

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.header.tensor_shape(name).is_some()
    }

    pub(super) fn any_layer_has(&self, tensor: &str) -> bool {
        (0..self.layers).any(|index| self.has_tensor(&format!("blk.{index}.{tensor}")))
    }

    /// A key's value, which is null if the key is absent. An array must have an entry for each layer.
    pub(super) fn value(&self, key: &'static str) -> Result<Value, String> {
        self.read.borrow_mut().insert(key);
        let key = self.full_key(key);
        match self.header.array(&key) {
            None => Ok(self.header.settings[&key].clone()),
            Some(array)
                if (self.layers..=self.blocks).contains(&(array.len as usize))
                    && array.size_bytes <= MAX_ARRAY_BYTES =>
            {
                self.header.elements(&key)?.take(self.layers).collect()
            }
            Some(_) => Err(format!("{key} must be a single value, or a number for each layer")),
        }
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &'static str) -> Result<Option<T>, String> {
        self.parse(key, self.value(key)?)
    }

    /// Reads a factor. llama.cpp takes 0 to mean that there is none.
    pub(super) fn factor(&self, key: &'static str) -> Result<Option<f32>, String> {
        match self.get::<f32>(key)?.filter(|&factor| factor != 0.0) {
            Some(factor) if factor < 0.0 || !factor.is_finite() => Err(self.error(key, "must be positive")),
            factor => Ok(factor),
        }
    }

    /// Reads a key that has either a value for each layer or one for all of them.
    pub(super) fn per_layer<T: DeserializeOwned>(&self, key: &'static str) -> Result<Option<Vec<T>>, String> {
        match self.value(key)? {
            // Flags are written as booleans or as integers.
            Value::Array(values) => self.parse(key, values.into_iter().map(flag_as_integer).collect()),
            Value::Null => Ok(None),
            Value::String(_) => Err(self.error(key, "must be a number")),
            value => self.parse(key, vec![flag_as_integer(value); self.layers].into()),
        }
    }

    /// Reads a key that may have a value for each layer, as long as the chosen layers agree.
    pub(super) fn common(
        &self,
        key: &'static str,
        is_chosen: impl Fn(usize) -> bool,
    ) -> Result<Value, String> {
        let value = self.value(key)?;
        let Some(values) = value.as_array() else { return Ok(value) };
        let mut chosen =
            values.iter().enumerate().filter(|(index, _)| is_chosen(*index)).map(|(_, value)| value);
        let first = chosen.next().unwrap_or(&Value::Null);
        match chosen.all(|value| value == first) {
            true => Ok(first.clone()),
            false => Err(self.error(key, "is supported only where layers of one kind have the same value")),
        }
    }

    /// Reads a key for a setting of `config.json`, and remembers which key to blame for that setting.
    pub(super) fn setting(&self, name: &'static str, key: &'static str) -> Result<Value, String> {
        self.blame(name, key);
        self.common(key, |_| true)
    }

    pub(super) fn blame(&self, name: &'static str, key: &str) {
        self.sources.borrow_mut().insert(name, self.full_key(key));
    }

    /// Reads a tensor that holds a setting, with a positive number for each frequency of a rope.
    pub(super) fn divisors(
        &self,
        name: &'static str,
        tensor: &'static str,
    ) -> Result<Option<Vec<f32>>, String> {
        self.read.borrow_mut().insert(tensor);
        self.sources.borrow_mut().insert(name, format!("the tensor {tensor}"));
        let Some(shape) = self.header.tensor_shape(tensor) else { return Ok(None) };
        let divisors =
            self.header.read_vector(tensor, shape[0].min(MAX_COUNT)).map_err(|cause| cause.to_string())?;
        match divisors.filter(|divisors| divisors.iter().all(|&divisor| divisor > 0.0)) {
            None => Err(format!("the tensor {tensor} must be a positive number in F32 for each frequency")),
            divisors => Ok(divisors),
        }
    }

    /// Rewrites an error about `config.json` so that it names what the file has.
    pub(super) fn reword(&self, error: &str) -> String {
        let (sources, is_separator) =
            (self.sources.borrow(), |c: char| !c.is_ascii_alphanumeric() && c != '_');
        let pieces = error.split_inclusive(is_separator).flat_map(|piece| {
            let (word, separator) = piece.split_at(piece.trim_end_matches(is_separator).len());
            [sources.get(word).map_or(word, String::as_str), separator]
        });
        pieces.collect()
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, value: Value) -> Result<Option<T>, String> {
        let key = self.full_key(key);
        Settings { json: &json!({ &key: value }) }.get(&key)
    }
}

fn flag_as_integer(value: Value) -> Value {
    value.as_bool().map_or(value, |flag| u8::from(flag).into())
}
