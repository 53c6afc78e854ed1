//! Sizing a tokenizer without loading it.

use std::io::Read;
use std::path::Path;

use bulkhead_checkpoint::{Error, files};
use sha2::{Digest, Sha256};

/// Twice the largest in common use.
pub(crate) const FILE_LIMIT_BYTES: u64 = 64 << 20;

// The peak of a load, as measured: a part for regexes, one for each JSON value, and one for each byte.
const BASE_BYTES: u64 = 4 << 20;
const VALUE_BYTES: u64 = 150;
const FILE_COPIES: u64 = 2;

/// A Unigram model has a trie with a hash map in each node. Its pieces are the entries with a
/// negative score, and each costs as much as this many more values.
const PIECE_VALUES: u64 = 6;

/// What can be learned about a tokenizer without the memory that loading it takes.
pub(crate) struct Survey {
    pub digest: [u8; 32],
    pub resident_bytes: u64,
}

impl Survey {
    pub(crate) fn of(path: &Path) -> Result<Self, Error> {
        let (file, size_bytes) = files::open_within(path, FILE_LIMIT_BYTES)?;
        let (mut file, mut buffer) = (file.take(size_bytes), vec![0; 64 << 10]);
        let (mut hasher, mut values, mut before) = (Sha256::new(), 0, 0);
        loop {
            let read_bytes = file.read(&mut buffer).map_err(|cause| Error::in_file(path, cause))?;
            if read_bytes == 0 {
                return Ok(Self::estimate(hasher.finalize().into(), values, size_bytes));
            }
            hasher.update(&buffer[..read_bytes]);
            for &byte in buffer[..read_bytes].iter().filter(|byte| !byte.is_ascii_whitespace()) {
                values += u64::from(matches!(byte, b',' | b':'))
                    + PIECE_VALUES * u64::from([before, byte] == *b",-");
                before = byte;
            }
        }
    }

    /// For JSON of this many values and bytes.
    pub(crate) fn estimate(digest: [u8; 32], values: u64, size_bytes: u64) -> Self {
        Self { digest, resident_bytes: BASE_BYTES + VALUE_BYTES * values + FILE_COPIES * size_bytes }
    }
}
