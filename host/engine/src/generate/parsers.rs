//! A sequence's stack of parsers.

use bulkhead_sandbox::{Ending, Event, Parser, ParserRequest, Prepared};

use super::output::{PluginUsage, Token, Update};
use super::shown_tokens::ShownTokens;
use crate::engine_core::JobGuard;
use crate::error::Error;
use crate::reply::event::ReplyEvent;
use crate::request::Origin;

pub(super) struct PreparedParser {
    pub prepared: Prepared,
    pub params_json: String,
    pub origin: Origin,
    /// Whether it is a built-in, and the first of its stack that reads the model's format.
    pub is_builtin_format: bool,
}

pub(super) struct Parsers {
    stack: Vec<Parser>,
    /// `None` if no parser withholds anything.
    shown_tokens: Option<ShownTokens>,
    /// How many tokens have been fed since the last event with text.
    unreported_tokens: usize,
    pub reasoning_tokens: usize,
}

impl PreparedParser {
    pub fn request(&self, shared: &ParserRequest) -> ParserRequest {
        ParserRequest { params_json: self.params_json.clone(), ..shared.clone() }
    }
}

impl Parsers {
    pub async fn start(
        parsers: &[PreparedParser],
        request: &ParserRequest,
        hides_tokens: bool,
        guard: &JobGuard,
    ) -> Result<Self, Error> {
        let mut stack = Vec::new();
        for parser in parsers {
            let started =
                parser.prepared.start_parser(guard.image(&parser.prepared), parser.request(request));
            let blame = |error| Error::from(error).of_plugin(parser.prepared.name()).set_by(&parser.origin);
            stack.push(started.await.map_err(blame)?);
        }
        Ok(Self {
            stack,
            shown_tokens: hides_tokens.then(ShownTokens::default),
            unreported_tokens: 0,
            reasoning_tokens: 0,
        })
    }

    /// Adds the events to an update, and removes from its tokens whatever the parsers withhold. The last
    /// update has an `ending`.
    pub async fn parse(&mut self, update: &mut Update, ending: Option<Ending>) -> Result<(), Error> {
        if self.stack.is_empty() {
            return Ok(());
        }
        let mut events: Vec<_> = update.tokens.iter().flat_map(output_events).collect();
        for parser in &mut self.stack {
            events = parser.feed(events, update.tokens.len()).await?;
            if let Some(ending) = ending {
                events.extend(parser.finish(ending).await?);
            }
        }
        for event in events.into_iter().filter_map(ReplyEvent::from_parser) {
            event.append_to(&mut update.events);
        }
        self.count_reasoning(update);
        if let Some(shown_tokens) = &mut self.shown_tokens {
            let text: String = update.events.iter().filter_map(ReplyEvent::text).collect();
            update.tokens = shown_tokens.push(std::mem::take(&mut update.tokens), &text, ending.is_some());
            // No parser has seen the alternatives, and they may spell what one would withhold.
            for token in update.prompt.iter_mut().chain(&mut update.tokens) {
                token.alternatives = Vec::new();
            }
        }
        Ok(())
    }

    /// Events do not say which tokens they stand for, so the tokens that led up to an update's events are
    /// shared among those by the length of their text.
    fn count_reasoning(&mut self, update: &Update) {
        self.unreported_tokens += update.tokens.len();
        let bytes = |event: &ReplyEvent| event.text().map_or(0, str::len);
        let all_bytes: usize = update.events.iter().map(bytes).sum();
        let reasoning = update.events.iter().filter(|event| matches!(event, ReplyEvent::Reasoning(_)));
        let reasoning_bytes: usize = reasoning.map(bytes).sum();
        if let Some(tokens) = (self.unreported_tokens * reasoning_bytes).checked_div(all_bytes) {
            self.reasoning_tokens += tokens;
            self.unreported_tokens = 0;
        }
    }

    pub fn usage(&self) -> impl Iterator<Item = PluginUsage> {
        self.stack.iter().map(|parser| parser.usage().into())
    }
}

/// A control token can have text too, which was held back because it might have begun a stop string.
fn output_events(token: &Token) -> impl Iterator<Item = Event> {
    let text = (!token.text.is_empty()).then(|| Event::Content(token.text.clone()));
    let control = token.special.then(|| Event::Control(String::from_utf8_lossy(&token.bytes).into_owned()));
    text.into_iter().chain(control)
}
