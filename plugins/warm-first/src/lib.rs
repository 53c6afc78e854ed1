//! Prefers the one of `models` that can start soonest and disturbs the others least.

use bulkhead_sdk::router::{Decision, Model, Request, Residency, Router};
use bulkhead_sdk::{Empty, Error, Result, export_router};

struct WarmFirst;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    /// Their order breaks ties.
    models: Vec<String>,
}

impl Router for WarmFirst {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty) -> Result<Self> {
        Ok(WarmFirst)
    }

    fn route(&self, request: Request<Params>, models: Vec<Model>) -> Result<Decision> {
        let names = request.params.models;
        if names.is_empty() {
            return Err(Error::invalid("`models` is empty; name at least one model"));
        }
        let mut choices = names.iter().map(|name| Model::find(&models, name)).collect::<Result<Vec<_>>>()?;
        choices.sort_by_key(|model| match model.residency {
            Residency::Loaded => 0,
            Residency::Loading => 1,
            Residency::Unloaded if model.would_evict.is_empty() => 2,
            // A draining model is making room for another, so it would have to evict to come back.
            _ => 3,
        });
        Ok(Decision::serve(choices.into_iter().map(|model| &model.name)))
    }
}

export_router!(WarmFirst);
