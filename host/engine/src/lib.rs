//! The Bulkhead inference engine, for embedding in a Rust program.
//!
//! Name a model and ask. The [`Engine`] loads, batches, queues and evicts within one memory budget,
//! and runs plugins in a sandbox. Dropping a future or a [`Generation`] cancels its work.
//!
//! ```no_run
//! use bulkhead_engine::{Config, Engine, Error, ModelOptions, Request};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     bulkhead_engine::init();
//!     Ok(tokio::runtime::Runtime::new()?.block_on(ask())?)
//! }
//!
//! async fn ask() -> Result<(), Error> {
//!     let engine = Engine::new(Config::default())?;
//!     engine.add_model("small", ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct")).await?;
//!
//!     let mut request = Request::new("The capital of France is");
//!     request.max_new_tokens = Some(8);
//!     println!("{}", engine.generate(request).await?.collect().await?.text());
//!     engine.unload("small").await
//! }
//! ```
//!
//! Types that may gain fields are `#[non_exhaustive]`: start from `new` or `default` and assign.
//!
//! # Cargo features
//!
//! Both are off by default. Unlike the rest of this crate, what they add may change in any release.
//!
//! - `openapi` derives `utoipa::ToSchema` for the types that the server sends and receives.
//! - `unstable` adds the module of that name, with benchmarks, a plugin tester and hardware checks.

mod adapters;
mod config;
mod continuation;
#[cfg(test)]
#[path = "../../sandbox/tests/common/damage.rs"]
mod damage;
mod device;
mod devices;
#[cfg(feature = "unstable")]
mod doctor;
mod drafter;
mod engine;
mod engine_core;
mod error;
mod generate;
mod inspect;
mod intake;
mod limits;
mod message;
mod model_options;
mod plugin_registry;
#[cfg(feature = "unstable")]
mod plugin_test;
mod plugins;
mod process;
mod registry;
mod reply;
mod report;
mod request;
mod retrieval;
mod setting;
mod shared_folder;
mod status;
mod surrogates;
mod team;
mod tokenizer;
mod units;
#[cfg(feature = "unstable")]
pub mod unstable;
mod wait_times;

pub use config::{Backend, Config, Download};
pub use device::Device;
pub use engine::Engine;
pub use error::{Error, ErrorKind};
pub use generate::{Finish, FinishReason, Generation, PluginUsage, RenderedPrompt, Token, TokenSpan, Update};
pub use intake::Reservation;
pub use limits::Limits;
pub use message::Message;
pub use model_options::{DType, ModelOptions, Quantize, Speculation};
pub use plugins::{PluginChange, PluginInfo, PluginKind, PluginLimits, PluginTotals};
pub use process::{allow_block_in_place, init};
pub use reply::event::{ParseOptions, ReplyEvent};
pub use request::{Chat, Input, PluginCall, Request, Sampling};
pub use retrieval::{EmbedRequest, Embeddings, RerankRequest, Scores};
pub use setting::Setting;
pub use status::{
    AdapterStatus, AdapterTotals, DeviceStatus, Eviction, EvictionReason, MemoryStatus, ModelState,
    ModelStatus, RequestCounts, Status, StepTotals, Task, TokenCounts,
};
pub use team::Team;
pub use units::parse_duration;
pub use wait_times::WaitTimes;
