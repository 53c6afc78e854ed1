//! From a request's input to tokens: the template, then the tokenizer.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_hub::Files;
use bulkhead_sandbox::{Image, Init, Kind, Prepared, Segment, TemplateRequest};
use bulkhead_tokenizer::{Encoded, Overflow, Tokenizer};
use serde_json::Value;

use super::output::PluginUsage;
use super::route::RoutedRequest;
use super::short_job;
use crate::continuation;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, ErrorKind};
use crate::inspect::ModelInfo;
use crate::intake::Reservation;
use crate::message::Message;
use crate::request::{Chat, Input, PluginCall, Request};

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
    /// The router and the template.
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

/// A prompt that is ready for the tokenizer.
pub(super) struct PromptText {
    segments: Vec<Segment>,
    /// False for a template's output, since a template writes its own BOS token.
    add_bos: bool,
    /// The stop strings that the template asks for.
    pub stop: Vec<String>,
    /// `None` if no template ran.
    pub template_usage: Option<PluginUsage>,
    _reservation: Reservation,
}

impl Engine {
    /// Splits text as a plain prompt would be, without loading any weights.
    pub async fn tokenize(&self, model: Option<&str>, text: &str) -> Result<Vec<TokenSpan>, Error> {
        let _queue_slot = self.0.intake.enter()?;
        let entry = self.0.registry.get(model)?;
        if entry.options.router.is_some() {
            return Err(Error::invalid(
                "model",
                "names a router, which has no tokenizer; name one of its models",
            ));
        }
        let model = self.0.registry.inspect(&entry, Files::Tokenizer).await?;
        let reservation = self.0.intake.reserve(text.len())?;
        let mut guard = JobGuard::new(&self.0.core);
        guard.acquire_tokenizer(&model).await?;

        let (lease, owned_text) = (guard.lease_tokenizer(), text.to_owned());
        let limit = model.context_tokens.max(MAX_SHOWN_TOKENS);
        let encode = move || {
            let _reservation = reservation;
            lease.tokenizer().encode_with_offsets(&owned_text, true, limit)
        };
        let tokens = self.0.intake.tokenize(text.len(), encode).await??;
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
        let text = prompt
            .segments
            .iter()
            .map(|(Segment::Markup(text) | Segment::Text(text))| text.as_str())
            .collect();
        let plugins = prompt.template_usage.take().into_iter().collect();
        let tokens = self
            .tokenize_prompt(guard, routed.request, prompt, model.context_tokens.max(MAX_SHOWN_TOKENS))
            .await?;
        Ok(RenderedPrompt { model: routed.served.name.clone(), text, tokens, plugins })
    }

    /// Runs the request's template, if it needs one. The guard must hold the model's tokenizer.
    pub(super) async fn prompt_text(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        model: &Arc<ModelInfo>,
    ) -> Result<PromptText, Error> {
        let plain = |text: &str| {
            let _reservation = self.0.intake.reserve(text.len())?;
            let segments = vec![Segment::Markup(text.into())];
            Ok(PromptText { segments, add_bos: true, stop: Vec::new(), template_usage: None, _reservation })
        };
        match (&routed.request.input, &routed.request.template) {
            (Input::Text(text), None) => plain(text),
            (Input::Tokens(_), None) => plain(""),
            (Input::Tokens(_), Some(_)) => {
                Err(Error::invalid("template", "cannot render a prompt of token ids"))
            }
            (Input::Text(text), Some(call)) => {
                self.run_template(guard, call, &Chat::new(vec![Message::new("user", text)]), model).await
            }
            (Input::Chat(chat), call) => {
                let jinja = PluginCall::new("jinja", Value::Null);
                let calls = [call, &routed.requested.options.template, &routed.served.options.template];
                self.run_template(guard, calls.into_iter().flatten().next().unwrap_or(&jinja), chat, model)
                    .await
            }
        }
    }

    async fn run_template(
        &self,
        guard: &mut JobGuard,
        call: &PluginCall,
        chat: &Chat,
        model: &Arc<ModelInfo>,
    ) -> Result<PromptText, Error> {
        let plugin = self.resolve(call, Kind::Template)?;
        let mut template_model = model.template_model(guard.tokenizer().vocabulary());
        if let (Some(source), false) = (&model.manifest.chat_templates.tool_use, chat.tools.is_empty()) {
            Arc::make_mut(&mut template_model).chat_template = Some(source.clone());
        }
        let template = self.0.sandbox.prepare(&plugin, Init::Template(template_model)).await?;
        let render = |template: Prepared, image: Image| {
            let request = TemplateRequest {
                params_json: call.with_variables(&chat.variables).params_json(),
                messages: continuation::tagged_messages(chat),
                tools_json: chat.tools_json(),
                add_generation_prompt: chat.add_generation_prompt,
                unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            };
            async move { template.render(&image, request).await }
        };
        let (mut prompt, usage) = short_job::run(guard, &template, Some(model), render).await?;
        continuation::cut_at_tag(chat, &mut prompt.segments)?;
        let _reservation =
            self.0.intake.reserve(text_bytes(&prompt.segments) + size_of_val(&*prompt.segments))?;
        Ok(PromptText {
            segments: prompt.segments,
            add_bos: false,
            stop: prompt.stop,
            template_usage: Some(usage.into()),
            _reservation,
        })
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
            let (lease, bytes) = (guard.lease_tokenizer(), text_bytes(&prompt.segments));
            self.0.intake.tokenize(bytes, move || prompt.encode(lease.tokenizer(), overflow)).await??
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

impl PromptText {
    fn encode(self, tokenizer: &Tokenizer, overflow: Overflow) -> Result<Encoded, Error> {
        let segments = self.segments.iter().map(|segment| match segment {
            Segment::Markup(text) => bulkhead_tokenizer::Segment::Markup(text),
            Segment::Text(text) => bulkhead_tokenizer::Segment::Text(text),
        });
        Ok(tokenizer.encode(&segments.collect::<Vec<_>>(), self.add_bos, overflow)?)
    }
}

fn text_bytes(segments: &[Segment]) -> usize {
    segments.iter().map(|(Segment::Markup(text) | Segment::Text(text))| text.len()).sum()
}
