use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

#[test]
fn the_committed_ptx_was_built_from_the_sources_as_they_are() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut files: Vec<_> =
        fs::read_dir(root.join("kernels")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let lines = files.iter().map(|file| {
        let digest: String =
            Sha256::digest(fs::read(file).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{digest}  {}\n", file.strip_prefix(root).unwrap().display())
    });
    let recorded = fs::read_to_string(root.join("ptx/sources.sha256")).unwrap();
    assert_eq!(String::from_iter(lines), recorded, "run scripts/build-kernels");
}
