//! The one owner of all that a request holds, so that every way of ending frees it alike.

use std::sync::Arc;

use bulkhead_sandbox::{Image, Prepared};
use bulkhead_scheduler::{DeviceId, JobId, JobSpec, ResidentId, Share, Time};
use bulkhead_tokenizer::Tokenizer;
use tokio::sync::{mpsc, oneshot};

use super::EngineCore;
use super::handoff::SamplerEvent;
use super::load::{Loaded, ResourceRequest};
use super::pooling::Pooler;
use super::sampler::Sampler;
use super::state::{Granted, JobState};
use super::watchdog::stopped;
use crate::error::Error;
use crate::inspect::ModelInfo;
use crate::tokenizer::LoadedTokenizer;
use crate::wait_times::{WaitCause, WaitTimes};

/// A request's place in the queue, its leases and its memory, from routing to its end.
///
/// Whatever is made from the guard, such as a plugin instance, must be dropped before the guard is,
/// and before it next acquires.
pub(crate) struct JobGuard {
    core: Arc<EngineCore>,
    arrival: Time,
    share: Share,
    wait_times: WaitTimes,
    /// Before `job`, so that the guard has let go of these by the time that they can be evicted.
    granted: Granted,
    /// `None` until the guard first acquires something.
    job: Option<Arc<FinishJobOnDrop>>,
}

/// Finishes the scheduler's job when it is dropped.
struct FinishJobOnDrop {
    core: Arc<EngineCore>,
    id: JobId,
}

/// Records a wait for a grant when it is dropped, so a wait that is cancelled counts too.
struct GrantTimer<'a> {
    guard: &'a JobGuard,
    began: Time,
}

/// A guard's tokenizer for a blocking thread. That thread goes on if the request is cancelled, and
/// the tokenizer stays charged until it is done.
pub(crate) struct TokenizerLease {
    tokenizer: Arc<Tokenizer>,
    _job: Option<Arc<FinishJobOnDrop>>,
}

impl JobGuard {
    /// A guard that holds nothing yet. It queues behind the guards that were made before it.
    pub fn new(core: &Arc<EngineCore>) -> Self {
        Self::for_team(core, Share::default(), None)
    }

    /// The same, for one of a team's requests.
    pub fn for_team(core: &Arc<EngineCore>, share: Share, wait_times: Option<WaitTimes>) -> Self {
        let (arrival, wait_times) = (core.now(), wait_times.unwrap_or_default());
        Self { core: core.clone(), arrival, share, wait_times, granted: Granted::new(), job: None }
    }

    pub fn share(&self) -> Share {
        self.share
    }

    pub fn wait_times(&self) -> &WaitTimes {
        &self.wait_times
    }

    /// Exchanges what the guard holds for `request`, and waits until all of that is charged and loaded.
    /// A tokenizer that the guard holds and `request` needs too stays leased meanwhile.
    pub async fn acquire(&mut self, mut request: ResourceRequest) -> Result<(), Error> {
        let (residents, spec) = request.specs(self.arrival);
        let spec = JobSpec { sequence: request.sequence.take(), share: self.share, ..spec };
        drop(request);
        let (on_grant, granted) = oneshot::channel();
        self.submit(spec, JobState::new(residents, on_grant))?;
        let timer = GrantTimer { guard: self, began: self.core.now() };
        let granted = granted.await;
        drop(timer);
        self.granted = granted.map_err(|_| stopped())??;

        // The request is about to allocate, perhaps in memory that was evicted for it a moment ago.
        self.core.wait_until_freed(DeviceId::HOST).await
    }

    /// Holds a model's tokenizer and nothing else. If the guard has the tokenizer, this does not queue.
    pub async fn acquire_tokenizer(&mut self, model: &Arc<ModelInfo>) -> Result<(), Error> {
        self.acquire(ResourceRequest { tokenizer: Some(model.clone()), ..ResourceRequest::default() }).await
    }

    /// Gives back all that the guard holds. It keeps its place in the queue.
    pub async fn release(&mut self) -> Result<(), Error> {
        if self.job.is_some() { self.acquire(ResourceRequest::default()).await } else { Ok(()) }
    }

    fn submit(&mut self, spec: JobSpec, job: JobState) -> Result<(), Error> {
        self.granted.clear();
        let id = self.job.as_ref().map(|job| job.id);
        let (id, _previous_stage) = self.core.update(|state, now| {
            spec.residents
                .iter()
                .try_for_each(|resident| self.core.watchdog.check_device(resident.device()))?;
            let id = match id {
                Some(id) => {
                    state.scheduler.resubmit(id, spec, now);
                    id
                }
                None => state.scheduler.submit(spec),
            };
            Ok::<_, Error>((id, state.jobs.insert(id, job)))
        })??;
        self.job.get_or_insert_with(|| Arc::new(FinishJobOnDrop { core: self.core.clone(), id }));
        Ok(())
    }

    pub fn tokenizer(&self) -> &LoadedTokenizer {
        let mut tokenizers = self.granted.values().filter_map(|loaded| match loaded {
            Loaded::Tokenizer(tokenizer) => Some(tokenizer),
            _ => None,
        });
        tokenizers.next().expect("the guard has acquired a tokenizer")
    }

    pub fn lease_tokenizer(&self) -> TokenizerLease {
        TokenizerLease { tokenizer: self.tokenizer().native.clone(), _job: self.job.clone() }
    }

    pub fn image(&self, plugin: &Prepared) -> &Image {
        match &self.granted[&ResidentId(plugin.key())] {
            Loaded::Image(image) => image,
            _ => unreachable!("residents of different kinds have different ids"),
        }
    }

    /// Says whether the sequence's reply cannot be delivered because nobody reads it. While that is so,
    /// the sequence gives up its model and its KV as soon as another job is waiting.
    pub fn set_stalled(&self, is_stalled: bool) -> Result<(), Error> {
        self.core.update(|state, _| {
            if state.live_job(self.id()).is_some() {
                state.scheduler.set_stalled(self.id(), is_stalled);
            }
        })
    }

    /// Says where the events of the guard's sequence go.
    pub(super) fn send_events_to(&self, events: mpsc::Sender<SamplerEvent>) -> Result<(), Error> {
        self.core.update(|state, _| {
            if let Some(job) = state.live_job(self.id()) {
                job.events = Some(events);
            }
        })
    }

    /// Hands a sampler to the core, which runs its sequence until it next has to pause.
    pub(super) fn resume(&self, sampler: Box<Sampler>) -> Result<(), Error> {
        self.core.update(|state, now| {
            if let Some(failure) = &state.job(self.id()).failure {
                return Err(failure.clone());
            }
            state.job(self.id()).grace.end_draw(now);
            state.resume(self.id(), sampler);
            Ok(())
        })?
    }

    /// Runs the guard's sequence, which has this many tokens, through a model that pools, and returns the output.
    pub async fn pool(&self, tokens: usize, second_text_position: Option<usize>) -> Result<Vec<f32>, Error> {
        let (pooler, output) = Pooler::new(second_text_position);
        self.core.update(|state, _| {
            if let Some(job) = state.live_job(self.id()) {
                job.pooler = Some(pooler);
                state.scheduler.append_tokens(self.id(), &[], tokens - 1);
            }
        })?;
        output.await.map_err(|_| self.failure())
    }

    /// Why the core has given up on the guard's sequence.
    pub(super) fn failure(&self) -> Error {
        let failure = self.core.read(|state| state.jobs.get(&self.id())?.failure.clone());
        failure.ok().flatten().unwrap_or_else(stopped)
    }

    fn id(&self) -> JobId {
        self.job.as_ref().expect("the guard has a job once it has asked for anything").id
    }
}

impl TokenizerLease {
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }
}

impl Drop for GrantTimer<'_> {
    fn drop(&mut self) {
        let JobGuard { core, wait_times, .. } = self.guard;
        let admitted_at = core.read(|state| state.scheduler.admitted_at(self.guard.id())).ok().flatten();
        let now = core.now();
        let admitted_at = admitted_at.unwrap_or(now).max(self.began);
        wait_times.add(WaitCause::Queue, admitted_at - self.began);
        wait_times.add(WaitCause::Load, now - admitted_at);
    }
}

impl Drop for FinishJobOnDrop {
    fn drop(&mut self) {
        // The job's state is returned from the closure so that it is dropped outside the lock.
        let _state = self.core.update(|state, now| {
            state.scheduler.finish(self.id, now);
            state.jobs.remove(&self.id)
        });
    }
}
