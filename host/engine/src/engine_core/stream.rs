//! The connection from a request's task to the compute thread.
//!
//! Masks go out on `filter_outputs`, and tokens come back on `events`. A sequence that pauses also sends
//! its `Sampler` back, and does not run until `resume` returns the sampler to the core.

use std::collections::VecDeque;

use bulkhead_model::Token;
use bulkhead_sandbox::Constraint;
use tokio::sync::mpsc;

use super::guard::JobGuard;
use super::handoff::SamplerEvent;
use super::plugin_draw::SamplerPlugin;
use super::sampler::{FilterOutput, NextToken, Sampler, SamplerOutput, SamplerSpec};
use crate::error::Error;

/// How many steps a sequence may get ahead of its task before it pauses.
const MAX_UNREAD_EVENTS: usize = 32;

/// Yields a sequence's tokens. Nothing runs until the first is asked for.
pub(crate) struct TokenStream {
    /// `None` while the core has the sampler.
    paused: Option<Box<Sampler>>,
    /// The rest of the last event's outputs.
    unread: VecDeque<SamplerOutput>,
    has_filters: bool,
    pub plugin: Option<SamplerPlugin>,
    filter_outputs: mpsc::Sender<FilterOutput>,
    events: mpsc::Receiver<SamplerEvent>,
}

impl TokenStream {
    pub fn new(
        guard: &JobGuard,
        prompt: Vec<Token>,
        spec: SamplerSpec,
        plugin: Option<SamplerPlugin>,
    ) -> Result<Self, Error> {
        let has_filters = spec.has_filters;
        let (sampler, filter_outputs) = Sampler::new(prompt, spec);
        let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
        guard.send_events_to(sender)?;
        Ok(Self {
            paused: Some(sampler),
            unread: VecDeque::new(),
            has_filters,
            plugin,
            filter_outputs,
            events,
        })
    }

    /// The next token, sampled under `constraint` after the `forced` tokens. A sequence without
    /// filters has neither, and its token may have been sampled already.
    pub async fn next_token(
        &mut self,
        guard: &JobGuard,
        forced: &[Token],
        constraint: Constraint,
    ) -> Result<SamplerOutput, Error> {
        if self.has_filters {
            self.send_filter_output(forced, NextToken::Sample(constraint));
        }
        self.next_output(guard).await
    }

    /// Ends the sequence after the `forced` tokens, and returns the log-probabilities that are missing.
    pub async fn remaining_logprobs(
        &mut self,
        guard: &JobGuard,
        forced: &[Token],
    ) -> Result<SamplerOutput, Error> {
        self.send_filter_output(forced, NextToken::Finished);
        self.next_output(guard).await
    }

    /// Lets a paused sequence run its next pass, even if the filters have not answered yet. One whose draft
    /// is still being verified has no need of a pass, and one with unread tokens may have ended.
    pub fn resume(&mut self, guard: &JobGuard) -> Result<(), Error> {
        let ready = self.paused.take_if(|sampler| !sampler.has_saved_logits() && self.unread.is_empty());
        ready.map_or(Ok(()), |sampler| guard.resume(sampler))
    }

    fn send_filter_output(&self, forced: &[Token], next: NextToken) {
        // This fails only if the sequence has failed, which `next_output` then reports.
        _ = self.filter_outputs.try_send(FilterOutput { forced: forced.to_vec(), next });
    }

    async fn next_output(&mut self, guard: &JobGuard) -> Result<SamplerOutput, Error> {
        loop {
            if let Some(sampler) = self.paused.as_mut().filter(|_| self.unread.is_empty()) {
                sampler.poll_filters();
                sampler.use_saved_logits()?;
                if let Some(plugin) = &mut self.plugin {
                    plugin.draw(sampler).await?;
                }
                self.unread = sampler.take_outputs();
            }
            if let Some(output) = self.unread.pop_front() {
                return Ok(output);
            }
            self.resume(guard)?;
            // The core closes the channel of a sequence that fails.
            let event = self.events.recv().await.ok_or_else(|| guard.failure())?;
            (self.unread, self.paused) = (event.outputs, event.paused);
        }
    }
}
