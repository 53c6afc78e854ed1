//! What a request gives back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::reply::event::ReplyEvent;
use crate::{Engine, Error};

/// A running request. Dropping it stops the work and frees its memory.
pub struct Generation {
    pub(super) model: String,
    pub(super) prompt_tokens: usize,
    pub(super) generated_tokens: Arc<AtomicUsize>,
    pub(super) updates: mpsc::Receiver<Update>,
    /// The sequence's task, whose result is the last update. This is `None` once that has been read.
    pub(super) task: Option<JoinHandle<Result<Update, Error>>>,
    /// Keeps the engine running for as long as the generation exists.
    pub(super) _engine: Engine,
}

/// What has been generated since the last update.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Update {
    /// The prompt's tokens. Only the first update has them, and only if
    /// [`prompt_logprobs`](crate::Request::prompt_logprobs) is set.
    pub prompt: Vec<Token>,
    /// The new tokens. There may be several, as when filters force a run of tokens.
    ///
    /// Where a parser withholds or changes text, its tokens are left out, and the new text comes as a token
    /// with the id [`Token::STAND_IN_ID`]. With such a parser, no token has alternatives.
    pub tokens: Vec<Token>,
    /// The parsed reply, if the request has [`parse_reply`](crate::Request::parse_reply) or a parser.
    pub events: Vec<ReplyEvent>,
    /// How the request ended. Only the last update has it.
    pub finish: Option<Finish>,
}

/// One token of a prompt or a reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    /// The token's id in the vocabulary.
    pub id: u32,
    /// The text that the token adds. Part of a character, or what may be the start of a stop string,
    /// comes with a later token. Control tokens add nothing of their own.
    pub text: String,
    /// The token's bytes, which need not be valid UTF-8. For a control token they are its name.
    pub bytes: Vec<u8>,
    /// Whether this is a control token.
    pub special: bool,
    /// The model's raw log-probability, before masks, biases and temperature. A prompt's first token has
    /// none.
    pub logprob: Option<f32>,
    /// The likeliest tokens at this position, likeliest first.
    pub alternatives: Vec<Token>,
    /// Whether every byte up to this token's last is in its text or that of an earlier token.
    pub(super) is_all_told: bool,
}

/// How a request ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finish {
    /// Why the request ended.
    pub reason: FinishReason,
    /// The stop string that the text reached. It may be one of the template's or the checkpoint's.
    pub stop_string: Option<String>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many prompt tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// The length of the reply, including the end token unless filters forced it.
    pub generated_tokens: usize,
    /// How many of the generated tokens the parsers reported as reasoning. A marker counts with the text
    /// that follows it.
    pub reasoning_tokens: usize,
    /// How many of the generated tokens were drafts, from the request's own text or its
    /// [`prediction`](crate::Request::prediction), and so needed no step of their own.
    pub accepted_draft_tokens: usize,
    /// How many more draft tokens were computed, and are not in the reply.
    pub rejected_draft_tokens: usize,
    /// The sampling seed. Repeating the request with this seed gives the same reply.
    pub seed: u64,
    /// The plugins that ran.
    pub plugins: Vec<PluginUsage>,
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose an end token, or filters forced one.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// The reply reached its limit.
    Length,
}

/// What one plugin instance cost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginUsage {
    /// The plugin's name.
    pub name: String,
    /// The digest of the version that ran.
    pub digest: String,
    /// The CPU time that the instance used.
    pub cpu: Duration,
    /// The instance's peak memory.
    pub peak_bytes: u64,
    /// The lines that the instance logged.
    pub log: Vec<String>,
}

impl Token {
    /// The id of a token that is not the model's, and holds text that a parser wrote.
    pub const STAND_IN_ID: u32 = u32::MAX;

    pub(super) fn stand_in(text: String) -> Self {
        let (id, bytes) = (Self::STAND_IN_ID, text.clone().into_bytes());
        Self { id, text, bytes, special: false, logprob: None, alternatives: Vec::new(), is_all_told: true }
    }
}

impl Generation {
    /// The name of the model that serves the request, after routing.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// The length of the reply so far, with the tokens that have not been read and those that a parser withholds.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens.load(Ordering::Relaxed)
    }

    /// The next update, or `None` after the last one or an error. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        if let Some(update) = self.updates.recv().await {
            return Some(Ok(update));
        }
        let last = self.task.as_mut()?.await;
        self.task = None;
        Some(last.unwrap_or_else(|panic| Err(panic.into())))
    }

    /// Waits for the end, and joins all the remaining updates into a single update.
    pub async fn collect(mut self) -> Result<Update, Error> {
        let mut all = Update::default();
        while let Some(update) = self.next().await {
            all.append(update?);
        }
        Ok(all)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

impl Update {
    /// Appends a later update to this update.
    pub fn append(&mut self, later: Self) {
        self.prompt.extend(later.prompt);
        self.tokens.extend(later.tokens);
        later.events.into_iter().for_each(|event| event.append_to(&mut self.events));
        self.finish = later.finish;
    }

    /// The text of this update's `tokens`, as the model wrote it. The built-in parsers do not change it.
    pub fn text(&self) -> String {
        self.tokens.iter().map(|token| token.text.as_str()).collect()
    }
}

impl From<bulkhead_sandbox::Usage> for PluginUsage {
    fn from(usage: bulkhead_sandbox::Usage) -> Self {
        let bulkhead_sandbox::Usage { name, digest, cpu, peak_bytes, log } = usage;
        Self { name, digest, cpu, peak_bytes, log }
    }
}
