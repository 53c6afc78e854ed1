//! Downloads from a mock Hub on loopback.

#[path = "../../../tests/writers/llama.rs"]
mod llama;

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bulkhead_hub::{Error, Files, Hub};
use bulkhead_model::Checkpoint;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::llama::Tiny;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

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
fn a_download_survives_passing_faults() {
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
            *last.lock().unwrap() = (progress.file.to_owned(), progress.done_bytes == progress.total_bytes);
        };
        mock.assert_weights(mock.hub.fetch("team/tiny", None, Files::All, &report).unwrap());
        assert_eq!(mock.take_weights_starts(), starts);
        assert_eq!(last.into_inner().unwrap(), (WEIGHTS.to_owned(), true));
    }
}

#[test]
fn a_failed_download_resumes_in_the_next_fetch() {
    let mock =
        Mock::new(&Tiny::default(), [Fault::Closes, Fault::Fails, Fault::Fails, Fault::Fails, Fault::Fails]);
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
fn what_cannot_be_had_is_the_callers_fault() {
    let mock = Mock::new(&Tiny::with(serde_json::json!({"model_type": "mamba"})), []);
    let (anonymous, offline) =
        (Hub { token: None, ..mock.hub.clone() }, Hub { offline: true, ..mock.hub.clone() });
    for (hub, source, revision, cause) in [
        (&offline, "team/tiny", None, "HF_HUB_OFFLINE"),
        (&anonymous, "team/tiny", None, "HF_TOKEN"),
        (&mock.hub, "team/other", None, "has no config.json"),
        (&mock.hub, "team/tiny", Some("v2"), "at the revision v2"),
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
fn a_gguf_file_comes_alone_and_pickled_weights_never_do() {
    let gguf = fs::read("../../tests/data/tiny/qwen3.gguf").unwrap();
    let mock = Mock::of_files([("tiny.gguf".to_owned(), gguf.clone())].into(), []);
    let fetch = |source| mock.hub.fetch(source, None, Files::Tokenizer, &|_| {});
    assert!(fs::read(fetch("team/tiny:tiny.gguf").unwrap()).unwrap() == gguf);
    for (source, cause) in
        [("team/tiny:other.gguf", "has no other.gguf"), ("team/tiny:../tiny.gguf", "neither")]
    {
        assert!(fetch(source).unwrap_err().to_string().contains(cause));
    }

    let config = Tiny::default().config.to_string().into_bytes();
    let files = [("config.json", config), ("tokenizer.json", b"{}".into()), ("pytorch_model.bin", vec![0])];
    let mock = Mock::of_files(files.map(|(name, bytes)| (name.to_owned(), bytes)).into(), []);
    assert!(mock.fetch(Files::All).unwrap_err().to_string().contains("save_pretrained"));
    assert!(!mock.take_log().iter().any(|line| line.starts_with("GET /pytorch_model.bin")));
}

/// What goes wrong with one request for weights.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// After 1,000 bytes.
    Closes,
    /// After 1,000 bytes, until the client gives up.
    Stalls,
    IgnoresRange,
    Corrupts,
    Fails,
}

/// A private repository, `team/tiny`. Like the Hub, it redirects requests for weights to another origin.
struct Mock {
    hub: Hub,
    cache: TempDir,
    state: Arc<State>,
}

struct State {
    files: HashMap<String, Vec<u8>>,
    storage: String,
    faults: Mutex<VecDeque<Fault>>,
    log: Mutex<Vec<String>>,
}

impl Mock {
    fn new(tiny: &Tiny, faults: impl Into<VecDeque<Fault>>) -> Self {
        let folder = tiny.write();
        fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
        let files = fs::read_dir(folder.path()).unwrap().map(Result::unwrap);
        let files = files
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
            .collect();
        Self::of_files(files, faults)
    }

    fn of_files(files: HashMap<String, Vec<u8>>, faults: impl Into<VecDeque<Fault>>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state =
            Arc::new(State { files, storage, faults: Mutex::new(faults.into()), log: Mutex::default() });
        for listener in listeners {
            let state = Arc::clone(&state);
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| _ = state.answer(stream))
            });
        }
        let (cache, timeout) = (TempDir::new().unwrap(), Duration::from_secs(60));
        let token = Some("secret".to_owned());
        let hub = Hub {
            endpoint,
            cache: cache.path().to_owned(),
            token,
            offline: false,
            etag_timeout: timeout,
            download_timeout: timeout,
            check_config: bulkhead_model::check_config,
        };
        Self { hub, cache, state }
    }

    fn fetch(&self, files: Files) -> Result<PathBuf, Error> {
        self.hub.fetch("team/tiny", None, files, &|_| {})
    }

    fn assert_weights(&self, folder: PathBuf) {
        assert!(fs::read(folder.join(WEIGHTS)).unwrap() == self.state.files[WEIGHTS]);
    }

    fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.state.log.lock().unwrap())
    }

    /// The first byte that each download of the weights asked for.
    fn take_weights_starts(&self) -> Vec<usize> {
        self.take_log()
            .iter()
            .filter_map(|line| line.strip_prefix("GET /model.safetensors ")?.parse().ok())
            .collect()
    }
}

impl State {
    fn answer(&self, mut stream: TcpStream) -> io::Result<()> {
        let lines: Vec<String> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let mut request = lines.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
        let (method, path) = (request.next().unwrap(), request.next().unwrap());
        let start = lines
            .iter()
            .find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok())
            .unwrap_or(0);
        self.log.lock().unwrap().push(format!("{method} {path} {start}"));

        let has_token = lines.iter().any(|line| line == "authorization: Bearer secret");
        let (folder, name) = path.rsplit_once('/').unwrap();
        let is_storage = folder.is_empty();
        let is_known =
            is_storage || matches!(folder.strip_prefix("/team/tiny/resolve/"), Some("main" | COMMIT));
        let mut head = |status: u16, headers: String, len: usize| {
            write!(
                stream,
                "HTTP/1.1 {status} Mock\r\n{headers}content-length: {len}\r\nconnection: close\r\n\r\n"
            )
        };
        // The Hub needs the token, and storage must never see it.
        if has_token == is_storage {
            return head(401, String::new(), 0);
        }
        let Some(file) = self.files.get(name).filter(|_| is_known) else {
            return head(404, String::new(), 0);
        };
        let etag: String = Sha256::digest(file).iter().map(|byte| format!("{byte:02x}")).collect();
        let commit = format!("x-repo-commit: {COMMIT}\r\n");
        if name.ends_with(".safetensors") && !is_storage {
            let details = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\n", file.len());
            return head(302, format!("{commit}{details}location: {}/{name}\r\n", self.storage), 0);
        }

        let fault = if is_storage { self.faults.lock().unwrap().pop_front() } else { None };
        let start = if fault == Some(Fault::IgnoresRange) { 0 } else { start };
        let status = match (fault, start) {
            (Some(Fault::Fails), _) => 503,
            (_, 0) => 200,
            _ => 206,
        };
        let mut body = file[start..].to_vec();
        head(status, format!("{commit}etag: W/\"{}\"\r\n", &etag[..40]), body.len())?;
        match fault {
            _ if method == "HEAD" => body.clear(),
            Some(Fault::Closes | Fault::Stalls) => body.truncate(1000),
            Some(Fault::Corrupts) => body[5000] ^= 1,
            _ => {}
        }
        stream.write_all(&body)?;
        if fault == Some(Fault::Stalls) {
            stream.read_exact(&mut [0])?;
        }
        Ok(())
    }
}
