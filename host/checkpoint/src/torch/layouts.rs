//! The two ways in which `torch.save` lays out a pickle and its storages.
//!
//! Since PyTorch 1.6 the file is a zip archive, with `data.pkl` and a member for each storage. Before that, it
//! was five pickles in a row and then the storages.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::error::Error;
use crate::files;
use crate::tensor_info::TensorInfo;
use crate::torch::pickle::Pickle;
use crate::torch::state_dict::{Global, element_bytes};
use crate::torch::zip::{Archive, LOCAL_SIGNATURE};

/// Every pickle that `torch.save` writes starts by naming its protocol.
const PICKLE_START: u8 = 0x80;

/// What the first two pickles of the older layout hold.
const MAGIC_NUMBER: i128 = 0x1950_a86a_20f9_469c_fc6c;
const PROTOCOL_VERSION: i128 = 1001;

const NOT_TORCH: &str = "it is not a file that torch.save wrote";

type NamedTensors = HashMap<String, TensorInfo>;

/// Lists the tensors of a file, which is number `index` among a checkpoint's weight files.
pub(crate) fn read_tensors(path: &Path, index: usize) -> Result<NamedTensors, Error> {
    let (file, file_bytes) = files::open_within(path, u64::MAX)?;
    let mut start = [0; LOCAL_SIGNATURE.len()];
    let tensors = match file.read_exact_at(&mut start, 0) {
        Ok(()) if start == LOCAL_SIGNATURE => read_zipped(&file, file_bytes, index),
        Ok(()) if start[0] == PICKLE_START => read_legacy(&file, file_bytes, index),
        _ => Err(NOT_TORCH.to_owned()),
    };
    tensors.map_err(|cause| Error::in_file(path, cause))
}

fn read_zipped(file: &File, file_bytes: u64, index: usize) -> Result<NamedTensors, String> {
    let archive = Archive::read(file, file_bytes)?;
    let open = |name| {
        let (Range { start, end }, mut input) = (archive.locate(name)?, BufReader::new(file));
        input.seek(SeekFrom::Start(start)).map_err(|cause| cause.to_string())?;
        Ok::<_, String>(input.take(end - start))
    };
    // Before PyTorch 2.1 the byte order was not recorded.
    if archive.has("byteorder") {
        let mut order = [0; 6];
        if open("byteorder")?.read_exact(&mut order).is_err() || order != *b"little" {
            return Err("its byte order is not little-endian".to_owned());
        }
    }
    let pickle = Pickle::read(open("data.pkl")?, Global::look_up)?;
    locate_tensors(&pickle, index, |key| archive.locate(&format!("data/{key}")))
}

fn read_legacy(file: &File, file_bytes: u64, index: usize) -> Result<NamedTensors, String> {
    let mut input = BufReader::new(file);
    let mut next_pickle = || Pickle::read(&mut input, Global::look_up);
    for expected in [MAGIC_NUMBER, PROTOCOL_VERSION] {
        let pickle = next_pickle()?;
        if pickle.int(pickle.root) != Some(expected) {
            return Err(NOT_TORCH.to_owned());
        }
    }
    // This one describes the machine that wrote the file, but the storages are little-endian on all of them.
    next_pickle()?;
    let (pickle, keys) = (next_pickle()?, next_pickle()?);

    // The storages follow in the order of the keys, each after its length in elements.
    let dtypes: HashMap<_, _> = pickle.storages().map(|storage| (storage.key, storage.dtype)).collect();
    let mut offset_bytes = input.stream_position().map_err(|cause| cause.to_string())?;
    let mut storages = HashMap::new();
    for &key in keys.sequence(keys.root).ok_or(NOT_TORCH)? {
        let storage = keys.text(key).and_then(|key| dtypes.get_key_value(key));
        let (&key, &dtype) = storage.ok_or("it lists a storage that the state dict does not describe")?;
        let mut len = [0; 8];
        let start = offset_bytes + len.len() as u64;
        let end = file.read_exact_at(&mut len, offset_bytes).ok().and_then(|()| {
            start.checked_add(u64::from_le_bytes(len).checked_mul(element_bytes(dtype) as u64)?)
        });
        offset_bytes = end.filter(|&end| end <= file_bytes).ok_or_else(|| {
            format!("the file is cut short: the storage {key} ends past its {file_bytes} bytes")
        })?;
        storages.insert(key, start..offset_bytes);
    }
    locate_tensors(&pickle, index, |key| {
        storages.get(key).cloned().ok_or_else(|| format!("the storage {key} is missing"))
    })
}

/// `find_storage` says where in the file the storage with a key lies.
fn locate_tensors(
    pickle: &Pickle<Global>,
    index: usize,
    find_storage: impl Fn(&str) -> Result<Range<u64>, String>,
) -> Result<NamedTensors, String> {
    let mut tensors = HashMap::new();
    for entry in pickle.views()? {
        let (name, view) = entry?;
        let storage = find_storage(view.storage.key)?;
        let tensor = view.locate(index, storage).map_err(|cause| format!("the tensor {name} {cause}"))?;
        tensors.insert(name.to_owned(), tensor);
    }
    if tensors.is_empty() {
        return Err("the pickle is not a state dict: none of its entries is a tensor".to_owned());
    }
    Ok(tensors)
}
