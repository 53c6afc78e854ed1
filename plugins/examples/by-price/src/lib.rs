//! Serves with the cheapest model that can hold the request, going by each model's `price` label.
//!
//! A caller may set `max_price` in its `metadata`. A model with no price is never chosen. A model with a
//! `team` label is chosen only for that team.

use bulkhead_sdk::router::{Decision, Model, Request, Router};
use bulkhead_sdk::{Empty, Error, Result, export_router};

struct ByPrice;

impl Router for ByPrice {
    type Config = Empty;
    type Params = Empty;

    fn init(_: Empty) -> Result<Self> {
        Ok(ByPrice)
    }

    fn route(&self, request: Request<Empty>, models: Vec<Model>) -> Result<Decision> {
        let max_price = number(&request.metadata, "max_price").map_err(Error::invalid)?;
        let mut offers = Vec::new();
        for model in models {
            if model.labels.iter().any(|(key, team)| key == "team" && request.team.as_ref() != Some(team)) {
                continue;
            }
            let price = number(&model.labels, "price")
                .map_err(|cause| Error::failed(format!("model {:?}: {cause}", model.name)))?;
            if let Some(price) = price.filter(|&price| max_price.is_none_or(|most| price <= most)) {
                offers.push((price, model.name));
            }
        }
        if offers.is_empty() {
            return Ok(Decision::reject("no model has a `price` within `max_price`"));
        }
        offers.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Decision::serve(offers.into_iter().map(|(_, name)| name)))
    }
}

fn number(pairs: &[(String, String)], key: &str) -> Result<Option<f64>, String> {
    let Some((_, value)) = pairs.iter().find(|(name, _)| name == key) else { return Ok(None) };
    match value.parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(Some(number)),
        _ => Err(format!("`{key}` is {value:?}; give a number")),
    }
}

export_router!(ByPrice);
