//! A sequence's tokens: those that the model has seen, and those that the caller has.
//!
//! Tokens that filters force are appended without the model, which catches up on them in one pass
//! when it is next needed. If log-probabilities are wanted, those tokens wait for that pass.

use std::collections::VecDeque;
use std::sync::Arc;

use bulkhead_models::{Logits, Sampling, Score, Vocabulary};
use bulkhead_sandbox::Constraint;

use super::plan::Plan;
use super::text::Text;
use super::{FinishReason, Token, Update};
use crate::driver::{Claim, Prediction};
use crate::{Error, Request};

pub(super) struct Transcript {
    /// Shared with the filters while they and the model work at once.
    tokens: Arc<Vec<u32>>,
    prompt_tokens: usize,
    max_tokens: usize,
    /// Then the model has its start token between the prompt and the output.
    has_encoder: bool,
    /// Whether a space at the start of the next token would only mark the text's first word.
    strips_space: bool,
    end_tokens: Vec<u32>,
    /// Tokens that the scheduler has been given.
    fed: usize,
    /// The logits are those for the token at this position, if there are any.
    logits_for: Option<usize>,
    prediction: Prediction,
    scores_output: bool,
    text: Text,
    /// The last of `tokens`, which wait for their scores.
    unscored: VecDeque<Token>,
    unsent: Update,
}

impl Transcript {
    pub fn new(request: &Request, plan: Plan, vocabulary: &Vocabulary, strips_space: bool) -> Self {
        let mut transcript = Self {
            prompt_tokens: plan.prompt.len(),
            max_tokens: plan.prompt.len() + plan.max_new_tokens,
            has_encoder: plan.has_encoder,
            strips_space,
            end_tokens: plan.model.manifest.end_tokens.clone(),
            fed: plan.prompt.len(),
            tokens: Arc::new(plan.prompt),
            logits_for: None,
            prediction: Prediction {
                logits: Logits::new(plan.vocabulary_len),
                top: request.logprobs.unwrap_or(0),
                ..Prediction::default()
            },
            scores_output: request.logprobs.is_some() || request.prompt_logprobs,
            text: Text::new(plan.stop, request.include_stop),
            unscored: VecDeque::new(),
            unsent: Update::default(),
        };
        if request.prompt_logprobs {
            let mut text = Text::default();
            let spell =
                |&id: &u32| Token { text: text.push(vocabulary.spell(id), true).0, ..token(id, vocabulary) };
            transcript.unscored = transcript.tokens.iter().map(spell).collect();
            transcript.unsent.prompt.extend(transcript.unscored.pop_front());
        }
        transcript
    }

    pub fn tokens(&self) -> Arc<Vec<u32>> {
        self.tokens.clone()
    }

    /// Of the prompt, of the prompt from the cache, and of the output.
    pub fn counts(&self) -> (usize, usize, usize) {
        (self.prompt_tokens, self.prediction.cached_tokens, self.tokens.len() - self.prompt_tokens)
    }

    pub fn is_full(&self) -> bool {
        self.tokens.len() == self.max_tokens
    }

    pub fn has_logit(&self, token: u32) -> bool {
        (token as usize) < self.prediction.logits.len()
    }

    pub fn owes_scores(&self) -> bool {
        !self.unscored.is_empty()
    }

    /// Runs the model up to the last token, unless it is there already.
    pub async fn catch_up(&mut self, claim: &Claim) -> Result<(), Error> {
        let length = self.tokens.len();
        if self.logits_for == Some(length) {
            return Ok(());
        }
        let first_unscored = length - self.unscored.len();
        let from = first_unscored - 1 + usize::from(self.has_encoder);
        self.prediction =
            claim.forward(&self.tokens[self.fed..], from, std::mem::take(&mut self.prediction)).await?;
        (self.fed, self.logits_for) = (length, Some(length));
        let scored = self.unscored.drain(..).zip(self.prediction.scores.drain(..));
        for (position, (token, score)) in (first_unscored..).zip(scored) {
            let list =
                if position < self.prompt_tokens { &mut self.unsent.prompt } else { &mut self.unsent.tokens };
            list.push(with_score(token, score, claim.lexicon().vocabulary()));
        }
        Ok(())
    }

    /// The model must have caught up.
    pub fn sample(&self, sampling: &Sampling, constraint: &Constraint) -> Result<Option<u32>, Error> {
        // As in `transformers`, what an encoder read does not count as said.
        let unsaid = if self.has_encoder { self.prompt_tokens } else { 0 };
        Ok(self.prediction.logits.sample(
            sampling,
            constraint.mask(),
            constraint.bias(),
            &self.tokens[unsaid..],
            self.prompt_tokens - unsaid,
        )?)
    }

    /// Says why the sequence ends, if this token ends it.
    pub fn append(&mut self, id: u32, vocabulary: &Vocabulary) -> Result<Option<FinishReason>, Error> {
        let has_logits = self.logits_for == Some(self.tokens.len());
        Arc::make_mut(&mut self.tokens).push(id);
        let mut token = token(id, vocabulary);
        let is_end = self.end_tokens.contains(&id);
        token.special |= is_end;
        let is_first = !token.special && std::mem::take(&mut self.strips_space);
        let bytes = token.bytes.strip_prefix(b" ").filter(|_| is_first).unwrap_or(&token.bytes);
        let stopped;
        (token.text, stopped) = self.text.push(bytes, !token.special);
        let reasons = [
            (is_end, FinishReason::EndToken),
            (stopped, FinishReason::StopString),
            (self.is_full(), FinishReason::Length),
        ];
        let reason = reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
        if reason.is_some() {
            token.text += &self.text.flush();
        }

        if !self.scores_output {
            self.unsent.tokens.push(token);
        } else if has_logits {
            let score = self.prediction.logits.score(id, self.prediction.top)?;
            self.unsent.tokens.push(with_score(token, score, vocabulary));
        } else {
            self.unscored.push_back(token);
        }
        Ok(reason)
    }

    /// Ends the reply at its last token, if `forced` is an end token and the reply is not empty.
    ///
    /// The model did not choose that token, so it is neither counted nor scored, which saves a pass.
    pub fn end_before(&mut self, forced: u32) -> bool {
        let has_output = self.tokens.len() > self.prompt_tokens;
        let last = self.unscored.back_mut().or(self.unsent.tokens.last_mut());
        let last = last.filter(|_| has_output && self.end_tokens.contains(&forced));
        last.map(|last| last.text += &self.text.flush()).is_some()
    }

    /// What the caller has not had yet. The prompt goes whole, with the first token or at the end.
    pub fn take_update(&mut self) -> Option<Update> {
        (!self.unsent.tokens.is_empty() || self.is_full()).then(|| std::mem::take(&mut self.unsent))
    }
}

fn token(id: u32, vocabulary: &Vocabulary) -> Token {
    let (bytes, special) = (vocabulary.spell(id).to_vec(), vocabulary.is_special(id));
    Token { id, text: String::new(), bytes, special, logprob: None, alternatives: Vec::new() }
}

fn with_score(scored: Token, score: Score, vocabulary: &Vocabulary) -> Token {
    let alternative = |(id, logprob)| {
        let text = String::from_utf8_lossy(vocabulary.spell(id)).into_owned();
        Token { text, logprob: Some(logprob), ..token(id, vocabulary) }
    };
    Token {
        logprob: Some(score.logprob),
        alternatives: score.top.into_iter().map(alternative).collect(),
        ..scored
    }
}
