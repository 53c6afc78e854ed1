//! Holds the output to a JSON schema, a regular expression, a list of choices or a Lark grammar.
//!
//! llguidance does the parsing. Where the grammar forces the next text, the mask holds one
//! token, so the server appends that text without waiting for the model.

mod coverage;
mod diagnose;
mod formats;
mod limits;
mod references;
mod rules;
mod schema;
mod tokens;
mod wide;

use std::fmt::Display;
use std::sync::Arc;

use bulkhead_sdk::filter::{Constraint, Ending, Filter, Request, Sequence, Token, Vocabulary};
use bulkhead_sdk::{Empty, Error, Result, export_filter};
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::TokEnv;
use llguidance::{ParserFactory, TokenParser};
use serde_json::Value;

use crate::tokens::Tokens;
use crate::wide::WideObject;

/// A lexer state takes up to 2 KiB, and all of them must fit the default memory limit.
const MAX_LEXER_STATES: usize = 25_000;
/// The parser holds an item for each key or branch that may come next. llguidance's own limits would
/// fail a request at 501 optional properties, long before the step's time runs out.
const MAX_ITEMS_IN_ROW: usize = 20_000;
const MAX_ITEMS_IN_STEP: usize = 500_000;
/// llguidance numbers symbols in 16 bits, and panics if there are more.
const MAX_SYMBOLS: usize = 65_000;

struct Grammar {
    factory: ParserFactory,
    tokens: Arc<Tokens>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    json_schema: Option<Value>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    lark: Option<String>,
}

impl Filter for Grammar {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
        let tokens = Arc::new(Tokens::new(vocabulary)?);
        let mut factory = ParserFactory::new_simple(&(tokens.clone() as TokEnv)).map_err(Error::failed)?;
        factory.quiet();
        factory.limits_mut().max_lexer_states = MAX_LEXER_STATES;
        factory.limits_mut().max_items_in_row = MAX_ITEMS_IN_ROW;
        factory.limits_mut().step_max_items = MAX_ITEMS_IN_STEP;
        factory.limits_mut().verbose_errors = false;
        Ok(Grammar { factory, tokens })
    }

    fn start(&self, request: Request<Params>) -> Result<impl Sequence> {
        let Params { json_schema, regex, choice, lark } = request.params;
        let (name, parser) = match (json_schema, regex, choice, lark) {
            (Some(schema), None, None, None) => ("json_schema", self.parser_for_schema(schema)),
            (None, Some(regex), None, None) => ("regex", self.parser(TopLevelGrammar::from_regex(&regex))),
            (None, None, Some(choices), None) => ("choice", self.parser_for_choices(choices)),
            (None, None, None, Some(lark)) => ("lark", self.parser(TopLevelGrammar::from_lark(lark))),
            _ => {
                return Err(Error::invalid(
                    "give exactly one of `json_schema`, `regex`, `choice` and `lark`",
                ));
            }
        };
        let refuse = |cause| Error::invalid(format!("`{name}`: {cause}"));
        let mut parser = parser.map_err(refuse)?;
        parser.start_without_prompt();
        if !self.tokens.has_bytes() {
            coverage::check(&parser, &self.tokens).map_err(refuse)?;
        }
        Ok(Parse { name, parser, tokens: &self.tokens, is_complete: false })
    }
}

impl Grammar {
    fn parser(&self, grammar: TopLevelGrammar) -> Result<TokenParser, String> {
        self.factory.create_parser(grammar).map_err(|error| format!("{error:#}"))
    }

    fn parser_for_schema(&self, schema: Value) -> Result<TokenParser, String> {
        let mut document = schema::normalize(&schema)?;
        let objects = wide::extract(&mut document)?;
        limits::check(&document)?;
        let mut parser = self.compile(document, &objects);
        // llguidance may still manage the whole schema. For example, it forbids an optional property that
        // no value can match, but fails on the same schema as a definition.
        if !objects.is_empty() && parser.is_err() {
            let document = schema::normalize(&schema)?;
            match limits::check(&document) {
                Ok(()) => parser = self.compile(document, &[]),
                Err(limit) if parser.as_ref().is_err_and(|cause| wide::was_stub_opened(cause)) => {
                    return Err(limit);
                }
                Err(_) => {}
            }
        }
        let compile = |document| limits::check(&document).and_then(|()| self.compile(document, &[]));
        parser.or_else(|cause| Err(diagnose::explain(&schema::normalize(&schema)?, &cause, compile)))
    }

    /// Compiles a normalized schema, and the wide objects that were taken out of it.
    fn compile(&self, document: Value, objects: &[WideObject]) -> Result<TokenParser, String> {
        let (mut grammar, mut lexer) = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(document))
            .to_internal(Some(self.tokens.clone()), self.factory.limits().clone())
            .map_err(|error| format!("{error:#}"))?;
        if !objects.is_empty() {
            rules::add(&mut grammar, &mut lexer, objects)?;
        }
        if grammar.num_symbols() > MAX_SYMBOLS {
            grammar = grammar.optimize();
        }
        if grammar.num_symbols() > MAX_SYMBOLS {
            return Err(format!("its grammar has over {MAX_SYMBOLS} symbols; make the schema smaller"));
        }
        let grammar = GrammarInit::Internal(grammar, lexer);
        self.factory.create_parser_from_init_default(grammar).map_err(|error| format!("{error:#}"))
    }

    fn parser_for_choices(&self, choices: Vec<String>) -> Result<TokenParser, String> {
        if choices.is_empty() {
            return Err("the list is empty; give at least one string".into());
        }
        // One terminal, so that the lexer takes the branches and the parser's item limit does not apply.
        let literals: Vec<_> = choices.into_iter().map(|choice| Value::String(choice).to_string()).collect();
        self.parser(TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))))
    }
}

struct Parse<'a> {
    /// The parameter that gave the grammar.
    name: &'static str,
    parser: TokenParser,
    tokens: &'a Tokens,
    /// Whether only an end token may follow.
    is_complete: bool,
}

impl Sequence for Parse<'_> {
    fn step(&mut self, appended: &[Token]) -> Result<Constraint> {
        self.consume(appended)?;
        if self.is_complete {
            return Ok(Constraint::only(self.tokens.vocabulary.end()));
        }
        let mut mask = Vec::from(self.parser.compute_mask().map_err(|error| self.explain(error))?);
        mask.resize(self.tokens.vocabulary.size().div_ceil(32) as usize, 0);
        Ok(Constraint::bits(mask))
    }

    /// Output that a limit or a stop string cut short is returned, and its finish reason says so.
    fn finish(&mut self, appended: &[Token], _: Ending) -> Result<()> {
        self.consume(appended)
    }
}

impl Parse<'_> {
    fn consume(&mut self, tokens: &[Token]) -> Result<()> {
        for &token in tokens {
            if !(self.is_complete && self.tokens.vocabulary.end().contains(&token)) {
                self.parser.consume_token(token).map_err(|error| self.explain(error))?;
                self.is_complete = self.parser.check_stop().map_err(Error::failed)?;
            }
        }
        Ok(())
    }

    fn explain(&self, error: impl Display) -> Error {
        match coverage::explain(&self.parser, self.tokens) {
            Some(cause) => Error::invalid(format!("`{}`: {cause}", self.name)),
            None => Error::failed(error),
        }
    }
}

/// llguidance reads a clock for its statistics, and an instance has none.
// SAFETY: nothing else in the module defines the symbol `now`.
#[unsafe(no_mangle)]
extern "C" fn now() -> f64 {
    0.0
}

export_filter!(Grammar);
