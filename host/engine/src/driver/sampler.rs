//! All that choosing a sequence's next token needs, so that it can be done inside the step.
//!
//! A [`Sampler`] has one owner at a time. While its sequence runs, that is the driver, which draws a
//! token in each step, sends it to the request's task and goes straight on to the next step. When
//! the sequence cannot go on, because a mask is late or the task has fallen behind, the sampler is
//! sent to the task, which hands it back when it is ready.

use bulkhead_model::{Choice, Logits, Logprobs, SampleRequest, Sampled, Sampling, Token};
use bulkhead_sandbox::Constraint;
use tokio::sync::mpsc;

use crate::Error;

/// What stays the same for the whole of a sequence.
pub(crate) struct SamplerSpec {
    pub sampling: Sampling,
    /// With the prompt.
    pub max_tokens: usize,
    pub end_tokens: Vec<Token>,
    pub vocabulary_len: usize,
    /// Then the model has its start token between the prompt and the output.
    pub has_encoder: bool,
    /// Then each draw waits for a [`Directive`].
    pub has_filters: bool,
    /// How many alternatives each score lists. `None` if no scores are wanted.
    pub top_logprobs: Option<usize>,
    pub scores_prompt: bool,
}

/// What the task has decided since the last token was drawn.
pub(super) struct Directive {
    /// Tokens that filters left no choice about.
    pub forced: Vec<Token>,
    pub then: Next,
}

/// What to do with the logits after the last token.
pub(super) enum Next {
    /// The filters have not answered yet.
    Pending,
    Draw(Constraint),
    /// Nothing. The reply is complete, and only scores are owed.
    End,
}

/// What the model has added since the last output.
pub(crate) struct Output {
    /// `None` if no draw was asked for, or if no token was allowed.
    pub token: Option<Token>,
    /// For the tokens that had none yet, in order, up to and including `token`.
    pub scores: Vec<Logprobs>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
}

/// From the driver to the task.
pub(super) struct Event {
    pub output: Option<Output>,
    /// The sequence does not run until the task hands this back.
    pub paused: Option<Box<Sampler>>,
}

/// The outputs of sequences that go straight on, until it is a good moment to wake their tasks.
///
/// It must be flushed before the next step is completed, so that each sequence's events stay in order.
#[derive(Default)]
pub(super) struct Outbox(Vec<(mpsc::Sender<Event>, Output)>);

impl Outbox {
    pub fn flush(&mut self) {
        for (events, output) in self.0.drain(..) {
            _ = events.try_send(Event { output: Some(output), paused: None });
        }
    }
}

/// What one row of logits is good for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowUse {
    /// Scoring a token that is known already.
    Score(Token),
    Draw,
    /// A draw whose mask has not come yet.
    Keep,
    Nothing,
}

pub(super) struct Sampler {
    spec: SamplerSpec,
    tokens: Vec<Token>,
    prompt_len: usize,
    /// How many of `tokens` the scheduler has been given.
    fed: usize,
    /// How many of `tokens` have their score, or need none.
    scored: usize,
    next: Next,
    pub logits: Logits,
    /// The index of the token that `logits` predict, while they are kept for a late mask.
    kept_for: Option<usize>,
    /// The result of a draw that has not been passed on yet.
    drawn: Option<Option<Token>>,
    scores: Vec<Logprobs>,
    pub cached_tokens: usize,
    directives: mpsc::Receiver<Directive>,
}

impl Sampler {
    /// With the task's end of its channel.
    pub fn new(prompt: Vec<Token>, spec: SamplerSpec) -> (Box<Self>, mpsc::Sender<Directive>) {
        // A directive follows a draw, and the next draw uses it up.
        let (directive_sender, directives) = mpsc::channel(1);
        let sampler = Self {
            prompt_len: prompt.len(),
            fed: prompt.len(),
            scored: if spec.scores_prompt { 1 } else { prompt.len() },
            tokens: prompt,
            next: spec.after_draw(),
            logits: Logits::new(spec.vocabulary_len),
            kept_for: None,
            drawn: None,
            scores: Vec::new(),
            cached_tokens: 0,
            directives,
            spec,
        };
        (Box::new(sampler), directive_sender)
    }

    /// Takes in the task's directive if it has come. False if the sampler still waits for one.
    pub fn receive_directive(&mut self) -> bool {
        if let Ok(Directive { forced, then }) = self.directives.try_recv() {
            self.tokens.extend(forced);
            self.next = then;
        }
        !matches!(self.next, Next::Pending)
    }

    /// The tokens that the scheduler lacks, and the first position whose logits are wanted.
    pub fn take_feed(&mut self) -> (&[Token], usize) {
        let logits_from = self.first_unscored() - 1 + self.start_tokens();
        let fed = std::mem::replace(&mut self.fed, self.tokens.len());
        (&self.tokens[fed..], logits_from)
    }

    /// What to do with the logits at this position of the model's sequence.
    pub fn row_use(&self, position: usize) -> RowUse {
        let index = position + 1 - self.start_tokens();
        match (self.tokens.get(index), &self.next) {
            (Some(&token), _) if index >= self.first_unscored() => RowUse::Score(token),
            (Some(_), _) | (None, Next::End) => RowUse::Nothing,
            (None, Next::Draw(_)) => RowUse::Draw,
            (None, Next::Pending) => RowUse::Keep,
        }
    }

    /// `None` for a row that is not to be sampled.
    pub fn request(&self, row_use: RowUse) -> Option<SampleRequest<'_>> {
        let choice = match (row_use, &self.next) {
            (RowUse::Score(token), _) => Choice::Given(token),
            (RowUse::Draw, Next::Draw(constraint)) => {
                // As in `transformers`, what an encoder read does not count as said.
                let unsaid = if self.spec.has_encoder { self.prompt_len } else { 0 };
                Choice::Draw {
                    sampling: &self.spec.sampling,
                    mask: constraint.mask(),
                    bias: constraint.bias(),
                    tokens: &self.tokens[unsaid..],
                    prompt_len: self.prompt_len - unsaid,
                }
            }
            _ => return None,
        };
        Some(SampleRequest {
            vocabulary_len: self.logits.len(),
            choice,
            top_logprobs: self.spec.top_logprobs,
        })
    }

    /// Takes in the answer to a [`request`](Self::request).
    pub fn record(&mut self, row_use: RowUse, Sampled { token, logprobs: score }: Sampled) {
        self.scored += usize::from(score.is_some());
        self.scores.extend(score);
        if row_use == RowUse::Draw {
            self.tokens.extend(token);
            self.drawn = Some(token);
            self.next = self.spec.after_draw();
        }
    }

    /// Notes that `logits` now hold the row after the last token.
    pub fn record_kept(&mut self) {
        self.kept_for = Some(self.tokens.len());
    }

    /// Does with the logits that were kept what the step would have done had the directive been on time.
    pub fn use_kept_logits(&mut self) -> Result<(), Error> {
        let Some(index) = self.kept_for.take() else { return Ok(()) };
        let row_use = self.row_use(index - 1 + self.start_tokens());
        if let Some(SampleRequest { choice, top_logprobs, .. }) = self.request(row_use) {
            let sampled = self.logits.sample(choice, top_logprobs)?;
            self.record(row_use, sampled);
        }
        Ok(())
    }

    /// What the task is waiting for, if it is ready.
    pub fn take_output(&mut self) -> Option<Output> {
        let has_ended = matches!(self.next, Next::End) && self.first_unscored() == self.tokens.len();
        let token = self.drawn.take().or(has_ended.then_some(None))?;
        Some(Output { token, scores: std::mem::take(&mut self.scores), cached_tokens: self.cached_tokens })
    }

    /// Tells the task what a step has added to the end of the sequence. The sampler comes back if
    /// the sequence should go straight on, and otherwise goes to the task.
    ///
    /// A sequence with filters pauses when it `is_alone` on its device. Its filters may force a run of tokens, and
    /// then one pass can serve for the drawn token and the whole run. Beside other sequences that
    /// would mean missing a step, which costs more than it can save.
    pub fn report(
        mut self: Box<Self>,
        is_alone: bool,
        events: &mpsc::Sender<Event>,
        outbox: &mut Outbox,
    ) -> Option<Box<Self>> {
        let output = self.take_output();
        let goes_on = match &output {
            Some(Output { token: Some(token), .. }) => {
                let has_ended =
                    self.spec.end_tokens.contains(token) || self.tokens.len() == self.spec.max_tokens;
                // The last free place in the channel is for the event that pauses the sequence.
                !(has_ended || events.capacity() == 1 || (is_alone && self.spec.has_filters))
            }
            Some(_) => false,
            // Either the mask is late, or the filters have forced tokens that the model must now read.
            None => self.kept_for.is_none(),
        };
        // Sending fails only if the task has gone, and then its claim is about to be dropped.
        if !goes_on {
            _ = events.try_send(Event { output, paused: Some(self) });
            return None;
        }
        outbox.0.extend(output.map(|output| (events.clone(), output)));
        Some(self)
    }

    fn first_unscored(&self) -> usize {
        if self.spec.top_logprobs.is_some() { self.scored } else { self.tokens.len() }
    }

    fn start_tokens(&self) -> usize {
        usize::from(self.spec.has_encoder)
    }
}

impl SamplerSpec {
    fn after_draw(&self) -> Next {
        if self.has_filters { Next::Pending } else { Next::Draw(Constraint::default()) }
    }
}
