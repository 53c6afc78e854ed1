//! Looks up and downloads the files of one repository on the Hub.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode, Url};
use sha2::{Digest, Sha256};

use crate::cache::{is_commit, is_path_component};
use crate::client::Client;
use crate::error::Error;
use crate::hub::Hub;
use crate::listing::Listing;
use crate::retry::{Failure, Retries, header, is_transient};

/// A single attempt is for an answer that is only nice to have, so a silent Hub must not hold it up for long.
const ONE_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

const BUFFER_BYTES: usize = 256 << 10;

/// What an error calls the list of a repository's files.
const LISTING: &str = "(the list of files)";

const ERROR_CODE_HEADER: &str = "x-error-code";
const COMMIT_HEADER: &str = "x-repo-commit";
/// A redirect to storage describes the file in these two headers, since its own tag and length are not
/// the file's.
const LINKED_ETAG_HEADER: &str = "x-linked-etag";
const LINKED_SIZE_HEADER: &str = "x-linked-size";

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file's name in the repository.
    pub file: &'a str,
    /// How much of the file is on disk.
    pub done_bytes: u64,
    /// The size of the whole file.
    pub total_bytes: u64,
}

pub(crate) struct Repository<'a> {
    pub id: &'a str,
    hub: &'a Hub,
    client: Client<'a>,
    retries: Retries,
}

/// Whether a lookup is repeated after a transient failure.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attempts {
    /// For a caller that can do without the answer.
    One,
    Several,
}

/// The Hub's answer to a question about one file.
pub(crate) enum Lookup {
    Found(FileMetadata),
    /// The Hub says that this commit has no such file, which can never change.
    EntryNotFound,
    /// A 404 that gives no reason. Some mirrors answer so for a missing file, and a proxy may do so for
    /// any file during an outage.
    UnexplainedNotFound,
}

pub(crate) struct FileMetadata {
    pub commit: String,
    /// Names the file's blob in the cache. For a large file it is the SHA-256.
    pub etag: String,
    size_bytes: u64,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(hub: &'a Hub, id: &'a str) -> Self {
        Self { id, hub, client: Client::new(hub), retries: Retries::new(hub.sleep) }
    }

    pub(crate) fn look_up(&self, revision: &str, file: &str, attempts: Attempts) -> Result<Lookup, Error> {
        let (response, redirect_headers) =
            self.ask(file, attempts, |timeout| self.head(revision, file, timeout))?;
        if !response.status().is_client_error() {
            let metadata = FileMetadata::read(&response, &redirect_headers).map_err(|lack| {
                self.download_error(
                    file,
                    format!("the answer has no {lack}; check HF_ENDPOINT and any proxy"),
                )
            });
            return metadata.map(Lookup::Found);
        }
        let names_commit = header(response.headers(), COMMIT_HEADER).is_some_and(is_commit);
        if header(response.headers(), ERROR_CODE_HEADER) == Some("EntryNotFound") && names_commit {
            return Ok(Lookup::EntryNotFound);
        }
        self.refusal(revision, file, &response).map_or(Ok(Lookup::UnexplainedNotFound), Err)
    }

    /// Asks which weight files a revision has.
    pub(crate) fn list(&self, revision: &str, attempts: Attempts) -> Result<Listing, Error> {
        let answer = self.ask(LISTING, attempts, |timeout| {
            let path = ["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]);
            let response = self.client.send(&Method::GET, self.url(path)?, 0, timeout, |_| true)?;
            match response.status() {
                status if status.is_success() => Listing::read(response).map(Ok),
                status if is_transient(status) => Err(Failure::from_response(&response)),
                _ => Ok(Err(self.refusal(revision, LISTING, &response))),
            }
        })?;
        let does_not_list = || {
            let id = self.id;
            Error::Input(format!(
                "the Hub does not list the files of {id}; check the name, or give {id}:FILE.gguf"
            ))
        };
        answer.map_err(|refusal| refusal.unwrap_or_else(does_not_list))
    }

    /// Makes a request about `file`. `request` gets the timeout that takes the place of the usual one.
    fn ask<T>(
        &self,
        file: &str,
        attempts: Attempts,
        request: impl Fn(Option<Duration>) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        if self.hub.offline {
            return Err(Error::Input(format!(
                "{}/{file} is not in the Hub cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set",
                self.id
            )));
        }
        let answer = match attempts {
            Attempts::One => {
                request(Some(ONE_ATTEMPT_TIMEOUT.min(self.hub.etag_timeout))).map_err(Failure::into_cause)
            }
            Attempts::Several => self.retries.run(|| request(None)),
        };
        answer.map_err(|cause| self.download_error(file, cause))
    }

    /// What an answer with a status of 4xx means, or `None` for a 404 that does not blame the whole repository.
    fn refusal(&self, revision: &str, file: &str, response: &Response) -> Option<Error> {
        let id = self.id;
        Some(Error::Input(match (header(response.headers(), ERROR_CODE_HEADER), response.status()) {
            (Some("RevisionNotFound"), _) => {
                format!("{id} has no branch, tag or commit {revision:?} on the Hub")
            }
            (Some("RepoNotFound"), _) => format!(
                "{id} is not a folder, and the Hub has no such model; check the name, and set HF_TOKEN if the model is private"
            ),
            (Some("GatedRepo"), _) => format!(
                "{id} is gated; ask for access on its page on the Hub, and set HF_TOKEN to a token of that account"
            ),
            (_, StatusCode::NOT_FOUND) => return None,
            (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => format!(
                "the Hub refused {id}/{file} ({}); check the name, and set HF_TOKEN if the model is private or gated",
                Failure::from_response(response).into_cause()
            ),
            _ => return Some(self.download_error(file, Failure::from_response(response).into_cause())),
        }))
    }

    /// Returns the last response, and what the redirects before it said about the file.
    fn head(
        &self,
        revision: &str,
        file: &str,
        timeout: Option<Duration>,
    ) -> Result<(Response, HeaderMap), Failure> {
        let mut redirect_headers = HeaderMap::new();
        let response =
            self.client.send(&Method::HEAD, self.file_url(revision, file)?, 0, timeout, |redirect| {
                let names = [COMMIT_HEADER, LINKED_ETAG_HEADER, LINKED_SIZE_HEADER];
                for name in names {
                    if let Some(value) = redirect.headers().get(name) {
                        redirect_headers.entry(name).or_insert(value.clone());
                    }
                }
                // Storage need not be asked once the Hub has described the file in full.
                redirect_headers.len() < names.len()
            })?;
        if is_transient(response.status()) {
            return Err(Failure::from_response(&response));
        }
        Ok((response, redirect_headers))
    }

    /// Completes and verifies `out`, which may hold the start of the file already.
    pub(crate) fn download(
        &self,
        commit: &str,
        file: &str,
        metadata: &FileMetadata,
        out: &mut File,
        progress: &dyn Fn(Progress<'_>),
    ) -> Result<(), Error> {
        let report = |done_bytes| progress(Progress { file, done_bytes, total_bytes: metadata.size_bytes });
        let mut furthest_bytes = 0;
        let mut attempt = || {
            let result =
                self.append(commit, file, metadata, out, &report).and_then(|()| metadata.verify(out));
            let done_bytes = file_size(out)?;
            let got_further = done_bytes > furthest_bytes && done_bytes < metadata.size_bytes;
            match result {
                // An attempt that got further than any before it does not use up a retry.
                Err(Failure::Transient { retry_after_seconds: None, .. }) if got_further => {
                    furthest_bytes = done_bytes;
                    Ok(false)
                }
                result => result.map(|()| true),
            }
        };
        while !self.retries.run(&mut attempt).map_err(|cause| self.download_error(file, cause))? {}
        Ok(())
    }

    fn append(
        &self,
        commit: &str,
        file: &str,
        metadata: &FileMetadata,
        out: &mut File,
        report: &dyn Fn(u64),
    ) -> Result<(), Failure> {
        let mut done_bytes = file_size(out)?;
        if done_bytes >= metadata.size_bytes {
            return Ok(());
        }
        let response =
            self.client.send(&Method::GET, self.file_url(commit, file)?, done_bytes, None, |_| true)?;
        if !response.status().is_success() {
            return Err(Failure::from_response(&response));
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            out.set_len(0).map_err(Failure::permanent)?;
            done_bytes = 0;
        }
        // One byte more than is due is enough to notice a body that is too long.
        let mut body = response.take((metadata.size_bytes - done_bytes).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            report(done_bytes);
            match body.read(&mut buffer).map_err(Failure::transient)? {
                0 if done_bytes < metadata.size_bytes => {
                    return Err(Failure::transient("the connection closed early"));
                }
                0 => return Ok(()),
                read_bytes => {
                    out.write_all(&buffer[..read_bytes]).map_err(Failure::permanent)?;
                    done_bytes += read_bytes as u64;
                }
            }
        }
    }

    fn file_url(&self, revision: &str, file: &str) -> Result<Url, Failure> {
        // The Hub wants the slashes of a revision such as `refs/pr/1` escaped, and those of a file not.
        self.url(self.id.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn url<'s>(&self, segments: impl Iterator<Item = &'s str>) -> Result<Url, Failure> {
        let not_http = || Failure::permanent("HF_ENDPOINT is not a URL that starts with https:// or http://");
        let url = Url::parse(&self.hub.endpoint).ok().filter(|url| ["https", "http"].contains(&url.scheme()));
        let mut url = url.ok_or_else(not_http)?;
        url.path_segments_mut().map_err(|()| not_http())?.pop_if_empty().extend(segments);
        Ok(url)
    }

    pub(crate) fn download_error(&self, file: &str, cause: impl ToString) -> Error {
        Error::Download { file: format!("{}/{file}", self.id), cause: cause.to_string() }
    }
}

impl FileMetadata {
    /// The error names what the response lacks.
    fn read(response: &Response, redirect_headers: &HeaderMap) -> Result<Self, &'static str> {
        let any_hop = |name| header(redirect_headers, name).or(header(response.headers(), name));
        let last_hop = |name| header(response.headers(), name).filter(|_| response.status().is_success());
        let commit = any_hop(COMMIT_HEADER).filter(|commit| is_commit(commit));
        let etag = any_hop(LINKED_ETAG_HEADER).or(last_hop("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = any_hop(LINKED_SIZE_HEADER).or(last_hop("content-length"));
        Ok(Self {
            commit: commit.ok_or("X-Repo-Commit")?.to_owned(),
            etag: etag.filter(|etag| is_path_component(etag)).ok_or("usable ETag")?.to_owned(),
            size_bytes: size.and_then(|size| size.parse().ok()).ok_or("Content-Length")?,
        })
    }

    /// Empties a file that has the wrong size or digest, so that the next attempt starts afresh.
    fn verify(&self, file: &mut File) -> Result<(), Failure> {
        let is_digest = self.etag.len() == 64 && self.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        if file_size(file)? != self.size_bytes
            || (is_digest && !sha256(file).map_err(Failure::permanent)?.eq_ignore_ascii_case(&self.etag))
        {
            file.set_len(0).map_err(Failure::permanent)?;
            return Err(Failure::transient(
                "what arrived does not have the size and digest that the Hub gave",
            ));
        }
        Ok(())
    }
}

fn file_size(file: &File) -> Result<u64, Failure> {
    Ok(file.metadata().map_err(Failure::permanent)?.len())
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
