//! What an engine is doing, as of one moment.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::device::Device;
use crate::model_options::ModelOptions;

/// Memory, requests and models.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Status {
    /// The host's memory.
    pub memory: MemoryStatus,
    /// The sum over the GPUs, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<MemoryStatus>,
    /// The CPU, and then each GPU.
    pub devices: Vec<DeviceStatus>,
    /// The share, from 0 to 1, that running sequences hold of the memory that they could have. With
    /// GPUs it is that of the fullest.
    pub kv_usage: f64,
    /// Requests now.
    pub requests: RequestCounts,
    /// Totals since the start.
    pub tokens: TokenCounts,
    /// Times since the start that a sequence gave up its KV pages, to be recomputed.
    pub preemptions: u64,
    /// Totals since the start.
    pub adapters: AdapterTotals,
    /// Plugin instances now.
    pub plugin_instances: usize,
    /// Every name; the first is the default.
    pub models: Vec<ModelStatus>,
    /// The last 64, newest first.
    pub evictions: Vec<Eviction>,
    /// What computes, in words.
    pub backend: String,
}

/// The CPU or one GPU.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct DeviceStatus {
    /// `cpu` or `cuda:N`.
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "cuda:0"))]
    pub name: Device,
    /// A GPU's budget is smaller while another process holds the memory.
    pub memory: MemoryStatus,
    /// Totals since the start.
    pub steps: StepTotals,
}

/// A device's forward passes since the start.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct StepTotals {
    /// How many there were.
    pub count: u64,
    /// The time in them, with sampling.
    pub seconds: f64,
    /// The time from the end of one to the start of the next, where there was work for it at once.
    pub gap_seconds: f64,
}

impl StepTotals {
    pub(crate) fn add(&mut self, elapsed: Duration, gap: Duration) {
        self.count += 1;
        self.seconds += elapsed.as_secs_f64();
        self.gap_seconds += gap.as_secs_f64();
    }
}

/// The ledger, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MemoryStatus {
    /// The most that may be used.
    pub budget: u64,
    /// The sum of the rest.
    pub used: u64,
    /// Models and adapters that are loading or loaded.
    pub weights: u64,
    /// KV pages and state slots of running sequences.
    pub kv: u64,
    /// KV pages and copies of recurrent state, kept for reuse until their memory is needed.
    pub prefix_cache: u64,
    /// Plugin images and instances.
    pub plugins: u64,
    /// Workspaces, tokenizers, output buffers and the intake share.
    pub other: u64,
}

/// Requests now.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RequestCounts {
    /// Generating.
    pub running: usize,
    /// Not yet started, or suspended until memory is free or their reply is read.
    pub waiting: usize,
}

/// Tokens since the start.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TokenCounts {
    /// Of prompts, without those that came from the prefix cache.
    pub prefilled: u64,
    /// Of prompts, from the prefix cache.
    pub cached: u64,
    /// Of replies.
    pub generated: u64,
    /// Draft tokens that became part of a reply. A reply's drafts are counted when it finishes.
    pub accepted_drafts: u64,
    /// Draft tokens that were computed in vain.
    pub rejected_drafts: u64,
}

/// What has happened to adapters since the start.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct AdapterTotals {
    /// Times that one was loaded.
    pub loads: u64,
    /// Times that one was unloaded without being asked to.
    pub evictions: u64,
}

/// One name's adapter.
#[derive(Clone, Copy, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct AdapterStatus {
    /// Where its weights are.
    pub state: ModelState,
    /// What they hold now.
    pub bytes: u64,
    /// Times that it was loaded.
    pub loads: u64,
    /// Times that it was unloaded without being asked to.
    pub evictions: u64,
}

/// One name. Names that share a loaded copy show the same figures, apart from their adapters'.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ModelStatus {
    /// What requests call it.
    pub name: String,
    /// A name that routes is always unloaded.
    pub state: ModelState,
    /// Where it is loaded, or else the only device that it can go to. `None` if that is still open.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, example = "cuda:0"))]
    pub device: Option<Device>,
    /// What its weights hold now.
    pub bytes: u64,
    /// The first name that has the same copy of the weights, or `None` for that first name. Leave out the
    /// names that have this field set when adding up figures.
    pub shares_weights_with: Option<String>,
    /// Its adapter, if it has one. The other fields are about the base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<AdapterStatus>,
    /// Whether the checkpoint or the name's options give a template for chats. `None` for a router, and
    /// until the files have been inspected.
    pub has_chat_template: Option<bool>,
    /// What it is for. `None` for a router, and until its weights have been inspected.
    pub task: Option<Task>,
    /// Times that it was loaded.
    pub loads: u64,
    /// Times that it was unloaded without being asked to.
    pub evictions: u64,
    /// Its requests.
    #[serde(flatten)]
    pub requests: RequestCounts,
    /// The longest prompt and reply together. Unknown until its files have been looked at.
    #[serde(skip)]
    pub context_tokens: Option<usize>,
    /// The most KV pages that its device's budget could hold beside it. Unknown until its files have been
    /// looked at.
    #[serde(skip)]
    pub max_kv_pages: Option<u64>,
    /// How it was registered.
    #[serde(skip)]
    pub options: Arc<ModelOptions>,
}

/// What a model is for. Its checkpoint decides that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Task {
    /// It continues a prompt.
    Generate,
    /// It gives a vector for a text.
    Embed,
    /// It scores a document against a query.
    Rerank,
}

/// Where a model's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum ModelState {
    /// On disk, or not yet downloaded.
    Unloaded,
    /// On their way into memory.
    Loading,
    /// In memory.
    Loaded,
    /// In memory until the running requests end.
    Draining,
}

/// A model that left memory without being asked to.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Eviction {
    /// Its name, or the first of them.
    pub model: String,
    /// Why it left.
    pub reason: EvictionReason,
    /// The model that took its place, if one did.
    pub to_load: Option<String>,
    /// When it left.
    pub seconds_ago: f64,
}

/// Why a model was evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum EvictionReason {
    /// Its memory was wanted, for another model or for requests.
    Memory,
    /// As many models were loaded as may be.
    ModelLimit,
    /// It was unused for its `idle_timeout`.
    Idle,
    /// Another process took memory on its GPU.
    GpuMemoryTaken,
}
