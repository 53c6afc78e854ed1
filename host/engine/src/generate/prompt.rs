//! From a request's input to tokens: the template, then the tokenizer.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_hub::Files;
use bulkhead_sandbox::{Init, Kind, Segment, TemplateRequest};
use bulkhead_scheduler::Time;
use bulkhead_tokenizer::{Encoded, Overflow};
use serde_json::Value;

use super::{Attempt, PluginUsage};
use crate::driver::{Claim, Demand, Recipe};
use crate::intake::Reservation;
use crate::registry::Inspected;
use crate::{Chat, Engine, Error, ErrorKind, Input, Message, PluginCall};

/// For showing tokens, where no model's context bounds them.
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

/// Text that is ready for the tokenizer.
pub(super) struct Draft {
    segments: Vec<Segment>,
    /// A template writes its own.
    add_bos: bool,
    pub stop: Vec<String>,
    pub usage: Option<PluginUsage>,
    _reservation: Reservation,
}

impl Engine {
    /// Splits text as a plain prompt would be, without loading any weights.
    pub async fn tokenize(&self, model: Option<&str>, text: &str) -> Result<Vec<TokenSpan>, Error> {
        let _place = self.0.intake.enter()?;
        let entry = self.0.registry.get(model)?;
        if entry.options.router.is_some() {
            return Err(Error::invalid(
                "model",
                "names a router, which has no tokenizer; name one of its models",
            ));
        }
        let model = self.0.registry.inspect(&entry, Files::Tokenizer).await?;
        let reservation = self.0.intake.reserve(text.len())?;
        let claim = self.claim_tokenizer(&model, self.0.driver.now()).await?;
        let (text, limit) = (text.to_owned(), model.context_tokens.max(MAX_SHOWN_TOKENS));
        let encode = |text: String| {
            move || {
                let _reservation = reservation;
                claim.lexicon().tokenizer.encode_with_offsets(&text, true, limit)
            }
        };
        let tokens = self.0.intake.encode(text.len(), encode(text)).await??;
        let tokens = tokens
            .ok_or_else(|| Error::invalid("input", format!("has over {limit} tokens; send it in parts")))?;
        Ok(tokens.into_iter().map(|(id, span)| TokenSpan { id, span }).collect())
    }

    pub(super) async fn show_prompt(&self, attempt: &Attempt<'_>) -> Result<RenderedPrompt, Error> {
        let model = self.0.registry.inspect(attempt.served, Files::Tokenizer).await?;
        let mut draft = self.draft(attempt, &model).await?;
        let text = draft
            .segments
            .iter()
            .map(|(Segment::Markup(text) | Segment::Text(text))| text.as_str())
            .collect();
        let plugins = draft.usage.take().into_iter().collect();
        let tokens = self.encode(attempt, &model, draft, model.context_tokens.max(MAX_SHOWN_TOKENS)).await?;
        Ok(RenderedPrompt { model: attempt.served.name.clone(), text, tokens, plugins })
    }

    pub(crate) async fn claim_tokenizer(
        &self,
        model: &Arc<Inspected>,
        arrival: Time,
    ) -> Result<Claim, Error> {
        let residents = vec![Recipe::Tokenizer(model.clone())];
        self.0.driver.claim(Demand { arrival, residents, ..Demand::default() }).await
    }

    pub(super) async fn draft(&self, attempt: &Attempt<'_>, model: &Arc<Inspected>) -> Result<Draft, Error> {
        let plain = |text: &str| {
            let _reservation = self.0.intake.reserve(text.len())?;
            let segments = vec![Segment::Markup(text.into())];
            Ok(Draft { segments, add_bos: true, stop: Vec::new(), usage: None, _reservation })
        };
        match (&attempt.request.input, &attempt.request.template) {
            (Input::Text(text), None) => plain(text),
            (Input::Tokens(_), None) => plain(""),
            (Input::Tokens(_), Some(_)) => {
                Err(Error::invalid("template", "cannot render a prompt of token ids"))
            }
            (Input::Text(text), Some(call)) => {
                self.run_template(call, &Chat::new(vec![Message::new("user", text)]), model, attempt.arrival)
                    .await
            }
            (Input::Chat(chat), call) => {
                let jinja = PluginCall::new("jinja", Value::Null);
                let calls = [call, &attempt.asked.options.template, &attempt.served.options.template];
                self.run_template(
                    calls.into_iter().flatten().next().unwrap_or(&jinja),
                    chat,
                    model,
                    attempt.arrival,
                )
                .await
            }
        }
    }

    async fn run_template(
        &self,
        call: &PluginCall,
        chat: &Chat,
        model: &Arc<Inspected>,
        arrival: Time,
    ) -> Result<Draft, Error> {
        let plugin = self.resolve(call, Kind::Template)?;
        let init =
            Init::Template(model.template_model(self.claim_tokenizer(model, arrival).await?.lexicon()));
        let template = self.0.sandbox.prepare(&plugin, init).await?;
        let claim = self
            .0
            .driver
            .claim(Demand { arrival, plugins: vec![template.clone()], ..Demand::default() })
            .await?;
        let request = TemplateRequest {
            params_json: call.with_variables(&chat.variables).params_json(),
            messages: chat.plugin_messages(),
            tools_json: chat.tools_json(),
            add_generation_prompt: chat.add_generation_prompt,
            unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        };
        let (prompt, usage) = template.render(claim.image(&template), request).await?;
        let _reservation =
            self.0.intake.reserve(text_bytes(&prompt.segments) + size_of_val(&*prompt.segments))?;
        Ok(Draft {
            segments: prompt.segments,
            add_bos: false,
            stop: prompt.stop,
            usage: Some(usage.into()),
            _reservation,
        })
    }

    /// At most `limit` tokens, after the request's `truncate`.
    pub(super) async fn encode(
        &self,
        attempt: &Attempt<'_>,
        model: &Arc<Inspected>,
        draft: Draft,
        limit: usize,
    ) -> Result<Vec<u32>, Error> {
        let truncate = attempt.request.truncate.filter(|&count| count <= limit);
        let encoded = if let Input::Tokens(tokens) = &attempt.request.input {
            match &tokens[truncate.map_or(0, |count| tokens.len().saturating_sub(count))..] {
                kept if kept.len() <= limit => Encoded::Tokens(kept.to_vec()),
                kept => Encoded::TooLong { at_least: kept.len(), exact: true },
            }
        } else {
            let claim = self.claim_tokenizer(model, attempt.arrival).await?;
            let overflow = truncate.map_or(Overflow::Refuse(limit), Overflow::KeepLast);
            let bytes = text_bytes(&draft.segments);
            self.0.intake.encode(bytes, move || draft.encode(&claim, overflow)).await??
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

impl Draft {
    fn encode(self, claim: &Claim, overflow: Overflow) -> Result<Encoded, Error> {
        let segments = self.segments.iter().map(|segment| match segment {
            Segment::Markup(text) => bulkhead_tokenizer::Segment::Markup(text),
            Segment::Text(text) => bulkhead_tokenizer::Segment::Text(text),
        });
        Ok(claim.lexicon().tokenizer.encode(&segments.collect::<Vec<_>>(), self.add_bos, overflow)?)
    }
}

fn text_bytes(segments: &[Segment]) -> usize {
    segments.iter().map(|(Segment::Markup(text) | Segment::Text(text))| text.len()).sum()
}
