//! Downloads from a mock Hub on loopback.

mod formats;
mod gguf;
#[path = "../../../../tests/writers/llama.rs"]
mod llama;
mod mock;

use std::fs;
use std::time::Duration;

use bulkhead_hub::{Files, Hub};
use bulkhead_model::Checkpoint;
use parking_lot::Mutex;

use crate::llama::Tiny;
use crate::mock::{COMMIT, Fault, GENERATION_CONFIG, Mock, Origin, Redirects, WEIGHTS, take_pauses};

#[test]
fn fills_the_standard_cache_and_then_needs_no_network() {
    let mock = Mock::new(&Tiny { shards: 2, ..Tiny::default() }, []);
    let folder = mock.fetch(Files::Tokenizer).unwrap();
    assert_eq!(folder, mock.cache.path().join("models--team--tiny/snapshots").join(COMMIT));
    assert!(!mock.take_log().iter().any(|line| line.contains("safetensors")));

    assert_eq!(mock.fetch(Files::All).unwrap(), folder);
    Checkpoint::open(&folder).unwrap();
    assert!(fs::read_link(folder.join("config.json")).unwrap().starts_with("../../blobs"));
    assert_eq!(fs::read_to_string(folder.join("../../refs/main")).unwrap(), COMMIT);

    mock.take_log();
    assert_eq!(mock.fetch(Files::All).unwrap(), folder);
    assert_eq!(
        Hub { offline: true, ..mock.hub.clone() }
            .fetch("team/tiny", Some(COMMIT), Files::All, &|_| {})
            .unwrap(),
        folder
    );
    assert_eq!(mock.take_log(), [""; 0]);

    // Other programs do not note the files that a repository lacks.
    fs::remove_dir_all(folder.join("../../.no_exist")).unwrap();
    let refused = Hub { token: None, ..mock.hub.clone() };
    assert_eq!(refused.fetch("team/tiny", None, Files::All, &|_| {}).unwrap(), folder);
}

#[test]
fn a_download_survives_transient_faults() {
    use Fault::{Closes, Corrupts, Fails, IgnoresRange, Stalls};
    for (faults, starts) in [
        (vec![Closes; 5], vec![0, 1000, 2000, 3000, 4000, 5000]),
        (vec![Stalls], vec![0, 1000]),
        (vec![Closes, IgnoresRange], vec![0, 1000]),
        (vec![Fails, Corrupts], vec![0, 0, 0]),
    ] {
        let mut mock = Mock::new(&Tiny::default(), faults);
        mock.hub.download_timeout = Duration::from_secs(2);
        let last = Mutex::new((String::new(), false));
        let report = |progress: bulkhead_hub::Progress<'_>| {
            *last.lock() = (progress.file.to_owned(), progress.done_bytes == progress.total_bytes);
        };
        mock.assert_weights(mock.hub.fetch("team/tiny", None, Files::All, &report).unwrap());
        assert_eq!(mock.take_weights_starts(), starts);
        assert_eq!(last.into_inner(), (WEIGHTS.to_owned(), true));
    }
}

#[test]
fn a_failed_download_resumes_in_the_next_fetch() {
    let mock = Mock::new(&Tiny::default(), [&[Fault::Closes][..], &[Fault::Fails; 6]].concat());
    let error = mock.fetch(Files::All).unwrap_err();
    assert!(!error.is_callers() && error.to_string().contains("team/tiny/model.safetensors"), "{error}");
    assert!(!mock.fetch(Files::Tokenizer).unwrap().join(WEIGHTS).exists());
    mock.take_log();
    mock.assert_weights(mock.fetch(Files::All).unwrap());
    assert_eq!(mock.take_weights_starts(), [1000]);
}

#[test]
fn concurrent_fetches_download_once() {
    let mock = Mock::new(&Tiny::default(), []);
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| mock.assert_weights(mock.fetch(Files::All).unwrap())))
    });
    assert_eq!(mock.take_weights_starts(), [0]);
}

#[test]
fn a_model_that_is_not_available_is_the_callers_fault() {
    let mock = Mock::new(&Tiny::with(serde_json::json!({"model_type": "mamba"})), []);
    let (anonymous, offline) =
        (Hub { token: None, ..mock.hub.clone() }, Hub { offline: true, ..mock.hub.clone() });
    for (hub, source, revision, cause) in [
        (&offline, "team/tiny", None, "HF_HUB_OFFLINE"),
        (&anonymous, "team/tiny", None, "HF_TOKEN"),
        (&mock.hub, "team/other", None, "the Hub has no such model"),
        (&mock.hub, "team/tiny", Some("v2"), "no branch, tag or commit \"v2\""),
        (&mock.hub, "team/tiny", Some(&*"f".repeat(40)), "no branch, tag or commit \"ffff"),
        (&mock.hub, "team/tiny", Some("../main"), "is not a branch"),
        (&mock.hub, "/no/such/folder", None, "neither a folder nor a Hub id"),
        (&mock.hub, "../tiny", None, "neither a folder nor a Hub id"),
        (&mock.hub, ".", Some("main"), "is a folder"),
        (&mock.hub, "team/tiny", None, "\"mamba\" is not supported"),
    ] {
        let error = hub.fetch(source, revision, Files::All, &|_| {}).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
    assert!(mock.take_weights_starts().is_empty());
}

#[test]
fn a_gguf_file_comes_alone() {
    let gguf = fs::read("../../tests/data/tiny/qwen3.gguf").unwrap();
    let mock = Mock::of_files([("tiny.gguf".to_owned(), gguf.clone())].into(), []);
    let fetch = |source| mock.hub.fetch(source, None, Files::Tokenizer, &|_| {});
    assert!(fs::read(fetch("team/tiny:tiny.gguf").unwrap()).unwrap() == gguf);
    for (source, cause) in
        [("team/tiny:other.gguf", "has no other.gguf"), ("team/tiny:../tiny.gguf", "neither")]
    {
        assert!(fetch(source).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn the_token_is_never_sent_again_once_the_origin_has_changed() {
    use Origin::{Hub, Storage};
    // The mock refuses a token at every hop after the first that leaves the Hub, and needs it before that.
    for hops in [vec![Storage, Storage], vec![Storage, Hub], vec![Hub, Storage, Storage, Hub, Hub]] {
        for describes_file in [true, false] {
            let mock = Mock::new(&Tiny::default(), []);
            *mock.state.redirects.lock() = Redirects { hops: hops.clone(), describes_file };
            mock.assert_weights(mock.fetch(Files::All).unwrap());
            let heads = mock.take_log().into_iter().filter(|line| line.starts_with("HEAD /hop/")).count();
            assert_eq!(heads, if describes_file { 0 } else { hops.len() });
        }
    }

    let mock = Mock::new(&Tiny::default(), []);
    mock.state.redirects.lock().hops = vec![Storage; 21];
    assert!(mock.fetch(Files::All).unwrap_err().to_string().contains("more than 20 redirects"));
    assert_eq!(take_pauses(), [0; 0]);
}

#[test]
fn only_entry_not_found_with_a_commit_is_recorded() {
    let commit = format!("x-repo-commit: {COMMIT}\r\n");
    for (headers, fetches) in [
        ("", true),
        (&commit, true),
        ("x-error-code: EntryNotFound\r\n", true),
        ("x-error-code: RepoNotFound\r\n", false),
        ("x-error-code: RevisionNotFound\r\n", false),
    ] {
        let mock = Mock::new(&Tiny::default(), []);
        mock.interrupt("HEAD", GENERATION_CONFIG, 404, headers);
        assert_eq!(mock.fetch(Files::All).is_ok(), fetches, "{headers}");
        assert!(!mock.no_exist(GENERATION_CONFIG).exists());
        assert!(mock.fetch(Files::All).unwrap().join(GENERATION_CONFIG).exists());
        assert!(mock.no_exist("chat_template.jinja").exists());
    }
}

#[test]
fn the_template_for_tools_is_fetched_from_its_subfolder() {
    let template = "additional_chat_templates/tool_use.jinja";
    let files = [("config.json", "{}"), ("tokenizer.json", "{}"), (template, "with tools")];
    let mock = Mock::of_files(files.map(|(name, text)| (name.to_owned(), text.into())).into(), []);
    let folder = mock.fetch(Files::Tokenizer).unwrap();
    assert_eq!(fs::read_to_string(folder.join(template)).unwrap(), "with tools");
}

#[test]
fn an_empty_no_exist_marker_is_checked_once() {
    let mock = Mock::new(&Tiny::default(), []);
    for file in ["config.json", GENERATION_CONFIG, WEIGHTS, "chat_template.jinja", "tokenizer_config.json"] {
        fs::create_dir_all(mock.no_exist(file).parent().unwrap()).unwrap();
        fs::write(mock.no_exist(file), "").unwrap();
    }
    mock.interrupt("HEAD", "tokenizer_config.json", 404, "");
    let folder = mock.fetch(Files::All).unwrap();
    for file in ["config.json", GENERATION_CONFIG, WEIGHTS] {
        assert!(folder.join(file).exists() && !mock.no_exist(file).exists());
    }
    mock.take_log();
    mock.fetch(Files::All).unwrap();
    assert_eq!(mock.take_log(), [""; 0]);

    // A cached model does not wait for the check while the Hub is in trouble.
    fs::write(mock.no_exist("chat_template.jinja"), "").unwrap();
    mock.interrupt("HEAD", "chat_template.jinja", 429, "retry-after: 100\r\n");
    assert_eq!(mock.fetch(Files::All).unwrap(), folder);
    assert_eq!((mock.take_log().len(), take_pauses()), (1, vec![]));
}

#[test]
fn a_retry_waits_as_long_as_the_server_asks() {
    for method in ["HEAD", "GET"] {
        for (status, headers, pauses) in [
            (429, "retry-after: 2\r\n", [3, 3]),
            (503, "retry-after: 30\r\n", [31, 31]),
            (429, "ratelimit: \"resolvers\";r=0;t=55\r\nretry-after: 2\r\n", [56, 56]),
            (429, "ratelimit: \"resolvers\";r=9;t=55\r\n", [1, 2]),
            (429, "retry-after: soon\r\n", [1, 2]),
            (408, "", [1, 2]),
        ] {
            let mock = Mock::new(&Tiny::default(), []);
            (0..2).for_each(|_| mock.interrupt(method, WEIGHTS, status, headers));
            mock.assert_weights(mock.fetch(Files::All).unwrap());
            assert_eq!(take_pauses(), pauses, "{method} {status} {headers}");
        }
    }
}

#[test]
fn the_waiting_is_bounded() {
    for (status, headers, pauses, cause) in [
        (500, "", &[1, 2, 4, 8, 8][..], "500 Internal Server Error"),
        (429, "retry-after: 0\r\n", &[1; 5], "429 Too Many Requests"),
        (429, "retry-after: 250\r\n", &[251, 251], "try again in 251 s"),
        (429, "retry-after: 18446744073709551615\r\n", &[], "try again in"),
        (400, "x-error-message: no such thing\r\n", &[], "400 Bad Request: no such thing"),
    ] {
        for method in ["HEAD", "GET"] {
            let mock = Mock::new(&Tiny::default(), []);
            (0..6).for_each(|_| mock.interrupt(method, WEIGHTS, status, headers));
            let error = mock.fetch(Files::All).unwrap_err();
            assert!(!error.is_callers() && error.to_string().contains(cause), "{error}");
            assert_eq!(take_pauses(), pauses);
        }
    }

    let mock = Mock::new(&Tiny::default(), []);
    let hub = Hub { endpoint: mock.hub.endpoint.replace("http://", ""), ..mock.hub.clone() };
    let error = hub.fetch("team/tiny", None, Files::All, &|_| {}).unwrap_err();
    assert!(error.to_string().contains("HF_ENDPOINT") && take_pauses().is_empty(), "{error}");
}

#[test]
fn a_refusal_says_why() {
    for (status, headers, cause) in [
        (403, "x-error-code: GatedRepo\r\n", "team/tiny is gated"),
        (401, "x-error-message: Invalid credentials in Authorization header\r\n", "Invalid credentials"),
        (404, "", "has no config.json for it at the revision main"),
    ] {
        let mock = Mock::new(&Tiny::default(), []);
        mock.interrupt("HEAD", "config.json", status, headers);
        let error = mock.fetch(Files::All).unwrap_err();
        assert!(error.is_callers() && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn files_and_revisions_may_have_any_name_that_the_hub_allows() {
    let mock = Mock::of_files([("Q4/a+b.gguf".to_owned(), b"weights".into())].into(), []);
    for revision in ["refs/pr/1", "v1.0+fix"] {
        let path = mock.hub.fetch("team/tiny:Q4/a+b.gguf", Some(revision), Files::All, &|_| {}).unwrap();
        assert!(path.is_symlink() && fs::read(path).unwrap() == b"weights");
    }
}

#[test]
fn a_damaged_snapshot_is_repaired_with_or_without_links() {
    for symlinks in [true, false] {
        let mut mock = Mock::new(&Tiny::default(), []);
        let folder = mock.fetch(Files::Tokenizer).unwrap();
        let blob = folder.join("config.json").canonicalize().unwrap();
        fs::remove_file(folder.join("config.json")).unwrap();
        std::os::unix::fs::symlink("../../blobs/gone", folder.join("config.json")).unwrap();

        mock.hub.symlinks = symlinks;
        mock.assert_weights(mock.fetch(Files::All).unwrap());
        Checkpoint::open(&folder).unwrap();
        assert_eq!(["config.json", WEIGHTS].map(|file| folder.join(file).is_symlink()), [symlinks; 2]);
        assert!(blob.exists());
    }
}
