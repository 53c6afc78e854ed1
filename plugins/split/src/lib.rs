//! Divides requests among models by `weights`, always the same way for the same `user`.
//!
//! Each model draws an exponential waiting time at the rate of its weight, and the shortest wins
//! (rendezvous hashing). Changing one weight then moves users only to or from that model.

use std::collections::BTreeMap;

use bulkhead_sdk::router::{Decision, Model, Request, Router};
use bulkhead_sdk::{Empty, Error, Result, export_router};

struct Split;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    weights: BTreeMap<String, f64>,
}

impl Router for Split {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty) -> Result<Self> {
        Ok(Split)
    }

    fn route(&self, request: Request<Params>, models: Vec<Model>) -> Result<Decision> {
        let seed = request.user.map_or(request.random, |user| hash(0, &user));
        let mut draws = Vec::new();
        for (name, weight) in request.params.weights {
            Model::find(&models, &name)?;
            if weight < 0.0 {
                return Err(Error::invalid(format!("the weight of {name:?} is {weight}; give 0 or more")));
            }
            if weight > 0.0 {
                let uniform = ((hash(seed, &name) >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
                draws.push((-uniform.ln() / weight, name));
            }
        }
        if draws.is_empty() {
            return Err(Error::invalid("`weights` needs a model with a weight above 0"));
        }
        draws.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Decision::serve(draws.into_iter().map(|(_, name)| name)))
    }
}

/// SplitMix64 over the bytes. Users' assignments rest on it, so it must never change, which the
/// standard library's hasher does not promise.
fn hash(seed: u64, text: &str) -> u64 {
    let mix = |state: u64| {
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ (state >> 31)
    };
    text.bytes().fold(mix(seed), |state, byte| mix(state ^ u64::from(byte)))
}

export_router!(Split);
