//! The files of a PEFT folder.

use std::fs;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{AdapterCheckpoint, Checkpoint};
use tempfile::TempDir;

use crate::{INSPECTION_LIMIT_BYTES, check_each, fixture, mutate, parse, seeded};

const CONFIG: &str = "adapter_config.json";

/// A rank that is wrong for the weights shows only when the tensors are looked up.
const SUSPECTS: &[&str] = &[CONFIG, "adapter_model.safetensors", "adapter_model.bin"];

/// Replaces one file of an adapter of the tiny Llama by each of the cases that are made from it.
fn damage(name: &str, file: &str, cases: impl FnOnce(&[u8]) -> Vec<Vec<u8>>) {
    let (folder, original) = (TempDir::new().unwrap(), fixture("../adapters").join(name));
    for entry in fs::read_dir(&original).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let (base, runtime) =
        (Checkpoint::open(&fixture("llama3")).unwrap(), CpuRuntime::new(BackendKind::Cpu, 1).unwrap());
    check_each(&folder.path().join(file), cases(&fs::read(original.join(file)).unwrap()).into_iter(), || {
        let adapter =
            parse(INSPECTION_LIMIT_BYTES, SUSPECTS, || AdapterCheckpoint::open(folder.path(), &base));
        adapter.is_some_and(|adapter| {
            parse(adapter.footprint(&runtime).unwrap().device_bytes, SUSPECTS, || adapter.load(&runtime))
                .is_some()
        })
    });
}

#[test]
fn settings() {
    for name in ["llama3-patterns", "llama3-layer"] {
        damage(name, CONFIG, |original| {
            let random = seeded(100, |random| mutate::random_json(original, &[], random));
            mutate::each_json_value(original, &[]).chain(random).collect()
        });
    }
}

#[test]
fn weights() {
    for (name, file) in [("llama3-embedding", SUSPECTS[1]), ("llama3-regex", SUSPECTS[2])] {
        damage(name, file, |original| {
            // Both formats describe their tensors at the start, and a zip archive ends with its directory.
            let offsets = Vec::from_iter((0..2000).chain(original.len() - 2000..original.len()));
            seeded(150, |random| mutate::random_bytes(original, &offsets, random)).collect()
        });
    }
}
