//! From a request's input to the text of its prompt, through a chain of templates.
//!
//! The chain is the request's template, that of the router's name, that of the model's name, and `jinja`.
//! A template that rewrites the conversation hands it to the next. The first that renders ends the chain.
//! If a name locks its template, the templates before it may only rewrite.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use bulkhead_sandbox::{Image, Init, Kind, Prepared, Prompt, Rendering, Segment, TemplateRequest};
use bulkhead_tokenizer::{Encoded, Overflow, Tokenizer};
use serde_json::Value;

use super::output::PluginUsage;
use super::route::RoutedRequest;
use super::short_job;
use super::template_lock::{Lock, Owner};
use crate::continuation;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::Error;
use crate::inspect::ModelInfo;
use crate::intake::Reservation;
use crate::message::Message;
use crate::request::{Chat, Input, PluginCall};

const JINJA: &str = "jinja";

/// A prompt that is ready for the tokenizer.
pub(super) struct PromptText {
    segments: Vec<Segment>,
    /// The stop strings that the template asks for.
    pub stop: Vec<String>,
    /// What each template cost. It is empty for a plain prompt.
    pub template_usage: Vec<PluginUsage>,
    /// The source that `jinja` rendered, if that template wrote the prompt.
    pub jinja_source: Option<String>,
    /// False for a template's output, since a template writes its own BOS token.
    add_bos: bool,
    _reservation: Reservation,
}

impl Engine {
    /// Runs the request's templates, if it needs any. The guard must hold the model's tokenizer.
    pub(super) async fn prompt_text(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        model: &Arc<ModelInfo>,
    ) -> Result<PromptText, Error> {
        let plain = |text: &str| {
            Ok(PromptText {
                _reservation: self.0.intake.reserve(guard.share(), text.len())?,
                segments: vec![Segment::Markup(text.into())],
                stop: Vec::new(),
                template_usage: Vec::new(),
                jinja_source: None,
                add_bos: true,
            })
        };
        let lock = Lock::of(routed);
        if let Some(lock) = &lock {
            lock.check_request(routed.request)?;
        }
        // A plain prompt may spell control tokens, so it would be a way round a locked template.
        let chat = match (&routed.request.input, &routed.request.template, &lock) {
            (Input::Text(text), None, None) => return plain(text),
            (Input::Tokens(_), None, None) => return plain(""),
            (Input::Tokens(_), ..) => {
                return Err(Error::invalid("template", "cannot render a prompt of token ids"));
            }
            (Input::Text(text), ..) => Cow::Owned(Chat::new(vec![Message::new("user", text)])),
            (Input::Chat(chat), ..) => Cow::Borrowed(chat),
        };
        self.run_chain(guard, routed, chat, model).await
    }

    async fn run_chain(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        mut chat: Cow<'_, Chat>,
        model: &Arc<ModelInfo>,
    ) -> Result<PromptText, Error> {
        let jinja = PluginCall::new(JINJA, Value::Null);
        let lock = Lock::of(routed);
        let of_caller = routed.request.template.iter().map(|call| (call, Owner::Caller));
        let router = routed.requested.options.router.as_ref().map(|_| routed.requested);
        let of_router = router.and_then(|entry| Some((entry.options.template.as_ref()?, Owner::Router)));
        let of_model = routed.served.options.template.iter().chain([&jinja]).map(|call| (call, Owner::Model));
        let chain: Vec<_> = of_caller.chain(of_router).chain(of_model).collect();

        let (mut template_usage, mut rewritten_bytes) =
            (Vec::new(), self.0.intake.reserve(guard.share(), 0)?);
        for (call, owner) in chain {
            let (template, jinja_source) = self.prepare_template(guard, call, &chat, model).await?;
            let renders = !template.rewrites();
            if let Some(lock) = lock.as_ref().filter(|_| renders) {
                let named_tokens = &model.template_model(guard.tokenizer().vocabulary()).named_tokens;
                lock.check_renderer(call, owner, &chat, named_tokens)?;
            }
            let render = |template: Prepared, image: Image| {
                let request = template_request(call, &chat, renders);
                async move { template.render(&image, request).await }
            };
            let (rendering, usage) = short_job::run(guard, &template, Some(model), render).await?;
            template_usage.push(usage.into());
            match rendering {
                Rendering::Rewritten(conversation) => {
                    rewritten_bytes.grow(conversation.size_bytes())?;
                    chat = Cow::Owned(chat.rewritten(conversation)?);
                }
                Rendering::Prompt(Prompt { mut segments, stop }) => {
                    continuation::cut_at_tag(&chat, &mut segments)?;
                    let bytes = pieces(&segments).map(str::len).sum::<usize>() + size_of_val(&*segments);
                    let _reservation = self.0.intake.reserve(guard.share(), bytes)?;
                    return Ok(PromptText {
                        segments,
                        stop,
                        template_usage,
                        jinja_source,
                        add_bos: false,
                        _reservation,
                    });
                }
            }
        }
        Err(Error::internal("`jinja` rendered no prompt"))
    }

    /// Also returns the source that the template will render, if it is `jinja`.
    async fn prepare_template(
        &self,
        guard: &JobGuard,
        call: &PluginCall,
        chat: &Chat,
        model: &Arc<ModelInfo>,
    ) -> Result<(Prepared, Option<String>), Error> {
        let plugin = self.resolve_for(guard.share(), &call.name, Kind::Template)?;
        let mut template_model = model.template_model(guard.tokenizer().vocabulary());
        if let (Some(source), false) = (&model.manifest.chat_templates.tool_use, chat.tools.is_empty()) {
            Arc::make_mut(&mut template_model).chat_template = Some(source.clone());
        }
        let source = call.params["source"].as_str().or(template_model.chat_template.as_deref());
        let jinja_source = source.filter(|_| plugin.name() == JINJA).map(str::to_owned);
        Ok((self.prepare_plugin(guard, &plugin, Init::Template(template_model)).await?, jinja_source))
    }
}

impl PromptText {
    /// The pieces that join to the prompt.
    pub fn pieces(&self) -> impl Iterator<Item = &str> {
        pieces(&self.segments)
    }

    pub fn encode(self, tokenizer: &Tokenizer, overflow: Overflow) -> Result<Encoded, Error> {
        let segments = self.segments.iter().map(|segment| match segment {
            Segment::Markup(text) => bulkhead_tokenizer::Segment::Markup(text),
            Segment::Text(text) => bulkhead_tokenizer::Segment::Text(text),
        });
        Ok(tokenizer.encode(&segments.collect::<Vec<_>>(), self.add_bos, overflow)?)
    }
}

/// The chat's variables and the tag that marks a continued message are only for the template that `renders`.
fn template_request(call: &PluginCall, chat: &Chat, renders: bool) -> TemplateRequest {
    let (params_json, messages) = if renders {
        (call.with_variables(&chat.variables).params_json(), continuation::tagged_messages(chat))
    } else {
        (call.params_json(), chat.plugin_messages())
    };
    TemplateRequest {
        params_json,
        messages,
        tools_json: chat.tools_json(),
        add_generation_prompt: chat.add_generation_prompt,
        unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
    }
}

fn pieces(segments: &[Segment]) -> impl Iterator<Item = &str> {
    segments.iter().map(|(Segment::Markup(text) | Segment::Text(text))| text.as_str())
}
