//! Renders a model's own chat template, or a caller's `source`, as `transformers` would.
//!
//! Unlike `transformers`, it lets no template drop a message in silence.

mod dropped;
mod escape;
mod message;
mod python;
mod to_json;

use bulkhead_sdk::template::{Model, Prompt, Request, Template};
use bulkhead_sdk::{Empty, Error, Message, Result, export_template};
use minijinja::Environment;
use serde_json::{Map, Value};

use crate::escape::{ControlTokens, Escaper};
use crate::message::{Arguments, NullContent};

const NAME: &str = "template";

struct Jinja {
    /// An error here fails only the requests that give no `source`.
    model_template: Result<Compiled>,
    named_tokens: Vec<(String, String)>,
    control_tokens: ControlTokens,
}

struct Compiled {
    environment: Environment<'static>,
    knows_developer_role: bool,
    /// A template that never looks at a role, such as `{{ messages[-1].content }}`, picks its messages
    /// on purpose.
    reads_roles: bool,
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
        let model_template = match &model.chat_template {
            Some(source) => compile(source).map_err(|error| {
                Error::invalid(format!("this model's chat template is broken ({error}); {remedy}"))
            }),
            None => Err(Error::invalid(format!("this model has no chat template; {remedy}"))),
        };
        Ok(Jinja {
            model_template,
            named_tokens: model.named_tokens,
            control_tokens: ControlTokens::new(model.special_tokens)?,
        })
    }

    fn render(&self, mut request: Request<Params>) -> Result<Prompt> {
        let given = request.params.source.take().map(|source| compile(&source)).transpose();
        let given = given.map_err(|error| Error::invalid(format!("`source`: {error}")))?;
        let template =
            given.as_ref().map_or_else(|| self.model_template.as_ref().map_err(Error::clone), Ok)?;

        let mut messages = std::mem::take(&mut request.messages);
        for message in &mut messages {
            if message.role == "developer" && !template.knows_developer_role {
                message.role = "system".into();
            }
        }
        let mut escaper = Escaper::new(&self.control_tokens);
        let variables = self.variables(request, &mut escaper)?;
        let mut renderer = Renderer { template, variables, escaper, null_content: NullContent::Empty };
        renderer.choose_null_content(&messages);
        let rendered = renderer.render_every_message(messages)?;
        Ok(renderer.escaper.prompt(&rendered))
    }
}

impl Jinja {
    /// Everything that a template sees, apart from `messages`.
    fn variables(&self, request: Request<Params>, escaper: &mut Escaper) -> Result<minijinja::Value> {
        let mut from_caller = request.params.variables.unwrap_or_default();
        let from_request = [
            ("messages", Value::Null),
            ("tools", if request.tools.is_empty() { Value::Null } else { request.tools.into() }),
            ("add_generation_prompt", request.add_generation_prompt.into()),
        ];
        for (name, value) in from_request {
            if from_caller.insert(name.to_owned(), value).is_some() {
                return Err(Error::invalid(format!(
                    "`variables` may not set `{name}`, which comes from the request"
                )));
            }
        }
        from_caller.entry("documents").or_insert(Value::Null);

        let mut variables = vec![("strftime_now".to_owned(), python::strftime_at(request.unix_time))];
        variables.extend(self.named_tokens.iter().map(|(name, token)| (name.clone(), token.into())));
        for (name, value) in from_caller {
            variables.push((name, escaper.escape(value)?));
        }
        Ok(variables.into_iter().collect())
    }
}

/// Renders one request. Its output is still escaped.
struct Renderer<'a> {
    template: &'a Compiled,
    variables: minijinja::Value,
    escaper: Escaper<'a>,
    null_content: NullContent,
}

impl Renderer<'_> {
    /// Keeps null content as null if the template shows tool calls only then.
    fn choose_null_content(&mut self, messages: &[Message]) {
        let Some(marked) = dropped::mark_bare_calls(messages) else { return };
        for form in [NullContent::Empty, NullContent::Null] {
            self.null_content = form;
            if self.render(&marked).is_ok_and(|prompt| dropped::shows_marked_call(&prompt)) {
                return;
            }
        }
        self.null_content = NullContent::Empty;
    }

    /// Moves system messages that the template would drop, and refuses if it would drop any other.
    fn render_every_message(&mut self, mut messages: Vec<Message>) -> Result<String> {
        let mut rendered = self.render(&messages)?;
        if !self.template.reads_roles || dropped::is_plainly_complete(&messages, &rendered) {
            return Ok(rendered);
        }
        let missing = dropped::find(&messages, |marked| self.render(marked));
        let immovable = missing.iter().find(|&&index| !dropped::is_instruction(&messages[index]));
        let Some(&index) = immovable.or(missing.first()) else { return Ok(rendered) };
        let refusal = dropped::refusal(index, &messages[index]);
        while immovable.is_none() && dropped::move_instructions(&mut messages) {
            rendered = self.render(&messages)?;
            if dropped::find(&messages, |marked| self.render(marked)).is_empty() {
                return Ok(rendered);
            }
        }
        Err(refusal)
    }

    fn render(&mut self, messages: &[Message]) -> Result<String> {
        match self.render_with(messages, Arguments::Object) {
            Err(error @ Error::Failed(_))
                if messages.iter().any(|message| !message.tool_calls.is_empty()) =>
            {
                self.render_with(messages, Arguments::Text).or(Err(error))
            }
            result => result,
        }
    }

    fn render_with(&mut self, messages: &[Message], form: Arguments) -> Result<String> {
        let messages = messages
            .iter()
            .map(|message| self.escaper.escape(message::to_value(message, form, self.null_content)));
        let messages: minijinja::Value = messages.collect::<Result<_>>()?;
        let context = minijinja::context! { messages, ..self.variables.clone() };
        let rendered =
            self.template.environment.get_template(NAME).and_then(|template| template.render(context));
        rendered.map_err(|error| match python::raised(&error) {
            Some(message) => Error::invalid(self.escaper.unescape(message)),
            None => Error::failed(self.escaper.unescape(&error.to_string())),
        })
    }
}

fn compile(source: &str) -> Result<Compiled, minijinja::Error> {
    let mut environment = python::environment();
    environment.add_template_owned(NAME, python::without_generation_tags(source))?;
    Ok(Compiled {
        environment,
        knows_developer_role: ["'developer'", "\"developer\""].iter().any(|role| source.contains(role)),
        reads_roles: [".role", "'role'", "\"role\""].iter().any(|access| source.contains(access)),
    })
}

export_template!(Jinja);
