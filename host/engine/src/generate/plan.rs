//! Asks a request's parsers how to run it, before it waits for memory.

use std::sync::Arc;

use bulkhead_sandbox::{Event, FilterUse, Image, Init, Kind, ParserRequest, Plan, Prepared, Reasoning};
use bulkhead_tokenizer::Vocabulary;
use serde_json::Value;

use super::parsers::PreparedParser;
use super::route::RoutedRequest;
use super::short_job;
use crate::engine::Engine;
use crate::engine_core::JobGuard;
use crate::error::{Error, quoted};
use crate::inspect::ModelInfo;
use crate::intake::Reservation;
use crate::reply::format::default_parser;
use crate::request::{Origin, PluginCall, Request};

/// How much of the prompt's end a parser is shown. The contract in `wit/` states this figure.
const PROMPT_TAIL_TOKENS: usize = 256;

/// What a request's parsers have asked for, taken together.
#[derive(Default)]
pub(super) struct ReplyPlan {
    /// In the order in which they are fed.
    pub parsers: Vec<PreparedParser>,
    /// What every parser is told, apart from its own parameters.
    pub request: ParserRequest,
    pub filters: Vec<FilterUse>,
    pub reasoning: Option<Reasoning>,
    /// Whether some parser may withhold part of the output.
    pub hides_tokens: bool,
    /// The name of the first parser that reads the model's format.
    format_parser: Option<String>,
    /// Whether that parser has taken on the required call and the response format.
    is_enforced: bool,
    /// They cover the filters' parameters, which a parser can make as large as it likes.
    reservations: Vec<Reservation>,
}

impl Engine {
    /// `chat_template` is the Jinja source that wrote `prompt`. The guard must hold the model's tokenizer.
    pub(super) async fn plan_reply(
        &self,
        guard: &mut JobGuard,
        routed: &RoutedRequest<'_>,
        model: &Arc<ModelInfo>,
        prompt: &[u32],
        chat_template: Option<String>,
    ) -> Result<ReplyPlan, Error> {
        let request = routed.request;
        let calls: Vec<_> = routed.parsers().collect();
        let needs_format = request.parse_reply.is_some() || request.thinking_token_budget.is_some();
        if calls.is_empty() && !needs_format {
            return Ok(ReplyPlan::default());
        }

        let own = &model.manifest.chat_templates;
        let is_replaced = chat_template.is_some() && ![&own.default, &own.tool_use].contains(&&chat_template);
        let default = default_parser(
            chat_template.as_deref().or(own.default.as_deref()),
            model.manifest.response_template.is_some() && !is_replaced,
        );
        let request =
            parser_request(request, prompt_tail(prompt, guard.tokenizer().vocabulary()), chat_template);
        let mut plan = ReplyPlan { request, ..ReplyPlan::default() };
        plan.reservations.push(self.0.intake.reserve(guard.share(), plan.request_bytes())?);
        for (call, origin) in calls {
            self.add_parser(&mut plan, guard, model, call, origin).await?;
        }
        if needs_format && plan.format_parser.is_none() {
            self.add_parser(&mut plan, guard, model, &PluginCall::new(default, Value::Null), Origin::Request)
                .await?;
            plan.parsers.rotate_right(1);
        }
        if let Some(grammar) = plan.missing_grammar()? {
            plan.reservations.push(self.0.intake.reserve(guard.share(), grammar.params_json.len())?);
            plan.filters.push(grammar);
        }
        Ok(plan)
    }

    async fn add_parser(
        &self,
        plan: &mut ReplyPlan,
        guard: &mut JobGuard,
        model: &Arc<ModelInfo>,
        call: &PluginCall,
        origin: Origin,
    ) -> Result<(), Error> {
        let plugin = self.resolve_for(guard.share(), &call.name, Kind::Parser)?;
        let init = Init::Parser(model.parser_model(guard.tokenizer().vocabulary()));
        let prepared = self.prepare_plugin(guard, &plugin, init).await?;
        let mut parser =
            PreparedParser { prepared, params_json: call.params_json(), origin, is_builtin_format: false };
        let ask = |prepared: Prepared, image: Image| {
            let request = parser.request(&plan.request);
            async move { prepared.plan(&image, request).await }
        };
        let asked = short_job::run(guard, &parser.prepared, Some(model), ask).await;
        let (asked, _) = asked.map_err(|error| error.set_by(&parser.origin))?;
        let filters_bytes: usize = asked.filters.iter().map(|filter| filter.params_json.len()).sum();
        plan.reservations
            .push(self.0.intake.reserve(guard.share(), parser.params_json.len() + filters_bytes)?);
        parser.is_builtin_format = plugin.is_builtin() && asked.reads_format && plan.format_parser.is_none();
        plan.add(parser, asked);
        Ok(())
    }
}

impl ReplyPlan {
    /// The memory that the parsers' requests take.
    pub fn request_bytes(&self) -> usize {
        let ParserRequest { tools_json, response_format_json, chat_template, prompt_tail, .. } =
            &self.request;
        let texts = [tools_json, response_format_json, chat_template].into_iter().flatten();
        let texts = texts.chain(self.parsers.iter().map(|parser| &parser.params_json));
        texts.map(String::len).chain(prompt_tail.iter().map(Event::size_bytes)).sum()
    }

    fn add(&mut self, mut parser: PreparedParser, asked: Plan) {
        let Plan { reads_format, shows_tokens, filters, reasoning, memory_bytes } = asked;
        // The model can write only one format, so a second parser of formats reads and does not constrain.
        match (reads_format, &self.format_parser) {
            (true, Some(_)) => {}
            (true, None) => {
                self.format_parser = Some(parser.prepared.name().into());
                self.is_enforced = !filters.is_empty();
                self.filters.extend(filters);
                self.reasoning = reasoning;
            }
            (false, _) => self.filters.extend(filters),
        }
        self.hides_tokens |= !shows_tokens;
        parser.prepared = parser.prepared.limited_to(memory_bytes.unwrap_or(u64::MAX));
        self.parsers.push(parser);
    }

    /// The filter that keeps the request's constraints if the parser of the format only reads.
    fn missing_grammar(&self) -> Result<Option<FilterUse>, Error> {
        let Some(parser) = self.format_parser.as_deref().filter(|_| !self.is_enforced) else {
            return Ok(None);
        };
        if self.request.call_required {
            let problem = format!(
                "{} cannot enforce a call; name another, or leave the choice of a tool open",
                quoted(parser)
            );
            return Err(Error::invalid("parser", problem));
        }
        // If the prompt has begun the reasoning, an answer from the first token would be read as reasoning.
        let open_reasoning = self.reasoning.as_ref().filter(|reasoning| reasoning.opening.is_none());
        let after = open_reasoning.map(|reasoning| reasoning.closing.clone());
        let grammar = |params_json| FilterUse { name: "builtin:grammar".into(), params_json, after };
        Ok(self.request.response_format_json.clone().map(grammar))
    }
}

fn parser_request(
    request: &Request,
    prompt_tail: Vec<Event>,
    chat_template: Option<String>,
) -> ParserRequest {
    let of_prompt =
        ParserRequest { prompt_tail, chat_template, parallel_calls: true, ..ParserRequest::default() };
    let Some(options) = &request.parse_reply else { return of_prompt };
    let tools = request.callable_tools();
    ParserRequest {
        tools_json: serde_json::to_string(&tools).ok().filter(|_| !tools.is_empty()),
        call_required: options.call_required,
        parallel_calls: options.parallel_calls,
        response_format_json: options.response_format.as_ref().map(Value::to_string),
        ..of_prompt
    }
}

fn prompt_tail(prompt: &[u32], vocabulary: &Vocabulary) -> Vec<Event> {
    let tail = &prompt[prompt.len().saturating_sub(PROMPT_TAIL_TOKENS)..];
    let event = |tokens: &[u32]| {
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|&token| vocabulary.token_bytes(token)).copied().collect();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        if vocabulary.is_special(tokens[0]) { Event::Control(text) } else { Event::Content(text) }
    };
    tail.chunk_by(|&a, &b| !vocabulary.is_special(a) && !vocabulary.is_special(b)).map(event).collect()
}
