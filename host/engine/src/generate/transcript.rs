//! A sequence's tokens, and the updates that are made from them for the caller.
//!
//! Tokens that filters force are appended without the model, which catches up on them in one pass
//! when it is next needed. If log-probabilities are wanted, those tokens wait for that pass.

use std::collections::VecDeque;

use bulkhead_model::Logprobs;
use bulkhead_tokenizer::{Tokenizer, Vocabulary};

use super::detokenizer::Detokenizer;
use super::output::{FinishReason, Token, Update};
use super::prepare::PreparedRequest;
use crate::engine_core::{DraftCounts, SamplerOutput};
use crate::request::Request;

pub(super) struct Transcript {
    tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    cached_tokens: usize,
    drafts: DraftCounts,
    vocabulary_len: usize,
    /// Whether to drop a space at the start of the next token. SentencePiece puts one before the first word,
    /// and before each word that follows a [separator](Vocabulary::is_word_separator).
    strips_space: bool,
    /// Filters are promised that the text is exactly the bytes of the tokens that they allowed.
    is_verbatim: bool,
    end_tokens: Vec<u32>,
    /// Whether the checkpoint forces an end token at the limit, where the reply is cut short all the same.
    forces_eos: bool,
    /// How many of `tokens` the sampler knows of. The rest were forced since its last output.
    known_to_sampler: usize,
    wants_logprobs: bool,
    detokenizer: Detokenizer,
    /// The last few of `tokens`, which are not sent until their log-probabilities are known.
    awaiting_logprobs: VecDeque<Token>,
    unsent: Update,
}

impl Transcript {
    pub fn new(request: &Request, prepared: PreparedRequest, tokenizer: &Tokenizer) -> Self {
        let vocabulary = tokenizer.vocabulary();
        let mut transcript = Self {
            prompt_tokens: prepared.prompt.len(),
            max_tokens: prepared.prompt.len() + prepared.max_new_tokens,
            cached_tokens: 0,
            drafts: DraftCounts::default(),
            vocabulary_len: prepared.vocabulary_len,
            strips_space: prepared.starts_text && tokenizer.strips_first_space(),
            is_verbatim: prepared.is_verbatim,
            end_tokens: prepared.model.manifest.end_tokens.clone(),
            forces_eos: prepared.model.generation.rules.forces_eos(),
            known_to_sampler: prepared.prompt.len(),
            tokens: prepared.prompt,
            wants_logprobs: request.logprobs.is_some() || request.prompt_logprobs,
            detokenizer: Detokenizer::new(prepared.stop, request.include_stop),
            awaiting_logprobs: VecDeque::new(),
            unsent: Update::default(),
        };
        if request.prompt_logprobs {
            let mut detokenizer = Detokenizer::default();
            let with_text = |&id: &u32| Token {
                text: detokenizer.push(vocabulary.token_bytes(id), true).0,
                ..token(id, vocabulary)
            };
            transcript.awaiting_logprobs = transcript.tokens.iter().map(with_text).collect();
            transcript.unsent.prompt.extend(transcript.awaiting_logprobs.pop_front());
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

    /// The numbers of prompt tokens, of those that came from the prefix cache, and of generated tokens.
    pub fn counts(&self) -> (usize, usize, usize) {
        (self.prompt_tokens, self.cached_tokens, self.tokens.len() - self.prompt_tokens)
    }

    pub fn drafts(&self) -> DraftCounts {
        self.drafts
    }

    pub fn reached_stop(&self) -> Option<&str> {
        self.detokenizer.reached_stop()
    }

    pub fn is_full(&self) -> bool {
        self.tokens.len() == self.max_tokens
    }

    pub fn has_logit(&self, token: u32) -> bool {
        (token as usize) < self.vocabulary_len
    }

    pub fn awaits_logprobs(&self) -> bool {
        !self.awaiting_logprobs.is_empty()
    }

    /// Records the sampler's output. Returns the finish reason if the sampled token ends the sequence.
    pub fn accept(&mut self, output: SamplerOutput, vocabulary: &Vocabulary) -> Option<FinishReason> {
        if output.is_truncated {
            self.max_tokens = self.tokens.len() + 1;
        }
        let reason = output.token.and_then(|id| self.append(id, vocabulary));
        (self.known_to_sampler, self.cached_tokens) = (self.tokens.len(), output.cached_tokens);
        self.drafts = output.drafts;
        let first_awaiting = self.tokens.len() - self.awaiting_logprobs.len();
        for (position, (token, logprobs)) in
            (first_awaiting..).zip(self.awaiting_logprobs.drain(..).zip(output.logprobs))
        {
            let list =
                if position < self.prompt_tokens { &mut self.unsent.prompt } else { &mut self.unsent.tokens };
            list.push(with_logprobs(token, logprobs, vocabulary));
        }
        reason
    }

    /// Appends a token. Returns the finish reason if the token ends the sequence.
    pub fn append(&mut self, id: u32, vocabulary: &Vocabulary) -> Option<FinishReason> {
        self.tokens.push(id);
        let mut token = token(id, vocabulary);
        let is_end = self.end_tokens.contains(&id);
        token.special |= is_end;
        let is_separator = vocabulary.is_word_separator(id);
        let is_first = !token.special && std::mem::replace(&mut self.strips_space, is_separator);
        let strips = is_first && !is_separator && !self.is_verbatim;
        let bytes = token.bytes.strip_prefix(b" ").filter(|_| strips).unwrap_or(&token.bytes);
        let stopped;
        (token.text, stopped) = self.detokenizer.push(bytes, !token.special);
        token.is_all_told = !stopped && !self.detokenizer.holds_text();
        let reasons = [
            (is_end && !(self.forces_eos && self.is_full()), FinishReason::EndToken),
            (stopped, FinishReason::StopString),
            (self.is_full(), FinishReason::Length),
        ];
        let reason = reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
        if reason.is_some() {
            token.text += &self.detokenizer.flush();
        }

        if self.wants_logprobs {
            self.awaiting_logprobs.push_back(token);
        } else {
            self.unsent.tokens.push(token);
        }
        reason
    }

    /// Ends the reply without `forced` and returns true, if that is an end token and the reply is not empty.
    ///
    /// The model did not choose that token, so it is not counted and gets no log-probability, which saves a pass.
    pub fn try_end_on_forced_eos(&mut self, forced: u32) -> bool {
        let has_output = self.tokens.len() > self.prompt_tokens;
        let last = self.awaiting_logprobs.back_mut().or(self.unsent.tokens.last_mut());
        let last = last.filter(|_| has_output && self.end_tokens.contains(&forced));
        last.map(|last| last.text += &self.detokenizer.flush()).is_some()
    }

    /// Takes what has not been sent yet, if there is a new token. The prompt's tokens all go with the
    /// first generated token, or else in the last update.
    pub fn take_update(&mut self) -> Option<Update> {
        (!self.unsent.tokens.is_empty()).then(|| self.take_last_update())
    }

    /// Takes all that has not been sent yet.
    pub fn take_last_update(&mut self) -> Update {
        std::mem::take(&mut self.unsent)
    }
}

fn token(id: u32, vocabulary: &Vocabulary) -> Token {
    let (bytes, special) = (vocabulary.token_bytes(id).to_vec(), vocabulary.is_special(id));
    Token {
        id,
        text: String::new(),
        bytes,
        special,
        logprob: None,
        alternatives: Vec::new(),
        is_all_told: true,
    }
}

fn with_logprobs(chosen: Token, logprobs: Logprobs, vocabulary: &Vocabulary) -> Token {
    let alternative = |(id, logprob)| {
        let text = String::from_utf8_lossy(vocabulary.token_bytes(id)).into_owned();
        Token { text, logprob: Some(logprob), ..token(id, vocabulary) }
    };
    Token {
        logprob: Some(logprobs.logprob),
        alternatives: logprobs.top.into_iter().map(alternative).collect(),
        ..chosen
    }
}
