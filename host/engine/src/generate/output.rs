//! What a request gives back.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::{Engine, Error};

/// A running request. Dropping it stops the work and frees its memory.
pub struct Generation {
    pub(super) model: String,
    /// The bytes of the prompt's last few tokens.
    pub(crate) prompt_tail: Vec<u8>,
    pub(super) updates: mpsc::Receiver<Update>,
    /// Yields the last update. `None` once it has.
    pub(super) task: Option<JoinHandle<Result<Update, Error>>>,
    pub(super) _engine: Engine,
}

/// What has been generated since the last update.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Update {
    /// In the first update, if [`prompt_logprobs`](crate::Request::prompt_logprobs) is set.
    pub prompt: Vec<Token>,
    /// More than one where filters left no choice.
    pub tokens: Vec<Token>,
    /// In the last update.
    pub finish: Option<Finish>,
}

/// One token of a prompt or a reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// What it adds to the text. Part of a character, or what may be the start of a stop string,
    /// comes with a later token. Control tokens add nothing of their own.
    pub text: String,
    /// What it spells, which need not be whole UTF-8. For a control token, its name.
    pub bytes: Vec<u8>,
    /// Whether it is a control token.
    pub special: bool,
    /// The model's own, before masks, biases and temperature. A prompt's first token has none.
    pub logprob: Option<f32>,
    /// The likeliest tokens in its place, likeliest first.
    pub alternatives: Vec<Token>,
}

/// How a request ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finish {
    /// Why.
    pub reason: FinishReason,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// Those of them that came from the prefix cache.
    pub cached_tokens: usize,
    /// The length of the reply, with its end token unless filters forced that.
    pub generated_tokens: usize,
    /// Gives the same reply again.
    pub seed: u64,
    /// The router, the template and the filters that ran.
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
    /// The version that ran.
    pub digest: String,
    /// CPU time.
    pub cpu: Duration,
    /// The most memory that it had.
    pub peak_bytes: u64,
    /// What it logged.
    pub log: Vec<String>,
}

impl Generation {
    /// The name that serves it, after routing.
    pub fn model(&self) -> &str {
        &self.model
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

    /// All the remaining updates as one.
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
    /// Adds the update that followed it.
    pub fn append(&mut self, later: Self) {
        self.prompt.extend(later.prompt);
        self.tokens.extend(later.tokens);
        self.finish = later.finish;
    }

    /// The text of its `tokens`.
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
