//! A sequence's stack of filters.

use bulkhead_sandbox::{Constraint, Ending, Filter, FilterRequest, Prepared};

use super::PluginUsage;
use super::detokenizer::Marker;
use super::route::saturate;
use crate::driver::Claim;
use crate::error::quoted;
use crate::{Error, ErrorKind};

pub(super) struct PlannedFilter {
    pub name: String,
    pub prepared: Prepared,
    pub params_json: String,
    pub after: Option<String>,
    /// The name whose options it comes from, unless it is the request's own.
    pub owner: Option<String>,
}

pub(super) struct Filters {
    layers: Vec<Layer>,
    seed: u64,
    max_tokens: usize,
    /// Tokens of the sequence that the stack has been told of.
    seen: usize,
}

struct Layer {
    plan: PlannedFilter,
    state: State,
}

enum State {
    Awaiting(Marker),
    Running(Filter),
}

impl Filters {
    /// `max_tokens` counts the prompt.
    pub async fn start(
        plans: Vec<PlannedFilter>,
        claim: &Claim,
        prompt: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Self, Error> {
        let mut layers = Vec::new();
        for plan in plans {
            // One that starts later is tried now too, so that bad parameters are refused up front.
            let filter = plan.start(claim, prompt, max_tokens, seed).await?;
            let state = plan
                .after
                .as_deref()
                .map_or(State::Running(filter), |after| State::Awaiting(Marker::new(after)));
            layers.push(Layer { plan, state });
        }
        Ok(Self { layers, seed, max_tokens, seen: prompt.len() })
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// What all the filters allow after `tokens`, which is the whole sequence. Never nothing.
    pub async fn step(&mut self, claim: &Claim, tokens: &[u32]) -> Result<Constraint, Error> {
        let appended = &tokens[std::mem::replace(&mut self.seen, tokens.len())..];
        let mut constraint = Constraint::default();
        for Layer { plan, state } in &mut self.layers {
            match state {
                State::Running(filter) => constraint.intersect(filter.step(appended).await?),
                State::Awaiting(marker) => {
                    if appended
                        .iter()
                        .any(|&token| marker.completed_by(claim.lexicon().vocabulary().token_bytes(token)))
                    {
                        let mut filter = plan.start(claim, tokens, self.max_tokens, self.seed).await?;
                        constraint.intersect(filter.step(&[]).await?);
                        *state = State::Running(filter);
                    }
                }
            }
        }
        if constraint.is_empty() { Err(self.allowed_nothing()) } else { Ok(constraint) }
    }

    pub async fn finish(&mut self, tokens: &[u32], ending: Ending) -> Result<Vec<PluginUsage>, Error> {
        let mut usage = Vec::new();
        for layer in std::mem::take(&mut self.layers) {
            if let State::Running(mut filter) = layer.state {
                filter.finish(&tokens[self.seen..], ending).await?;
                usage.push(filter.usage().into());
            }
        }
        Ok(usage)
    }

    pub fn allowed_nothing(&self) -> Error {
        let running = self.layers.iter().filter(|layer| matches!(layer.state, State::Running(_)));
        let names: Vec<_> = running.map(|layer| quoted(&layer.plan.name)).collect();
        let message = match names.as_slice() {
            [] => return Error::internal("the model gave no usable logits"),
            [name] => format!("plugin {name} allowed no token"),
            names => format!("plugins {} together allowed no token", names.join(", ")),
        };
        Error::new(ErrorKind::Plugin, message)
    }
}

impl PlannedFilter {
    async fn start(
        &self,
        claim: &Claim,
        tokens: &[u32],
        max_tokens: usize,
        seed: u64,
    ) -> Result<Filter, Error> {
        let request = FilterRequest {
            params_json: self.params_json.clone(),
            prompt: tokens.to_vec(),
            max_tokens: saturate(max_tokens - tokens.len()),
            seed,
        };
        let tokenizer = claim.lexicon().for_plugins.clone();
        let started = self.prepared.start_filter(claim.image(&self.prepared), tokenizer, request).await;
        started.map_err(|error| match &self.owner {
            Some(model) => Error::from(error).in_options_of(model),
            None => error.into(),
        })
    }
}
