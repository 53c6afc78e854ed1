//! Models whose weights are in `pytorch_model.bin` or in several GGUF files.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::*;

fn part(number: usize) -> String {
    format!("llama-{number:05}-of-00003.gguf")
}

fn reply(server: &Server, name: &str, source: impl AsRef<Path>) -> String {
    server.put(&format!("/models/{name}"), &json!({ "source": source.as_ref() })).ok();
    server.generate(&tgi("The café", 8).with(json!({ "model": name })))
}

#[test]
fn t5_answers_from_a_pickle_as_from_safetensors() {
    let (server, copy) = (Server::start("", &["--model", &tiny("gpt2")]), ModelCopy::of(tiny("t5").as_ref()));
    fs::remove_file(Path::new(copy.path()).join("model.safetensors")).unwrap();
    symlink(tiny("torch/t5/pytorch_model.bin"), Path::new(copy.path()).join("pytorch_model.bin")).unwrap();
    assert_eq!(reply(&server, "pickled", copy.path()), reply(&server, "twin", tiny("t5")));
}

#[test]
fn every_way_to_name_a_split_model_shares_one_copy_until_a_part_changes() {
    // As in the Hub cache, each part is a link to a file of another name.
    let (server, folder) = (Server::start("", &["--model", &tiny("gpt2")]), scratch());
    let (snapshot, link) = (folder.path().join("snapshot"), folder.path().join("link.gguf"));
    fs::create_dir(&snapshot).unwrap();
    for number in 1..=3 {
        fs::copy(Path::new(&tiny("split")).join(part(number)), folder.path().join(number.to_string()))
            .unwrap();
        symlink(format!("../{number}"), snapshot.join(part(number))).unwrap();
    }
    symlink(snapshot.join(part(2)), &link).unwrap();

    let expected = reply(&server, "whole", tiny("llama.gguf"));
    assert_eq!(reply(&server, "first", snapshot.join(part(1))), expected);
    for (name, source) in [("last", &snapshot.join(part(3))), ("folder", &snapshot), ("link", &link)] {
        assert_eq!(reply(&server, name, source), expected);
        assert_eq!(server.model(name)["shares_weights_with"], "first", "{name}");
    }

    let last = folder.path().join("3");
    fs::write(&last, [fs::read(&last).unwrap(), vec![0]].concat()).unwrap();
    assert_eq!(reply(&server, "changed", &snapshot), expected);
    assert_eq!(server.model("changed")["shares_weights_with"], Value::Null);
}
