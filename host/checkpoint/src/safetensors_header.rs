//! The header of a safetensors file.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::Metadata;

use crate::error::Error;
use crate::files;
use crate::tensor_info::{Location, MAX_NAME_BYTES, MAX_RANK, TensorInfo};

/// A tensor takes about 130 bytes of a header, and one file may hold all the experts of a model.
const HEADER_LIMIT_BYTES: u64 = 32 << 20;

/// Lists the tensors of a file, which is number `index` among a checkpoint's weight files.
pub(crate) fn read_tensors(path: &Path, index: usize) -> Result<HashMap<String, TensorInfo>, Error> {
    let (header, data_start) = read_header(path)?;
    let tensors = header.tensors().into_iter();
    let plausible =
        tensors.filter(|(name, info)| name.len() <= MAX_NAME_BYTES && info.shape.len() <= MAX_RANK);
    let located = plausible.map(|(name, info)| {
        let offset_bytes = data_start + info.data_offsets.0 as u64;
        let location = Location { file: index, offset_bytes, strides: None };
        (name, TensorInfo { location, shape: info.shape.clone(), kind: info.dtype.into() })
    });
    Ok(located.collect())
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
