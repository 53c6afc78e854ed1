//! What is asked of an embedding model or a reranker, and what it answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::request::Input;
use crate::team::Team;
use crate::wait_times::WaitTimes;

/// Asks for a vector for each of some texts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EmbedRequest {
    /// The name of a registered model, or `None` for the first that was registered.
    pub model: Option<String>,
    /// Texts, which get the model's special tokens, or tokens, which are taken as they are. A chat is refused.
    pub inputs: Vec<Input>,
    /// Keeps only the first numbers of each vector, which suits a model that was trained for that.
    pub dimensions: Option<usize>,
    /// Cuts the end off an input that has more tokens than this, or than the model takes. With `None`, an input
    /// that is too long for the model is refused.
    pub truncate: Option<usize>,
    /// Who is asking. It is passed to routers.
    pub user: Option<String>,
    /// Free-form data that is passed to routers.
    pub metadata: BTreeMap<String, String>,
    /// The team that is asking.
    pub team: Option<Arc<Team>>,
    /// Where to record what the request waits for.
    pub wait_times: Option<WaitTimes>,
}

/// Asks how well each of some documents answers a query.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RerankRequest {
    /// The name of a registered model, or `None` for the first that was registered.
    pub model: Option<String>,
    /// The first text of every pair.
    pub query: String,
    /// The second text of each pair.
    pub documents: Vec<String>,
    /// As in [`EmbedRequest::truncate`], for each pair. The longer of its two texts is cut first.
    pub truncate: Option<usize>,
    /// Who is asking. It is passed to routers.
    pub user: Option<String>,
    /// Free-form data that is passed to routers.
    pub metadata: BTreeMap<String, String>,
    /// The team that is asking.
    pub team: Option<Arc<Team>>,
    /// Where to record what the request waits for.
    pub wait_times: Option<WaitTimes>,
}

/// The answer to an [`EmbedRequest`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embeddings {
    /// The name that served the request.
    pub model: String,
    /// One for each input, in order.
    pub vectors: Vec<Vec<f32>>,
    /// The tokens of all the inputs.
    pub prompt_tokens: usize,
}

/// The answer to a [`RerankRequest`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scores {
    /// The name that served the request.
    pub model: String,
    /// The model's logit for each document, in order. A higher one means a better answer.
    pub logits: Vec<f32>,
    /// The tokens of all the pairs.
    pub prompt_tokens: usize,
}

impl EmbedRequest {
    /// A request to the default model.
    pub fn new(inputs: impl IntoIterator<Item = impl Into<Input>>) -> Self {
        Self { inputs: inputs.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

impl RerankRequest {
    /// A request to the default model.
    pub fn new(query: impl Into<String>, documents: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            query: query.into(),
            documents: documents.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }
}
