//! A Hub and its storage on loopback, with one private repository, `team/tiny`, also called `team/tiny-GGUF`.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_hub::{Error, Files, Hub};
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::llama::Tiny;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const WEIGHTS: &str = "model.safetensors";
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// Stands for the list of files where a file's name is expected.
pub const LISTING: &str = "(listing)";

thread_local! {
    static PAUSES: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

/// The seconds of each pause that this thread's fetches asked for. The mock's client never really sleeps.
pub fn take_pauses() -> Vec<u64> {
    PAUSES.take()
}

/// What goes wrong with one download from storage.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection closes after 1,000 bytes.
    Closes,
    /// Nothing follows the first 1,000 bytes, until the client gives up.
    Stalls,
    IgnoresRange,
    Corrupts,
    Fails,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Hub,
    Storage,
}

/// How a request for weights is redirected.
pub struct Redirects {
    pub hops: Vec<Origin>,
    /// Whether the first redirect gives the file's tag and size, as the real Hub's does.
    pub describes_file: bool,
}

pub struct Mock {
    pub hub: Hub,
    pub cache: TempDir,
    pub state: Arc<State>,
}

pub struct State {
    pub redirects: Mutex<Redirects>,
    files: HashMap<String, Vec<u8>>,
    /// By [`Origin`].
    urls: [String; 2],
    faults: Mutex<VecDeque<Fault>>,
    /// A method and a file, and the status and headers that the next such request gets.
    interruptions: Mutex<VecDeque<(String, u16, String)>>,
    log: Mutex<Vec<String>>,
}

impl Mock {
    pub fn new(tiny: &Tiny, faults: impl Into<VecDeque<Fault>>) -> Self {
        let folder = tiny.write();
        fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
        fs::write(folder.path().join(GENERATION_CONFIG), "{ }").unwrap();
        let files = fs::read_dir(folder.path()).unwrap().map(Result::unwrap);
        let files = files
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
            .collect();
        Self::of_files(files, faults)
    }

    /// A repository in which each file holds its own name, except that `config.json` is a model's.
    pub fn of_names(names: &[&str]) -> Self {
        let contents = |name: &str| match name {
            "config.json" => Tiny::default().config.to_string(),
            _ if name.ends_with(".index.json") => {
                let shard = name.replace(".index.json", "").replace('.', "-1.");
                json!({ "weight_map": { "weight": shard } }).to_string()
            }
            _ => name.to_owned(),
        };
        Self::of_files(names.iter().map(|&name| (name.to_owned(), contents(name).into())).collect(), [])
    }

    pub fn of_files(files: HashMap<String, Vec<u8>>, faults: impl Into<VecDeque<Fault>>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let state = Arc::new(State {
            redirects: Mutex::new(Redirects { hops: vec![Origin::Storage], describes_file: true }),
            files,
            urls: listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap())),
            faults: Mutex::new(faults.into()),
            interruptions: Mutex::default(),
            log: Mutex::default(),
        });
        for listener in listeners {
            let state = Arc::clone(&state);
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| _ = state.answer(stream))
            });
        }
        let (cache, timeout) = (TempDir::new().unwrap(), Duration::from_secs(60));
        let hub = Hub {
            endpoint: state.urls[Origin::Hub as usize].clone(),
            cache: cache.path().to_owned(),
            token: Some("secret".to_owned()),
            offline: false,
            symlinks: true,
            etag_timeout: timeout,
            download_timeout: timeout,
            sleep: |pause| PAUSES.with_borrow_mut(|pauses| pauses.push(pause.as_secs())),
            check_config: bulkhead_model::check_config,
        };
        Self { hub, cache, state }
    }

    pub fn fetch(&self, files: Files) -> Result<PathBuf, Error> {
        self.hub.fetch("team/tiny", None, files, &|_| {})
    }

    /// Has the Hub answer one more request for `file` with this status and these header lines.
    pub fn interrupt(&self, method: &str, file: &str, status: u16, headers: &str) {
        self.state.interruptions.lock().push_back((format!("{method} {file}"), status, headers.to_owned()));
    }

    pub fn no_exist(&self, file: &str) -> PathBuf {
        self.cache.path().join("models--team--tiny/.no_exist").join(COMMIT).join(file)
    }

    pub fn assert_weights(&self, folder: PathBuf) {
        assert!(fs::read(folder.join(WEIGHTS)).unwrap() == self.state.files[WEIGHTS]);
    }

    pub fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.state.log.lock())
    }

    /// The files that were downloaded, sorted.
    pub fn take_downloads(&self) -> Vec<String> {
        let (log, start) = (self.take_log(), format!("/resolve/{COMMIT}/"));
        let downloads = log.iter().filter_map(|line| line.strip_prefix("GET ")?.split_once(&start));
        let mut files = Vec::from_iter(downloads.map(|(_, file)| file.trim_end_matches(" 0").to_owned()));
        files.sort();
        files
    }

    /// The first byte that each download of the weights asked for.
    pub fn take_weights_starts(&self) -> Vec<usize> {
        self.take_log()
            .iter()
            .filter_map(|line| line.strip_prefix("GET /hop/1/model.safetensors ")?.parse().ok())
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
        self.log.lock().push(format!("{method} {path} {start}"));

        let mut head = |status: u16, headers: &str, len: usize| {
            write!(
                stream,
                "HTTP/1.1 {status} Mock\r\n{headers}content-length: {len}\r\nconnection: close\r\n\r\n"
            )
        };
        let (hop, name) = match Self::route(path) {
            Ok(found) => found,
            Err(code) => return head(404, &format!("x-error-code: {code}\r\n"), 0),
        };
        // The Hub needs the token, and no hop may see it once a redirect has left the Hub.
        let redirects = self.redirects.lock();
        let has_token = lines.iter().any(|line| line == "authorization: Bearer secret");
        if has_token == redirects.hops[..hop].contains(&Origin::Storage) {
            return head(401, "", 0);
        }
        let asked = format!("{method} {name}");
        if let Some((_, status, headers)) = self.interruptions.lock().pop_front_if(|next| next.0 == asked) {
            return head(status, &headers, 0);
        }
        if name == LISTING {
            let siblings = Vec::from_iter(self.files.keys().map(|file| json!({ "rfilename": file })));
            let body = json!({ "id": "team/tiny", "sha": COMMIT, "siblings": siblings }).to_string();
            head(200, "", body.len())?;
            return stream.write_all(body.as_bytes());
        }
        let commit = if hop == 0 { format!("x-repo-commit: {COMMIT}\r\n") } else { String::new() };
        let Some(file) = self.files.get(name) else {
            return head(404, &format!("{commit}x-error-code: EntryNotFound\r\n"), 0);
        };
        let etag: String = Sha256::digest(file).iter().map(|byte| format!("{byte:02x}")).collect();
        if let Some(&next) = redirects.hops.get(hop).filter(|_| name.ends_with(".safetensors")) {
            let location = format!("location: {}/hop/{}/{name}\r\n", self.urls[next as usize], hop + 1);
            let details = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\n", file.len());
            let details = if redirects.describes_file { &details } else { "" };
            return head(302, &format!("{commit}{details}{location}"), 0);
        }
        drop(redirects);

        let fault = if hop > 0 { self.faults.lock().pop_front() } else { None };
        let start = if fault == Some(Fault::IgnoresRange) { 0 } else { start };
        let status = match (fault, start) {
            (Some(Fault::Fails), _) => 503,
            (_, 0) => 200,
            _ => 206,
        };
        let mut body = file[start..].to_vec();
        head(status, &format!("{commit}etag: W/\"{}\"\r\n", &etag[..40]), body.len())?;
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

    /// Returns the number of redirects so far and the file's name, or the Hub's error code.
    fn route(path: &str) -> Result<(usize, &str), &'static str> {
        if let Some((hop, name)) = path.strip_prefix("/hop/").and_then(|rest| rest.split_once('/')) {
            return Ok((hop.parse().unwrap(), name));
        }
        let path = path.strip_prefix("/api/models").unwrap_or(path);
        let path = path.strip_prefix("/team/tiny-GGUF/").or(path.strip_prefix("/team/tiny/"));
        let revision_and_name = match path.and_then(|path| path.split_once('/')).ok_or("RepoNotFound")? {
            ("revision", revision) => Some((revision, LISTING)),
            ("resolve", rest) => rest.split_once('/'),
            _ => None,
        };
        match revision_and_name {
            Some(("main" | "refs%2Fpr%2F1" | "v1.0+fix" | COMMIT, name)) => Ok((0, name)),
            _ => Err("RevisionNotFound"),
        }
    }
}
