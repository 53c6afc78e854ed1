//! A request's way through the engine: validate, route, render, tokenize, wait for room, step until
//! done. Up to the first step it all runs in the caller's future, so dropping that cancels it.

mod detokenizer;
mod filters;
mod output;
mod plan;
mod prompt;
mod route;
mod sequence;
mod transcript;

use std::sync::Arc;

use bulkhead_hub::Files;
use bulkhead_scheduler::Time;
use plan::Plan;
use sequence::Sequence;

use crate::driver::Claim;
use crate::registry::Entry;
use crate::{Engine, Error, ErrorKind, Request};

pub use output::{Finish, FinishReason, Generation, PluginUsage, Token, Update};
pub use prompt::{RenderedPrompt, TokenSpan};

/// A request on its way to one model.
struct Attempt<'a> {
    request: &'a Request,
    arrival: Time,
    /// The name that was asked for, which may be one that routes.
    asked: &'a Entry,
    served: &'a Arc<Entry>,
}

impl Engine {
    /// Queues a request, and returns when it has its memory, its model and its filters.
    pub async fn generate(&self, request: Request) -> Result<Generation, Error> {
        request.validate(&self.0.config.limits)?;
        let _place = self.0.intake.enter()?;
        let arrival = self.0.driver.now();
        let asked = self.0.registry.get(request.model.as_deref())?;
        let (candidates, routed) = self.route(&asked, &request, arrival).await?;

        let mut refusal = None;
        for served in &candidates {
            let attempt = Attempt { request: &request, arrival, asked: &asked, served };
            let model = self.0.registry.inspect(served, Files::All).await?;
            match self.plan(&attempt, model).await {
                Ok(plan) => {
                    let (mut plan, claim) = self.admit(&attempt, plan).await?;
                    plan.usage.splice(..0, routed);
                    self.warm_builtins(served, claim.lexicon());
                    return Sequence::start(self.clone(), &request, plan, claim).await;
                }
                Err(error) if error.kind() == ErrorKind::DoesNotFit => _ = refusal.get_or_insert(error),
                Err(error) => return Err(error),
            }
        }
        Err(refusal.unwrap_or_else(|| Error::internal("a request was routed nowhere")))
    }

    /// Waits until a plan has its memory. Only a failed allocation shows that another process has filled
    /// a GPU, so a request that finds that out is planned again, for a GPU that has room.
    async fn admit(&self, attempt: &Attempt<'_>, mut plan: Plan) -> Result<(Plan, Claim), Error> {
        let mut other_gpus =
            plan.model.weights.as_ref().map_or(0, |weights| weights.gpu_count().saturating_sub(1));
        loop {
            match self.0.driver.claim(std::mem::take(&mut plan.demand)).await {
                Err(error) if error.kind() == ErrorKind::Overloaded && other_gpus > 0 => other_gpus -= 1,
                claim => return Ok((plan, claim?)),
            }
            plan = self.plan(attempt, plan.model.clone()).await?;
        }
    }

    /// The prompt that [`generate`](Self::generate) would run, without loading any weights. For a
    /// name that routes, it is that of the router's first choice.
    pub async fn render(&self, request: &Request) -> Result<RenderedPrompt, Error> {
        request.validate(&self.0.config.limits)?;
        let _place = self.0.intake.enter()?;
        let arrival = self.0.driver.now();
        let asked = self.0.registry.get(request.model.as_deref())?;
        let (candidates, _) = self.route(&asked, request, arrival).await?;
        self.show_prompt(&Attempt { request, arrival, asked: &asked, served: &candidates[0] }).await
    }
}
