//! A device's compute thread: schedule a step, run it, sample its tokens, and schedule the next.
//!
//! Plugins and text belong to each request's own task, so no plugin code runs here. The thread never depends
//! on a request: the most that it does for one is to put a step off briefly, as `grace.rs` explains.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{DeviceId, Step, Time};

use super::EngineCore;
use super::handoff::Outbox;
use super::load::Failure;
use super::pass::{Readers, Samplers, StepWeights};
use super::pooling::Pooler;
use super::state::State;
use crate::error::Error;

/// A step, with all that running it outside the lock needs.
struct ScheduledStep {
    step: Step,
    weights: StepWeights,
    readers: Readers,
    /// Whether the thread had to sleep until there was work.
    was_idle: bool,
}

impl EngineCore {
    /// The body of a compute thread. It returns when the engine stops.
    pub(super) fn run_steps(self: &Arc<Self>, device: DeviceId, sandbox: &Sandbox) {
        let stopwatch = &self.watchdog.devices[&device].step;
        let (mut ended, mut outbox) = (self.now(), Outbox::default());
        while let Some(ScheduledStep { step, weights, mut readers, was_idle }) =
            self.next_step(device, sandbox, &mut outbox)
        {
            // Waking a whole batch's tasks takes a while, so on a GPU it is put off until this pass has
            // been queued, and overlaps the GPU's work. The callback for the logits marks that moment.
            if device == DeviceId::HOST || step.chunks.iter().all(|chunk| chunk.logits == 0) {
                outbox.flush();
            }

            stopwatch.start(self.now());
            self.reclaimers[&device].reclaim();
            let started = self.now();
            let gap = if was_idle { Duration::ZERO } else { started - ended };
            let result = readers.run_pass(weights, &step, &mut outbox);
            outbox.flush();
            stopwatch.stop();
            ended = self.now();

            let result = match result {
                Ok(()) => Ok(ended - started),
                Err(Failure::Other(error)) => {
                    self.check_gpu(device);
                    Err(error)
                }
                Err(Failure::GpuFull) => {
                    let available_bytes = self.measure_gpu_budget(device);
                    _ = self.update(|state, now| {
                        state.note_gpu_full(device, available_bytes, now);
                        state.retry_step(&step, readers, available_bytes, now);
                    });
                    continue;
                }
            };
            _ = self.update_locked(&mut self.state.lock(), |state, now| {
                state.device(device).steps.add(ended - started, gap);
                state.complete_step(&step, readers, result, &mut outbox, now);
            });
            self.give_grace(&step, &mut outbox);
        }
    }

    /// Sleeps until the tasks of `step` have drawn their tokens, or have used up their grace.
    fn give_grace(&self, step: &Step, outbox: &mut Outbox) {
        let mut state = self.state.lock();
        while let Some(left) =
            state.grace_deadline(step).and_then(|deadline| deadline.checked_sub(self.now()))
        {
            outbox.flush();
            self.has_work.wait_for(&mut state, left);
        }
    }

    /// Sleeps until the device has a step to run. `None` once the engine has stopped.
    fn next_step(
        self: &Arc<Self>,
        device: DeviceId,
        sandbox: &Sandbox,
        outbox: &mut Outbox,
    ) -> Option<ScheduledStep> {
        let mut state = self.state.lock();
        let mut was_idle = false;
        loop {
            let schedule = |state: &mut State, now| {
                let step = self.watchdog.check_device(device).ok().and_then(|()| state.schedule_step(device));
                (step, state.scheduler.deadline().is_some_and(|at| at <= now))
            };
            let (scheduled, has_run_admission) = self.update_locked(&mut state, schedule).ok()?;
            // Admission runs after the step was scheduled, and may have let a suspended sequence back in.
            if scheduled.is_none() && has_run_admission {
                continue;
            }
            // A pass on a GPU leaves the cores free, so slow plugins need not make way for it.
            if device == DeviceId::HOST {
                sandbox.set_contended(scheduled.is_some());
            }
            if let Some(scheduled) = scheduled {
                return Some(ScheduledStep { was_idle, ..scheduled });
            }
            was_idle = true;
            outbox.flush();
            let sleep = state.scheduler.deadline().map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            self.has_work.wait_for(&mut state, sleep);
        }
    }
}

impl State {
    fn schedule_step(&mut self, device: DeviceId) -> Option<ScheduledStep> {
        let step = self.scheduler.schedule(device)?;
        let jobs = step.chunks.iter().map(|chunk| chunk.job);
        let adapters = jobs.clone().map(|job| self.adapter(job)).collect();
        let weights = StepWeights { model: self.model(step.model).clone(), adapters };
        let readers = if jobs.clone().any(|job| self.jobs[&job].pooler.is_some()) {
            let take = |job| {
                self.job(job).pooler.take().expect("all the sequences of a model that pools have a pooler")
            };
            Readers::Poolers(jobs.map(take).collect())
        } else {
            let take =
                |job| self.job(job).sampler.take().expect("a sequence is resumed together with its sampler");
            Readers::Samplers(jobs.map(take).collect())
        };
        Some(ScheduledStep { step, weights, readers, was_idle: false })
    }

    fn grace_deadline(&self, step: &Step) -> Option<Time> {
        step.chunks.iter().filter_map(|chunk| self.jobs.get(&chunk.job)?.grace.deadline()).max()
    }

    fn retry_step(&mut self, step: &Step, readers: Readers, available_bytes: u64, now: Time) {
        let jobs = step.chunks.iter().map(|chunk| chunk.job);
        match readers {
            Readers::Samplers(samplers) => jobs.zip(samplers).for_each(|(id, sampler)| {
                if let Some(job) = self.live_job(id) {
                    job.sampler = Some(sampler);
                }
            }),
            Readers::Poolers(poolers) => jobs.zip(poolers).for_each(|(id, pooler)| {
                if let Some(job) = self.live_job(id) {
                    job.pooler = Some(pooler);
                }
            }),
        }
        self.scheduler.retry_step(step, available_bytes, now);
    }

    fn complete_step(
        &mut self,
        step: &Step,
        readers: Readers,
        result: Result<Duration, Error>,
        outbox: &mut Outbox,
        now: Time,
    ) {
        self.scheduler.complete(step, result.as_ref().ok().copied(), now);
        match (result, readers) {
            (Ok(elapsed), Readers::Samplers(samplers)) => {
                self.pass_tokens_on(step, samplers, elapsed, outbox, now)
            }
            (Ok(_), Readers::Poolers(poolers)) => self.pass_vectors_on(step, poolers),
            (Err(error), _readers) => {
                tracing::error!("a step of {} sequences failed: {error}", step.chunks.len());
                for chunk in &step.chunks {
                    self.live_job(chunk.job).into_iter().for_each(|job| job.fail(error.clone()));
                }
            }
        }
    }

    /// Also readies the sequences that go straight on to the next step.
    fn pass_tokens_on(
        &mut self,
        step: &Step,
        samplers: Samplers,
        elapsed: Duration,
        outbox: &mut Outbox,
        now: Time,
    ) {
        let is_alone = matches!(&step.chunks[..], [only] if self.scheduler.is_alone_on_its_device(only.job));
        for (chunk, sampler) in step.chunks.iter().zip(samplers) {
            let Some(job) = self.live_job(chunk.job) else { continue };
            if !chunk.is_last {
                job.sampler = Some(sampler);
                continue;
            }
            if sampler.awaits_task() {
                job.grace.begin_draw(elapsed, now);
            }
            if sampler.has_ended() {
                self.scheduler.accept_draft(chunk.job, sampler.tokens_since_draft());
            }
            let events =
                self.job(chunk.job).events.as_ref().expect("a sequence that has not failed has a task");
            if let Some(sampler) = sampler.continue_or_pause(is_alone, events, outbox) {
                self.resume(chunk.job, sampler);
            }
        }
    }

    fn pass_vectors_on(&mut self, step: &Step, poolers: Vec<Pooler>) {
        for (chunk, pooler) in step.chunks.iter().zip(poolers) {
            match self.live_job(chunk.job) {
                Some(_) if chunk.is_last => pooler.finish(),
                Some(job) => job.pooler = Some(pooler),
                None => {}
            }
        }
    }
}
