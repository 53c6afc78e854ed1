//! Estimating a tokenizer's memory without loading it.

use std::io::Read;
use std::path::Path;

use bulkhead_checkpoint::{Error, files};
use sha2::{Digest, Sha256};

/// Twice the size of the largest `tokenizer.json` in common use.
pub(crate) const FILE_LIMIT_BYTES: u64 = 64 << 20;

// The measured peak of a load has a fixed part for regexes, a part for each JSON value, and copies of the file.
const BASE_BYTES: u64 = 4 << 20;
const VALUE_BYTES: u64 = 150;
const FILE_COPIES: u64 = 2;

/// A Unigram model builds a trie with a hash map in each node, so each of its tokens costs as much as this many
/// more JSON values.
const UNIGRAM_TOKEN_VALUES: u64 = 6;

/// What can be learned about a tokenizer without the memory that loading it takes.
pub(crate) struct Estimate {
    /// The SHA-256 of what the tokenizer is built from.
    pub digest: [u8; 32],
    /// An upper bound, during the load and after it.
    pub resident_bytes: u64,
}

impl Estimate {
    pub(crate) fn of_file(path: &Path) -> Result<Self, Error> {
        let (file, size_bytes) = files::open_within(path, FILE_LIMIT_BYTES)?;
        let (mut file, mut buffer) = (file.take(size_bytes), vec![0; 64 << 10]);
        let (mut hasher, mut values, mut previous) = (Sha256::new(), 0, 0);
        loop {
            let read_bytes = file.read(&mut buffer).map_err(|cause| Error::in_file(path, cause))?;
            if read_bytes == 0 {
                return Ok(Self::of_json(hasher.finalize().into(), values, size_bytes));
            }
            hasher.update(&buffer[..read_bytes]);
            // Each comma or colon starts a value. A Unigram token shows by its negative score, as in `["a",-9.5]`.
            for &byte in buffer[..read_bytes].iter().filter(|byte| !byte.is_ascii_whitespace()) {
                values += u64::from(matches!(byte, b',' | b':'))
                    + UNIGRAM_TOKEN_VALUES * u64::from([previous, byte] == *b",-");
                previous = byte;
            }
        }
    }

    /// The estimate for a `tokenizer.json` with this many values and bytes.
    pub(crate) fn of_json(digest: [u8; 32], values: u64, size_bytes: u64) -> Self {
        Self { digest, resident_bytes: BASE_BYTES + VALUE_BYTES * values + FILE_COPIES * size_bytes }
    }
}
