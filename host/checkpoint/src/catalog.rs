//! Every tensor that a checkpoint's files hold, and where.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;

use crate::error::Error;
use crate::files::{self, FileStamp, WEIGHTS, WEIGHTS_INDEX};
use crate::foreign;
use crate::gguf::header::Header;
use crate::shard_index;
use crate::tensor_info::{Location, MAX_TENSORS, TensorInfo, TensorType};

/// A tensor takes about 130 bytes of a header, and one file may hold all the experts of a model.
const HEADER_LIMIT_BYTES: u64 = 32 << 20;
const MAX_NAME_BYTES: usize = 256;
const MAX_RANK: usize = 8;

/// The tensors in a checkpoint's files, by name.
pub struct Catalog {
    pub(crate) files: Vec<FileStamp>,
    /// The file that lists the tensors: the index of the shards, or else the only weight file.
    pub index_path: PathBuf,
    pub(crate) entries: HashMap<String, TensorInfo>,
}

impl Catalog {
    /// Lists the tensors of a GGUF file. Take the stamp before reading the header, or a change may be missed.
    pub fn of_gguf(file: FileStamp, header: Header) -> Self {
        Self { files: vec![file], index_path: header.path, entries: header.tensors }
    }

    /// Reads the headers of a folder's safetensors files.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let (index_path, names) = match (folder.join(WEIGHTS), folder.join(WEIGHTS_INDEX)) {
            (single, _) if single.exists() => (single, BTreeSet::from([WEIGHTS.to_owned()])),
            (_, index) if index.exists() => (index.clone(), shard_names(&index)?),
            _ => return Err(foreign::lacks(folder, WEIGHTS)),
        };
        let files =
            names.iter().map(|name| FileStamp::of(&folder.join(name))).collect::<Result<Vec<_>, _>>()?;

        let mut entries = HashMap::new();
        for (file, FileStamp { path, .. }) in files.iter().enumerate() {
            let (header, data_start) = read_header(path)?;
            // No model uses longer names or more dimensions, and keeping them could take any amount of memory.
            let plausible = header
                .tensors()
                .into_iter()
                .filter(|(name, info)| name.len() <= MAX_NAME_BYTES && info.shape.len() <= MAX_RANK);
            for (name, info) in plausible {
                let kind = TensorType::from(info.dtype);
                let location = Location { file, offset_bytes: data_start + info.data_offsets.0 as u64 };
                entries.insert(name, TensorInfo { location, shape: info.shape.clone(), kind });
            }
            if entries.len() > MAX_TENSORS {
                return Err(Error::in_file(
                    &index_path,
                    format!("there are more than {MAX_TENSORS} tensors"),
                ));
            }
        }
        if entries.keys().any(|name| name.ends_with(".q_invperm")) {
            return Err(Error::in_file(&index_path, foreign::exl2()));
        }
        Ok(Self { files, index_path, entries })
    }

    /// Whether there is a tensor of this name.
    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Finds a tensor and checks its shape. Dimensions of 1 do not count.
    pub(super) fn find(&self, name: &str, shape: &[usize]) -> Result<(Location, &TensorType), Error> {
        let missing = || Error::in_file(&self.index_path, format!("the tensor {name} is missing"));
        let TensorInfo { location, shape: found, kind } = self.entries.get(name).ok_or_else(missing)?;
        let is_long = |len: &&usize| **len != 1;
        if !found.iter().filter(is_long).eq(shape.iter().filter(is_long)) {
            let wanted = Vec::from_iter(shape.iter().filter(is_long));
            return Err(self.tensor_error(
                *location,
                name,
                format!("has the shape {found:?}, but the settings give it {wanted:?}"),
            ));
        }
        Ok((*location, kind))
    }

    pub(super) fn tensor_error(&self, location: Location, name: &str, cause: String) -> Error {
        Error::in_file(&self.files[location.file].path, format!("the tensor {name} {cause}"))
    }
}

/// The shards that an index names. A name with a path is refused, so that only the index's folder is read.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>, Error> {
    let names = shard_index::file_names(index)?;
    if let Some(name) =
        names.iter().find(|name| name.contains(['/', '\\']) || !name.ends_with(".safetensors"))
    {
        return Err(Error::in_file(
            index,
            format!("{name:?} is not the name of a safetensors file beside it"),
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
    if header_bytes > HEADER_LIMIT_BYTES {
        return Err(Error::in_file(
            path,
            format!("it is not a safetensors file: its header would take {header_bytes} bytes"),
        ));
    }
    let data_start = prefix.len() as u64 + header_bytes;
    if data_start > file_bytes {
        return Err(Error::in_file(
            path,
            format!("the header is cut short: it should have {header_bytes} bytes"),
        ));
    }
    let mut json = vec![0; header_bytes as usize];
    read(&mut json)?;
    // Parsing also checks that the tensors follow each other without gaps, and that each size fits its shape.
    let header: Metadata = serde_json::from_slice(&json).map_err(|cause| Error::in_file(path, cause))?;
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
