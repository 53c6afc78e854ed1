//! The bindings for `wit/plugin.wit`, and conversions that keep them out of the public API.

pub(crate) use self::generated::Plugin;
pub(crate) use self::generated::bulkhead::plugin::{log, tokenizer, types};
pub(crate) use self::generated::exports::bulkhead::plugin::{filter, router, template};
use crate::init::TemplateModel;
use crate::types::{
    Decision, Ending, FilterRequest, Message, Prompt, Residency, RouterModel, RouterRequest, Segment,
    TemplateRequest, ToolCall,
};
use crate::vocabulary::Vocabulary;

mod generated {
    // The bindings are generated for the union of the three worlds, so that all three share their
    // types. No plugin implements the union, so exports are looked up one interface at a time.
    wasmtime::component::bindgen!({
        path: "wit",
        inline: "package bulkhead:host;
            world plugin {
                include bulkhead:plugin/filter-plugin@0.1.0;
                include bulkhead:plugin/template-plugin@0.1.0;
                include bulkhead:plugin/router-plugin@0.1.0;
            }",
        world: "bulkhead:host/plugin",
        imports: { default: trappable },
        exports: { default: async },
    });
}

/// `extra-json` lets a later release add fields to a record without breaking old plugins. None has
/// been added to these records yet.
fn no_extras() -> String {
    "{}".into()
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
    let FilterRequest { params_json, prompt, max_tokens, seed } = request;
    filter::Request { params_json, prompt, max_tokens, seed, extra_json: no_extras() }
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
        extra_json: no_extras(),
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
