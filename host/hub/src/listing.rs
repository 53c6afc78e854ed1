//! The Hub's list of a repository's files, from `/api/models/ID/revision/REVISION`.

use std::io::{BufReader, Read};

use bulkhead_checkpoint::files::WEIGHT_FILES;
use serde::Deserialize;

use crate::cache::{is_commit, is_relative_path};
use crate::retry::Failure;

/// Enough for the 100,000 files that the Hub recommends as a repository's limit.
const LIMIT_BYTES: u64 = 8 << 20;

pub(crate) struct Listing {
    pub commit: String,
    /// Only the GGUF files, and those of [`WEIGHT_FILES`].
    pub files: Vec<String>,
}

impl Listing {
    pub(crate) fn read(body: impl Read) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let unusable = |cause| Failure::permanent(format!("{cause}; check HF_ENDPOINT and any proxy"));
        let ModelInfo { sha, siblings } = serde_json::from_reader(BufReader::new(body.take(LIMIT_BYTES)))
            .map_err(|cause| match cause.is_io() {
                true => Failure::transient(cause),
                false => unusable(format!("the answer is not a list of at most {LIMIT_BYTES} bytes")),
            })?;
        if !is_commit(&sha) {
            return Err(unusable("the answer names no commit".to_owned()));
        }
        let is_weights = |file: &String| file.ends_with(".gguf") || WEIGHT_FILES.contains(&file.as_str());
        let files = siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(Self {
            commit: sha,
            files: files.filter(|file| is_weights(file) && is_relative_path(file)).collect(),
        })
    }
}
