//! The options that a model is registered with.

use std::collections::BTreeMap;
use std::time::Duration;

use bulkhead_sandbox::Kind;
use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::error::{Error, quoted};
use crate::limits::Limits;
use crate::request::{PluginCall, at_most, check_calls, one_or_more_plugins};
use crate::units::{nullable, read_timeout, write_duration};

const MAX_NAME_BYTES: usize = 200;
const MAX_OPTIONS_BYTES: usize = 256 << 10;

/// A checkpoint and how to serve it, or a router that chooses among other models.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ModelOptions {
    /// A Hub id, `ID:Q4_K_M`, `ID:FILE.gguf`, a checkpoint folder or a GGUF file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// A branch, tag or commit on the Hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// A LoRA adapter for that model, as a PEFT folder or a Hub id. It is loaded and evicted apart from the base,
    /// which names with the same `source` share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    /// `cpu` or `cuda:N`. The default is the GPU where loading the model evicts least, or the CPU if
    /// no GPU can hold or run the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, example = "cpu"))]
    pub device: Option<Device>,
    /// How the weights are held. By default as the checkpoint has them, but in bf16 for an encoder that has f32.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<DType>,
    /// Holds the weights in fewer bits, unless they are quantized already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Quantize>,
    /// Whether its requests speculate. The default is the server's setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speculation: Option<Speculation>,
    /// A shorter context than the checkpoint's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_tokens: Option<usize>,
    /// Whether the model is loaded at once and never evicted. An adapter may still be evicted from it.
    #[serde(deserialize_with = "nullable")]
    pub pinned: bool,
    /// The model is unloaded after it has been unused for this long.
    #[serde(deserialize_with = "read_timeout", serialize_with = "write_duration")]
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, example = "5m"))]
    pub idle_timeout: Option<Duration>,
    /// Labels that routers can choose by.
    #[serde(deserialize_with = "nullable")]
    pub labels: BTreeMap<String, String>,
    /// The template plugin for chats that name none. The default is `jinja` with the checkpoint's template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<PluginCall>,
    /// Whether callers are forbidden to replace the template. A plain prompt is then rendered as a user's message.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "std::ops::Not::not")]
    pub lock_template: bool,
    /// One parser plugin or several, which run on every reply after those of the request.
    #[serde(deserialize_with = "one_or_more_plugins", skip_serializing_if = "Vec::is_empty")]
    pub parser: Vec<PluginCall>,
    /// Filter plugins that apply to every request for this model.
    #[serde(deserialize_with = "nullable")]
    pub filters: Vec<PluginCall>,
    /// The sampler plugin for requests that name none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler: Option<PluginCall>,
    /// A router plugin that sends each request on to another model. It takes the place of `source`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router: Option<PluginCall>,
}

/// How weights are held in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum DType {
    /// 16 bits with the range of a float.
    #[serde(alias = "bfloat16")]
    Bf16,
    /// IEEE half precision.
    #[serde(alias = "float16")]
    F16,
    /// IEEE single precision.
    #[serde(alias = "float32")]
    F32,
}

/// How weights are quantized as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Quantize {
    /// A byte for each weight, and a scale for every 32.
    Q8,
}

/// Whether a step also computes guesses at the next few tokens. That never changes a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Speculation {
    /// Wherever a guess is likely to save time.
    #[default]
    Auto,
    /// Never.
    Off,
}

/// The options that decide which weights a name loads, and where.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct WeightsOptions<'a> {
    source: Option<&'a str>,
    revision: Option<&'a str>,
    device: Option<Device>,
    dtype: Option<DType>,
    quantize: Option<Quantize>,
}

impl ModelOptions {
    pub(crate) fn weights(&self) -> WeightsOptions<'_> {
        let Self { device, dtype, quantize, .. } = *self;
        WeightsOptions {
            source: self.source.as_deref(),
            revision: self.revision.as_deref(),
            device,
            dtype,
            quantize,
        }
    }

    /// The defaults for a [`source`](Self::source).
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: Some(source.into()), ..Self::default() }
    }

    /// The plugins that these options name, each with the kind that it must be.
    pub(crate) fn plugins(&self) -> impl Iterator<Item = (&PluginCall, Kind)> {
        let filters = self.filters.iter().map(|call| (call, Kind::Filter));
        let template = self.template.iter().map(|call| (call, Kind::Template));
        let parsers = self.parser.iter().map(|call| (call, Kind::Parser));
        let sampler = self.sampler.iter().map(|call| (call, Kind::Sampler));
        let router = self.router.iter().map(|call| (call, Kind::Router));
        filters.chain(template).chain(parsers).chain(sampler).chain(router)
    }

    /// Checks these options and a name for them, as [`Engine::new`](crate::Engine::new) and
    /// [`Engine::add_model`](crate::Engine::add_model) do first. No file is read and no plugin is looked up.
    pub fn validate(&self, name: &str, limits: &Limits) -> Result<(), Error> {
        check_name(name)?;
        at_most("filters", self.filters.len(), limits.filters)?;
        at_most("parser", self.parser.len(), limits.filters)?;
        let others = self.plugins().filter(|&(_, kind)| kind != Kind::Filter);
        check_calls(&self.filters, others.map(|(call, _)| call))?;
        let weight_options = [
            ("source", self.source.is_some()),
            ("revision", self.revision.is_some()),
            ("adapter", self.adapter.is_some()),
            ("device", self.device.is_some()),
            ("dtype", self.dtype.is_some()),
            ("quantize", self.quantize.is_some()),
            ("context_tokens", self.context_tokens.is_some()),
            ("pinned", self.pinned),
            ("idle_timeout", self.idle_timeout.is_some()),
        ];
        let bytes = serde_json::to_vec(self).map_err(Error::internal)?.len();
        let (field, problem) =
            if let (Some(_), Some((field, _))) = (&self.router, weight_options.iter().find(|set| set.1)) {
                (*field, "does not apply to a name that has a `router`".into())
            } else if self.router.is_none() && self.source.as_ref().is_none_or(String::is_empty) {
                ("source", "is missing: give a Hub id or a checkpoint folder, or a `router`".into())
            } else if self.adapter.as_deref() == Some("") {
                ("adapter", "is empty: give a PEFT folder or a Hub id, or leave it out".into())
            } else if let Some(tokens @ ..2) = self.context_tokens {
                ("context_tokens", format!("must be at least 2, not {tokens}"))
            } else if self.pinned && self.idle_timeout.is_some() {
                ("idle_timeout", "does not apply to a model that is `pinned`".into())
            } else if bytes > MAX_OPTIONS_BYTES {
                ("options", format!("may take {MAX_OPTIONS_BYTES} bytes as JSON, not {bytes}"))
            } else {
                return Ok(());
            };
        Err(Error::invalid(field, problem))
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    let rule = if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        format!("have 1 to {MAX_NAME_BYTES} bytes")
    } else if name.chars().any(char::is_control) {
        "have no control characters".into()
    } else if name.split('/').any(|part| ["", ".", ".."].contains(&part)) {
        // HTTP clients would normalize such parts out of a URL.
        "have no empty part, `.` or `..` between slashes".into()
    } else if ["load", "unload"].contains(&name) {
        "not be `load` or `unload`, which are reserved".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid("name", format!("must {rule}, but is {}", quoted(name))))
}

impl From<DType> for bulkhead_model::DType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
        }
    }
}
