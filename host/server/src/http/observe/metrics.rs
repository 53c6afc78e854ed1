//! `/metrics`, in version 0.0.4 of Prometheus's text format, which is all that Kubernetes' endpoint
//! picker reads.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bulkhead_engine::unstable::PAGE_TOKENS;
use bulkhead_engine::{MemoryStatus, ModelState, PluginTotals, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::status::check_health;
use super::team_metrics;
use super::traffic::{Counts, Latencies, Timer};
use crate::http::app::State;
use crate::http::caller::Caller;
use crate::http::error::ApiError;
use crate::http::usage::account::Account;
use crate::process_memory::ProcessMemory;

const NO_LABELS: [(&str, &str); 0] = [];

/// For Prometheus. Without a key, only the `vllm:` series that a load balancer needs.
#[utoipa::path(get, path = "/metrics", tag = "Server",
    responses((status = OK, body = String, content_type = "text/plain")))]
pub async fn scrape(app: State, headers: HeaderMap) -> Result<Response, ApiError> {
    let status = app.engine.recent_status().await;
    let mut registry = Registry::default();
    registry.register_collector(Box::new(LoadMetrics(status.clone())));
    if let Some(Caller { role, .. }) = app.access().identify(&headers)? {
        // A team gets no figure that another team's requests add to, such as a built-in plugin's totals.
        let is_team = role.team().is_some();
        let mut plugins = app.engine.plugin_totals();
        plugins.retain(|name, totals| role.manages_plugin(name) || (totals.builtin && !is_team));
        registry.register_collector(Box::new(DetailedMetrics {
            counts: (!is_team).then(|| app.traffic.counts(&status)),
            status,
            plugins,
            teams: app.accounts.visible_to(&role),
            is_healthy: check_health(&app).is_ok(),
        }));
    }
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

/// The series that need no key. They have vLLM's names, which load balancers already know.
#[derive(Debug)]
struct LoadMetrics(Arc<Status>);

impl Collector for LoadMetrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut writer, requests) = (MetricWriter(encoder), self.0.requests);
        writer.single(
            "vllm:num_requests_waiting",
            "Requests that wait for memory or for their model to load.",
            ConstGauge::new(requests.waiting),
        )?;
        writer.single(
            "vllm:num_requests_running",
            "Requests that are generating.",
            ConstGauge::new(requests.running),
        )?;
        writer.single(
            "vllm:kv_cache_usage_perc",
            "The fraction of the memory for KV pages that is in use, from 0 to 1.",
            ConstGauge::new(self.0.kv_usage),
        )?;
        // The picker reads only one series, and takes 0 blocks for an unknown number.
        let pages = self.0.models.iter().find_map(|model| model.max_kv_pages).unwrap_or(0);
        writer.family(
            "vllm:cache_config_info",
            "Always 1. The tokens in a KV page, and the most pages that the first model could have.",
            [([("block_size", PAGE_TOKENS as u64), ("num_gpu_blocks", pages)], ConstGauge::new(1))],
        )
    }
}

/// The series that need a key.
#[derive(Debug)]
struct DetailedMetrics {
    status: Arc<Status>,
    /// `None` for a caller who does not get the series about the whole server.
    counts: Option<Counts>,
    teams: BTreeMap<String, Arc<Account>>,
    plugins: BTreeMap<String, PluginTotals>,
    is_healthy: bool,
}

impl Collector for DetailedMetrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let writer = &mut MetricWriter(encoder);
        let build = [("version", env!("CARGO_PKG_VERSION")), ("backend", &self.status.backend)];
        writer.family("bulkhead_build_info", "Always 1.", [(build, ConstGauge::new(1))])?;
        writer.single(
            "bulkhead_healthy",
            "1 while /health answers 200.",
            ConstGauge::new(u32::from(self.is_healthy)),
        )?;
        if let Some(counts) = &self.counts {
            self.memory(writer)?;
            self.devices(writer)?;
            self.requests(counts, writer)?;
            Self::latencies(counts, writer)?;
            self.models(writer)?;
            writer.single(
                "bulkhead_live_plugin_instances",
                "Plugin instances that exist now.",
                ConstGauge::new(self.status.plugin_instances),
            )?;
        }
        team_metrics::encode(&self.teams, writer)?;
        self.plugins(writer)
    }
}

fn bytes_by_kind(ledger: MemoryStatus) -> [(&'static str, u64); 5] {
    let MemoryStatus { weights, kv, prefix_cache, plugins, other, .. } = ledger;
    [("weights", weights), ("kv", kv), ("prefix_cache", prefix_cache), ("plugins", plugins), ("other", other)]
}

impl DetailedMetrics {
    fn memory(&self, writer: &mut MetricWriter) -> fmt::Result {
        let ledgers = [("host", Some(self.status.memory)), ("gpu", self.status.gpu_memory)];
        let ledgers = ledgers.into_iter().filter_map(|(device, ledger)| Some((device, ledger?)));
        let budgets =
            ledgers.clone().map(|(device, ledger)| ([("device", device)], ConstGauge::new(ledger.budget)));
        writer.family("bulkhead_memory_budget_bytes", "The most that may be charged.", budgets)?;
        let charges = ledgers.flat_map(|(device, ledger)| {
            bytes_by_kind(ledger)
                .map(|(kind, bytes)| ([("device", device), ("kind", kind)], ConstGauge::new(bytes)))
        });
        writer.family("bulkhead_memory_bytes", "What is charged to the budget.", charges)?;
        let resident =
            ProcessMemory::read("self").map(|memory| (NO_LABELS, ConstGauge::new(memory.resident_bytes)));
        writer.family(
            "process_resident_memory_bytes",
            "Resident memory, as the operating system counts it.",
            resident,
        )
    }

    /// These series have names of their own, so that a sum over `bulkhead_memory_bytes` counts each GPU once.
    fn devices(&self, writer: &mut MetricWriter) -> fmt::Result {
        let names: Vec<_> = self.status.devices.iter().map(|device| device.name.to_string()).collect();
        let devices = names.iter().map(|name| [("device", name.as_str())]).zip(&self.status.devices);
        let budgets = devices.clone().map(|(name, device)| (name, ConstGauge::new(device.memory.budget)));
        writer.family(
            "bulkhead_device_memory_budget_bytes",
            "The most that may be charged to a device.",
            budgets,
        )?;
        let charges = devices.clone().flat_map(|([name], device)| {
            bytes_by_kind(device.memory).map(|(kind, bytes)| ([name, ("kind", kind)], ConstGauge::new(bytes)))
        });
        writer.family("bulkhead_device_memory_bytes", "What is charged to a device's budget.", charges)?;
        let steps = devices.clone().map(|(name, device)| (name, ConstCounter::new(device.steps.count)));
        writer.family("bulkhead_device_steps", "Forward passes.", steps)?;
        let busy = devices.clone().map(|(name, device)| (name, ConstCounter::new(device.steps.seconds)));
        writer.family("bulkhead_device_step_seconds", "Time in forward passes, with sampling.", busy)?;
        let gaps = devices.map(|(name, device)| (name, ConstCounter::new(device.steps.gap_seconds)));
        writer.family(
            "bulkhead_device_step_gap_seconds",
            "Time between passes that follow each other at once.",
            gaps,
        )
    }

    fn requests(&self, counts: &Counts, writer: &mut MetricWriter) -> fmt::Result {
        let requests = counts.requests.iter().map(|(&(method, route, status), &count)| {
            (([("method", method), ("route", route)], [("status", status)]), ConstCounter::new(count))
        });
        writer.family("bulkhead_http_requests", "Requests that have ended.", requests)?;
        writer.single(
            "bulkhead_cancellations",
            "Requests whose client left first.",
            ConstCounter::new(counts.cancellations),
        )?;
        let generations = counts.models.iter().flat_map(|(model, counts)| {
            let row = |(&finish, &count)| {
                ([("model", model.as_str()), ("finish", finish)], ConstCounter::<u64>::new(count))
            };
            counts.generations.iter().map(row)
        });
        writer.family("bulkhead_generations", "Requests to run a model, by how they ended.", generations)?;
        let tokens = self.status.tokens;
        let tokens =
            [("prefilled", tokens.prefilled), ("cached", tokens.cached), ("generated", tokens.generated)];
        let tokens = tokens.map(|(kind, count)| ([("kind", kind)], ConstCounter::new(count)));
        writer.family("bulkhead_tokens", "Tokens of prompts, computed or cached, and of replies.", tokens)?;
        let drafts = [
            ("accepted", self.status.tokens.accepted_drafts),
            ("rejected", self.status.tokens.rejected_drafts),
        ];
        let drafts = drafts.map(|(outcome, count)| ([("outcome", outcome)], ConstCounter::new(count)));
        writer.family(
            "bulkhead_draft_tokens",
            "Draft tokens that were computed for finished replies.",
            drafts,
        )?;
        writer.single(
            "bulkhead_preemptions",
            "Sequences that gave up their KV pages.",
            ConstCounter::new(self.status.preemptions),
        )
    }

    fn latencies(counts: &Counts, writer: &mut MetricWriter) -> fmt::Result {
        let mut histogram = |name, help, timer: fn(&Latencies) -> &Timer| {
            let models = counts.models.iter();
            writer.family(
                name,
                help,
                models.map(|(model, counts)| ([("model", model)], timer(&counts.latencies).0.clone())),
            )
        };
        histogram("bulkhead_queue_seconds", "From arrival to having memory and a loaded model.", |all| {
            &all.queue
        })?;
        histogram("bulkhead_time_to_first_token_seconds", "From arrival to the first token.", |all| {
            &all.first_token
        })?;
        histogram("bulkhead_time_between_tokens_seconds", "From one token to the next.", |all| {
            &all.between_tokens
        })?;
        histogram(
            "bulkhead_request_duration_seconds",
            "From arrival to the end of a complete reply.",
            |all| &all.total,
        )
    }

    fn models(&self, writer: &mut MetricWriter) -> fmt::Result {
        let models = self.status.models.iter().filter(|model| model.options.router.is_none());
        let models = || models.clone().map(|model| ([("model", model.name.as_str())], model));
        let loaded = models()
            .map(|(name, model)| (name, ConstGauge::new(u32::from(model.state == ModelState::Loaded))));
        writer.family("bulkhead_model_loaded", "1 while the model is loaded.", loaded)?;
        let bytes = models().map(|(name, model)| (name, ConstGauge::new(model.bytes)));
        writer.family("bulkhead_model_bytes", "The memory that the model's weights take.", bytes)?;
        let requests = models().flat_map(|(name, model)| {
            let states = [("running", model.requests.running), ("waiting", model.requests.waiting)];
            states.map(|(state, count)| ((name, [("state", state)]), ConstGauge::new(count)))
        });
        writer.family("bulkhead_model_requests", "The model's current requests.", requests)?;
        let loads = models().map(|(name, model)| (name, ConstCounter::new(model.loads)));
        writer.family("bulkhead_model_loads", "Times that the model was loaded.", loads)?;
        let evictions = models().map(|(name, model)| (name, ConstCounter::new(model.evictions)));
        writer.family(
            "bulkhead_model_evictions",
            "Times that the model was unloaded without being asked to.",
            evictions,
        )?;
        let adapters = self.status.adapters;
        writer.single(
            "bulkhead_adapter_loads",
            "Times that an adapter was loaded.",
            ConstCounter::new(adapters.loads),
        )?;
        writer.single(
            "bulkhead_adapter_evictions",
            "Times that an adapter was unloaded without being asked to.",
            ConstCounter::new(adapters.evictions),
        )
    }

    fn plugins(&self, writer: &mut MetricWriter) -> fmt::Result {
        let plugins = || self.plugins.iter().map(|(name, totals)| ([("plugin", name.as_str())], totals));
        let instances = plugins().map(|(name, totals)| (name, ConstCounter::new(totals.instances)));
        writer.family(
            "bulkhead_plugin_instances",
            "Instances of the plugin that were created.",
            instances,
        )?;
        let cpu = plugins().map(|(name, totals)| (name, ConstCounter::new(totals.cpu_ms / 1000.0)));
        writer.family("bulkhead_plugin_cpu_seconds", "CPU time of the plugin's instances.", cpu)?;
        let peaks = plugins().map(|(name, totals)| (name, ConstGauge::new(totals.peak_bytes)));
        writer.family("bulkhead_plugin_peak_bytes", "The most memory that one instance had.", peaks)?;
        let failures = plugins().flat_map(|(name, totals)| {
            totals
                .failures
                .iter()
                .map(move |(&cause, &count)| ((name, [("cause", cause)]), ConstCounter::new(count)))
        });
        writer.family("bulkhead_plugin_failures", "Requests that the plugin failed.", failures)
    }
}

/// Writes metric families. The encoder escapes labels, and adds `_total` to a counter's name.
pub(super) struct MetricWriter<'a>(DescriptorEncoder<'a>);

impl MetricWriter<'_> {
    fn single(&mut self, name: &str, help: &str, metric: impl EncodeMetric) -> fmt::Result {
        self.family(name, help, [(NO_LABELS, metric)])
    }

    pub(super) fn family<L: EncodeLabelSet, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (L, M)>,
    ) -> fmt::Result {
        let mut series = series.into_iter().peekable();
        let Some((_, first)) = series.peek() else { return Ok(()) };
        let mut family = self.0.encode_descriptor(name, help, None, first.metric_type())?;
        series.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }
}
