//! Passes tokens, and the samplers of sequences that pause, from a compute thread to the requests' tasks.

use std::collections::VecDeque;

use tokio::sync::mpsc;

use super::sampler::{Sampler, SamplerOutput};

/// From the core to the request's task.
pub(super) struct SamplerEvent {
    /// What one step has sampled.
    pub outputs: VecDeque<SamplerOutput>,
    /// The sequence does not run until the task hands this back.
    pub paused: Option<Box<Sampler>>,
}

/// Holds the outputs of sequences that go straight on, until it is a good moment to wake their tasks.
///
/// It must be flushed before the next step is completed, so that each sequence's events stay in order.
#[derive(Default)]
pub(super) struct Outbox(Vec<(mpsc::Sender<SamplerEvent>, VecDeque<SamplerOutput>)>);

impl Outbox {
    pub fn flush(&mut self) {
        for (events, outputs) in self.0.drain(..) {
            _ = events.try_send(SamplerEvent { outputs, paused: None });
        }
    }
}

impl Sampler {
    /// Queues the step's outputs for the task. Returns the sampler if the sequence should run in the next
    /// step. Otherwise it sends the sampler to the task, and returns `None`.
    ///
    /// A sequence with filters pauses when it `is_alone` on its device. Its filters may force a run of
    /// tokens, and then one pass can serve for the sampled token and the whole run. Beside other
    /// sequences, pausing would mean missing a step, which costs more than it can save.
    pub fn continue_or_pause(
        mut self: Box<Self>,
        is_alone: bool,
        events: &mpsc::Sender<SamplerEvent>,
        outbox: &mut Outbox,
    ) -> Option<Box<Self>> {
        let (has_ended, outputs) = (self.has_ended(), self.take_outputs());
        let could_go_on = match outputs.back() {
            Some(SamplerOutput { token: Some(_), .. }) => {
                // The last free place in the channel is kept for the event that pauses the sequence.
                let task_is_behind = events.capacity() == 1;
                let waits_for_filters = is_alone && self.has_filters();
                !(has_ended || task_is_behind || waits_for_filters)
            }
            Some(_) => false,
            // The model must read tokens that filters have forced, unless there are saved logits to draw from.
            None => true,
        };
        if !could_go_on || self.has_saved_logits() {
            // Sending fails only if the task has gone, and then its guard is about to be dropped.
            _ = events.try_send(SamplerEvent { outputs, paused: Some(self) });
            return None;
        }
        if !outputs.is_empty() {
            outbox.0.push((events.clone(), outputs));
        }
        Some(self)
    }
}
