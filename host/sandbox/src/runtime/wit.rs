//! The bindings for `wit/plugin.wit`, and conversions that keep them out of the public API.

pub(crate) use self::generated::Plugin;
pub(crate) use self::generated::bulkhead::plugin::{log, tokenizer, types};
pub(crate) use self::generated::exports::bulkhead::plugin::{
    filter, parser, rewriter, router, sampler, template,
};
use crate::init::{ParserModel, TemplateModel};
use crate::types::{
    Call, Candidate, Conversation, Decision, Ending, Event, FilterRequest, FilterUse, Message, ParserRequest,
    Plan, Prompt, Reasoning, Residency, RouterModel, RouterRequest, SamplerRequest, Segment, Summary,
    TemplateRequest, ToolCall,
};
use crate::vocabulary::Vocabulary;

mod generated {
    // The bindings are generated for the union of the worlds, so that they all share their types.
    // No plugin implements the union, so exports are looked up one interface at a time.
    wasmtime::component::bindgen!({
        path: "wit",
        inline: "package bulkhead:host;
            world plugin {
                include bulkhead:plugin/filter-plugin@0.1.1;
                include bulkhead:plugin/template-plugin@0.1.1;
                include bulkhead:plugin/rewriter-plugin@0.1.1;
                include bulkhead:plugin/router-plugin@0.1.1;
                include bulkhead:plugin/parser-plugin@0.1.1;
                include bulkhead:plugin/sampler-plugin@0.1.1;
            }",
        world: "bulkhead:host/plugin",
        imports: { "bulkhead:plugin/tokenizer": async | trappable, default: trappable },
        exports: { default: async },
    });
}

/// The export by which a template that rewrites is told from one that renders.
pub(super) const REWRITER: &str = "bulkhead:plugin/rewriter@0.1.1";

/// `extra-json` lets a later release add fields to a record without breaking old plugins.
fn no_extras() -> String {
    "{}".into()
}

fn team_extras(team: Option<String>) -> String {
    team.map_or_else(no_extras, |team| serde_json::json!({ "team": team }).to_string())
}

pub(super) fn vocabulary(vocabulary: &Vocabulary) -> filter::Vocabulary {
    filter::Vocabulary {
        bytes: vocabulary.bytes.clone(),
        offsets: vocabulary.offsets.clone(),
        special: vocabulary.special.clone(),
        end: vocabulary.end.clone(),
        extra_json: no_extras(),
    }
}

pub(super) fn filter_request(request: FilterRequest) -> filter::Request {
    let FilterRequest { params_json, prompt, max_tokens, seed, team } = request;
    filter::Request { params_json, prompt, max_tokens, seed, extra_json: team_extras(team) }
}

pub(super) fn ending(ending: Ending) -> filter::Ending {
    match ending {
        Ending::EndToken => filter::Ending::EndToken,
        Ending::StopString => filter::Ending::StopString,
        Ending::TokenLimit => filter::Ending::TokenLimit,
    }
}

pub(super) fn template_model(model: &TemplateModel) -> template::Model {
    let TemplateModel { chat_template, named_tokens, special_tokens } = model.clone();
    template::Model { chat_template, named_tokens, special_tokens, extra_json: no_extras() }
}

pub(super) fn template_request(request: TemplateRequest) -> template::Request {
    let TemplateRequest { params_json, messages, tools_json, add_generation_prompt, unix_time } = request;
    let messages = messages.into_iter().map(message).collect();
    template::Request {
        params_json,
        messages,
        tools_json,
        add_generation_prompt,
        unix_time,
        extra_json: no_extras(),
    }
}

pub(super) fn prompt(prompt: template::Prompt) -> Prompt {
    let segments = prompt.segments.into_iter().map(|segment| match segment {
        template::Segment::Markup(markup) => Segment::Markup(markup),
        template::Segment::Text(text) => Segment::Text(text),
    });
    Prompt { segments: segments.collect(), stop: prompt.stop }
}

pub(super) fn rewriter_request(request: TemplateRequest) -> rewriter::Request {
    let TemplateRequest { params_json, messages, tools_json, unix_time, .. } = request;
    let messages = messages.into_iter().map(message).collect();
    let conversation = rewriter::Conversation { messages, tools_json, extra_json: no_extras() };
    rewriter::Request { params_json, conversation, unix_time, extra_json: no_extras() }
}

pub(super) fn conversation(conversation: rewriter::Conversation) -> Conversation {
    let tool_call = |types::ToolCall { id, name, arguments_json }| ToolCall { id, name, arguments_json };
    let message = |types::Message { role, content, reasoning, tool_calls, tool_call_id, extra_json }| {
        let tool_calls = tool_calls.into_iter().map(tool_call).collect();
        Message { role, content, reasoning, tool_calls, tool_call_id, extra_json }
    };
    let messages = conversation.messages.into_iter().map(message).collect();
    Conversation { messages, tools_json: conversation.tools_json }
}

pub(super) fn parser_model(model: &ParserModel) -> parser::Model {
    let ParserModel { special_tokens, response_template_json } = model.clone();
    parser::Model { special_tokens, response_template_json, extra_json: no_extras() }
}

pub(super) fn parser_request(request: ParserRequest) -> parser::Request {
    parser::Request {
        params_json: request.params_json,
        tools_json: request.tools_json,
        call_required: request.call_required,
        parallel_calls: request.parallel_calls,
        response_format_json: request.response_format_json,
        chat_template: request.chat_template,
        prompt_tail: events_to_feed(request.prompt_tail),
        extra_json: no_extras(),
    }
}

pub(super) fn plan(plan: parser::ReplyPlan) -> Plan {
    let parser::ReplyPlan { reads_format, shows_tokens, filters, reasoning, memory_bytes, .. } = plan;
    let filter = |parser::FilterUse { name, params_json, after }| FilterUse { name, params_json, after };
    Plan {
        reads_format,
        shows_tokens,
        filters: filters.into_iter().map(filter).collect(),
        reasoning: reasoning.map(|parser::Reasoning { opening, closing }| Reasoning { opening, closing }),
        memory_bytes,
    }
}

pub(super) fn events_to_feed(events: Vec<Event>) -> Vec<parser::Event> {
    let event = |event| match event {
        Event::Content(text) => parser::Event::Content(text),
        Event::Control(name) => parser::Event::Control(name),
        Event::Reasoning(text) => parser::Event::Reasoning(text),
        Event::Call(Call { name, id }) => parser::Event::Call(parser::Call { name, id }),
        Event::Arguments(json) => parser::Event::Arguments(json),
    };
    events.into_iter().map(event).collect()
}

pub(super) fn parsed_events(events: Vec<parser::Event>) -> Vec<Event> {
    let event = |event| match event {
        parser::Event::Content(text) => Event::Content(text),
        parser::Event::Control(name) => Event::Control(name),
        parser::Event::Reasoning(text) => Event::Reasoning(text),
        parser::Event::Call(parser::Call { name, id }) => Event::Call(Call { name, id }),
        parser::Event::Arguments(json) => Event::Arguments(json),
    };
    events.into_iter().map(event).collect()
}

pub(super) fn parser_ending(ending: Ending) -> parser::Ending {
    match ending {
        Ending::EndToken => parser::Ending::EndToken,
        Ending::StopString => parser::Ending::StopString,
        Ending::TokenLimit => parser::Ending::TokenLimit,
    }
}

pub(super) fn sampler_vocabulary(given: &Vocabulary) -> sampler::Vocabulary {
    let filter::Vocabulary { bytes, offsets, special, end, extra_json } = vocabulary(given);
    sampler::Vocabulary { bytes, offsets, special, end, extra_json }
}

pub(super) fn sampler_request(request: SamplerRequest) -> sampler::Request {
    let SamplerRequest { params_json, prompt, max_tokens, seed, temperature } = request;
    sampler::Request { params_json, prompt, max_tokens, seed, temperature, extra_json: no_extras() }
}

pub(super) fn offered_candidates(candidates: &[Candidate]) -> Vec<sampler::Candidate> {
    candidates.iter().map(|&Candidate { token, logit }| sampler::Candidate { token, logit }).collect()
}

pub(super) fn kept_candidates(candidates: Vec<sampler::Candidate>) -> Vec<Candidate> {
    candidates.into_iter().map(|sampler::Candidate { token, logit }| Candidate { token, logit }).collect()
}

pub(super) fn summary(summary: Summary) -> sampler::Summary {
    let Summary { max, mean, deviation, log_sum_exp, entropy, tempered_sum } = summary;
    sampler::Summary { max, mean, deviation, log_sum_exp, entropy, tempered_sum }
}

pub(super) fn router_request(request: RouterRequest) -> router::Request {
    router::Request {
        params_json: request.params_json,
        messages: request.messages.into_iter().map(message).collect(),
        tools_json: request.tools_json,
        prompt_tokens_estimate: request.prompt_tokens_estimate,
        max_tokens: request.max_tokens,
        user: request.user,
        metadata: request.metadata,
        random: request.random,
        extra_json: team_extras(request.team),
    }
}

pub(super) fn router_model(model: RouterModel) -> router::Model {
    let RouterModel { name, labels, residency, context_tokens, running, waiting, would_evict } = model;
    let residency = match residency {
        Residency::Loaded => router::Residency::Loaded,
        Residency::Loading => router::Residency::Loading,
        Residency::Draining => router::Residency::Draining,
        Residency::Unloaded => router::Residency::Unloaded,
    };
    router::Model {
        name,
        labels,
        residency,
        context_tokens,
        running,
        waiting,
        would_evict,
        extra_json: no_extras(),
    }
}

pub(super) fn decision(decision: router::Decision) -> Decision {
    match decision {
        router::Decision::Serve(names) => Decision::Serve(names),
        router::Decision::Reject(reason) => Decision::Reject(reason),
    }
}

fn message(message: Message) -> types::Message {
    let Message { role, content, reasoning, tool_calls, tool_call_id, extra_json } = message;
    let tool_call = |ToolCall { id, name, arguments_json }| types::ToolCall { id, name, arguments_json };
    let tool_calls = tool_calls.into_iter().map(tool_call).collect();
    types::Message { role, content, reasoning, tool_calls, tool_call_id, extra_json }
}
