//! A device's compute thread: plan a step, run it, sample its tokens, and plan the next.
//!
//! It never waits for a request. Filters and text belong to each request's own task, so no plugin
//! code runs here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bulkhead_model::{LogitsBatch, Model, Sampled};
use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{DeviceId, Step, Time};

use super::sampler::{Outbox, RowUse, Sampler};
use super::{Driver, Failure, State};
use crate::Error;

/// One for each chunk of a step. They are boxed because they move at every step.
type Samplers = Vec<Box<Sampler>>;

struct Work {
    step: Step,
    model: Arc<Model>,
    samplers: Samplers,
    /// Whether the thread had to sleep until there was work.
    was_idle: bool,
}

/// What became of a row of logits.
enum Outcome {
    Sampled(RowUse, Sampled),
    Kept,
}

impl Driver {
    pub(super) fn run(self: &Arc<Self>, device: DeviceId, sandbox: &Sandbox) {
        let stopwatch = &self.pulse.devices[&device].step;
        let (mut ended, mut outbox) = (self.now(), Outbox::default());
        while let Some(Work { step, model, mut samplers, was_idle }) =
            self.next_work(device, sandbox, &mut outbox)
        {
            // Waking a whole batch's tasks is slow, so on a GPU it waits until the next pass is queued.
            // That moment is not reported by a pass on the CPU, nor by one that gives no logits.
            if device == DeviceId::HOST || step.chunks.iter().all(|chunk| chunk.logits == 0) {
                outbox.flush();
            }
            let started = self.now();
            let gap = if was_idle { Duration::ZERO } else { started - ended };
            stopwatch.start(started);
            let result = forward(model, &step, &mut samplers, &mut outbox);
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
                    let available_bytes = self.available_bytes(device);
                    _ = self.update(|state, now| {
                        state.note_gpu_full(device, available_bytes, now);
                        state.retry(&step, samplers, available_bytes, now);
                    });
                    continue;
                }
            };
            _ = self.update_locked(&mut self.lock(), |state, now| {
                state.device(device).steps.add(ended - started, gap);
                state.complete(&step, samplers, result, &mut outbox, now);
            });
        }
    }

    /// Sleeps until the device has a step to run. `None` once the engine has stopped.
    fn next_work(self: &Arc<Self>, device: DeviceId, sandbox: &Sandbox, outbox: &mut Outbox) -> Option<Work> {
        let mut state = self.lock();
        let mut was_idle = false;
        loop {
            let plan = |state: &mut State, _| self.loss(device).map_or_else(|| state.plan(device), |_| None);
            let work = self.update_locked(&mut state, plan).ok()?;
            // A pass on a GPU leaves the cores free, so slow plugins need not make way for it.
            if device == DeviceId::HOST {
                sandbox.set_contended(work.is_some());
            }
            if let Some(work) = work {
                return Some(Work { was_idle, ..work });
            }
            was_idle = true;
            outbox.flush();
            let sleep = state.scheduler.deadline().map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            state = self.work.wait_timeout(state, sleep).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// Takes the model by value, so that the step has let go of it before it can be unloaded.
fn forward(
    model: Arc<Model>,
    step: &Step,
    samplers: &mut [Box<Sampler>],
    outbox: &mut Outbox,
) -> Result<(), Failure> {
    let chunks = step.chunks.iter().map(|chunk| bulkhead_model::Chunk {
        tokens: &chunk.tokens,
        position: chunk.position,
        pages: &chunk.block_table,
        logits: chunk.logits,
        state_slot: None,
        encoder_input: &chunk.input,
    });
    let mut outcomes = Vec::with_capacity(samplers.len());
    let mut on_logits = |batch: &mut LogitsBatch<'_>| {
        outbox.flush();
        sample(batch, samplers, &mut outcomes)
    };
    let pass = || model.step(&chunks.collect::<Vec<_>>(), &mut on_logits);
    catch_unwind(AssertUnwindSafe(pass)).map_err(|_| Error::internal("the forward pass panicked"))??;

    // A step that fails may be run again, so nothing is recorded until the whole of it has succeeded.
    for (chunk, outcome) in outcomes {
        match outcome {
            Outcome::Sampled(row_use, sampled) => samplers[chunk].record(row_use, sampled),
            Outcome::Kept => samplers[chunk].record_kept(),
        }
    }
    Ok(())
}

/// Samples a batch of rows at once, and adds each one's outcome with the index of its chunk.
fn sample(
    batch: &mut LogitsBatch<'_>,
    samplers: &mut [Box<Sampler>],
    outcomes: &mut Vec<(usize, Outcome)>,
) -> Result<(), bulkhead_model::Error> {
    // On a GPU the pass has only been queued, and the filters have until it ends.
    if !batch.rows().iter().all(|row| samplers[row.chunk].receive_directive()) {
        batch.wait()?;
        batch.rows().iter().for_each(|row| _ = samplers[row.chunk].receive_directive());
    }
    let rows: Vec<_> =
        batch.rows().iter().map(|row| (row.chunk, samplers[row.chunk].row_use(row.position))).collect();
    for (row, &(chunk, _)) in rows.iter().enumerate().filter(|(_, (_, row_use))| *row_use == RowUse::Keep) {
        batch.keep(row, &mut samplers[chunk].logits)?;
        outcomes.push((chunk, Outcome::Kept));
    }
    let requests = rows.iter().enumerate();
    let requests: Vec<_> = requests
        .filter_map(|(row, &(chunk, row_use))| Some((row, samplers[chunk].request(row_use)?)))
        .collect();
    if !requests.is_empty() {
        for ((row, _), sampled) in requests.iter().zip(batch.sample(&requests)?) {
            let (chunk, row_use) = rows[*row];
            outcomes.push((chunk, Outcome::Sampled(row_use, sampled)));
        }
    }
    Ok(())
}

impl State {
    fn plan(&mut self, device: DeviceId) -> Option<Work> {
        let step = self.scheduler.plan(device)?;
        let take = |job| self.seat(job).sampler.take().expect("a sequence is fed together with its sampler");
        let samplers = step.chunks.iter().map(|chunk| chunk.job).map(take).collect();
        Some(Work { model: self.model(step.model).clone(), step, samplers, was_idle: false })
    }

    fn retry(&mut self, step: &Step, samplers: Samplers, available_bytes: u64, now: Time) {
        for (chunk, sampler) in step.chunks.iter().zip(samplers) {
            if let Some(seat) = self.seats.get_mut(&chunk.job).filter(|seat| seat.failure.is_none()) {
                seat.sampler = Some(sampler);
            }
        }
        self.scheduler.retry_step(step, available_bytes, now);
    }

    fn complete(
        &mut self,
        step: &Step,
        samplers: Samplers,
        result: Result<Duration, Error>,
        outbox: &mut Outbox,
        now: Time,
    ) {
        self.scheduler.complete(step, result.as_ref().ok().copied(), now);
        if let Err(error) = &result {
            tracing::error!("a step of {} sequences failed: {error}", samplers.len());
        }
        let is_alone = matches!(&step.chunks[..], [only] if self.scheduler.is_alone_on_its_device(only.job));
        for (chunk, mut sampler) in step.chunks.iter().zip(samplers) {
            // Its request may have been cancelled during the step, or its GPU lost.
            let Some(seat) = self.seats.get_mut(&chunk.job).filter(|seat| seat.failure.is_none()) else {
                continue;
            };
            sampler.cached_tokens = chunk.cached_tokens;
            match &result {
                Err(error) => seat.fail(error.clone()),
                Ok(_) if chunk.next.is_some() => seat.sampler = Some(sampler),
                Ok(_) => {
                    let events = seat.events.as_ref().expect("a sequence that has not failed has a task");
                    if let Some(sampler) = sampler.report(is_alone, events, outbox) {
                        self.feed(chunk.job, sampler);
                    }
                }
            }
        }
    }
}
