pub use self::exports::bulkhead::plugin::router as wit;
use super::{Exports, install, installed, message, parse, team, tools};
use crate::router::{Decision, Model, Request, Residency, Router};

wit_bindgen::generate!({
    path: "wit",
    world: "router-plugin",
    pub_export_macro: true,
    with: {
        "bulkhead:plugin/types@0.1.1": crate::imports::bulkhead::plugin::types,
        "bulkhead:plugin/log@0.1.1": crate::imports::bulkhead::plugin::log,
    },
});

/// Makes a [`Router`](crate::router::Router) the plugin that this crate builds.
#[macro_export]
macro_rules! export_router {
    ($plugin:ty) => {
        $crate::__export!(router, $plugin);
    };
}

impl<R: Router> wit::Guest for Exports<R> {
    fn init(config_json: String) -> Result<(), wit::Error> {
        Ok(install(&config_json, R::init)?)
    }

    fn route(request: wit::Request, models: Vec<wit::Model>) -> Result<wit::Decision, wit::Error> {
        let request = Request {
            params: parse("params", &request.params_json)?,
            messages: request.messages.into_iter().map(message).collect(),
            tools: tools(request.tools_json)?,
            prompt_tokens_estimate: request.prompt_tokens_estimate,
            max_tokens: request.max_tokens,
            team: team(&request.extra_json)?,
            user: request.user,
            metadata: request.metadata,
            random: request.random,
        };
        Ok(match installed::<R>()?.route(request, models.into_iter().map(model).collect())? {
            Decision::Serve(names) => wit::Decision::Serve(names),
            Decision::Reject(reason) => wit::Decision::Reject(reason),
        })
    }
}

fn model(model: wit::Model) -> Model {
    Model {
        name: model.name,
        labels: model.labels,
        residency: match model.residency {
            wit::Residency::Loaded => Residency::Loaded,
            wit::Residency::Loading => Residency::Loading,
            wit::Residency::Draining => Residency::Draining,
            wit::Residency::Unloaded => Residency::Unloaded,
        },
        context_tokens: model.context_tokens,
        running: model.running,
        waiting: model.waiting,
        would_evict: model.would_evict,
    }
}
