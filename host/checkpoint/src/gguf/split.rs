//! Models that are split over several GGUF files.
//!
//! Each part is a GGUF file with some of the tensors. Only the first has the settings and the tokenizer.

use std::path::Path;

use crate::error::Error;
use crate::gguf::header::Header;
use crate::gguf::names::part_paths;
use crate::tensor_info::MAX_TENSORS;

const COUNT: &str = "split.count";
/// Counts from zero, unlike the number in a part's name.
const INDEX: &str = "split.no";
const TENSOR_COUNT: &str = "split.tensors.count";

impl Header {
    /// Reads the header, and checks that every tensor lies within its file. Any part of a split model stands for
    /// the whole model.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let given = Self::read_file(path)?;
        let Some(count) = given.settings[COUNT].as_u64().filter(|&count| count > 1) else { return Ok(given) };
        let paths = part_paths(path).filter(|paths| paths.len() as u64 == count).ok_or_else(|| {
            let names = format!("NAME-00001-of-{count:05}.gguf and so on");
            Error::in_file(path, format!("it is one of {count} parts, which must be named {names}"))
        })?;

        // The first part is the one that takes long to read, so it is not read twice.
        let first = if path == paths[0] { given } else { Self::read_file(&paths[0])? };
        let mut whole = first.checked_as_part(0, count)?;
        for (index, path) in paths.iter().enumerate().skip(1) {
            whole.append(Self::read_file(path)?.checked_as_part(index, count)?)?;
        }
        match whole.settings[TENSOR_COUNT].as_u64() {
            Some(expected) if expected != whole.tensors.len() as u64 => Err(Error::in_file(
                &whole.path,
                format!("its parts have {} tensors and should have {expected}", whole.tensors.len()),
            )),
            _ => Ok(whole),
        }
    }

    fn checked_as_part(self, index: usize, count: u64) -> Result<Self, Error> {
        let (found_index, found_count) = (&self.settings[INDEX], &self.settings[COUNT]);
        if *found_index == index && *found_count == count {
            return Ok(self);
        }
        let found = format!("{INDEX} is {found_index} and {COUNT} is {found_count}");
        Err(Error::in_file(&self.path, format!("it should be part {} of {count}, but {found}", index + 1)))
    }

    fn append(&mut self, part: Self) -> Result<(), Error> {
        if self.tensors.len() + part.tensors.len() > MAX_TENSORS {
            return Err(Error::in_file(
                &self.path,
                format!("its parts have more than {MAX_TENSORS} tensors"),
            ));
        }
        for (name, mut tensor) in part.tensors {
            if self.tensors.contains_key(&name) {
                return Err(Error::in_file(
                    &part.path,
                    format!("the tensor {name} is in an earlier part too"),
                ));
            }
            tensor.location.file = self.files.len();
            self.tensors.insert(name, tensor);
        }
        self.files.extend(part.files);
        Ok(())
    }
}
