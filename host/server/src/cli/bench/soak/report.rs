//! What a soak found, and whether that is a pass.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use super::workload::{Workload, WorkloadStats};
use crate::cli::table::{self, text};
use crate::units::size;

/// An allowance for the program's code, stacks and connections, which are outside the budget.
pub const PROGRAM_BYTES: u64 = 96 << 20;

#[derive(Default, Serialize)]
pub struct Report {
    pub seconds: u64,
    pub budget_bytes: u64,
    pub peak_resident_bytes: u64,
    pub generated_tokens: u64,
    pub loads: u64,
    pub evictions: u64,
    pub preemptions: u64,
    pub clients: BTreeMap<Workload, WorkloadStats>,
    /// Unknown if the server no longer answered.
    pub leftovers: Option<Leftovers>,
    pub server_error: Option<String>,
    pub panic: Option<String>,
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
    /// Takes the totals and the leftovers from the server's last `/status`.
    pub fn read_final_status(&mut self, status: &Value) {
        let models = status["models"].as_array().into_iter().flatten();
        let copies = models.filter(|model| model["shares_weights_with"].is_null());
        let total = |key: &str| copies.clone().filter_map(|model| model[key].as_u64()).sum();
        (self.loads, self.evictions) = (total("loads"), total("evictions"));
        self.generated_tokens = status["tokens"]["generated"].as_u64().unwrap_or_default();
        self.preemptions = status["preemptions"].as_u64().unwrap_or_default();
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
        if self.server_error.is_none() && self.leftovers != Some(Leftovers::default()) {
            faults.push(format!("the idle server still holds {}", json!(self.leftovers)));
        }
        faults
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
        let Self { seconds, generated_tokens, loads, evictions, preemptions, .. } = self;
        let (peak, budget) = (self.peak_resident_bytes, self.budget_bytes);
        let mut out = io::stdout();
        writeln!(
            out,
            "\n{seconds} s, {generated_tokens} tokens, {loads} loads, {evictions} evictions, {preemptions} preemptions"
        )?;
        let side = if peak > budget { "over" } else { "under" };
        let margin = size(peak.abs_diff(budget));
        writeln!(
            out,
            "resident at the peak: {}, {margin} {side} the budget of {}",
            size(peak),
            size(budget)
        )?;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A sound server cannot be made to show these faults, so the end-to-end tests cannot cover them.
    #[test]
    fn memory_over_the_limit_and_anything_left_over_fail() {
        let faults = |over_bytes: u64, [waiting, kv, instances]: [u64; 3]| {
            let (budget_bytes, peak_resident_bytes) = (1 << 30, (1 << 30) + over_bytes);
            let mut report = Report { budget_bytes, peak_resident_bytes, ..Report::default() };
            report.read_final_status(&json!({
                "requests": { "running": 0, "waiting": waiting }, "memory": { "kv": kv }, "plugin_instances": instances,
            }));
            report.faults().concat()
        };
        assert_eq!(faults(PROGRAM_BYTES, [0; 3]), "");
        assert!(faults(PROGRAM_BYTES + 1, [0; 3]).contains("passed the budget"));
        assert!(faults(0, [1, 0, 0]).contains(r#""requests":1"#));
        assert!(faults(0, [0, 1, 0]).contains(r#""kv_bytes":1"#));
        assert!(faults(0, [0, 0, 1]).contains(r#""plugin_instances":1"#));
    }
}
