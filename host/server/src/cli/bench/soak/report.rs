//! What a soak found, and whether that is a pass.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use super::config_file::TEAMS;
use super::workload::{Workload, WorkloadStats};
use crate::cli::table::{self, text};
use crate::units::size;

/// An allowance for the program's code, stacks and connections, which are outside the budget.
pub const PROGRAM_BYTES: u64 = 96 << 20;
/// How far resident memory may grow between the baseline and the end.
const GROWTH_BYTES: u64 = 16 << 20;
const PLUGIN_KINDS: [&str; 5] = ["filter", "template", "router", "parser", "sampler"];

#[derive(Default, Serialize)]
pub struct Report {
    pub seconds: u64,
    pub requests: u64,
    /// The value of `--requests`.
    pub wanted_requests: Option<u64>,
    pub budget_bytes: u64,
    pub peak_resident_bytes: u64,
    /// Only a soak that went past its baseline has this.
    pub growth: Option<Growth>,
    pub generated_tokens: u64,
    pub loads: u64,
    pub evictions: u64,
    /// How many adapters there were. There are none if no model takes them.
    pub adapters: usize,
    pub adapter_loads: u64,
    pub adapter_evictions: u64,
    pub preemptions: u64,
    /// The instances of each kind of plugin, by the server's count.
    pub plugin_instances: BTreeMap<&'static str, u64>,
    /// The requests of each team, by the server's count.
    pub team_requests: BTreeMap<&'static str, u64>,
    pub clients: BTreeMap<Workload, WorkloadStats>,
    /// Unknown if the server no longer answered.
    pub leftovers: Option<Leftovers>,
    pub server_error: Option<String>,
    pub panic: Option<String>,
}

/// Resident memory with no request running and no model loaded, early in the soak and at its end.
#[derive(Clone, Copy, Serialize)]
pub struct Growth {
    pub baseline_requests: u64,
    pub baseline_resident_bytes: u64,
    pub final_resident_bytes: u64,
}

/// What the server still holds for requests after they have all ended. It should all be zero.
#[derive(Default, PartialEq, Serialize)]
pub struct Leftovers {
    requests: u64,
    kv_bytes: u64,
    plugin_instances: u64,
}

impl Leftovers {
    pub fn of(status: &Value) -> Option<Self> {
        let requests = &status["requests"];
        Some(Self {
            requests: requests["running"].as_u64()? + requests["waiting"].as_u64()?,
            kv_bytes: status["memory"]["kv"].as_u64()?,
            plugin_instances: status["plugin_instances"].as_u64()?,
        })
    }
}

impl Report {
    /// Takes the totals and the leftovers from the server's last `/status`, `/plugins` and `/usage`.
    pub fn read_totals(&mut self, status: &Value, plugins: &Value, usage: &Value) {
        let count = |value: &Value| value.as_u64().unwrap_or_default();
        let models = status["models"].as_array().into_iter().flatten();
        let copies = models.filter(|model| model["shares_weights_with"].is_null());
        let total = |key: &str| copies.clone().filter_map(|model| model[key].as_u64()).sum();
        (self.loads, self.evictions) = (total("loads"), total("evictions"));
        self.adapter_loads = count(&status["adapters"]["loads"]);
        self.adapter_evictions = count(&status["adapters"]["evictions"]);
        self.generated_tokens = count(&status["tokens"]["generated"]);
        self.preemptions = count(&status["preemptions"]);
        let instances = |kind: &str| {
            let of_kind = plugins.as_array().into_iter().flatten().filter(|plugin| plugin["kind"] == kind);
            of_kind.map(|plugin| count(&plugin["totals"]["instances"])).sum()
        };
        self.plugin_instances = PLUGIN_KINDS.map(|kind| (kind, instances(kind))).into();
        self.team_requests = TEAMS.map(|team| (team, count(&usage["teams"][team]["requests"]))).into();
        self.leftovers = Leftovers::of(status);
    }

    /// Everything that went wrong. The soak has passed if this is empty.
    pub fn faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        faults.extend(self.server_error.iter().map(|error| format!("the server stopped answering: {error}")));
        faults.extend(self.panic.clone());
        for (workload, stats) in &self.clients {
            faults
                .extend(stats.first_fault.iter().map(|fault| format!("{}: {fault}", text(&json!(workload)))));
        }
        if self.peak_resident_bytes > self.budget_bytes.saturating_add(PROGRAM_BYTES) {
            faults.push(format!("resident memory passed the budget by more than {}", size(PROGRAM_BYTES)));
        }
        if let Some(Growth { baseline_requests, baseline_resident_bytes, final_resident_bytes }) = self.growth
        {
            let grown_bytes = final_resident_bytes.saturating_sub(baseline_resident_bytes);
            if grown_bytes > GROWTH_BYTES {
                let (grown, allowed) = (size(grown_bytes), size(GROWTH_BYTES));
                faults.push(format!(
                    "resident memory grew by {grown} after {baseline_requests} requests, which is over {allowed}"
                ));
            }
        }
        if self.server_error.is_none() {
            if self.leftovers != Some(Leftovers::default()) {
                faults.push(format!("the idle server still holds {}", json!(self.leftovers)));
            }
            faults.extend(self.omissions());
        }
        faults
    }

    /// What the soak was meant to exercise and did not.
    fn omissions(&self) -> Vec<String> {
        let mut omissions = Vec::new();
        if let Some(wanted) = self.wanted_requests.filter(|&wanted| self.requests < wanted) {
            omissions.push(format!("the --duration ran out after {} of {wanted} requests", self.requests));
        }
        let remedy = "give more models, less --memory, or `-- --max-loaded-models N`";
        if self.evictions == 0 {
            omissions.push(format!("no model was evicted; {remedy}"));
        }
        if self.adapters > 0 && self.adapter_evictions == 0 {
            omissions.push(format!("no adapter was evicted; {remedy}"));
        }
        let unused = |counts: &BTreeMap<&'static str, u64>| {
            counts.clone().into_iter().filter(|&(_, count)| count == 0).map(|(name, _)| name)
        };
        omissions.extend(unused(&self.plugin_instances).map(|kind| format!("no {kind} plugin ran")));
        omissions.extend(unused(&self.team_requests).map(|team| format!("the team {team} has no usage")));
        omissions
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let (mut report, has_passed) = (json!(self), self.faults().is_empty());
        if as_json {
            report["passed"] = has_passed.into();
            return table::print_json(&report);
        }
        let rows = self
            .clients
            .iter()
            .map(|(workload, stats)| json!({ "workload": workload, "stats": stats }))
            .collect();
        table::print(
            &rows,
            &[
                ("CLIENT", |row| text(&row["workload"])),
                ("PASSED", |row| text(&row["stats"]["passed"])),
                ("FAILED", |row| text(&row["stats"]["failed"])),
                ("5XX", |row| text(&row["stats"]["server_errors"])),
                ("HUNG", |row| text(&row["stats"]["hung"])),
                ("SLOWEST", |row| format!("{} ms", row["stats"]["slowest_ms"])),
            ],
        )?;
        let Self { seconds, requests, generated_tokens, loads, evictions, preemptions, .. } = self;
        let (peak, budget) = (self.peak_resident_bytes, self.budget_bytes);
        let mut out = io::stdout();
        writeln!(
            out,
            "\n{seconds} s, {requests} requests, {generated_tokens} tokens, {preemptions} preemptions"
        )?;
        writeln!(out, "models: {loads} loads, {evictions} evictions")?;
        let Self { adapters, adapter_loads, adapter_evictions, .. } = self;
        writeln!(out, "{adapters} adapters: {adapter_loads} loads, {adapter_evictions} evictions")?;
        for (label, counts) in
            [("plugin instances", &self.plugin_instances), ("requests by team", &self.team_requests)]
        {
            let counts: Vec<_> = counts.iter().map(|(name, count)| format!("{count} {name}")).collect();
            writeln!(out, "{label}: {}", counts.join(", "))?;
        }
        let side = if peak > budget { "over" } else { "under" };
        let margin = size(peak.abs_diff(budget));
        writeln!(
            out,
            "resident at the peak: {}, {margin} {side} the budget of {}",
            size(peak),
            size(budget)
        )?;
        if let Some(Growth { baseline_requests, baseline_resident_bytes, final_resident_bytes }) = self.growth
        {
            let (early, late) = (size(baseline_resident_bytes), size(final_resident_bytes));
            writeln!(out, "resident at rest: {early} after {baseline_requests} requests, {late} at the end")?;
        }
        if let Some(Leftovers { requests, kv_bytes, plugin_instances }) = self.leftovers {
            writeln!(
                out,
                "left: {requests} requests, {} of KV, {plugin_instances} instances",
                size(kv_bytes)
            )?;
        }
        writeln!(out, "{}", if has_passed { "passed" } else { "failed" })
    }
}

/// A sound server cannot be made to show these faults, so the end-to-end tests cannot cover them.
#[cfg(test)]
mod tests {
    use super::*;

    /// The faults of a soak that would pass, but for one figure in the server's replies and `change`.
    fn faults(figure: Option<(&str, u64)>, change: impl FnOnce(&mut Report)) -> String {
        let mut replies = json!({
            "status": {
                "requests": { "running": 0, "waiting": 0 }, "memory": { "kv": 0 }, "plugin_instances": 0,
                "models": [{ "evictions": 1 }], "adapters": { "evictions": 1 },
            },
            "plugins": PLUGIN_KINDS.map(|kind| json!({ "kind": kind, "totals": { "instances": 1 } })),
            "usage": { "teams": Value::from_iter(TEAMS.map(|team| (team, json!({ "requests": 1 })))) },
        });
        if let Some((pointer, value)) = figure {
            *replies.pointer_mut(pointer).unwrap() = value.into();
        }
        let mut report = Report { adapters: 1, ..Report::default() };
        report.read_totals(&replies["status"], &replies["plugins"], &replies["usage"]);
        change(&mut report);
        report.faults().concat()
    }

    #[test]
    fn memory_over_the_budget_or_the_baseline_fails() {
        let peak = |bytes| faults(None, |report| report.peak_resident_bytes = bytes);
        assert_eq!(peak(PROGRAM_BYTES), "");
        assert!(peak(PROGRAM_BYTES + 1).contains("passed the budget"));

        let end = |final_resident_bytes| {
            let growth = Growth { baseline_requests: 9, baseline_resident_bytes: 100, final_resident_bytes };
            faults(None, |report| report.growth = Some(growth))
        };
        assert_eq!(end(0) + &end(100 + GROWTH_BYTES), "");
        assert!(end(101 + GROWTH_BYTES).contains("grew by 16.0 MiB after 9 requests"));
    }

    #[test]
    fn anything_left_over_or_left_out_fails() {
        for (pointer, value, fault) in [
            ("/status/requests/waiting", 1, r#""requests":1"#),
            ("/status/memory/kv", 1, r#""kv_bytes":1"#),
            ("/status/plugin_instances", 1, r#""plugin_instances":1"#),
            ("/status/models/0/evictions", 0, "no model was evicted"),
            ("/status/adapters/evictions", 0, "no adapter was evicted"),
            ("/plugins/2/totals/instances", 0, "no router plugin ran"),
            ("/usage/teams/green/requests", 0, "the team green has no usage"),
        ] {
            assert!(faults(Some((pointer, value)), |_| {}).contains(fault), "{fault}");
        }
    }
}
