//! A `bulkhead serve` process, and a client for it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output};
use std::time::{Duration, Instant};

use reqwest::blocking::{Body, Client, RequestBuilder};
use reqwest::header::HeaderMap;
use serde_json::Value;
use tempfile::TempDir;

use super::{Json, Process, scratch};

/// Turns a hang into a failure. No test comes near it, even on a slow machine.
pub const DEADLINE: Duration = Duration::from_secs(600);

pub struct Server {
    pub address: String,
    process: Child,
    flags: Vec<String>,
    driver: Option<Environment>,
    folder: TempDir,
    client: Client,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    /// Null if the reply has no body.
    pub body: Value,
}

/// A process that ends with the test, for a test that cannot use [`Server`].
pub struct KillOnDrop(pub Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The variables that make the binary load a driver of the test's choosing.
pub type Environment = Vec<(&'static str, OsString)>;

/// The binary, with none of the user's settings, data or GPUs. All tests share one cache of compiled
/// plugins, which is kept between runs.
pub fn bulkhead(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bulkhead"));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("BULKHEAD_")) {
        command.env_remove(name);
    }
    command.current_dir(folder).env("BULKHEAD_DATA_DIR", folder.join("data"));
    command.env("BULKHEAD_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// The binary, with all the GPUs of that driver.
pub fn bulkhead_with_driver(folder: &Path, driver: &Environment) -> Command {
    let mut command = bulkhead(folder);
    command.env_remove("CUDA_VISIBLE_DEVICES").envs(driver.iter().cloned());
    command
}

/// Polls until `holds` is true.
pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) {
    let (started, mut interval) = (Instant::now(), Duration::from_millis(1));
    while !holds() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(interval);
        // Polling less and less often leaves the cores to the server.
        interval = (interval * 3 / 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, part: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && stderr.contains(part),
        "{}: {stderr}",
        output.status
    );
}

/// Sends the request, and returns its server-sent events once the stream has begun. `[DONE]` becomes
/// a JSON string.
#[track_caller]
pub fn events(request: RequestBuilder) -> impl Iterator<Item = Value> {
    let response = request.send().unwrap();
    assert_eq!(response.status(), 200, "{}", response.text().unwrap());
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    parse_events(BufReader::new(response))
}

pub(super) fn parse_events(body: impl BufRead) -> impl Iterator<Item = Value> {
    body.lines().map(Result::unwrap).filter(|line| !line.is_empty() && !line.starts_with(':')).map(|line| {
        match line.strip_prefix("data: ").unwrap() {
            "[DONE]" => "[DONE]".into(),
            data => serde_json::from_str(data).unwrap(),
        }
    })
}

/// The text of an HTTP/1.1 request.
pub fn http_post(path: &str, body: &Value) -> String {
    let body = body.to_string();
    format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

impl Server {
    /// Starts a server with this configuration file and these flags, and waits until it listens.
    pub fn start(toml: &str, flags: &[&str]) -> Self {
        Self::launch(None, toml, flags)
    }

    pub fn with_driver(driver: Environment, toml: &str, flags: &[&str]) -> Self {
        Self::launch(Some(driver), toml, flags)
    }

    fn launch(driver: Option<Environment>, toml: &str, flags: &[&str]) -> Self {
        let folder = scratch();
        fs::write(folder.path().join("bulkhead.toml"), with_patience(toml)).unwrap();
        let flags: Vec<_> = flags.iter().map(|&flag| flag.into()).collect();
        let client =
            Client::builder().timeout(DEADLINE).no_proxy().pool_max_idle_per_host(0).build().unwrap();
        let process = spawn(folder.path(), &flags, driver.as_ref());
        let mut server = Self { address: String::new(), process, flags, driver, folder, client };
        server.wait_until_listening();
        server
    }

    /// Kills the server with SIGKILL, and starts it again on the same data folder.
    pub fn restart(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.process = spawn(self.folder.path(), &self.flags, self.driver.as_ref());
        self.wait_until_listening();
    }

    fn wait_until_listening(&mut self) {
        wait_for("the server to listen", || {
            assert!(self.process.try_wait().unwrap().is_none(), "the server ended");
            self.log().contains(" and a budget of ")
        });
        self.address =
            self.log().split_once("listening on http://").unwrap().1.split(' ').next().unwrap().into();
    }

    pub fn process(&self) -> Process {
        Process(self.process.id())
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    /// A server closes its port as soon as it begins to stop.
    pub fn wait_until_port_closes(&self) {
        wait_for("the port to close", || TcpStream::connect(&self.address).is_err());
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Replaces the configuration file, for the next reload or restart.
    pub fn rewrite_config(&self, toml: &str) {
        fs::write(self.path("bulkhead.toml"), with_patience(toml)).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// Runs a command that talks to this server.
    pub fn command(&self, args: &[&str]) -> Output {
        bulkhead(self.folder.path()).args(args).args(["--url", &self.address]).output().unwrap()
    }

    /// Resident memory apart from the prefix cache, which is meant to fill the budget.
    pub fn resident_bytes_without_cache(&self) -> u64 {
        let cached_bytes = self.wait_until_idle()["memory"]["prefix_cache"].number();
        self.process().resident_bytes() - cached_bytes
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.client.request(method.parse().unwrap(), format!("http://{}{path}", self.address))
    }

    pub fn call(&self, method: &str, path: &str, body: impl Into<Body>) -> Reply {
        Reply::to(self.request(method, path).body(body))
    }

    pub fn call_as(&self, key: &str, method: &str, path: &str, body: &Value) -> Reply {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        Reply::to(self.request(method, path).bearer_auth(key).body(body))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.call("GET", path, "")
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.call("POST", path, body.to_string())
    }

    pub fn put(&self, path: &str, body: &Value) -> Reply {
        self.call("PUT", path, body.to_string())
    }

    #[track_caller]
    pub fn upload(&self, name: &str, wasm: Vec<u8>) -> Value {
        self.call("PUT", &format!("/plugins/{name}"), wasm).ok()
    }

    #[track_caller]
    pub fn generate(&self, body: &Value) -> String {
        self.post("/generate", body).ok()["generated_text"].text().into()
    }

    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        events(self.request("POST", path).body(body.to_string()))
    }

    /// Sends a request and reads nothing. Dropping the socket hangs up.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        self.send_raw(&http_post(path, body))
    }

    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    }

    pub fn status(&self) -> Value {
        self.get("/status").ok()
    }

    pub fn model(&self, name: &str) -> Value {
        self.get(&format!("/models/{name}")).ok()
    }

    /// Polls `/status`, and returns the first status for which `holds` is true.
    pub fn wait_for_status(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        wait_for("a status", || {
            status = self.status();
            holds(&status)
        });
        status
    }

    /// Waits until no request holds anything, and returns that status.
    pub fn wait_until_idle(&self) -> Value {
        self.wait_for_status(|status| {
            let counts =
                [&status["requests"]["running"], &status["requests"]["waiting"], &status["plugin_instances"]];
            counts.iter().all(|count| **count == 0)
                && status["devices"].list().iter().all(|device| device["memory"]["kv"] == 0)
        })
    }
}

/// Unless the test sets these limits itself, a held stream neither ends nor makes way for other requests,
/// and a stream's error keeps its HTTP status however long it takes to come.
fn with_patience(toml: &str) -> String {
    let unset = ["stall =", "keep_alive ="].into_iter().filter(|key| !toml.contains(key));
    let limits = unset.fold("[limits]".to_owned(), |limits, key| format!("{limits}\n{key} '1000h'"));
    if toml.contains("[limits]") { toml.replace("[limits]", &limits) } else { format!("{toml}\n{limits}") }
}

fn spawn(folder: &Path, flags: &[String], driver: Option<&Environment>) -> Child {
    let log = File::create(folder.join("log")).unwrap();
    driver
        .map_or_else(|| bulkhead(folder), |driver| bulkhead_with_driver(folder, driver))
        .args(["serve", "--port=0", "--config=bulkhead.toml"])
        .args(flags)
        .stderr(log)
        .spawn()
        .unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}

impl Reply {
    pub fn to(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        let (status, headers, text) =
            (response.status().as_u16(), response.headers().clone(), response.text().unwrap());
        let body = if text.is_empty() { Value::Null } else { serde_json::from_str(&text).expect(&text) };
        Self { status, headers, body }
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body
    }

    /// Checks the status, and that the message has each of `parts`.
    #[track_caller]
    pub fn fails(self, status: u16, parts: &[&str]) -> Self {
        assert_eq!(self.status, status, "{parts:?}: {}", self.body);
        let message = self.body["error"].as_str().unwrap_or_else(|| self.body["error"]["message"].text());
        assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
        self
    }
}
