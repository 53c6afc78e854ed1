//! Every tensor that a checkpoint's files hold, and where.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::files::{ADAPTER_WEIGHT_FILES, FileStamp, INDEX_SUFFIX, WEIGHT_FILES, WEIGHTS, WEIGHTS_INDEX};
use crate::gguf::header::Header;
use crate::tensor_info::{Location, MAX_TENSORS, TensorInfo, TensorType};
use crate::{foreign, safetensors_header, shard_index, torch};

/// The tensors in a checkpoint's files, by name.
pub struct Catalog {
    pub(crate) files: Vec<FileStamp>,
    /// The file that lists the tensors: the index of the shards, or else the only weight file.
    pub index_path: PathBuf,
    pub(crate) entries: HashMap<String, TensorInfo>,
}

impl Catalog {
    /// Lists the tensors of a GGUF model.
    pub fn of_gguf(header: Header) -> Self {
        Self { files: header.files, index_path: header.path, entries: header.tensors }
    }

    /// Lists the tensors of a folder's safetensors files, or else of the files that `torch.save` wrote.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let name = WEIGHT_FILES.into_iter().find(|name| folder.join(name).exists());
        let name = name.ok_or_else(|| foreign::lacks(folder, WEIGHTS))?;
        Self::read_from(folder, name)
    }

    /// Lists the tensors of an adapter that PEFT saved.
    pub fn of_adapter(folder: &Path) -> Result<Self, Error> {
        let [usual, other] = ADAPTER_WEIGHT_FILES;
        let name = ADAPTER_WEIGHT_FILES.into_iter().find(|name| folder.join(name).exists());
        let missing = || {
            Error::in_file(&folder.join(usual), format!("the file is missing: there is no {other} either"))
        };
        Self::read_from(folder, name.ok_or_else(missing)?)
    }

    /// `name` is a file of weights, or a list of shards.
    fn read_from(folder: &Path, name: &str) -> Result<Self, Error> {
        let index_path = folder.join(name);
        let names = if name.ends_with(INDEX_SUFFIX) {
            shard_names(&index_path)?
        } else {
            BTreeSet::from([name.to_owned()])
        };
        let files =
            names.iter().map(|name| FileStamp::of(&folder.join(name))).collect::<Result<Vec<_>, _>>()?;

        let read_tensors = if name.contains(".safetensors") {
            safetensors_header::read_tensors
        } else {
            torch::read_tensors
        };
        let mut entries = HashMap::new();
        for (file, FileStamp { path, .. }) in files.iter().enumerate() {
            entries.extend(read_tensors(path, file)?);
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
        // AWQ divides the activations of GPT-NeoX by these, so the weights alone would give wrong results.
        if let Some(name) = entries.keys().filter(|name| name.ends_with(".act.scales")).min() {
            let cause = format!("the tensor {name} scales an activation, which is not supported");
            return Err(Error::in_file(&index_path, format!("{cause}; {}", foreign::REQUANTIZE_REMEDY)));
        }
        Ok(Self { files, index_path, entries })
    }

    /// The names of all the tensors, sorted.
    pub fn names(&self) -> BTreeSet<&str> {
        self.entries.keys().map(String::as_str).collect()
    }

    /// Whether there is a tensor of this name.
    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The length of a tensor's first dimension.
    pub fn rows(&self, name: &str) -> Option<usize> {
        self.entries.get(name)?.shape.first().copied()
    }

    /// Whether a tensor is the very same weights as another, as tied weights are in a PyTorch file.
    pub fn is_alias(&self, name: &str) -> bool {
        let is_listed_twice = |tensor| self.entries.values().filter(|&other| other == tensor).count() > 1;
        self.entries.get(name).is_some_and(is_listed_twice)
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
    let extension = if index.ends_with(WEIGHTS_INDEX) { ".safetensors" } else { ".bin" };
    match names.iter().find(|name| name.contains(['/', '\\']) || !name.ends_with(extension)) {
        Some(name) => {
            Err(Error::in_file(index, format!("{name:?} is not the name of a {extension} file beside it")))
        }
        None => Ok(names),
    }
}
