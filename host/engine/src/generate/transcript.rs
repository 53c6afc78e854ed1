//! A sequence's tokens: those that the model has seen, and those that the caller has.
//!
//! Tokens that filters force are appended without the model, which catches up on them in one pass
//! when it is next needed. If log-probabilities are wanted, those tokens wait for that pass.

use std::collections::VecDeque;

use bulkhead_models::{Score, Vocabulary};

use super::plan::Plan;
use super::text::Text;
use super::{FinishReason, Token, Update};
use crate::Request;
use crate::driver::Output;

pub(super) struct Transcript {
    tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    cached_tokens: usize,
    vocabulary_len: usize,
    /// Whether a space at the start of the next token would only mark the text's first word.
    strips_space: bool,
    end_tokens: Vec<u32>,
    /// How many of `tokens` the sampler knows of. The rest were forced since its last output.
    known_to_sampler: usize,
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
            cached_tokens: 0,
            vocabulary_len: plan.vocabulary_len,
            strips_space,
            end_tokens: plan.model.manifest.end_tokens.clone(),
            known_to_sampler: plan.prompt.len(),
            tokens: plan.prompt,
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

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The tokens that filters have forced since the sampler's last output.
    pub fn forced(&self) -> &[u32] {
        &self.tokens[self.known_to_sampler..]
    }

    /// Of the prompt, of the prompt from the cache, and of the output.
    pub fn counts(&self) -> (usize, usize, usize) {
        (self.prompt_tokens, self.cached_tokens, self.tokens.len() - self.prompt_tokens)
    }

    pub fn is_full(&self) -> bool {
        self.tokens.len() == self.max_tokens
    }

    pub fn has_logit(&self, token: u32) -> bool {
        (token as usize) < self.vocabulary_len
    }

    pub fn owes_scores(&self) -> bool {
        !self.unscored.is_empty()
    }

    /// Takes in the sampler's output. Says why the sequence ends, if its token ends it.
    pub fn accept(&mut self, output: Output, vocabulary: &Vocabulary) -> Option<FinishReason> {
        let reason = output.token.and_then(|id| self.append(id, vocabulary));
        (self.known_to_sampler, self.cached_tokens) = (self.tokens.len(), output.cached_tokens);
        let first_unscored = self.tokens.len() - self.unscored.len();
        for (position, (token, score)) in (first_unscored..).zip(self.unscored.drain(..).zip(output.scores)) {
            let list =
                if position < self.prompt_tokens { &mut self.unsent.prompt } else { &mut self.unsent.tokens };
            list.push(with_score(token, score, vocabulary));
        }
        reason
    }

    /// Says why the sequence ends, if this token ends it.
    pub fn append(&mut self, id: u32, vocabulary: &Vocabulary) -> Option<FinishReason> {
        self.tokens.push(id);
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

        if self.scores_output {
            self.unscored.push_back(token);
        } else {
            self.unsent.tokens.push(token);
        }
        reason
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
