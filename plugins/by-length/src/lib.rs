//! Sends a prompt to the smallest of `tiers` that takes its length.

use bulkhead_sdk::router::{Decision, Model, Request, Router};
use bulkhead_sdk::{Empty, Error, Result, export_router};

struct ByLength;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    tiers: Vec<Tier>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Tier {
    /// Absent on a tier that takes any length.
    max_tokens: Option<u32>,
    model: String,
}

impl Router for ByLength {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty) -> Result<Self> {
        Ok(ByLength)
    }

    fn route(&self, request: Request<Params>, models: Vec<Model>) -> Result<Decision> {
        let mut tiers = Vec::new();
        for tier in &request.params.tiers {
            tiers.push((tier.max_tokens.unwrap_or(u32::MAX), &Model::find(&models, &tier.model)?.name));
        }
        tiers.sort_by_key(|&(max_tokens, _)| max_tokens);
        let Some(&(largest, _)) = tiers.last() else {
            return Err(Error::invalid("`tiers` is empty; give at least one"));
        };
        let length = request.prompt_tokens_estimate;
        if length > largest {
            return Ok(Decision::reject(format!(
                "the prompt has about {length} tokens and the largest tier takes {largest}; shorten it"
            )));
        }
        // The length is an estimate, so the larger tiers are kept as later choices.
        tiers.retain(|&(max_tokens, _)| length <= max_tokens);
        Ok(Decision::serve(tiers.into_iter().map(|(_, name)| name)))
    }
}

export_router!(ByLength);
