//! HTTP requests that follow redirects without leaking the token.
//!
//! reqwest compares each redirect only with the hop before it, so it sends the token again when another
//! host redirects within itself. That is why redirects are followed here.

use std::cell::OnceCell;
use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, Url};

use crate::hub::Hub;
use crate::retry::{Failure, header};

const MAX_REDIRECTS: usize = 20;

pub(crate) struct Client<'a> {
    hub: &'a Hub,
    /// The two differ in their timeout. Each starts a thread, so each is made only when it is needed.
    head_client: OnceCell<reqwest::blocking::Client>,
    get_client: OnceCell<reqwest::blocking::Client>,
}

impl<'a> Client<'a> {
    pub(crate) fn new(hub: &'a Hub) -> Self {
        Self { hub, head_client: OnceCell::new(), get_client: OnceCell::new() }
    }

    /// Requests `url` from `first_byte` on, and follows each redirect for which `follows` is true.
    /// A `timeout` takes the place of the Hub's settings.
    pub(crate) fn send(
        &self,
        method: &Method,
        mut url: Url,
        first_byte: u64,
        timeout: Option<Duration>,
        mut follows: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let (client, hub_origin) = (self.client(method)?, url.origin());
        let mut token = self.hub.token.as_ref();
        for _ in 0..=MAX_REDIRECTS {
            token = token.filter(|_| url.origin() == hub_origin);
            let mut request = client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = token {
                request = request.bearer_auth(token);
            }
            if let Some(timeout) = timeout {
                request = request.timeout(timeout);
            }
            if first_byte > 0 {
                request = request.header(RANGE, format!("bytes={first_byte}-"));
            }
            let response = request.send().map_err(|mut error| {
                // A storage URL carries a signature in its query, which must stay out of logs and replies.
                error.url_mut().into_iter().for_each(|url| url.set_query(None));
                if error.is_builder() { Failure::permanent(error) } else { Failure::transient(error) }
            })?;
            match header(response.headers(), "location") {
                Some(location) if response.status().is_redirection() && follows(&response) => {
                    url = url.join(location).map_err(Failure::permanent)?;
                }
                _ => return Ok(response),
            }
        }
        Err(Failure::permanent(format!("there were more than {MAX_REDIRECTS} redirects")))
    }

    fn client(&self, method: &Method) -> Result<&reqwest::blocking::Client, Failure> {
        let (cell, timeout) = if method == Method::HEAD {
            (&self.head_client, self.hub.etag_timeout)
        } else {
            // The blocking client applies its timeout to each read, so a large file may take any time.
            (&self.get_client, self.hub.download_timeout)
        };
        if let Some(client) = cell.get() {
            return Ok(client);
        }
        let client = reqwest::blocking::Client::builder()
            .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .timeout(timeout)
            .build()
            .map_err(Failure::permanent)?;
        Ok(cell.get_or_init(|| client))
    }
}
