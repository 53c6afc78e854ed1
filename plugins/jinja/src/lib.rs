//! Renders a model's own chat template, or a caller's `source`, as `transformers` would.

mod python;
mod shield;
mod to_json;

use bulkhead_sdk::template::{Model, Prompt, Request, Template};
use bulkhead_sdk::{Empty, Error, Message, Result, ToolCall, export_template};
use minijinja::Environment;
use serde_json::{Map, Value, json};

use crate::shield::{ControlTokens, Shield};

const NAME: &str = "template";

struct Jinja {
    /// Holds the model's template. A model without a usable one can still be given a `source`.
    own: Result<Environment<'static>>,
    named_tokens: Vec<(String, String)>,
    control_tokens: ControlTokens,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    source: Option<String>,
    variables: Option<Map<String, Value>>,
}

impl Template for Jinja {
    type Config = Empty;
    type Params = Params;

    fn init(_: Empty, model: Model) -> Result<Self> {
        let remedy = r#"give one as "template": {"name": "jinja", "params": {"source": "..."}}"#;
        let own = match &model.chat_template {
            Some(source) => compile(source).map_err(|error| {
                Error::invalid(format!("this model's chat template is broken ({error}); {remedy}"))
            }),
            None => Err(Error::invalid(format!("this model has no chat template; {remedy}"))),
        };
        Ok(Jinja {
            own,
            named_tokens: model.named_tokens,
            control_tokens: ControlTokens::new(model.special_tokens)?,
        })
    }

    fn render(&self, mut request: Request<Params>) -> Result<Prompt> {
        let given = request.params.source.take().map(|source| compile(&source)).transpose();
        let given = given.map_err(|error| Error::invalid(format!("`source`: {error}")))?;
        let environment = given.as_ref().map_or_else(|| self.own.as_ref().map_err(Error::clone), Ok)?;

        let mut shield = Shield::new(&self.control_tokens);
        let context = self.context(request, &mut shield)?;
        match environment.get_template(NAME).and_then(|template| template.render(context)) {
            Ok(rendered) => Ok(shield.prompt(&rendered)),
            Err(error) => Err(match python::raised(&error) {
                Some(message) => Error::invalid(shield.restore(message)),
                None => Error::failed(shield.restore(&error.to_string())),
            }),
        }
    }
}

impl Jinja {
    fn context(&self, request: Request<Params>, shield: &mut Shield) -> Result<minijinja::Value> {
        let mut callers = request.params.variables.unwrap_or_default();
        let fixed = [
            ("messages", request.messages.into_iter().map(message).collect()),
            ("tools", if request.tools.is_empty() { Value::Null } else { request.tools.into() }),
            ("add_generation_prompt", request.add_generation_prompt.into()),
        ];
        for (name, value) in fixed {
            if callers.insert(name.to_owned(), value).is_some() {
                return Err(Error::invalid(format!(
                    "`variables` may not set `{name}`, which comes from the request"
                )));
            }
        }
        callers.entry("documents").or_insert(Value::Null);

        let mut context = vec![("strftime_now".to_owned(), python::strftime_at(request.unix_time))];
        context.extend(self.named_tokens.iter().map(|(name, token)| (name.clone(), token.into())));
        for (name, value) in callers {
            context.push((name, shield.cover(value)?));
        }
        Ok(context.into_iter().collect())
    }
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = python::environment();
    environment.add_template_owned(NAME, python::without_generation_tags(source))?;
    Ok(environment)
}

/// Templates test for keys, so an absent field gets none. But they print `content` unasked.
fn message(message: Message) -> Value {
    let tool_call = |ToolCall { id, name, arguments, .. }| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let has_tool_calls = !message.tool_calls.is_empty();
    let fields = [
        ("role", Some(message.role.into())),
        ("content", Some(message.content.unwrap_or_default().into())),
        ("reasoning_content", message.reasoning.map(Value::from)),
        ("tool_calls", has_tool_calls.then(|| message.tool_calls.into_iter().map(tool_call).collect())),
        ("tool_call_id", message.tool_call_id.map(Value::from)),
    ];
    let fields = fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    fields.chain(message.extra).collect()
}

export_template!(Jinja);
