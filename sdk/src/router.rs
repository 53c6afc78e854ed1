//! Routers choose the model for a request.
//!
//! ```
//! use bulkhead_sdk::router::{Decision, Model, Request, Router};
//! use bulkhead_sdk::{Empty, Result, export_router};
//!
//! struct LeastBusy;
//!
//! impl Router for LeastBusy {
//!     type Config = Empty;
//!     type Params = Empty;
//!
//!     fn init(_: Empty) -> Result<Self> {
//!         Ok(LeastBusy)
//!     }
//!
//!     fn route(&self, _: Request<Empty>, mut models: Vec<Model>) -> Result<Decision> {
//!         models.sort_by_key(|model| model.running + model.waiting);
//!         Ok(Decision::serve(models.into_iter().map(|model| model.name)))
//!     }
//! }
//!
//! export_router!(LeastBusy);
//! ```

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Message, Result};

/// Chooses among the server's models. Loading and eviction stay the server's decision.
pub trait Router: Sized + 'static {
    /// Set by the plugin's owner.
    type Config: DeserializeOwned;
    /// Set in the options of the model name that uses this router.
    type Params: DeserializeOwned;

    /// Runs once.
    fn init(config: Self::Config) -> Result<Self>;

    /// Decides for one request. `models` leaves out the names that are routers.
    fn route(&self, request: Request<Self::Params>, models: Vec<Model>) -> Result<Decision>;
}

/// A request that has no model yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request<P> {
    /// The parameters for this router.
    pub params: P,
    /// A plain prompt arrives as one `user` message.
    pub messages: Vec<Message>,
    /// The tools on offer, in OpenAI's shape.
    pub tools: Vec<Value>,
    /// Estimated from the text's length, since no tokenizer is chosen yet.
    pub prompt_tokens_estimate: u32,
    /// The caller's limit on the reply.
    pub max_tokens: Option<u32>,
    /// The team whose key the request came with, which the server has checked.
    pub team: Option<String>,
    /// Who the caller says they are. It is not authenticated.
    pub user: Option<String>,
    /// Free-form data from the caller. It is not authenticated.
    pub metadata: Vec<(String, String)>,
    /// A random number that is new for each request.
    pub random: u64,
}

impl<P> Request<P> {
    /// For tests: a request whose other fields are empty or 0.
    pub fn new(params: P) -> Self {
        Request {
            params,
            messages: Vec::new(),
            tools: Vec::new(),
            prompt_tokens_estimate: 0,
            max_tokens: None,
            team: None,
            user: None,
            metadata: Vec::new(),
            random: 0,
        }
    }
}

/// A model that could serve the request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The name to put in a [`Decision`].
    pub name: String,
    /// Set by the operator.
    pub labels: Vec<(String, String)>,
    /// Whether its weights are in memory.
    pub residency: Residency,
    /// The most tokens in a prompt and its reply.
    pub context_tokens: u32,
    /// Requests that it is generating for.
    pub running: u32,
    /// Requests that wait for it.
    pub waiting: u32,
    /// The models that loading this one now would evict.
    pub would_evict: Vec<String>,
}

impl Model {
    /// For tests: an unloaded, idle model with no labels and room for any prompt.
    pub fn new(name: impl Into<String>) -> Model {
        Model {
            name: name.into(),
            labels: Vec::new(),
            residency: Residency::Unloaded,
            context_tokens: u32::MAX,
            running: 0,
            waiting: 0,
            would_evict: Vec::new(),
        }
    }

    /// The model with this name, or an error that lists the names there are.
    pub fn find<'a>(models: &'a [Model], name: &str) -> Result<&'a Model> {
        models.iter().find(|model| model.name == name).ok_or_else(|| {
            let names: Vec<_> = models.iter().map(|model| &model.name).collect();
            Error::invalid(format!("there is no model {name:?}; choose among {names:?}"))
        })
    }
}

/// Whether a model's weights are in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// Ready to serve.
    Loaded,
    /// Being loaded.
    Loading,
    /// Finishing its requests before it is evicted.
    Draining,
    /// On disk.
    Unloaded,
}

/// A router's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// In order of preference. The server takes the first model that can hold the request.
    Serve(Vec<String>),
    /// The caller gets this reason with status 403.
    Reject(String),
}

impl Decision {
    /// Serves with the first of these models that can hold the request.
    pub fn serve(names: impl IntoIterator<Item: Into<String>>) -> Decision {
        Decision::Serve(names.into_iter().map(Into::into).collect())
    }

    /// Refuses the request.
    pub fn reject(reason: impl Into<String>) -> Decision {
        Decision::Reject(reason.into())
    }
}
