//! Which files are downloaded when a repository has its weights or its tokenizer in several formats.

use std::fs;

use bulkhead_hub::{Files, Hub};
use bulkhead_model::Checkpoint;

use crate::mock::{COMMIT, Mock};

const SHARDED_TORCH: [&str; 2] = ["pytorch_model.bin.index.json", "pytorch_model-1.bin"];

/// Fetches a model from a repository that has both lists of files, and again without the network.
fn assert_downloads(needed: &[&str], needless: &[&str]) {
    let mut needed = [needed, &["config.json"]].concat();
    needed.sort();
    let mock = Mock::of_names(&[&needed[..], needless].concat());
    let folder = mock.fetch(Files::All).unwrap();
    assert_eq!(mock.take_downloads(), needed);

    let offline = Hub { offline: true, ..mock.hub.clone() };
    for hub in [&mock.hub, &offline] {
        assert_eq!(hub.fetch("team/tiny", None, Files::All, &|_| {}).unwrap(), folder);
    }
    assert_eq!(mock.take_log(), [""; 0]);
}

#[test]
fn pytorch_weights_come_only_if_there_are_no_safetensors() {
    for (needed, needless) in [
        (&["model.safetensors"][..], &["pytorch_model.bin", "tiny-Q4_K_M.gguf"][..]),
        (&["model.safetensors.index.json", "model-1.safetensors"], &["pytorch_model.bin"]),
        (&["pytorch_model.bin"], &["training_args.bin", "tiny-Q4_K_M.gguf"]),
        (&SHARDED_TORCH, &["optimizer.bin"]),
    ] {
        assert_downloads(&[needed, &["tokenizer.json"]].concat(), needless);
    }
}

#[test]
fn older_tokenizers_and_templates_come_only_if_there_are_no_newer_ones() {
    let older = ["tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "added_tokens.json"];
    for (needed, needless) in [
        (&["tokenizer.json", "chat_template.json"][..], &older[..]),
        (&["tokenizer.json", "chat_template.jinja"], &["chat_template.json"]),
        (&["tokenizer.model"], &[]),
        (&["vocab.txt"], &[]),
        (&["spiece.model", "added_tokens.json"], &[]),
        (&["vocab.json", "merges.txt", "added_tokens.json"], &[]),
    ] {
        assert_downloads(&[needed, &["pytorch_model.bin"]].concat(), needless);
    }
}

/// Without them, this checkpoint's class would be refused.
#[test]
fn the_files_of_sentence_transformers_come_before_the_settings_are_checked() {
    let mut needed = [
        "1_Pooling/config.json",
        "config.json",
        "config_sentence_transformers.json",
        "model.safetensors",
        "modules.json",
        "sentence_bert_config.json",
        "tokenizer.json",
    ];
    let read = |file: &str| {
        (file.to_owned(), fs::read(format!("../../tests/data/tiny/retrieval/qwen3/{file}")).unwrap())
    };
    let mock = Mock::of_files(needed.into_iter().chain(["2_Normalize/config.json"]).map(read).collect(), []);
    let folder = mock.fetch(Files::All).unwrap();
    needed.sort();
    assert_eq!(mock.take_downloads(), needed);
    assert!(Checkpoint::open(&folder).unwrap().pooling().is_some());
}

#[test]
fn a_repository_that_lacks_a_part_is_told_what_would_do() {
    for (files, cause) in [
        (["config.json", "tokenizer.json", "tf_model.h5"], "pytorch_model.bin or"),
        (["config.json", "tekken.json", "pytorch_model.bin"], "there is no tokenizer.model"),
        (["config.json", "vocab.json", "pytorch_model.bin"], "has no merges.txt"),
        (["config.json", "tokenizer.json", SHARDED_TORCH[0]], "has no pytorch_model-1.bin"),
    ] {
        let error = Mock::of_names(&files).fetch(Files::All).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
}

/// An earlier release, like `transformers`, left no listing and no marker for the files that it did not look for.
#[test]
fn a_model_that_something_else_cached_loads_without_the_hub_and_is_not_downloaded_again() {
    for files in [["tokenizer.json", "model.safetensors"], ["spiece.model", "pytorch_model.bin"]] {
        let mock = Mock::of_names(&["config.json", "model.safetensors", files[0], files[1]]);
        let root = mock.cache.path().join("models--team--tiny");
        let folder = root.join("snapshots").join(COMMIT);
        fs::create_dir_all(&folder).and_then(|()| fs::create_dir(root.join("refs"))).unwrap();
        fs::write(root.join("refs/main"), COMMIT).unwrap();
        fs::write(folder.join("config.json"), crate::llama::Tiny::default().config.to_string()).unwrap();
        files.iter().for_each(|file| fs::write(folder.join(file), "").unwrap());

        let (offline, refused) =
            (Hub { offline: true, ..mock.hub.clone() }, Hub { token: None, ..mock.hub.clone() });
        for hub in [&offline, &refused, &mock.hub] {
            assert_eq!(hub.fetch("team/tiny", None, Files::All, &|_| {}).unwrap(), folder);
        }
        assert_eq!(mock.take_downloads(), [""; 0]);
    }
}

#[test]
fn an_adapter_is_its_settings_and_one_file_of_weights() {
    for (weights, needless) in
        [("adapter_model.safetensors", "adapter_model.bin"), ("adapter_model.bin", "training_args.bin")]
    {
        let mock = Mock::of_names(&["adapter_config.json", weights, needless, "tokenizer.json"]);
        let assert_is_no_model = || {
            let error = mock.fetch(Files::All).unwrap_err();
            assert!(error.is_callers() && error.to_string().contains("this as `adapter`"), "{error}");
        };
        assert_is_no_model();
        let folder = mock.hub.fetch_adapter("team/tiny", &|_| {}).unwrap();
        assert_eq!(mock.take_downloads(), ["adapter_config.json", weights]);
        assert_is_no_model();

        let offline = Hub { offline: true, ..mock.hub.clone() };
        assert_eq!(offline.fetch_adapter("team/tiny", &|_| {}).unwrap(), folder);
    }
    let model = Mock::of_names(&["config.json", "model.safetensors", "tokenizer.json"]);
    for (source, cause) in [("team/tiny", "no adapter_config.json"), ("/no/such", "neither a folder nor")] {
        let error = model.hub.fetch_adapter(source, &|_| {}).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
}
