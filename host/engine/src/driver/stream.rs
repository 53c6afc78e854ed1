//! The task's end of a running sequence.

use bulkhead_model::Token;
use bulkhead_sandbox::Constraint;
use tokio::sync::mpsc;

use super::Claim;
use super::sampler::{Directive, Event, Next, Output, Sampler, SamplerSpec};
use crate::Error;

/// How many tokens a sequence may get ahead of its task before it pauses.
const MAX_UNREAD_EVENTS: usize = 32;

/// Yields a sequence's tokens. Nothing runs until the first is asked for.
pub(crate) struct TokenStream {
    /// `None` while the driver has it.
    paused: Option<Box<Sampler>>,
    has_filters: bool,
    directives: mpsc::Sender<Directive>,
    events: mpsc::Receiver<Event>,
}

impl TokenStream {
    pub fn new(claim: &Claim, prompt: Vec<Token>, spec: SamplerSpec) -> Result<Self, Error> {
        let has_filters = spec.has_filters;
        let (sampler, directives) = Sampler::new(prompt, spec);
        let (sender, events) = mpsc::channel(MAX_UNREAD_EVENTS);
        claim.report_to(sender)?;
        Ok(Self { paused: Some(sampler), has_filters, directives, events })
    }

    /// The next token, drawn under `constraint` after the `forced` tokens. A sequence without
    /// filters has neither, and its token may have been drawn already.
    pub async fn draw(
        &mut self,
        claim: &Claim,
        forced: &[Token],
        constraint: Constraint,
    ) -> Result<Output, Error> {
        if self.has_filters {
            self.direct(forced, Next::Draw(constraint));
        }
        self.next_output(claim).await
    }

    /// Ends the sequence after the `forced` tokens, and returns the scores that are still owed.
    pub async fn finish_scoring(&mut self, claim: &Claim, forced: &[Token]) -> Result<Output, Error> {
        self.direct(forced, Next::End);
        self.next_output(claim).await
    }

    /// Starts the pass over the last drawn token, unless it has started, without waiting for the mask.
    pub fn run_ahead(&mut self, claim: &Claim) -> Result<(), Error> {
        self.paused.take().map_or(Ok(()), |sampler| claim.resume(sampler))
    }

    fn direct(&self, forced: &[Token], then: Next) {
        // This fails only if the sequence has failed, which `next_output` then reports.
        _ = self.directives.try_send(Directive { forced: forced.to_vec(), then });
    }

    async fn next_output(&mut self, claim: &Claim) -> Result<Output, Error> {
        loop {
            if let Some(sampler) = &mut self.paused {
                sampler.receive_directive();
                sampler.use_kept_logits()?;
                if let Some(output) = sampler.take_output() {
                    return Ok(output);
                }
            }
            self.run_ahead(claim)?;
            // The driver closes the channel of a sequence that fails.
            let Event { output, paused } = self.events.recv().await.ok_or_else(|| claim.failure())?;
            self.paused = paused;
            if let Some(output) = output {
                return Ok(output);
            }
        }
    }
}
