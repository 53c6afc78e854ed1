//! Splits an assistant's reply into reasoning, content and tool calls, as its pieces arrive.
//!
//! | Format | A call |
//! |---|---|
//! | Hermes, Qwen | `<tool_call>{"name": "f", "arguments": {}}</tool_call>` |
//! | Granite 3 | `[{"name": "f", "arguments": {}}]` after `<tool_call>` or `<\|tool_call\|>` |
//! | Llama 3, and enforced calls | only `{"name": "f", "parameters": {}}`, perhaps after `<\|python_tag\|>` |
//! | Mistral | `[TOOL_CALLS][{"name": "f", "arguments": {}}]` or `[TOOL_CALLS]f[ARGS]{}` |
//!
//! Text that looks like a call stays content unless it is a well-formed call of one of the request's tools.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::event::{ParseOptions, ReplyEvent};

const THINK: &str = "<think>";
const THINK_END: &str = "</think>";
const HERMES: &str = "<tool_call>";
const HERMES_END: &str = "</tool_call>";
const GRANITE: &str = "<|tool_call|>";
const LLAMA: &str = "<|python_tag|>";
const MISTRAL: &str = "[TOOL_CALLS]";
const MISTRAL_ID: &str = "[CALL_ID]";
const MISTRAL_ARGS: &str = "[ARGS]";

pub(crate) struct ReplyParser {
    options: ParseOptions,
    state: State,
    /// Text whose meaning depends on what follows.
    pending: String,
    /// Whitespace that comes next only separates parts, and is dropped.
    between_parts: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// At the start of the reply or just after its reasoning, where a call needs no marker.
    Start {
        may_think: bool,
    },
    Reasoning,
    Content,
    /// From `<tool_call>` to its end tag.
    TaggedCall,
    /// Calls that run to the end of the reply.
    TrailingCalls,
}

impl ReplyParser {
    /// `prompt_tail` is the end of the prompt, where a chat template may have opened the `<think>` block.
    pub fn new(options: ParseOptions, prompt_tail: &[u8]) -> Self {
        let thinking = options.reasoning && prompt_tail.trim_ascii_end().ends_with(THINK.as_bytes());
        let state = if thinking { State::Reasoning } else { State::Start { may_think: options.reasoning } };
        Self { options, state, pending: String::new(), between_parts: thinking }
    }

    /// Whether the control token with this name is markup, and so must be pushed although it adds no text.
    pub fn reads_control_token(&self, name: &str) -> bool {
        (self.options.reasoning && [THINK, THINK_END].contains(&name))
            || (self.has_tools()
                && [HERMES, HERMES_END, GRANITE, LLAMA, MISTRAL, MISTRAL_ID, MISTRAL_ARGS].contains(&name))
    }

    /// Returns the events that `text` makes certain. With `is_last`, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<ReplyEvent> {
        self.pending += text;
        let mut events = Vec::new();
        while let Some(state) = self.advance(&mut events, is_last) {
            self.state = state;
        }
        events.retain(|event| !matches!(event, ReplyEvent::Reasoning(text) | ReplyEvent::Content(text) if text.is_empty()));
        events
    }

    /// Consumes as much pending text as the current state can. Returns the next state, or `None` to wait
    /// for more text.
    fn advance(&mut self, events: &mut Vec<ReplyEvent>, is_last: bool) -> Option<State> {
        if self.between_parts {
            self.take(self.pending.len() - self.pending.trim_start().len());
            self.between_parts = self.pending.is_empty();
        }
        match self.state {
            State::Start { may_think } => self.start(may_think, is_last),
            State::Reasoning => {
                let (end, marker) = self.find_marker(&[THINK_END], is_last);
                let length = self.pending[..end].trim_end().len();
                events.push(ReplyEvent::Reasoning(self.take(length)));
                self.skip_past(end - length + marker?.len());
                Some(State::Start { may_think: false })
            }
            State::Content => {
                let markers: &[_] = if self.has_tools() { &[HERMES, GRANITE, MISTRAL, LLAMA] } else { &[] };
                let (end, marker) = self.find_marker(markers, is_last);
                events.push(ReplyEvent::Content(self.take(end)));
                Some(if marker? == HERMES { State::TaggedCall } else { State::TrailingCalls })
            }
            State::TaggedCall => self.tagged_call(events, is_last),
            State::TrailingCalls => {
                if is_last {
                    let text = std::mem::take(&mut self.pending);
                    events.extend(
                        self.call_events(trailing_calls(&text)).unwrap_or(vec![ReplyEvent::Content(text)]),
                    );
                }
                None
            }
        }
    }

    fn start(&mut self, may_think: bool, is_last: bool) -> Option<State> {
        let text = self.pending.trim_start();
        if may_think && text.starts_with(THINK) {
            self.skip_past(self.pending.len() - text.len() + THINK.len());
            return Some(State::Reasoning);
        }
        // Any other JSON is streamed as content, as soon as its first key shows that it is not a call.
        let compact: String = text.chars().filter(|char| !char.is_whitespace()).take(16).collect();
        let openings: &[&str] = if self.has_tools() { &[r#"{"name""#, r#"{"type":"functi"#] } else { &[] };
        if openings.iter().any(|opening| compact.starts_with(opening)) {
            return Some(State::TrailingCalls);
        }
        let undecided = (may_think && THINK.starts_with(text))
            || openings.iter().any(|opening| opening.starts_with(&compact));
        (is_last || !undecided).then_some(State::Content)
    }

    fn tagged_call(&mut self, events: &mut Vec<ReplyEvent>, is_last: bool) -> Option<State> {
        // An argument may itself spell the end tag, so the JSON says where the call ends.
        let mut values =
            serde_json::Deserializer::from_str(&self.pending[HERMES.len()..]).into_iter::<&RawValue>();
        let calls = match values.next() {
            None if !is_last => return None,
            Some(Err(error)) if error.is_eof() && !is_last => return None,
            value => value.and_then(|json| one_or_more_calls(json.ok()?.get())),
        };
        let rest = self.pending[HERMES.len() + values.byte_offset()..].trim_start();
        let Some(calls) = self.call_events(calls) else {
            events.push(ReplyEvent::Content(self.take(HERMES.len())));
            return Some(State::Content);
        };
        if HERMES_END.starts_with(rest) && rest != HERMES_END && !is_last {
            return None;
        }
        events.extend(calls);
        self.skip_past(self.pending.len() - rest.strip_prefix(HERMES_END).unwrap_or(rest).len());
        Some(State::Content)
    }

    /// Finds the first marker. If there is none, returns where the pending text may end in part of a marker.
    fn find_marker(&self, markers: &[&'static str], is_last: bool) -> (usize, Option<&'static str>) {
        let whole =
            markers.iter().filter_map(|&marker| Some((self.pending.find(marker)?, Some(marker)))).min();
        let may_begin =
            |&at: &usize| !is_last && markers.iter().any(|marker| marker.starts_with(&self.pending[at..]));
        let begun = self.pending.char_indices().map(|(at, _)| at).find(may_begin);
        whole.unwrap_or((begun.unwrap_or(self.pending.len()), None))
    }

    /// Returns `None` unless every call names one of the request's tools and has an object as its arguments.
    fn call_events(&self, calls: Option<Vec<Call>>) -> Option<Vec<ReplyEvent>> {
        let events = |call: Call| {
            let arguments = call
                .arguments
                .map_or("{}".into(), |raw| serde_json::from_str(raw.get()).unwrap_or(raw.get().to_owned()));
            let is_object =
                serde_json::from_str::<&RawValue>(&arguments).is_ok_and(|raw| raw.get().starts_with('{'));
            (is_object && self.options.tool_names.contains(&call.name))
                .then_some([ReplyEvent::ToolCall { name: call.name }, ReplyEvent::ToolArguments(arguments)])
        };
        let calls = calls.filter(|calls| !calls.is_empty())?;
        Some(calls.into_iter().map(events).collect::<Option<Vec<_>>>()?.concat())
    }

    fn has_tools(&self) -> bool {
        !self.options.tool_names.is_empty()
    }

    fn take(&mut self, bytes: usize) -> String {
        self.pending.drain(..bytes).collect()
    }

    fn skip_past(&mut self, bytes: usize) {
        self.take(bytes);
        self.between_parts = true;
    }
}

#[derive(Deserialize)]
struct Call {
    name: String,
    /// An object, or a string that holds one.
    #[serde(alias = "parameters")]
    arguments: Option<Box<RawValue>>,
}

fn one_or_more_calls(json: &str) -> Option<Vec<Call>> {
    serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|call| vec![call])).ok()
}

fn trailing_calls(text: &str) -> Option<Vec<Call>> {
    let (mut rest, mut calls) = (text.trim(), Vec::new());
    while !rest.is_empty() {
        let after_marker = [GRANITE, MISTRAL, LLAMA, ";"].iter().find_map(|marker| rest.strip_prefix(marker));
        rest = after_marker.unwrap_or(rest).trim_start();
        if rest.starts_with('[') {
            calls.extend(read::<Vec<Call>>(&mut rest)?);
        } else if rest.starts_with('{') {
            // With no marker and no arguments, the object is more likely an answer that has a `name`.
            calls.push(
                read::<Call>(&mut rest).filter(|call| call.arguments.is_some() || after_marker.is_some())?,
            );
        } else {
            let head;
            (head, rest) = rest.split_once(MISTRAL_ARGS)?;
            let name = head.split(MISTRAL_ID).next()?.trim().into();
            calls.push(Call { name, arguments: Some(read(&mut rest)?) });
        }
    }
    Some(calls)
}

/// Reads one JSON value off the front of `text`.
fn read<T: serde::de::DeserializeOwned>(text: &mut &str) -> Option<T> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    *text = text[values.byte_offset()..].trim_start();
    Some(value)
}

#[cfg(test)]
mod tests;
