//! One repository on the Hub, over HTTP.

use std::cell::OnceCell;
use std::error::Error as StdError;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use bulkhead_checkpoint::foreign;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use sha2::{Digest, Sha256};

use crate::cache::{is_commit, is_plain_name};
use crate::error::Error;
use crate::hub::Hub;

/// How many tries in a row may get nowhere, and the pause after the first, which then doubles.
const TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

const MAX_REDIRECTS: usize = 10;
const BUFFER_BYTES: usize = 256 << 10;

type Failure = Box<dyn StdError + Send + Sync>;

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// What is on disk.
    pub done_bytes: u64,
    /// What will be.
    pub total_bytes: u64,
}

pub(super) struct Remote<'a> {
    hub: &'a Hub,
    repository: &'a str,
    /// Made when first needed, since a complete cache needs none and each starts a thread.
    head_client: OnceCell<Client>,
    get_client: OnceCell<Client>,
}

/// What the Hub says about a file.
pub(super) struct Entry {
    commit: String,
    /// Its name in the cache. For a large file this is its SHA-256.
    pub etag: String,
    size_bytes: u64,
}

impl<'a> Remote<'a> {
    pub(super) fn new(hub: &'a Hub, repository: &'a str) -> Self {
        Self { hub, repository, head_client: OnceCell::new(), get_client: OnceCell::new() }
    }

    pub(super) fn commit(&self, revision: &str, file: &str) -> Result<String, Error> {
        self.entry(revision, file)?.map(|entry| entry.commit).ok_or_else(|| {
            let repository = self.repository;
            Error::Input(format!(
                "{repository} is not a folder, and the Hub has no {file} for it at the revision {revision}"
            ))
        })
    }

    /// `None` if there is no such file.
    pub(super) fn entry(&self, revision: &str, file: &str) -> Result<Option<Entry>, Error> {
        let repository = self.repository;
        if self.hub.offline {
            return Err(Error::Input(format!(
                "{repository}/{file} is not in the Hub cache, and HF_HUB_OFFLINE is set"
            )));
        }
        let head = || {
            let response = self.request(Method::HEAD, revision, file)?.send()?;
            let is_passing =
                response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS;
            Ok(if is_passing { response.error_for_status()? } else { response })
        };
        let response = retry(head).map_err(|cause| self.failed(file, &*cause))?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Err(Error::Input(format!(
                "the Hub refused {repository}/{file} ({status}); check the name, and set HF_TOKEN if the model is private or gated"
            ))),
            _ => Entry::of(response).map(Some).map_err(|cause| self.failed(file, &*cause)),
        }
    }

    /// Appends to `out` what it lacks of the file.
    pub(super) fn download(
        &self,
        commit: &str,
        file: &str,
        entry: &Entry,
        out: &mut File,
        progress: &dyn Fn(Progress<'_>),
    ) -> Result<(), Error> {
        let report = |done_bytes| progress(Progress { file, done_bytes, total_bytes: entry.size_bytes });
        let mut furthest_bytes = 0;
        let mut advance = || {
            let result = self.append(commit, file, entry, out, &report).and_then(|()| entry.verify(out));
            let held_bytes = out.metadata()?.len();
            match result {
                // A try that got further than any before does not count as a failure.
                Err(_) if held_bytes > furthest_bytes && held_bytes < entry.size_bytes => {
                    furthest_bytes = held_bytes;
                    Ok(false)
                }
                result => result.map(|()| true),
            }
        };
        while !retry(&mut advance).map_err(|cause| self.failed(file, &*cause))? {}
        Ok(())
    }

    fn append(
        &self,
        commit: &str,
        file: &str,
        entry: &Entry,
        out: &mut File,
        report: &dyn Fn(u64),
    ) -> Result<(), Failure> {
        let mut done_bytes = out.metadata()?.len();
        if done_bytes >= entry.size_bytes {
            return Ok(());
        }
        let mut request = self.request(Method::GET, commit, file)?;
        if done_bytes > 0 {
            request = request.header(RANGE, format!("bytes={done_bytes}-"));
        }
        let response = request.send()?.error_for_status()?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            out.set_len(0)?;
            done_bytes = 0;
        }
        // One byte more than is due is enough to notice a body that is too long.
        let (mut body, mut buffer) =
            (response.take((entry.size_bytes - done_bytes).saturating_add(1)), vec![0; BUFFER_BYTES]);
        loop {
            report(done_bytes);
            match body.read(&mut buffer)? {
                0 if done_bytes < entry.size_bytes => return Err("the connection closed early".into()),
                0 => return Ok(()),
                read_bytes => {
                    out.write_all(&buffer[..read_bytes])?;
                    done_bytes += read_bytes as u64;
                }
            }
        }
    }

    fn request(&self, method: Method, revision: &str, file: &str) -> Result<RequestBuilder, Failure> {
        let mut url = Url::parse(&self.hub.endpoint)?;
        let segments = self.repository.split('/').chain(["resolve", revision, file]);
        url.path_segments_mut()
            .map_err(|()| "HF_ENDPOINT is not an HTTP URL")?
            .pop_if_empty()
            .extend(segments);

        let is_head = method == Method::HEAD;
        let cell = if is_head { &self.head_client } else { &self.get_client };
        let client = match cell.get() {
            Some(client) => client,
            None => {
                let builder = Client::builder().user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")));
                let builder = match is_head {
                    true => builder.timeout(self.hub.etag_timeout).redirect(within_the_hub()),
                    // The blocking client counts this for each read, so a large file may take any time.
                    false => builder.timeout(self.hub.download_timeout),
                };
                let client = builder.build()?;
                cell.get_or_init(|| client)
            }
        };
        // reqwest drops the token when a redirect leads to another host.
        let request = client.request(method, url).header(ACCEPT_ENCODING, "identity");
        Ok(match &self.hub.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }

    pub(super) fn lacks(&self, commit: &str, file: &str) -> Error {
        let cause = foreign::explain(file, |other| matches!(self.entry(commit, other), Ok(Some(_))));
        let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
        Error::Input(format!("the Hub's {} has no {file}, which Bulkhead needs{cause}", self.repository))
    }

    pub(super) fn failed(&self, file: &str, cause: &(dyn StdError + 'static)) -> Error {
        let causes: Vec<_> =
            std::iter::successors(Some(cause), |&cause| cause.source()).map(ToString::to_string).collect();
        Error::Download { file: format!("{}/{file}", self.repository), cause: causes.join(": ") }
    }
}

impl Entry {
    fn of(response: Response) -> Result<Self, Failure> {
        let response = response.error_for_status()?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        // For a large file the answer is a redirect, whose own tag and length are not the file's.
        let etag = header("x-linked-etag")
            .or(header("etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size =
            header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        Ok(Self {
            commit: header("x-repo-commit")
                .filter(|commit| is_commit(commit))
                .ok_or("the answer names no commit")?
                .to_owned(),
            etag: etag.filter(|etag| is_plain_name(etag)).ok_or("the answer has no usable ETag")?.to_owned(),
            size_bytes: size.ok_or("the answer gives no size")?.parse()?,
        })
    }

    /// Empties a file that is not this one, so that the next try starts afresh.
    fn verify(&self, file: &mut File) -> Result<(), Failure> {
        let is_digest = self.etag.len() == 64 && self.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        if file.metadata()?.len() != self.size_bytes
            || (is_digest && !sha256(file)?.eq_ignore_ascii_case(&self.etag))
        {
            file.set_len(0)?;
            return Err("what arrived does not have the size and digest that the Hub gave".into());
        }
        Ok(())
    }
}

fn sha256(file: &mut File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; BUFFER_BYTES]);
    file.rewind()?;
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            read_bytes => hasher.update(&buffer[..read_bytes]),
        }
    }
}

/// Follows a renamed repository, but stops at the redirect to storage, which carries the file's details.
fn within_the_hub() -> Policy {
    Policy::custom(|attempt| {
        let stays = attempt.previous().first().is_some_and(|first| first.origin() == attempt.url().origin());
        if stays && attempt.previous().len() <= MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
    })
}

fn retry<T>(mut f: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for failures in 0..TRIES - 1 {
        match f() {
            Ok(value) => return Ok(value),
            Err(cause) => tracing::debug!(%cause, "trying the Hub again"),
        }
        std::thread::sleep(FIRST_PAUSE * (1 << failures));
    }
    f()
}
