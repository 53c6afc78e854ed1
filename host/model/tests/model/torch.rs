//! The files that `torch.save` wrote in `scripts/tiny/containers.py`, against their safetensors twins.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bulkhead_cpu::{BackendKind, CpuRuntime};
use bulkhead_model::{Checkpoint, LoadOptions};
use tempfile::TempDir;

use crate::OPTIONS;
use crate::checkpoints::assert_blames;
use crate::families::{fixture, run};
use crate::tiny::random_tokens;

const WEIGHTS: &str = "pytorch_model.bin";

/// The logits of a sequence that is longer than a page, and the memory that the weights take.
pub fn behaviour(path: &Path, q8: bool) -> (Vec<Vec<f32>>, u64) {
    let (checkpoint, options) = (Checkpoint::open(path).unwrap(), LoadOptions { q8, ..OPTIONS });
    let runtime = CpuRuntime::new(BackendKind::Cpu, 1).unwrap();
    let encoder_tokens = if checkpoint.start_token().is_some() { 20 } else { 0 };
    let model = checkpoint.load(&runtime, options).unwrap();
    let logits = run(&checkpoint, &model, &[random_tokens(1, 60)], encoder_tokens, 60).remove(0);
    assert_eq!(logits.len(), 60 - encoder_tokens);
    (logits, checkpoint.footprint(&runtime, options).weights_bytes)
}

/// A folder with the files of `torch/NAME` and the settings of `twin`.
fn folder(name: &str, twin: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let files = fs::read_dir(fixture("torch").join(name)).unwrap().map(|file| file.unwrap().path());
    for file in files.chain([fixture(twin).join("config.json")]) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

/// A state dict names a tied output layer too, so equal memory shows that it is not held twice.
#[test]
fn every_layout_gives_the_logits_of_its_twin_in_the_same_memory() {
    for name in ["t5", "gpt2", "gptq"] {
        for q8 in [false, true] {
            assert!(behaviour(folder(name, name).path(), q8) == behaviour(&fixture(name), q8), "{name}");
        }
    }
}

#[test]
fn tensors_are_found_beyond_four_gibibytes() {
    let folder = folder("zip64", "gptq");
    let [head, tail] = ["head", "tail"].map(|name| fs::read(folder.path().join(name)).unwrap());
    let file = File::create(folder.path().join(WEIGHTS)).unwrap();
    file.write_all_at(&head, 0).unwrap();
    file.write_all_at(&tail, head.len() as u64 + (1 << 32)).unwrap();
    assert!(behaviour(folder.path(), false) == behaviour(&fixture("gptq"), false));
}

#[test]
fn safetensors_come_first() {
    let folder = folder("module", "gpt2");
    fs::copy(fixture("gpt2/model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    Checkpoint::open(folder.path()).unwrap();
}

#[test]
fn a_pickle_that_would_run_code_is_refused_by_name() {
    let folder = folder("module", "gpt2");
    assert_blames(Checkpoint::open(folder.path()), WEIGHTS, "would run \"torch.nn.modules.linear.Identity\"");
    // The three instructions that import a name: GLOBAL, STACK_GLOBAL and INST.
    for pickle in [
        &b"\x80\x02cos\ngetcwd\n)R."[..],
        b"\x80\x04\x8c\x02os\x8c\x06getcwd\x93)R.",
        b"\x80\x02(ios\ngetcwd\n.",
    ] {
        fs::write(folder.path().join(WEIGHTS), pickle).unwrap();
        assert_blames(Checkpoint::open(folder.path()), WEIGHTS, "would run \"os.getcwd\"");
    }
}

#[test]
fn a_broken_file_is_named_with_the_cause() {
    fn replace(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
        let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
        [&bytes[..at], new, &bytes[at + old.len()..]].concat()
    }
    type Damage = fn(&[u8]) -> Vec<u8>;
    let index = "pytorch_model.bin.index.json";
    let cases: [(&str, &str, Damage, &str); 9] = [
        ("t5", WEIGHTS, |bytes| bytes[..bytes.len() / 2].to_vec(), "cut short"),
        ("gpt2", WEIGHTS, |bytes| bytes[..bytes.len() - 1].to_vec(), "cut short"),
        ("gpt2", WEIGHTS, |bytes| bytes[..1000].to_vec(), "cut short"),
        ("t5", WEIGHTS, |_| b"version https://git-lfs".to_vec(), "not a file that torch.save wrote"),
        ("t5", WEIGHTS, |bytes| replace(bytes, b"little", b"big   "), "byte order"),
        // The first tensor has the shape (384, 32), and gets one row more.
        (
            "t5",
            WEIGHTS,
            |bytes| replace(bytes, b"M\x80\x01K \x86", b"M\x81\x01K \x86"),
            "shared.weight reaches past",
        ),
        // The first entry of the directory gets the method 8, which is deflate.
        (
            "t5",
            WEIGHTS,
            |bytes| replace(bytes, b"PK\x01\x02\0\0\0\0\x08\x08\0", b"PK\x01\x02\0\0\0\0\x08\x08\x08"),
            "compressed",
        ),
        ("gptq", "pytorch_model-00002-of-00003.bin", |_| Vec::new(), "not a file that torch.save wrote"),
        ("gptq", index, |bytes| replace(bytes, b"\"pytorch_model-", b"\"../pytorch_model-"), "beside it"),
    ];
    for (name, file, damage, cause) in cases {
        let folder = folder(name, name);
        let path = folder.path().join(file);
        fs::write(&path, damage(&fs::read(&path).unwrap())).unwrap();
        assert_blames(Checkpoint::open(folder.path()), file, cause);
    }
}
