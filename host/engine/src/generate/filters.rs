//! A sequence's stack of filters.

use bulkhead_sandbox::{Constraint, Ending, Filter, FilterRequest, Prepared};

use super::detokenizer::Marker;
use super::output::PluginUsage;
use super::route::saturating_u32;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind, quoted};
use crate::request::Origin;

pub(super) struct PreparedFilter {
    pub prepared: Prepared,
    pub params_json: String,
    pub after: Option<String>,
    pub origin: Origin,
    /// The name of the caller's team.
    pub team: Option<String>,
}

pub(super) struct Filters {
    stack: Vec<StackedFilter>,
    seed: u64,
    max_tokens: usize,
    /// How many tokens of the sequence the filters have been told of.
    seen_tokens: usize,
}

struct StackedFilter {
    spec: PreparedFilter,
    state: FilterState,
}

enum FilterState {
    /// The filter starts once the output contains its `after` marker.
    Awaiting(Marker),
    Running(Filter),
}

impl Filters {
    /// `max_tokens` counts the prompt.
    pub async fn start(
        filters: Vec<PreparedFilter>,
        guard: &JobGuard,
        prompt: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Self, Error> {
        let mut stack = Vec::new();
        for spec in filters {
            // A filter that starts after a marker is tried now too, so that bad parameters are refused up front.
            let filter = spec.start(guard, prompt, max_tokens, seed).await?;
            let state = spec
                .after
                .as_deref()
                .map_or(FilterState::Running(filter), |after| FilterState::Awaiting(Marker::new(after)));
            stack.push(StackedFilter { spec, state });
        }
        Ok(Self { stack, seed, max_tokens, seen_tokens: prompt.len() })
    }

    /// What all the filters allow after `tokens`, which is the whole sequence. It is an error if they
    /// allow no token.
    pub async fn next_constraint(&mut self, guard: &JobGuard, tokens: &[u32]) -> Result<Constraint, Error> {
        let appended = &tokens[std::mem::replace(&mut self.seen_tokens, tokens.len())..];
        let mut constraint = Constraint::default();
        for StackedFilter { spec, state } in &mut self.stack {
            match state {
                FilterState::Running(filter) => constraint.intersect(filter.step(appended).await?),
                FilterState::Awaiting(marker) => {
                    if appended
                        .iter()
                        .any(|&token| marker.completed_by(guard.tokenizer().vocabulary().token_bytes(token)))
                    {
                        let mut filter = spec.start(guard, tokens, self.max_tokens, self.seed).await?;
                        constraint.intersect(filter.step(&[]).await?);
                        *state = FilterState::Running(filter);
                    }
                }
            }
        }
        if constraint.is_empty() { Err(self.allowed_nothing()) } else { Ok(constraint) }
    }

    pub async fn finish(&mut self, tokens: &[u32], ending: Ending) -> Result<Vec<PluginUsage>, Error> {
        let mut usage = Vec::new();
        for stacked in std::mem::take(&mut self.stack) {
            if let FilterState::Running(mut filter) = stacked.state {
                filter.finish(&tokens[self.seen_tokens..], ending).await?;
                usage.push(filter.usage().into());
            }
        }
        Ok(usage)
    }

    pub fn allowed_nothing(&self) -> Error {
        let running = self.stack.iter().filter(|stacked| matches!(stacked.state, FilterState::Running(_)));
        let names: Vec<_> = running.map(|stacked| stacked.spec.prepared.name()).collect();
        let listed = Vec::from_iter(names.iter().copied().map(quoted)).join(", ");
        match names[..] {
            [] => Error::internal("the model gave no usable logits"),
            [name] => {
                Error::new(ErrorKind::Plugin, format!("plugin {listed} allowed no token")).of_plugin(name)
            }
            _ => Error::new(ErrorKind::Plugin, format!("plugins {listed} together allowed no token")),
        }
    }
}

impl PreparedFilter {
    async fn start(
        &self,
        guard: &JobGuard,
        tokens: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Filter, Error> {
        let request = FilterRequest {
            params_json: self.params_json.clone(),
            prompt: tokens.to_vec(),
            max_tokens: saturating_u32(max_tokens - tokens.len()),
            seed,
            team: self.team.clone(),
        };
        let tokenizer = guard.tokenizer().for_plugins.clone();
        let started = self.prepared.start_filter(guard.image(&self.prepared), tokenizer, request).await;
        started.map_err(|error| Error::from(error).of_plugin(self.prepared.name()).set_by(&self.origin))
    }
}
