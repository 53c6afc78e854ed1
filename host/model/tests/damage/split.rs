//! The headers of a GGUF model's later parts.

use std::fs;

use tempfile::TempDir;

use crate::{check_each, check_model, fixture, mutate, seeded};

#[test]
fn the_last_part() {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("split")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let [first, last] = [1, 3].map(|number| folder.path().join(format!("llama-{number:05}-of-00003.gguf")));
    let (original, offsets) = (fs::read(&last).unwrap(), Vec::from_iter(0..400));
    let cases = seeded(80, |random| mutate::random_bytes(&original, &offsets, random));
    check_each(&last, cases, || check_model(&first, &["-of-00003.gguf"]));
}
