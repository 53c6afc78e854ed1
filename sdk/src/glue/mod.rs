//! Joins the SDK's traits to the generated bindings. Only the export macros may name this module.

pub mod filter;
pub mod parser;
pub mod rewriter;
pub mod router;
pub mod sampler;
pub mod template;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::thread::LocalKey;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::imports::bulkhead::plugin::types as wit;
use crate::{Error, Message, Result, ToolCall};

/// Implements a world's exports for the plugin `P`.
pub struct Exports<P>(PhantomData<P>);

/// The body of the export macros. A native build exports nothing, so that it still links.
#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($kind:ident, $plugin:ty) => {
        const _: () = {
            type BulkheadExports = $crate::glue::Exports<$plugin>;
            #[cfg(target_family = "wasm")]
    $crate::glue::$kind::export!(BulkheadExports with_types_in $crate::glue::$kind);
            #[cfg(not(target_family = "wasm"))]
            let _ = <BulkheadExports as $crate::glue::$kind::wit::Guest>::init;
        };
    };
}

thread_local! {
    static PLUGIN: Cell<Option<&'static dyn Any>> = const { Cell::new(None) };
}

/// Runs a plugin's `init` and keeps what it returns for the life of the instance.
fn install<C: DeserializeOwned, P: Any>(config_json: &str, init: impl FnOnce(C) -> Result<P>) -> Result<()> {
    // A panic is a bare trap to the server, which takes the cause from a log line of this form.
    std::panic::set_hook(Box::new(|panic| {
        let location = panic.location().map(|at| format!(" at {}:{}", at.file(), at.line()));
        let message = panic.payload_as_str().unwrap_or("no message");
        crate::log(format!("panicked{}: {message}", location.unwrap_or_default()));
    }));
    let plugin = init(parse("config", config_json)?)?;
    PLUGIN.set(Some(Box::leak(Box::new(plugin))));
    Ok(())
}

fn installed<P: Any>() -> Result<&'static P> {
    PLUGIN.get().and_then(|plugin| plugin.downcast_ref()).ok_or_else(|| Error::failed("`init` has not run"))
}

/// What a plugin's `start` has returned, in the instance that follows one sequence.
type Started<S> = RefCell<Option<Box<S>>>;

fn with_started<S: ?Sized, T>(
    started: &'static LocalKey<Started<S>>,
    call: impl FnOnce(&mut S) -> Result<T>,
) -> Result<T> {
    started.with_borrow_mut(|state| call(state.as_mut().ok_or_else(|| Error::failed("`start` has not run"))?))
}

/// Parses JSON, with the path of the field at fault in the error.
fn parse<T: DeserializeOwned>(what: &str, json: &str) -> Result<T> {
    let mut reader = serde_json::Deserializer::from_str(json);
    serde_path_to_error::deserialize(&mut reader).map_err(|error| match error.path().iter().len() {
        0 => Error::invalid(format!("{what}: {}", error.inner())),
        _ => Error::invalid(format!("{what}.{}: {}", error.path(), error.inner())),
    })
}

/// The team in a request's `extra-json`.
fn team(extra_json: &str) -> Result<Option<String>> {
    #[derive(serde::Deserialize)]
    struct Extra {
        team: Option<String>,
    }
    let extra = serde_json::from_str::<Extra>(extra_json);
    Ok(extra.map_err(|error| Error::failed(format!("extra-json: {error}")))?.team)
}

fn tools(json: Option<String>) -> Result<Vec<Value>> {
    json.map_or(Ok(Vec::new()), |json| parse("tools", &json))
}

fn message(message: wit::Message) -> Message {
    let tool_call = |call: wit::ToolCall| ToolCall {
        id: call.id,
        name: call.name,
        arguments: serde_json::from_str(&call.arguments_json).unwrap_or(Value::String(call.arguments_json)),
    };
    Message {
        role: message.role,
        content: message.content,
        reasoning: message.reasoning,
        tool_calls: message.tool_calls.into_iter().map(tool_call).collect(),
        tool_call_id: message.tool_call_id,
        extra: serde_json::from_str(&message.extra_json).unwrap_or_default(),
    }
}

impl From<Error> for wit::Error {
    fn from(error: Error) -> wit::Error {
        match error {
            Error::InvalidParams(message) => wit::Error::InvalidParams(message),
            Error::Failed(message) => wit::Error::Failed(message),
        }
    }
}
