//! The header of a GGUF file: settings, and a list of tensors.
//!
//! A header is read before any memory is reserved for the model, so the parser must stay within a few MiB. It
//! records where each array lies and reads the elements on demand. candle's parser would hold every array.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bulkhead_kernels::DType;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::error::{Error, unsupported};
use crate::files::{self, FileStamp, SETTINGS_LIMIT_BYTES};
use crate::ggml_blocks::{BLOCK_TYPES, FLOAT_TYPES, UNSUPPORTED_TYPES};
use crate::json::number_value;
use crate::tensor_info::{Location, TensorInfo, TensorType};

const HEADER_LIMIT_BYTES: u64 = 64 << 20;
/// A GGUF file stacks a layer's experts, so even the largest models have few tensors.
const MAX_TENSORS: usize = 1 << 14;
const MAX_KEYS: u64 = 1 << 12;
const MAX_NAME_BYTES: u64 = 256;
const MAX_DIMENSION: u64 = 1 << 24;
const CUT_SHORT: &str = "the header is cut short";

// The two values of `gguf_type` that have no fixed size.
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The settings and the list of tensors at the start of a GGUF file.
pub struct Header {
    /// The file, or the first part of a split model.
    pub path: PathBuf,
    /// Every part, as it was before it was read.
    pub(crate) files: Vec<FileStamp>,
    /// The metadata as a JSON object, without the arrays.
    pub settings: Value,
    pub(crate) tensors: HashMap<String, TensorInfo>,
    /// The SHA-256 of the keys that start with `tokenizer.ggml.`, and their values.
    pub tokenizer_digest: [u8; 32],
    arrays: HashMap<String, Array>,
}

/// Where an array of the header lies in the file.
#[derive(Clone, Copy)]
pub struct Array {
    element_type: u32,
    /// The number of elements.
    pub len: u64,
    offset_bytes: u64,
    /// The size of all the elements in the file.
    pub size_bytes: u64,
}

struct Cursor {
    file: BufReader<File>,
    file_bytes: u64,
    offset_bytes: u64,
    /// While this is set, every byte that is read goes into it.
    hasher: Option<Sha256>,
}

impl Header {
    /// Reads the header of one file, which may be only a part of a model.
    pub(super) fn read_file(path: &Path) -> Result<Self, Error> {
        Self::parse(FileStamp::of(path)?, Cursor::open(path, 0)?).map_err(|cause| Error::in_file(path, cause))
    }

    /// The names of all the tensors, in no order.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A tensor's shape, with the slowest dimension first, or `None` if there is no such tensor.
    pub fn tensor_shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|entry| &entry.shape[..])
    }

    /// Reads a small tensor. Returns `None` unless the tensor is a vector of `len` numbers in F32.
    pub fn read_vector(&self, name: &str, len: usize) -> Result<Option<Vec<f32>>, Error> {
        let is_vector =
            |entry: &&TensorInfo| entry.shape == [len] && entry.kind == TensorType::Float(DType::F32);
        let Some(entry) = self.tensors.get(name).filter(is_vector) else { return Ok(None) };
        let path = &self.files[entry.location.file].path;
        let ((file, _), mut numbers) = (files::open_within(path, u64::MAX)?, vec![0.0; len]);
        let read = file.read_exact_at(bytemuck::cast_slice_mut(&mut numbers), entry.location.offset_bytes);
        Ok(read.ok().map(|()| numbers))
    }

    /// Finds the array with this key.
    pub fn array(&self, key: &str) -> Option<Array> {
        self.arrays.get(key).copied()
    }

    /// The elements of an array, one at a time.
    pub fn elements(&self, key: &str) -> Result<impl Iterator<Item = Result<Value, String>>, String> {
        let Array { element_type, len, offset_bytes, .. } =
            self.array(key).ok_or_else(|| format!("{key} is missing"))?;
        let mut cursor = Cursor::open(&self.path, offset_bytes).map_err(|cause| cause.to_string())?;
        Ok((0..len).map(move |_| cursor.value(element_type)))
    }

    fn parse(file: FileStamp, mut cursor: Cursor) -> Result<Self, String> {
        if cursor.bytes() != Ok(*b"GGUF") {
            return Err("it is not a GGUF file; for safetensors, give the folder".to_owned());
        }
        let version = cursor.u32()?;
        if !(2..=3).contains(&version) {
            return Err(format!(
                "GGUF version {version} is not supported; the supported ones are 2 and 3, little-endian"
            ));
        }
        let (tensor_count, key_count) =
            (cursor.count("tensors", MAX_TENSORS as u64)?, cursor.count("keys", MAX_KEYS)?);

        let (mut settings, mut arrays, mut hasher, mut kept_bytes) =
            (Map::new(), HashMap::new(), Sha256::new(), 0);
        for _ in 0..key_count {
            let key = cursor.string(MAX_NAME_BYTES)?;
            cursor.hasher = key.starts_with("tokenizer.ggml.").then(|| Sha256::new_with_prefix(&key));
            match cursor.u32()? {
                ARRAY => _ = arrays.insert(key, cursor.array()?),
                value_type => {
                    let value = cursor.value(value_type)?;
                    kept_bytes += value.as_str().map_or(0, |text| text.len() as u64);
                    settings.insert(key, value);
                }
            }
            if let Some(key_hasher) = cursor.hasher.take() {
                hasher.update(key_hasher.finalize());
            }
            if kept_bytes > SETTINGS_LIMIT_BYTES {
                return Err(format!("its settings take more than {SETTINGS_LIMIT_BYTES} bytes"));
            }
        }

        let listed = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>, _>>()?;
        let alignment = settings.get("general.alignment").map_or(Some(32), Value::as_u64);
        let data_start =
            alignment.and_then(|alignment| cursor.offset_bytes.checked_next_multiple_of(alignment));
        let data_start = data_start.ok_or("general.alignment is not a positive number")?;
        let (mut tensors, file_bytes) = (HashMap::new(), cursor.file_bytes);
        for (name, mut entry, size_bytes) in listed {
            entry.location.offset_bytes = entry.location.offset_bytes.saturating_add(data_start);
            if entry.location.offset_bytes.saturating_add(size_bytes) > file_bytes {
                return Err(format!(
                    "the file is cut short: the tensor {name} ends past its {file_bytes} bytes"
                ));
            }
            if tensors.contains_key(&name) {
                return Err(format!("the tensor {name} is listed twice"));
            }
            tensors.insert(name, entry);
        }
        let (settings, tokenizer_digest) = (settings.into(), hasher.finalize().into());
        Ok(Self { path: file.path.clone(), files: vec![file], settings, tensors, tokenizer_digest, arrays })
    }
}

impl Cursor {
    fn open(path: &Path, offset_bytes: u64) -> Result<Self, Error> {
        let (mut file, file_bytes) = files::open_within(path, u64::MAX)?;
        file.seek(SeekFrom::Start(offset_bytes)).map_err(|cause| Error::in_file(path, cause))?;
        Ok(Self { file: BufReader::new(file), file_bytes, offset_bytes, hasher: None })
    }

    /// Reads a tensor's name, its description and its size in bytes. The offset counts from the start of the data.
    fn tensor(&mut self) -> Result<(String, TensorInfo, u64), String> {
        let (name, rank) = (self.string(MAX_NAME_BYTES)?, self.u32()?);
        if !(1..=4).contains(&rank) {
            return Err(format!("the tensor {name} has {rank} dimensions"));
        }
        let lengths = (0..rank)
            .map(|_| self.count("entries in a tensor's dimension", MAX_DIMENSION).map(|len| len as usize));
        // The file has the fastest dimension first.
        let mut shape = lengths.collect::<Result<Vec<_>, _>>()?;
        let (columns, rows) =
            (shape[0], shape[1..].iter().fold(1, |rows: u64, &len| rows.saturating_mul(len as u64)));
        shape.reverse();
        let kind = tensor_type(self.u32()?).map_err(|cause| format!("in the tensor {name}, {cause}"))?;
        let row_bytes = match kind {
            TensorType::Blocks(blocks) if columns.is_multiple_of(blocks.columns) => blocks.row_bytes(columns),
            TensorType::Float(dtype) => columns * dtype.size_bytes(),
            _ => return Err(format!("the rows of the tensor {name} are not whole blocks of {kind}")),
        };
        let location = Location { file: 0, offset_bytes: u64::from_le_bytes(self.bytes()?), strides: None };
        Ok((name, TensorInfo { location, shape, kind }, rows.saturating_mul(row_bytes as u64)))
    }

    fn array(&mut self) -> Result<Array, String> {
        let (element_type, len) = (self.u32()?, self.count("elements in an array", MAX_DIMENSION)?);
        let offset_bytes = self.offset_bytes;
        (0..len).try_for_each(|_| self.value(element_type).map(drop))?;
        Ok(Array { element_type, len, offset_bytes, size_bytes: self.offset_bytes - offset_bytes })
    }

    fn value(&mut self, value_type: u32) -> Result<Value, String> {
        Ok(match value_type {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => number_value(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.string(SETTINGS_LIMIT_BYTES)?.into(),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => number_value(f64::from_le_bytes(self.bytes()?)),
            other => {
                return Err(format!("the header has a value of type {other}, which cannot be read there"));
            }
        })
    }

    fn string(&mut self, limit_bytes: u64) -> Result<String, String> {
        let size_bytes = self.count("bytes in a string", limit_bytes)?;
        if self.offset_bytes + size_bytes > self.file_bytes {
            return Err(CUT_SHORT.to_owned());
        }
        let mut bytes = vec![0; size_bytes as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64, String> {
        match u64::from_le_bytes(self.bytes()?) {
            count if count <= limit => Ok(count),
            count => Err(format!("it has {count} {what}, and the limit is {limit}")),
        }
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), String> {
        self.offset_bytes += bytes.len() as u64;
        if self.offset_bytes > HEADER_LIMIT_BYTES {
            return Err(format!("its header takes more than {HEADER_LIMIT_BYTES} bytes"));
        }
        self.file.read_exact(bytes).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => CUT_SHORT.to_owned(),
            _ => cause.to_string(),
        })?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&*bytes));
        Ok(())
    }
}

/// Looks up a `ggml_type`.
fn tensor_type(id: u32) -> Result<TensorType, String> {
    if let Some(&(.., dtype)) = FLOAT_TYPES.iter().find(|known| known.0 == id) {
        return Ok(TensorType::Float(dtype));
    }
    if let Some(&(_, blocks)) = BLOCK_TYPES.iter().find(|known| known.0 == id) {
        return Ok(TensorType::Blocks(blocks));
    }
    let name =
        UNSUPPORTED_TYPES.iter().find(|known| known.0 == id).map_or(id.to_string(), |known| known.1.into());
    let supported = FLOAT_TYPES.map(|known| known.1).into_iter().chain(BLOCK_TYPES.map(|known| known.1.name));
    Err(unsupported("the type", &name, supported))
}
