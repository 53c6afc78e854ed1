//! Draws a token with a sampler plugin. This runs in the request's task, on what the step has kept of its logits.

use bulkhead_model::{Candidates, LogitSummary, Sampled, Shortlist, TokenSource};
use bulkhead_sandbox::{Candidate, Summary, Usage};

use super::sampler::{RowUse, Sampler};
use crate::error::Error;

/// A sequence's instance of a sampler plugin.
pub(crate) struct SamplerPlugin {
    instance: bulkhead_sandbox::Sampler,
    /// How many tokens of the sequence the plugin has been told of.
    seen_tokens: usize,
}

impl SamplerPlugin {
    /// What a draw may allocate on the host for each token of the vocabulary, since a plugin may ask to see
    /// them all. The most is in use while the candidates are on their way into the plugin and out again.
    pub const BYTES_PER_LOGIT: usize = 32;

    pub fn new(instance: bulkhead_sandbox::Sampler, prompt_tokens: usize) -> Self {
        Self { instance, seen_tokens: prompt_tokens }
    }

    /// How many of the likeliest tokens it wants to see.
    pub fn candidates(&self) -> usize {
        self.instance.candidates()
    }

    pub fn usage(&self) -> Usage {
        self.instance.usage()
    }

    /// Draws the token that `sampler` waits for, if it waits for one.
    pub(super) async fn draw(&mut self, sampler: &mut Sampler) -> Result<(), Error> {
        let shortlist = sampler.take_shortlist();
        let Some(request) = sampler.plugin_request() else { return Ok(()) };
        let TokenSource::Sample { sampling, tokens, .. } = request.source else { return Ok(()) };
        let Shortlist { candidates, has_overflowed } = match shortlist {
            Some(shortlist) => shortlist,
            None => request.shortlist(&sampler.saved_logits().read()?, self.candidates()),
        };

        let mut token = None;
        if let Some((candidates, summary)) = candidates.map(step_arguments) {
            let appended =
                &sampler.tokens()[std::mem::replace(&mut self.seen_tokens, sampler.tokens().len())..];
            let kept = self.instance.step(appended, candidates, summary).await?;
            token =
                sampling.draw(kept.into_iter().map(|kept| (kept.token, kept.logit)).collect(), tokens.len());
        }
        // The device works out the log-probabilities, so that they are the same with and without a plugin.
        let logprobs = match token.filter(|_| request.top_logprobs.is_some()) {
            Some(token) => {
                sampler.saved_logits().sample(TokenSource::Known(token), request.top_logprobs)?.logprobs
            }
            None => None,
        };
        sampler.record(sampler.tokens().len(), RowUse::Sample, Sampled { token, logprobs, has_overflowed });
        sampler.finish_saved_row();
        Ok(())
    }
}

/// Puts candidates into the form that a plugin's `step` takes.
pub(crate) fn step_arguments(Candidates { tokens, summary }: Candidates) -> (Vec<Candidate>, Summary) {
    let LogitSummary { max, mean, deviation, log_sum_exp, entropy, tempered_sum } = summary;
    let candidates = tokens.into_iter().map(|(token, logit)| Candidate { token, logit }).collect();
    (candidates, Summary { max, mean, deviation, log_sum_exp, entropy, tempered_sum })
}
