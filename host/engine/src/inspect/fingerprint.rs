//! Tells whether two names mean the same files, and whether those files have changed.

use std::path::{Path, PathBuf};

use bulkhead_checkpoint::Module;
use bulkhead_checkpoint::files::{ADDED_TOKENS, MERGES, TOKENIZER, TOOL_USE_TEMPLATE, VOCABULARY_FILES};
use bulkhead_checkpoint::gguf::names::part_paths;
use sha2::{Digest, Sha256};

/// The one path that every spelling of a checkpoint's path leads to. For a split GGUF model that is the first
/// part, which keeps its own name even if it is a link, because the other parts are found by that name.
pub(super) fn canonical(path: PathBuf) -> PathBuf {
    let canonical = match part_paths(&path).filter(|_| path.is_file()) {
        Some(parts) => in_canonical_folder(&parts[0]),
        None => path.canonicalize().ok(),
    };
    canonical.unwrap_or(path)
}

fn in_canonical_folder(file: &Path) -> Option<PathBuf> {
    Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
}

/// Changes when one of a checkpoint's files is added, removed, replaced or written to.
pub(super) fn fingerprint(path: &Path) -> [u8; 32] {
    if path.is_file() {
        // Two snapshots in the Hub cache may link to the same parts.
        let parts = part_paths(path).unwrap_or_else(|| vec![path.to_owned()]);
        return of_files(parts.into_iter().map(|part| part.canonicalize().unwrap_or(part)).collect());
    }
    let matters = |path: &PathBuf| {
        path.extension()
            .is_some_and(|e| ["json", "safetensors", "bin", "jinja"].iter().any(|known| e == *known))
    };
    let files = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut paths: Vec<_> = files.map(|file| file.path()).filter(matters).collect();
    paths.extend(tokenizer_files(path).chain([path.join(TOOL_USE_TEMPLATE)]));
    let modules = Module::read_all(path).unwrap_or_default();
    paths.extend(modules.iter().filter_map(Module::pooling_config).map(|file| path.join(file)));
    paths.sort();
    of_files(paths)
}

/// Changes when a file that the tokenizer is loaded from does.
pub(super) fn tokenizer_fingerprint(path: &Path) -> [u8; 32] {
    match path.join(TOKENIZER) {
        _ if path.is_file() => fingerprint(path),
        tokenizer if tokenizer.exists() => of_files(vec![tokenizer]),
        _ => of_files(tokenizer_files(path).collect()),
    }
}

fn tokenizer_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    VOCABULARY_FILES.into_iter().chain([MERGES, ADDED_TOKENS]).map(|file| folder.join(file))
}

pub(super) fn of_files(paths: Vec<PathBuf>) -> [u8; 32] {
    let stat = |path: &PathBuf| {
        path.metadata().ok().map(|file| (file.len(), file.modified().ok(), file.created().ok()))
    };
    digest(&[], paths.iter().map(|path| (path, stat(path))).collect::<Vec<_>>())
}

/// These digests live only as long as the process, so hashing the `Debug` form is stable enough.
pub(super) fn digest(prefix: &[u8], value: impl std::fmt::Debug) -> [u8; 32] {
    Sha256::new_with_prefix(prefix).chain_update(format!("{value:?}")).finalize().into()
}
