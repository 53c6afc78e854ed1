//! SHA-256, for naming code and snapshots by their content.

use std::io::{self, BufRead, BufReader, Read};

use sha2::{Digest as _, Sha256};

/// Identifies a compiled plugin, or one of the inputs that it was made from.
pub(crate) type CacheKey = [u8; 32];

/// Hashes a sequence of fields. Each is prefixed with its length, so `ab, c` differs from `a, bc`.
pub(crate) fn hash_fields<T: AsRef<[u8]>>(fields: impl IntoIterator<Item = T>) -> CacheKey {
    let mut hasher = Sha256::new();
    for field in fields {
        hasher.update((field.as_ref().len() as u64).to_le_bytes());
        hasher.update(field);
    }
    hasher.finalize().into()
}

/// A plugin's digest, which is what `sha256sum` gives for its file.
pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex(&Sha256::digest(bytes)))
}

/// A plugin's digest, computed without holding its whole file in memory.
pub fn digest_of_stream(stream: impl Read) -> io::Result<String> {
    let (mut stream, mut hasher) = (BufReader::new(stream), Sha256::new());
    while let chunk @ [_, ..] = stream.fill_buf()? {
        hasher.update(chunk);
        let bytes = chunk.len();
        stream.consume(bytes);
    }
    Ok(format!("sha256:{}", hex(&hasher.finalize())))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
