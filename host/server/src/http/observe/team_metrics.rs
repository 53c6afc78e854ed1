//! The series of `/metrics` that are by team. Only the configuration adds a team, so the labels are bounded.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::metrics::MetricWriter;
use crate::http::usage::account::Account;

pub(super) fn encode(accounts: &BTreeMap<String, Arc<Account>>, writer: &mut MetricWriter) -> fmt::Result {
    let accounts = || accounts.iter().map(|(name, account)| (("team", name.as_str()), account));
    let totals: Vec<_> = accounts().map(|(team, account)| (team, account.totals())).collect();

    let requests = totals.iter().map(|&(team, totals)| ([team], ConstCounter::new(totals.usage.requests)));
    writer.family("bulkhead_team_requests", "Requests that a model began to serve.", requests)?;
    let open = totals.iter().map(|&(team, totals)| ([team], ConstGauge::new(totals.open_requests)));
    writer.family("bulkhead_team_open_requests", "Requests that are running or waiting.", open)?;
    let tokens = totals.iter().flat_map(|&(team, totals)| {
        [("prompt", totals.usage.prompt_tokens), ("completion", totals.usage.completion_tokens)]
            .map(|(kind, count)| ([team, ("kind", kind)], ConstCounter::new(count)))
    });
    writer.family("bulkhead_team_tokens", "Tokens of prompts and of replies.", tokens)?;
    let cached = totals.iter().map(|&(team, totals)| ([team], ConstCounter::new(totals.cached_tokens)));
    writer.family("bulkhead_team_cached_tokens", "Prompt tokens that came from the prefix cache.", cached)?;
    let refusals = totals.iter().flat_map(|&(team, totals)| {
        [("max_requests", totals.over_max_requests), ("tokens_per_minute", totals.over_tokens_per_minute)]
            .map(|(limit, count)| ([team, ("limit", limit)], ConstCounter::new(count)))
    });
    writer.family(
        "bulkhead_team_refusals",
        "Requests that got 429 from one of the team's limits.",
        refusals,
    )?;
    writer.family(
        "bulkhead_team_time_to_first_token_seconds",
        "From arrival to the first token.",
        accounts().map(|(team, account)| ([team], account.first_token.0.clone())),
    )
}
