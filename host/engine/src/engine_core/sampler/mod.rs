//! All that choosing a sequence's next token needs, so that it can be done inside the step.
//!
//! A [`Sampler`] has one owner at a time. While its sequence runs, that is the core, which samples its
//! tokens in each step, sends them to the request's task and goes straight on to the next step. When
//! the sequence cannot go on, because a mask is late, a plugin must draw its token or the task has fallen
//! behind, the sampler is sent to the task, which hands it back when it is ready.

mod drafts;
mod saved_rows;

use std::collections::VecDeque;
use std::sync::Arc;

use bulkhead_model::{
    DrawContext, GenerationConfig, Logprobs, SampleRequest, Sampled, Sampling, Token, TokenSource,
};
use bulkhead_sandbox::Constraint;
use tokio::sync::mpsc;

pub(super) use self::drafts::DraftDraws;
pub(crate) use self::drafts::{DraftCounts, DraftSpec};
use self::saved_rows::SavedRows;

/// What stays the same for the whole of a sequence.
pub(crate) struct SamplerSpec {
    pub sampling: Sampling,
    pub generation: Arc<GenerationConfig>,
    /// With the prompt.
    pub max_tokens: usize,
    pub end_tokens: Vec<Token>,
    pub vocabulary_len: usize,
    /// With an encoder, the model's sequence has this token between the prompt and the output. The sampler's
    /// tokens do not, so the model's positions are one higher than the sampler's indices.
    pub start_token: Option<Token>,
    /// With LongRoPE, the length past which every position of a sequence is rotated differently.
    pub short_rope_tokens: Option<usize>,
    /// If so, each token waits for a [`FilterOutput`].
    pub has_filters: bool,
    /// If a sampler plugin makes the draws, in the request's task, how many candidates it is shown.
    pub plugin_candidates: Option<usize>,
    /// How many alternatives each token's log-probabilities list. `None` if none are wanted at all.
    pub top_logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    /// `None` if the sequence does not speculate.
    pub drafts: Option<DraftSpec>,
}

/// What the filters have decided since the last token was sampled.
pub(super) struct FilterOutput {
    /// The forced tokens. At each of their positions, the filters allowed only one token.
    pub forced: Vec<Token>,
    pub next: NextToken,
}

/// What to do with the logits after the last token.
pub(super) enum NextToken {
    /// The filters have not answered yet.
    Pending,
    Sample(Constraint),
    /// The reply is complete, and only log-probabilities are still to be computed.
    Finished,
}

/// What the model has added since the last output.
pub(crate) struct SamplerOutput {
    /// `None` if no token was asked for, or if no token was allowed.
    pub token: Option<Token>,
    /// For the tokens that had none yet, in order, up to and including `token`.
    pub logprobs: Vec<Logprobs>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Up to and including `token`.
    pub drafts: DraftCounts,
    /// Whether `token` is the last that there is memory for.
    pub is_truncated: bool,
    /// Whether the model gave a logit that is NaN or infinite, which makes this output worthless.
    pub has_overflowed: bool,
}

/// What one row of logits is used for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowUse {
    /// The log-probability of a token that is known already, from the prompt or from a filter.
    Logprob(Token),
    Sample,
    /// The row follows a draft token. It is sampled too, in case the draft is right up to there.
    Verify,
    /// The row is saved, to be sampled when its mask has come, or with a plugin.
    Save,
    Nothing,
}

/// What the checkpoint's rules make of one draw.
#[derive(Default)]
struct DrawRules {
    /// The mask, if the rules have narrowed that of the filters.
    narrowed_mask: Option<Vec<u32>>,
    /// The biases from the filters and from the rules.
    bias: Vec<(Token, f32)>,
}

pub(super) struct Sampler {
    spec: SamplerSpec,
    tokens: Vec<Token>,
    prompt_tokens: usize,
    /// How many of `tokens` the scheduler has been given.
    scheduled_tokens: usize,
    /// How many of `tokens` have their log-probabilities, or need none.
    tokens_with_logprobs: usize,
    next: NextToken,
    /// For the next draw.
    rules: DrawRules,
    /// The draft that the last step computed after `scheduled_tokens`.
    draft: Vec<Token>,
    /// These leave out what has been accepted of `draft`.
    draft_counts: DraftCounts,
    saved: SavedRows,
    /// The results of sampling that have not been passed on yet.
    outputs: VecDeque<SamplerOutput>,
    /// For the next output.
    logprobs: Vec<Logprobs>,
    pub cached_tokens: usize,
    is_truncated: bool,
    has_overflowed: bool,
    filter_outputs: mpsc::Receiver<FilterOutput>,
}

impl Sampler {
    /// Also returns the task's end of the channel for the filters' outputs.
    pub fn new(prompt: Vec<Token>, spec: SamplerSpec) -> (Box<Self>, mpsc::Sender<FilterOutput>) {
        // The filters answer once for each sampled token, and the next token uses that answer up.
        let (sender, filter_outputs) = mpsc::channel(1);
        let mut sampler = Self {
            prompt_tokens: prompt.len(),
            scheduled_tokens: prompt.len(),
            tokens_with_logprobs: if spec.prompt_logprobs { 1 } else { prompt.len() },
            tokens: prompt,
            next: NextToken::Pending,
            rules: DrawRules::default(),
            draft: Vec::new(),
            draft_counts: DraftCounts::default(),
            saved: SavedRows::default(),
            outputs: VecDeque::new(),
            logprobs: Vec::new(),
            cached_tokens: 0,
            is_truncated: false,
            has_overflowed: false,
            filter_outputs,
            spec,
        };
        sampler.set_next(sampler.spec.after_sampling());
        (Box::new(sampler), sender)
    }

    /// Takes in the filters' output if it has come. False if the sampler still waits for it.
    pub fn poll_filters(&mut self) -> bool {
        if let Ok(FilterOutput { forced, next }) = self.filter_outputs.try_recv() {
            self.tokens.extend(forced);
            self.set_next(next);
        }
        !matches!(self.next, NextToken::Pending)
    }

    /// Makes the next sampled token the last.
    pub fn truncate(&mut self) {
        self.is_truncated = true;
    }

    /// The next tokens for the scheduler, and the first position whose logits are wanted.
    pub fn take_unscheduled(&mut self) -> (&[Token], usize) {
        self.close_draft();
        self.saved.clear();
        let logits_from = self.position_predicting(self.first_without_logprobs());
        // A forced run stops where the sequence would become long, until the tokens before that have been
        // scored. Their log-probabilities would otherwise depend on whether the run came in time for a step.
        let stop =
            self.spec.short_rope_tokens.filter(|&short| self.prompt_tokens <= short && logits_from < short);
        let end = self.tokens.len().min(stop.unwrap_or(usize::MAX));
        let start = std::mem::replace(&mut self.scheduled_tokens, end);
        (&self.tokens[start..end], logits_from)
    }

    /// The index of the token that the logits at this position of the model's sequence predict.
    pub fn index_predicted_at(&self, position: usize) -> usize {
        position + 1 - usize::from(self.spec.start_token.is_some())
    }

    /// What a step is to do with the row that predicts the token at `index`.
    pub fn row_use(&self, index: usize) -> RowUse {
        match index > self.scheduled_tokens {
            true if self.has_plugins() => RowUse::Save,
            true => RowUse::Verify,
            false => self.real_row_use(index),
        }
    }

    /// What to ask the back end to do with a row that is known to be valid. `None` if there is nothing.
    pub fn request(&self, row_use: RowUse) -> Option<SampleRequest<'_>> {
        match (row_use, &self.next) {
            (RowUse::Logprob(token), _) => Some(self.spec.request(TokenSource::Known(token))),
            (RowUse::Sample, NextToken::Sample(constraint)) => {
                Some(self.draw_request(&self.tokens, &self.rules, constraint.mask()))
            }
            _ => None,
        }
    }

    pub fn wants_logprobs(&self) -> bool {
        self.spec.top_logprobs.is_some()
    }

    /// Takes in the answer for the token at `index`, unless its row follows a draft token that was rejected.
    pub fn record(&mut self, index: usize, row_use: RowUse, sampled: Sampled) {
        if !self.is_row_valid(index) {
            return;
        }
        let Sampled { token, logprobs, has_overflowed } = sampled;
        self.has_overflowed |= has_overflowed;
        self.tokens_with_logprobs += usize::from(logprobs.is_some());
        self.logprobs.extend(logprobs);
        if matches!(row_use, RowUse::Sample | RowUse::Verify) {
            self.tokens.extend(token);
            self.set_next(self.spec.after_sampling());
            self.add_output(token);
        }
    }

    /// What the task is waiting for, as far as it is ready. There are several outputs if a draft was accepted.
    pub fn take_outputs(&mut self) -> VecDeque<SamplerOutput> {
        if self.is_finished() && self.first_without_logprobs() == self.tokens.len() {
            self.add_output(None);
        }
        std::mem::take(&mut self.outputs)
    }

    /// Whether the sequence ends with a token that has not been passed on yet.
    pub fn has_ended(&self) -> bool {
        self.outputs.back().and_then(|output| output.token).is_some_and(|token| {
            self.spec.end_tokens.contains(&token)
                || self.is_truncated
                || self.tokens.len() == self.spec.max_tokens
        })
    }

    pub fn has_filters(&self) -> bool {
        self.spec.has_filters
    }

    /// The prompt and the output.
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// Whether each draw needs a filter or a sampler plugin to have seen the token before.
    fn has_plugins(&self) -> bool {
        self.spec.has_filters || self.spec.plugin_candidates.is_some()
    }

    fn is_finished(&self) -> bool {
        matches!(self.next, NextToken::Finished)
    }

    /// What to do with a row that follows the sequence's real tokens, and predicts the one at `index`.
    fn real_row_use(&self, index: usize) -> RowUse {
        match (self.tokens.get(index), &self.next) {
            (Some(&token), _) if index >= self.first_without_logprobs() => RowUse::Logprob(token),
            (Some(_), _) | (None, NextToken::Finished) => RowUse::Nothing,
            (None, NextToken::Sample(_)) if self.spec.plugin_candidates.is_none() => RowUse::Sample,
            (None, NextToken::Sample(_) | NextToken::Pending) => RowUse::Save,
        }
    }

    fn add_output(&mut self, token: Option<Token>) {
        let output = SamplerOutput {
            token,
            logprobs: std::mem::take(&mut self.logprobs),
            cached_tokens: self.cached_tokens,
            drafts: self.draft_counts(),
            is_truncated: self.is_truncated,
            has_overflowed: self.has_overflowed,
        };
        self.outputs.push_back(output);
    }

    /// Says what follows the last token, and applies the checkpoint's rules if that is a draw.
    fn set_next(&mut self, next: NextToken) {
        if let NextToken::Sample(constraint) = &next {
            self.rules = self.draw_rules(&self.tokens, Some(constraint));
        }
        if let Some(DraftSpec { drafter, .. }) = &mut self.spec.drafts {
            drafter.catch_up(&self.tokens);
        }
        self.next = next;
    }

    /// Applies the checkpoint's rules to the draw that follows `tokens`.
    fn draw_rules(&self, tokens: &[Token], filters: Option<&Constraint>) -> DrawRules {
        let context = DrawContext {
            start_token: self.spec.start_token,
            tokens: &tokens[self.encoder_tokens()..],
            output_len: tokens.len() - self.prompt_tokens,
            is_last: tokens.len() + 1 == self.spec.max_tokens,
            end_tokens: &self.spec.end_tokens,
            vocabulary_len: self.spec.vocabulary_len,
        };
        let rules = &self.spec.generation.rules;
        DrawRules {
            narrowed_mask: rules.mask(&context, filters.and_then(Constraint::mask)),
            bias: filters
                .into_iter()
                .flat_map(Constraint::bias)
                .copied()
                .chain(rules.bias(&context))
                .collect(),
        }
    }

    /// The request for the draw that follows `tokens`. `mask` is that of the filters.
    fn draw_request<'a>(
        &'a self,
        tokens: &'a [Token],
        rules: &'a DrawRules,
        mask: Option<&'a [u32]>,
    ) -> SampleRequest<'a> {
        self.spec.request(TokenSource::Sample {
            sampling: &self.spec.sampling,
            mask: rules.narrowed_mask.as_deref().or(mask),
            bias: &rules.bias,
            tokens: &tokens[self.encoder_tokens()..],
            prompt_len: self.prompt_tokens - self.encoder_tokens(),
        })
    }

    /// As in `transformers`, penalties and the checkpoint's rules do not count the tokens that an encoder read.
    fn encoder_tokens(&self) -> usize {
        if self.spec.start_token.is_some() { self.prompt_tokens } else { 0 }
    }

    fn first_without_logprobs(&self) -> usize {
        if self.spec.top_logprobs.is_some() { self.tokens_with_logprobs } else { self.tokens.len() }
    }

    /// The position in the model's sequence whose logits predict the token at this index.
    fn position_predicting(&self, index: usize) -> usize {
        index - 1 + usize::from(self.spec.start_token.is_some())
    }
}

impl SamplerSpec {
    fn request<'a>(&self, source: TokenSource<'a>) -> SampleRequest<'a> {
        SampleRequest { vocabulary_len: self.vocabulary_len, source, top_logprobs: self.top_logprobs }
    }

    fn after_sampling(&self) -> NextToken {
        if self.has_filters { NextToken::Pending } else { NextToken::Sample(Constraint::default()) }
    }
}
