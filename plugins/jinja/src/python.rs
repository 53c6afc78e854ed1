//! What templates on the Hub expect of Python's Jinja and of `transformers`.

use std::fmt::{self, Write};

use minijinja::machinery::{Token, WhitespaceConfig, tokenize};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, filters, tests};

use crate::to_json::to_json;

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(write!(out, "{}", Str(value))?));
    environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("string", |value: &Value| Str(value).to_string());
    environment.add_filter(
        "length",
        |value: &Value| if value.is_undefined() { Ok(0) } else { filters::length(value) },
    );
    environment.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String)
    });
    environment
}

/// `strftime_now`, for a request made at this time. It is in UTC.
pub fn strftime_at(unix_time: u64) -> Value {
    Value::from_function(move |format: &str| {
        let now = jiff::Timestamp::from_second(unix_time.try_into().unwrap_or(i64::MAX));
        now.and_then(|now| jiff::fmt::strtime::format(format, now))
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    })
}

/// The message, if the template itself called `raise_exception`.
pub fn raised(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.find_map(|cause| cause.downcast_ref::<Raised>()).map(|raised| raised.0.as_str())
}

/// A `generation` block only marks text for training, so it becomes a `with` block, which scopes
/// the same way. minijinja has no custom tags, but its lexer tells a tag from text that looks like one.
pub fn without_generation_tags(source: &str) -> String {
    let tokens = tokenize(source, false, Default::default(), WhitespaceConfig::default());
    let (mut rewritten, mut copied, mut opens_block) = (String::new(), 0, false);
    for (token, span) in tokens.map_while(Result::ok) {
        if let (true, Token::Ident(tag @ ("generation" | "endgeneration"))) = (opens_block, &token) {
            rewritten += &source[copied..span.start_offset as usize];
            rewritten += if *tag == "generation" { "with" } else { "endwith" };
            copied = span.end_offset as usize;
        }
        opens_block = matches!(token, Token::BlockStart);
    }
    rewritten + &source[copied..]
}

#[derive(Debug)]
struct Raised(String);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Raised {}

/// Prints as Python's `str` does, which uses `repr` inside lists and dicts.
struct Str<'a>(&'a Value);

impl fmt::Display for Str<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = match self.0.kind() {
            ValueKind::Seq => ('[', ']'),
            ValueKind::Map => ('{', '}'),
            _ => return self.0.fmt(f),
        };
        f.write_char(open)?;
        for (index, item) in self.0.try_iter().into_iter().flatten().enumerate() {
            f.write_str(if index == 0 { "" } else { ", " })?;
            repr(&item, f)?;
            if self.0.kind() == ValueKind::Map {
                f.write_str(": ")?;
                repr(&self.0.get_item(&item).unwrap_or_default(), f)?;
            }
        }
        f.write_char(close)
    }
}

fn repr(value: &Value, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(text) = value.as_str() else { return write!(f, "{}", Str(value)) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    f.write_char(quote)?;
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' | '\\' => write!(f, "{}", character.escape_default())?,
            _ if character == quote => write!(f, "\\{quote}")?,
            _ if character.is_control() => write!(f, "\\x{:02x}", u32::from(character))?,
            _ => f.write_char(character)?,
        }
    }
    f.write_char(quote)
}
