//! Calls a running server.

use std::io::Read;

use anyhow::{Context, anyhow, bail};
use reqwest::blocking::Client;
use reqwest::blocking::multipart::Form;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Url};
use serde_json::Value;

const USER_AGENT: &str = concat!("bulkhead/", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Remote {
    /// The server
    #[arg(long, global = true, env = "BULKHEAD_URL", default_value = "http://127.0.0.1:8080", value_parser = parse_url)]
    pub url: Url,
    /// Its admin key, or a team's plugin key
    #[arg(long, global = true, env = "BULKHEAD_ADMIN_KEY", alias = "admin-key", hide_env_values = true)]
    pub key: Option<String>,
}

impl Remote {
    /// The URL of a route. Each element of `path` is escaped as one segment.
    pub fn url(&self, path: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("it is an HTTP URL").pop_if_empty().extend(path);
        url
    }

    pub fn get(&self, path: &[&str]) -> anyhow::Result<Value> {
        self.send(Method::GET, self.url(path), Vec::new())
    }

    pub fn delete(&self, path: &[&str]) -> anyhow::Result<Value> {
        self.send(Method::DELETE, self.url(path), Vec::new())
    }

    pub fn send_json(&self, method: Method, path: &[&str], body: &Value) -> anyhow::Result<Value> {
        self.send(method, self.url(path), body.to_string().into())
    }

    pub fn send(&self, method: Method, url: Url, body: Vec<u8>) -> anyhow::Result<Value> {
        self.send_as(method, url, None, body)
    }

    pub fn send_form(&self, method: Method, url: Url, form: Form) -> anyhow::Result<Value> {
        let content_type = format!("multipart/form-data; boundary={}", form.boundary());
        let mut body = Vec::new();
        form.into_reader().read_to_end(&mut body)?;
        self.send_as(method, url, Some(&content_type), body)
    }

    /// Sends a request with no timeout, since the server may have to download a model first.
    ///
    /// The body is in memory because, when a streamed body cannot be sent, reqwest reports only that and not why.
    fn send_as(
        &self,
        method: Method,
        url: Url,
        content_type: Option<&str>,
        body: Vec<u8>,
    ) -> anyhow::Result<Value> {
        let client = Client::builder().timeout(None).user_agent(USER_AGENT).build()?;
        let mut request = client.request(method, url).body(body);
        if let Some(content_type) = content_type {
            request = request.header(CONTENT_TYPE, content_type);
        }
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let response = request.send().map_err(|error| match error.is_connect() {
            true => anyhow!("no server answers at {}; start `bulkhead serve`, or give --url", self.url),
            false => error.into(),
        })?;
        let status = response.status();
        let reply: Value =
            response.json().with_context(|| format!("{} answered {status}, but not in JSON", self.url))?;
        match reply["error"].as_str().or(reply["error"]["message"].as_str()) {
            _ if status.is_success() => Ok(reply),
            _ if status == reqwest::StatusCode::UNAUTHORIZED => {
                bail!("the server needs a key that it knows; give --key")
            }
            Some(message) => bail!("{message}"),
            None => bail!("{} answered {status}", self.url),
        }
    }
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(&if text.contains("://") { text.into() } else { format!("http://{text}") });
    url.ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or("it is not an HTTP URL".into())
}
