//! Where each tensor lies in a checkpoint's safetensors files.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use crate::decoder::Weights;
use crate::files::{self, SETTINGS_LIMIT_BYTES, Stamp, WEIGHTS, WEIGHTS_INDEX};
use crate::{DType, Error};

const MAX_SHARDS: usize = 512;

/// The tensors that an architecture needs, each of which is known to be whole and of the right shape.
#[derive(Debug)]
pub(super) struct Tensors {
    pub shards: Vec<Stamp>,
    index: Option<Stamp>,
    pub places: HashMap<String, Place>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub shard: usize,
    pub offset_bytes: u64,
    pub dtype: DType,
    len: usize,
}

impl Tensors {
    pub(super) fn open(folder: &Path, weights: &Weights) -> Result<Self, Error> {
        let (index, names) = match (folder.join(WEIGHTS), folder.join(WEIGHTS_INDEX)) {
            (whole, _) if whole.exists() => (None, BTreeSet::from([WEIGHTS.to_owned()])),
            (_, index) if index.exists() => (Some(Stamp::of(&index)?), shard_names(&index)?),
            (whole, _) => {
                return Err(Error::in_file(&whole, "the file is missing, and only safetensors are read"));
            }
        };
        let shards = names.iter().map(|name| Stamp::of(&folder.join(name))).collect::<Result<Vec<_>, _>>()?;

        let mut places = HashMap::new();
        for (shard, Stamp { path, .. }) in shards.iter().enumerate() {
            let (header, data_start) = read_header(path)?;
            for (name, shape) in weights.tensors() {
                let Some(info) = header.info(name) else { continue };
                let fault = |cause: String| Error::in_file(path, format!("the tensor {name} {cause}"));
                if info.shape != shape {
                    return Err(fault(format!(
                        "has the shape {:?}, but config.json gives it {shape:?}",
                        info.shape
                    )));
                }
                let dtype = match info.dtype {
                    Dtype::BF16 => DType::Bf16,
                    Dtype::F16 => DType::F16,
                    Dtype::F32 => DType::F32,
                    other => {
                        return Err(fault(format!(
                            "is {other:?}; the supported types are BF16, F16 and F32"
                        )));
                    }
                };
                let offset_bytes = data_start + info.data_offsets.0 as u64;
                places.insert(
                    name.to_owned(),
                    Place { shard, offset_bytes, dtype, len: shape.iter().product() },
                );
            }
        }
        if let Some((name, _)) = weights.tensors().find(|(name, _)| !places.contains_key(*name)) {
            let listing = folder.join(if index.is_some() { WEIGHTS_INDEX } else { WEIGHTS });
            return Err(Error::in_file(&listing, format!("the tensor {name} is missing")));
        }
        Ok(Self { shards, index, places })
    }

    pub(super) fn main_dtype(&self) -> DType {
        let numbers = |dtype| {
            self.places.values().filter(|place| place.dtype == dtype).map(|place| place.len).sum::<usize>()
        };
        [DType::F16, DType::F32]
            .into_iter()
            .fold(DType::Bf16, |a, b| if numbers(b) > numbers(a) { b } else { a })
    }

    pub(super) fn stamps(&self) -> impl Iterator<Item = &Stamp> {
        self.shards.iter().chain(&self.index)
    }
}

/// The files that an index names. They lie beside it, so an index cannot lead anywhere else.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let names: BTreeSet<String> = files::read_json::<Index>(index)?.weight_map.into_values().collect();
    if let Some(name) =
        names.iter().find(|name| name.contains(['/', '\\']) || !name.ends_with(".safetensors"))
    {
        return Err(Error::in_file(
            index,
            format!("{name:?} is not the name of a safetensors file beside it"),
        ));
    }
    if names.len() > MAX_SHARDS {
        return Err(Error::in_file(
            index,
            format!("it names {} files, and the limit is {MAX_SHARDS}", names.len()),
        ));
    }
    Ok(names)
}

/// A file's header, and the offset of the data that follows it.
fn read_header(path: &Path) -> Result<(Metadata, u64), Error> {
    let (mut file, file_bytes) = files::open_within(path, u64::MAX)?;
    let mut read = |bytes: &mut [u8]| {
        file.read_exact(bytes)
            .map_err(|cause| Error::in_file(path, format!("the header is cut short: {cause}")))
    };
    let mut prefix = [0; 8];
    read(&mut prefix)?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > SETTINGS_LIMIT_BYTES {
        return Err(Error::in_file(
            path,
            format!("it is not a safetensors file: its header would take {header_bytes} bytes"),
        ));
    }
    let mut json = vec![0; header_bytes as usize];
    read(&mut json)?;
    // Parsing also checks that the tensors tile the data, each with as many bytes as its shape needs.
    let header: Metadata = files::parse_json(path, &json)?;
    let data_start = prefix.len() as u64 + header_bytes;
    let needed_bytes = data_start.saturating_add(header.data_len() as u64);
    if file_bytes != needed_bytes {
        let state = if file_bytes < needed_bytes { "cut short" } else { "too long" };
        return Err(Error::in_file(
            path,
            format!("the file is {state}: it has {file_bytes} bytes and should have {needed_bytes}"),
        ));
    }
    Ok((header, data_start))
}
