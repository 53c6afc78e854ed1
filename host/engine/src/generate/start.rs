//! Takes a request from its arrival to its first step. All of this runs in the caller's future, so
//! dropping that future cancels the request.

use std::sync::Arc;

use bulkhead_hub::Files;

use super::output::Generation;
use super::prepare::PreparedRequest;
use super::prompt::RenderedPrompt;
use super::route::RoutedRequest;
use super::task::GenerationTask;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::inspect::ModelInfo;
use crate::registry::Entry;
use crate::request::Request;
use crate::status::Task;
use crate::team::share_of;
use crate::wait_times::WaitCause;

/// Why one of a router's candidates did not serve a request.
enum NotServed {
    /// The fault lies with that model, or the request is too large for it. Another model may do.
    ByThisModel(Error),
    /// The request would fail in the same way on any model.
    AtAll(Error),
}

impl Engine {
    /// Queues a request, and returns when it has its memory, its model and its filters.
    pub async fn generate(&self, request: Request) -> Result<Generation, Error> {
        request.validate(&self.0.config.limits)?;
        let guard = self.guard_for(&request);
        self.0.intake.queue.hold(guard.share(), self.start(guard, &request)).await
    }

    /// The prompt that [`generate`](Self::generate) would run, without loading any weights. For a
    /// name that routes, it is that of the router's first choice whose files can be read.
    pub async fn render(&self, request: &Request) -> Result<RenderedPrompt, Error> {
        request.validate(&self.0.config.limits)?;
        let guard = self.guard_for(request);
        self.0.intake.queue.hold(guard.share(), self.route_and_render(guard, request)).await
    }

    pub(crate) fn guard_for(&self, request: &Request) -> JobGuard {
        JobGuard::for_team(&self.0.core, share_of(request.team.as_deref()), request.wait_times.clone())
    }

    /// Inspects a model for a request, to which that is part of loading it.
    pub(crate) async fn inspect_for(
        &self,
        guard: &JobGuard,
        entry: &Arc<Entry>,
        files: Files,
        task: Task,
    ) -> Result<Arc<ModelInfo>, Error> {
        let model = guard.wait_times().during(WaitCause::Load, self.0.registry.inspect(entry, files)).await?;
        model.for_task(&entry.name, task)
    }

    async fn start(&self, mut guard: JobGuard, request: &Request) -> Result<Generation, Error> {
        let requested = self.0.registry.get_for(request.team.as_deref(), request.model.as_deref())?;
        let (candidates, router_usage) = self.route(&mut guard, &requested, request).await?;

        let mut first_error = None;
        for served in &candidates {
            let routed = RoutedRequest { request, requested: &requested, served };
            match self.prepare_and_acquire(&mut guard, &routed).await {
                Ok(mut prepared) => {
                    prepared.plugin_usage.splice(..0, router_usage);
                    self.warm_builtins(&prepared.model, guard.tokenizer());
                    return GenerationTask::spawn(self.clone(), request, prepared, guard).await;
                }
                Err(NotServed::ByThisModel(error)) => _ = first_error.get_or_insert(error),
                Err(NotServed::AtAll(error)) => return Err(error),
            }
        }
        Err(first_error.unwrap_or_else(|| Error::internal("a request was routed nowhere")))
    }

    async fn route_and_render(
        &self,
        mut guard: JobGuard,
        request: &Request,
    ) -> Result<RenderedPrompt, Error> {
        let requested = self.0.registry.get_for(request.team.as_deref(), request.model.as_deref())?;
        let (candidates, _) = self.route(&mut guard, &requested, request).await?;

        let mut first_error = None;
        for served in &candidates {
            let routed = RoutedRequest { request, requested: &requested, served };
            match self.inspect_for(&guard, served, Files::Tokenizer, Task::Generate).await {
                Ok(model) => return self.show_prompt(&mut guard, &routed, &model).await,
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| Error::internal("a request was routed nowhere")))
    }

    /// Prepares a request for one model, and waits until `guard` holds all that it needs.
    async fn prepare_and_acquire(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
    ) -> Result<PreparedRequest, NotServed> {
        // Finding the model's files may take a long download, so nothing is held for an earlier candidate.
        guard.release().await.map_err(NotServed::AtAll)?;
        let model = self.inspect_for(guard, routed.served, Files::All, Task::Generate).await;
        let model = model.map_err(NotServed::ByThisModel)?;
        let mut untried_gpus = gpu_count(&model).saturating_sub(1);
        loop {
            let (prepared, resources) =
                self.prepare_request(guard, routed, &model).await.map_err(|error| match error.kind() {
                    ErrorKind::DoesNotFit => NotServed::ByThisModel(error),
                    _ => NotServed::AtAll(error),
                })?;
            let Err(error) = guard.acquire(resources).await else { return Ok(prepared) };
            match error.kind() {
                // Only a failed allocation shows that another process has filled a GPU. The request
                // that finds this out is prepared again, for another GPU.
                ErrorKind::Overloaded if untried_gpus > 0 => untried_gpus -= 1,
                // Its weights turned out to be damaged, or another model was pinned meanwhile.
                ErrorKind::Invalid | ErrorKind::DoesNotFit => return Err(NotServed::ByThisModel(error)),
                _ => return Err(NotServed::AtAll(error)),
            }
            guard.release().await.map_err(NotServed::AtAll)?;
        }
    }
}

fn gpu_count(model: &ModelInfo) -> usize {
    model.weights.as_ref().map_or(0, |weights| weights.gpu_count())
}
