//! The compute thread: plan a step, run it, hand out the logits.
//!
//! Sampling, filters and text belong to each request's own task, so nothing that a caller or a
//! plugin does runs here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bulkhead_models::{Logits, Model, Row, Score};
use bulkhead_sandbox::Sandbox;
use bulkhead_scheduler::{Step, Time};
use tokio::sync::oneshot;

use super::{Driver, Failure, State};
use crate::Error;

/// What a sequence gets from the model. It goes back and forth, so that a step allocates nothing.
#[derive(Default)]
pub(crate) struct Prediction {
    /// For the last position, cut to their length: an output layer may be wider than the vocabulary.
    pub logits: Logits,
    /// For the tokens after the earlier positions.
    pub scores: Vec<Score>,
    /// How many alternatives each score lists.
    pub top: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
}

/// A sequence's request for logits, which may take several steps.
pub(super) struct Pass {
    pub prediction: Prediction,
    pub reply: oneshot::Sender<Result<Prediction, Error>>,
}

struct Work {
    step: Step,
    model: Arc<Model>,
    /// One for each chunk.
    passes: Vec<Pass>,
}

impl Driver {
    pub(super) fn run(self: &Arc<Self>, sandbox: &Sandbox) {
        let mut patience = Duration::ZERO;
        while let Some(Work { step, model, mut passes }) = self.next_work(patience, sandbox) {
            let started = self.now();
            self.pulse.step.start(started);
            let result = forward(model, &step, &mut passes);
            self.pulse.step.stop();
            let elapsed = self.now() - started;
            patience = (elapsed / 4).clamp(Duration::from_millis(2), Duration::from_millis(20));
            let result = match result {
                Ok(()) => Ok(elapsed),
                Err(Failure::Other(error)) => {
                    self.stop_if_gpu_is_lost();
                    Err(error)
                }
                Err(Failure::GpuFull) => {
                    let available_bytes = self.gpu_available_bytes();
                    _ = self.update(|state, now| state.retry(&step, passes, available_bytes, now));
                    continue;
                }
            };
            _ = self.update_locked(&mut self.lock(), |state, now| state.complete(&step, passes, result, now));
        }
    }

    /// Gives the last step's sequences `patience` to come back, which keeps a batch together. One
    /// that is later sits the next step out.
    fn next_work(self: &Arc<Self>, patience: Duration, sandbox: &Sandbox) -> Option<Work> {
        let waited = self.work.wait_timeout_while(self.lock(), patience, |state| !state.expected.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.expected.clear();
        loop {
            let work = self.update_locked(&mut state, |state, _| state.plan()).ok()?;
            sandbox.set_contended(work.is_some());
            if work.is_some() {
                return work;
            }
            let sleep = state.scheduler.deadline().map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            state = self.work.wait_timeout(state, sleep).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// Takes the model by value, so that the step has let go of it before it can be unloaded.
fn forward(model: Arc<Model>, step: &Step, passes: &mut [Pass]) -> Result<(), Failure> {
    let chunks = step.chunks.iter().map(|chunk| bulkhead_models::Chunk {
        tokens: &chunk.tokens,
        position: chunk.position,
        pages: &chunk.block_table,
        logits: chunk.logits,
        input: &chunk.input,
    });
    let scored: Vec<_> = passes.iter().map(|pass| pass.prediction.scores.len()).collect();
    let mut on_row = |index: usize, position: usize, row: Row<'_>| {
        let (chunk, Prediction { logits, scores, top, .. }) =
            (&step.chunks[index], &mut passes[index].prediction);
        match chunk.tokens.get(position + 1 - chunk.position).copied().or(chunk.next) {
            Some(next) => row.score(logits.len(), next, *top).map(|score| scores.push(score)),
            None => row.keep(logits),
        }
    };
    let result = catch_unwind(AssertUnwindSafe(|| model.step(&chunks.collect::<Vec<_>>(), &mut on_row)));
    let result = result.map_err(|_| Error::internal("the forward pass panicked"))?;
    // The step may be run again.
    if result.is_err() {
        passes.iter_mut().zip(scored).for_each(|(pass, count)| pass.prediction.scores.truncate(count));
    }
    Ok(result?)
}

impl State {
    fn plan(&mut self) -> Option<Work> {
        let step = self.scheduler.plan()?;
        let passes =
            step.chunks.iter().map(|chunk| self.seat(chunk.job).pass.take().expect("it was fed")).collect();
        Some(Work { model: self.model(step.model).clone(), step, passes })
    }

    fn retry(&mut self, step: &Step, passes: Vec<Pass>, available_bytes: u64, now: Time) {
        for (chunk, pass) in step.chunks.iter().zip(passes) {
            self.seats.entry(chunk.job).and_modify(|seat| seat.pass = Some(pass));
        }
        self.note_gpu_full(available_bytes, now);
        self.scheduler.retry_step(step, available_bytes, now);
    }

    fn complete(&mut self, step: &Step, passes: Vec<Pass>, result: Result<Duration, Error>, now: Time) {
        self.scheduler.complete(step, result.as_ref().ok().copied(), now);
        if let Err(error) = &result {
            tracing::error!("a step of {} sequences failed: {error}", passes.len());
        }
        for (chunk, mut pass) in step.chunks.iter().zip(passes) {
            // Its request was cancelled during the step.
            let Some(seat) = self.seats.get_mut(&chunk.job) else { continue };
            match &result {
                Err(error) => _ = pass.reply.send(Err(error.clone())),
                Ok(_) if chunk.next.is_some() => seat.pass = Some(pass),
                Ok(_) => {
                    pass.prediction.cached_tokens = chunk.cached_tokens;
                    _ = pass.reply.send(Ok(pass.prediction));
                    self.expected.insert(chunk.job);
                }
            }
        }
    }
}
