//! From a prompt's text to its tokens, for generating and for showing.

use std::ops::Range;
use std::sync::Arc;

use bulkhead_hub::Files;
use bulkhead_scheduler::Share;
use bulkhead_tokenizer::{Encoded, Overflow};

use super::output::PluginUsage;
use super::route::RoutedRequest;
use super::template::PromptText;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::inspect::ModelInfo;
use crate::registry::Entry;
use crate::request::{Input, Request};
use crate::team::{Team, share_of};

/// The most tokens that `tokenize` and `render` return for a model whose context is shorter than this.
const MAX_SHOWN_TOKENS: usize = 1 << 16;

/// A prompt as a model would get it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RenderedPrompt {
    /// The name whose template and tokenizer made it.
    pub model: String,
    /// The template's output.
    pub text: String,
    /// Its tokens.
    pub tokens: Vec<u32>,
    /// The router and the templates.
    pub plugins: Vec<PluginUsage>,
}

/// A token and where it came from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenSpan {
    /// Its id.
    pub id: u32,
    /// The bytes of the text that it stands for.
    pub span: Range<usize>,
}

impl Engine {
    /// Splits text as a plain prompt would be, without loading any weights.
    pub async fn tokenize(&self, model: Option<&str>, text: &str) -> Result<Vec<TokenSpan>, Error> {
        self.tokenize_for(None, model, text).await
    }

    /// The same for a team, which must be allowed the model.
    pub async fn tokenize_for(
        &self,
        team: Option<&Team>,
        model: Option<&str>,
        text: &str,
    ) -> Result<Vec<TokenSpan>, Error> {
        let (entry, share) = (self.0.registry.get_for(team, model)?, share_of(team));
        self.0.intake.queue.hold(share, self.token_spans(share, &entry, text)).await
    }

    async fn token_spans(
        &self,
        share: Share,
        entry: &Arc<Entry>,
        text: &str,
    ) -> Result<Vec<TokenSpan>, Error> {
        if entry.options.router.is_some() {
            return Err(Error::invalid(
                "model",
                "names a router, which has no tokenizer; name one of its models",
            ));
        }
        let model = self.0.registry.inspect(entry, Files::Tokenizer).await?;
        let reservation = self.0.intake.reserve(share, text.len())?;
        let mut guard = JobGuard::for_team(&self.0.core, share, None);
        guard.acquire_tokenizer(&model).await?;

        let (lease, owned_text) = (guard.lease_tokenizer(), text.to_owned());
        let limit = model.context_tokens.max(MAX_SHOWN_TOKENS);
        let encode = move || {
            let _reservation = reservation;
            lease.tokenizer().encode_with_offsets(&owned_text, true, limit)
        };
        let tokens = self.0.intake.tokenizing.run(guard.share(), text.len(), encode).await??;
        let tokens = tokens
            .ok_or_else(|| Error::invalid("input", format!("has over {limit} tokens; send it in parts")))?;
        Ok(tokens.into_iter().map(|(id, span)| TokenSpan { id, span }).collect())
    }

    pub(super) async fn show_prompt(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        model: &Arc<ModelInfo>,
    ) -> Result<RenderedPrompt, Error> {
        guard.acquire_tokenizer(model).await?;
        let mut prompt = self.prompt_text(guard, routed, model).await?;
        let (text, plugins) = (prompt.pieces().collect(), std::mem::take(&mut prompt.template_usage));
        let tokens = self
            .tokenize_prompt(guard, routed.request, prompt, model.context_tokens.max(MAX_SHOWN_TOKENS))
            .await?;
        Ok(RenderedPrompt { model: routed.served.name.clone(), text, tokens, plugins })
    }

    /// The prompt's tokens after the request's `truncate`, or an error if there are more than `limit`.
    pub(super) async fn tokenize_prompt(
        &self,
        guard: &JobGuard,
        request: &Request,
        prompt: PromptText,
        limit: usize,
    ) -> Result<Vec<u32>, Error> {
        let truncate = request.truncate.filter(|&count| count <= limit);
        let encoded = if let Input::Tokens(tokens) = &request.input {
            match &tokens[truncate.map_or(0, |count| tokens.len().saturating_sub(count))..] {
                kept if kept.len() <= limit => Encoded::Tokens(kept.to_vec()),
                kept => Encoded::TooLong { at_least: kept.len(), exact: true },
            }
        } else {
            let overflow = truncate.map_or(Overflow::Refuse(limit), Overflow::KeepLast);
            let (lease, bytes) = (guard.lease_tokenizer(), prompt.pieces().map(str::len).sum());
            self.0
                .intake
                .tokenizing
                .run(guard.share(), bytes, move || prompt.encode(lease.tokenizer(), overflow))
                .await??
        };
        match encoded {
            Encoded::Tokens(tokens) => Ok(tokens),
            Encoded::TooLong { at_least, exact } => {
                let count = if exact { at_least.to_string() } else { format!("at least {at_least}") };
                let message = format!(
                    "`input` has {count} tokens, and the limit is {limit}; shorten it or set `truncate` within the limit"
                );
                Err(Error::new(ErrorKind::DoesNotFit, message).at("input"))
            }
        }
    }
}
