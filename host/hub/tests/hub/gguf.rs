//! GGUF models by tag, in parts and in folders.

use std::fs;

use bulkhead_hub::{Error, Files, Hub};
use tempfile::TempDir;

use crate::mock::{COMMIT, LISTING, Mock, take_pauses};

const PARTS: [&str; 2] = ["BF16/Tiny-BF16-00001-of-00002.gguf", "BF16/Tiny-BF16-00002-of-00002.gguf"];

/// Named as the well-known publishers name theirs.
const FILES: &[&str] = &[
    PARTS[0],
    PARTS[1],
    "Q5_K_M/weights.gguf",
    "Tiny-IQ2_M-imatrix.gguf",
    "Tiny-IQ4_XS.gguf",
    "Tiny-MTP-Q3_K_M.gguf",
    "Tiny-Q4_0.gguf",
    "Tiny-Q4_0_8_8.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-Q6_K_L.gguf",
    "Tiny-UD-IQ4_XS.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Tiny-imatrix.gguf",
    "mmproj-F16.gguf",
    "tiny.q8_0.gguf",
];

/// The name in the repository of the file that `source` stands for.
fn fetch(hub: &Hub, source: &str) -> Result<String, Error> {
    let path = hub.fetch(source, None, Files::Tokenizer, &|_| {})?;
    assert!(path.is_file());
    Ok(path.to_str().unwrap().split_once(COMMIT).unwrap().1[1..].to_owned())
}

fn offline(mock: &Mock) -> Hub {
    Hub { offline: true, ..mock.hub.clone() }
}

fn assert_refused(result: Result<String, Error>, cause: &str) -> String {
    let error = result.unwrap_err();
    assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    error.to_string()
}

#[test]
fn a_source_brings_its_files_and_no_others_and_then_needs_no_network() {
    for (source, files) in [
        ("team/tiny:Q4_K_M", &["Tiny-Q4_K_M.gguf"][..]),
        ("hf.co/team/tiny:q4_0", &["Tiny-Q4_0.gguf"]),
        ("huggingface.co/team/tiny:Q8_0", &["tiny.q8_0.gguf"]),
        ("https://huggingface.co/team/tiny", &["Tiny-Q4_K_M.gguf"]),
        ("hf.co/team/tiny:latest", &["Tiny-Q4_K_M.gguf"]),
        ("team/tiny:UD-Q4_K_XL", &["Tiny-UD-Q4_K_XL.gguf"]),
        ("team/tiny:Q4_K_XL", &["Tiny-UD-Q4_K_XL.gguf"]),
        ("team/tiny:IQ4_XS", &["Tiny-IQ4_XS.gguf"]),
        ("team/tiny:ud-iq4_xs", &["Tiny-UD-IQ4_XS.gguf"]),
        ("team/tiny:IQ2_M", &["Tiny-IQ2_M-imatrix.gguf"]),
        ("team/tiny:Q3_K_M", &["Tiny-MTP-Q3_K_M.gguf"]),
        ("https://huggingface.co/team/tiny/", &["Tiny-Q4_K_M.gguf"]),
        ("team/tiny:Q5_K_M", &["Q5_K_M/weights.gguf"]),
        ("team/tiny:bf16", &PARTS),
        (&format!("team/tiny:{}", PARTS[0]), &PARTS),
        (&format!("hf.co/team/tiny:{}", PARTS[1]), &PARTS),
    ] {
        let mock = Mock::of_names(FILES);
        assert_eq!(fetch(&mock.hub, source).unwrap(), files[0], "{source}");
        assert_eq!(mock.take_downloads(), files, "{source}");
        for hub in [&mock.hub, &offline(&mock)] {
            assert_eq!(fetch(hub, source).unwrap(), files[0], "{source}");
        }
        assert_eq!(mock.take_log(), [""; 0], "{source}");
    }
}

#[test]
fn without_a_tag_the_usual_quantizations_are_preferred() {
    let files = ["t-Q4_K_M.gguf", "t-Q4_0.gguf", "t-Q8_0.gguf", "t-BF16.gguf", "t-Q2_K.gguf"];
    let companions = ["mmproj-Q4_K_M.gguf", "MTP/mtp-t-Q4_0.gguf", "eagle3-t-Q8_0.gguf"];
    // Some publishers put the original's settings beside the GGUF files.
    for others in [&companions[..], &["config.json"], &["config.json", "tokenizer.json"]] {
        for first in 0..files.len() {
            let mock = Mock::of_names(&[&files[first..], others].concat());
            assert_eq!(fetch(&mock.hub, "team/tiny").unwrap(), files[first]);
            assert_eq!(mock.take_downloads(), [files[first]]);
        }
    }
}

#[test]
fn a_tag_that_fits_nothing_is_told_what_there_is() {
    let mock = Mock::of_names(FILES);
    let first_contact = assert_refused(fetch(&mock.hub, "team/tiny:other.gguf"), "has no other.gguf");
    let tags = ["F16", "Q6_K", "Q4_XS"].map(|tag| fetch(&mock.hub, &format!("team/tiny:{tag}")));
    for error in tags
        .map(|result| assert_refused(result, "has no GGUF model for the tag"))
        .iter()
        .chain([&first_contact])
    {
        assert!(error.contains(PARTS[0]) && error.contains("Tiny-Q6_K_L.gguf"), "{error}");
        assert!(![PARTS[1], "mmproj", "Tiny-imatrix"].iter().any(|name| error.contains(name)), "{error}");
    }
    assert_refused(fetch(&mock.hub, "team/tiny:a/b"), "neither");
    assert_refused(fetch(&mock.hub, "team/other:Q4_K_M"), "the Hub has no such model");
    assert_eq!(mock.take_downloads(), [""; 0]);

    let mock = Mock::of_names(&["config.json", "model.safetensors", "../escape-Q4_K_M.gguf"]);
    assert_refused(fetch(&mock.hub, "team/tiny:Q4_K_M"), "leave out the tag");
    assert_refused(fetch(&Mock::of_names(&PARTS[..1]).hub, "team/tiny:BF16"), PARTS[1]);
}

#[test]
fn a_cache_without_a_listing_serves_only_exact_tags() {
    let mock = Mock::of_names(FILES);
    for file in [PARTS[0], "Tiny-UD-IQ4_XS.gguf"] {
        fetch(&mock.hub, &format!("team/tiny-GGUF:{file}")).unwrap();
    }
    assert_eq!(fetch(&offline(&mock), "team/tiny-GGUF:BF16").unwrap(), PARTS[0]);
    for source in ["team/tiny-GGUF:IQ4_XS", "team/tiny-GGUF:latest", "team/tiny-GGUF"] {
        assert_refused(
            fetch(&offline(&mock), source),
            &format!("the cache has {}, Tiny-UD-IQ4_XS", PARTS[0]),
        );
    }
    fetch(&mock.hub, "team/tiny-GGUF:Tiny-Q4_K_M.gguf").unwrap();
    assert_eq!(fetch(&offline(&mock), "team/tiny-GGUF").unwrap(), "Tiny-Q4_K_M.gguf");
    assert_eq!(fetch(&mock.hub, "team/tiny-GGUF:IQ4_XS").unwrap(), "Tiny-IQ4_XS.gguf");
}

#[test]
fn the_listing_is_waited_for_only_if_it_is_needed() {
    let mock = Mock::of_names(&["config.json", "tokenizer.json", "model.safetensors"]);
    mock.interrupt("GET", LISTING, 429, "retry-after: 100\r\n");
    assert!(mock.fetch(Files::All).unwrap().is_dir() && take_pauses().is_empty());

    let mock = Mock::of_names(&["config.json", "t-Q4_K_M.gguf"]);
    (0..2).for_each(|_| mock.interrupt("GET", LISTING, 503, ""));
    assert_eq!(
        (fetch(&mock.hub, "team/tiny").unwrap(), take_pauses()),
        ("t-Q4_K_M.gguf".to_owned(), vec![1])
    );

    let mock = Mock::of_names(FILES);
    mock.interrupt("GET", LISTING, 404, "");
    assert_refused(fetch(&mock.hub, "team/tiny:Q4_K_M"), "give team/tiny:FILE.gguf");
    mock.interrupt("GET", LISTING, 200, "");
    assert!(fetch(&mock.hub, "team/tiny:Q4_K_M").unwrap_err().to_string().contains("HF_ENDPOINT"));
}

#[test]
fn a_folder_stands_for_its_only_gguf_model() {
    let (mock, folder) = (Mock::of_names(&[]), TempDir::new().unwrap());
    let with = |files: &[&str]| {
        files.iter().for_each(|file| fs::write(folder.path().join(file), "").unwrap());
        mock.hub.fetch(folder.path().to_str().unwrap(), None, Files::All, &|_| {})
    };
    assert_eq!(with(&["config.json", "mmproj-F16.gguf", "._a.gguf"]).unwrap(), folder.path());
    let parts = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"];
    assert_eq!(with(&parts).unwrap(), folder.path().join(parts[0]));
    let error = with(&["b.gguf"]).unwrap_err();
    assert!(error.is_callers() && error.to_string().ends_with("a-00001-of-00002.gguf, b.gguf"), "{error}");
    assert_eq!(with(&["pytorch_model.bin"]).unwrap(), folder.path());
}
