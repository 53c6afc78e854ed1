//! One turn of a chat, and how it is read from OpenAI's JSON.

use bulkhead_sandbox::{Message as PluginMessage, ToolCall};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use crate::surrogates::replace_lone_surrogates;

/// Where OpenAI's and Ollama's clients put media outside `content`. Ignoring it would answer another question.
const MEDIA_FIELDS: [&str; 2] = ["audio", "images"];

const TEXT_ONLY: &str =
    "Bulkhead runs only the text model of a checkpoint, and takes no images, audio, video or files";

/// One turn of a [`Chat`](crate::Chat). It deserializes from any of OpenAI's message shapes.
#[derive(Clone, Debug)]
pub struct Message(pub(crate) PluginMessage);

impl Message {
    /// A turn of plain text, for a role such as `system`, `user` or `assistant`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self(PluginMessage::new(role, content))
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from_openai(&Value::deserialize(from)?).map(Self).map_err(serde::de::Error::custom)
    }
}

/// Reads an element of a chat request's `messages`. An error starts with the field at fault.
fn from_openai(message: &Value) -> Result<PluginMessage, String> {
    let message = object(message, "the message")?;
    let role = required(message, "", "role")?;
    let tool_calls = match field(message, "tool_calls") {
        None => Vec::new(),
        Some(Value::Array(calls)) => calls.iter().enumerate().map(tool_call).collect::<Result<_, _>>()?,
        Some(other) => return Err(mismatch("`tool_calls`", "a list", other)),
    };
    let is_filled = |key: &&str| field(message, key).is_some_and(|value| value != &json!([]));
    if let Some(key) = MEDIA_FIELDS.into_iter().find(is_filled) {
        return Err(format!("`{key}` is given, but {TEXT_ONLY}; leave it out"));
    }
    let content = content(message)?;
    if content.is_none() && role != "assistant" && tool_calls.is_empty() {
        return Err("`content` is missing; only an assistant's message may go without".into());
    }
    Ok(PluginMessage {
        role,
        content,
        reasoning: string(message, "", "reasoning_content")?.or(string(message, "", "reasoning")?),
        tool_calls,
        tool_call_id: string(message, "", "tool_call_id")?,
        extra_json: string(message, "", "name")?.map_or(json!({}), |name| json!({"name": name})).to_string(),
    })
}

type Object = Map<String, Value>;

fn content(message: &Object) -> Result<Option<String>, String> {
    match field(message, "content") {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text.clone())),
        Some(Value::Array(parts)) => {
            parts.iter().enumerate().map(text_part).collect::<Result<_, _>>().map(Some)
        }
        Some(other) => Err(mismatch("`content`", "a string, a list of text parts or null", other)),
    }
}

fn text_part((index, part): (usize, &Value)) -> Result<String, String> {
    let part = object(part, &format!("`content[{index}]`"))?;
    let path = format!("content[{index}].");
    match required(part, &path, "type")?.as_str() {
        kind @ ("text" | "refusal") => required(part, &path, kind),
        kind => Err(format!("`{path}type` is {kind:.40}, but {TEXT_ONLY}; send parts of type `text`")),
    }
}

fn tool_call((index, call): (usize, &Value)) -> Result<ToolCall, String> {
    let path = format!("tool_calls[{index}]");
    let call = object(call, &format!("`{path}`"))?;
    let function = object(call.get("function").unwrap_or(&Value::Null), &format!("`{path}.function`"))?;
    let arguments_json = match field(function, "arguments") {
        None => "{}".into(),
        Some(Value::String(json)) if json.trim().is_empty() => "{}".into(),
        Some(Value::String(json)) => replace_lone_surrogates(json).unwrap_or_else(|| json.clone()),
        Some(parsed) => parsed.to_string(),
    };
    Ok(ToolCall {
        id: string(call, &format!("{path}."), "id")?.unwrap_or_default(),
        name: required(function, &format!("{path}.function."), "name")?,
        arguments_json,
    })
}

fn field<'a>(object: &'a Object, key: &str) -> Option<&'a Value> {
    object.get(key).filter(|value| !value.is_null())
}

fn object<'a>(value: &'a Value, what: &str) -> Result<&'a Object, String> {
    value.as_object().ok_or_else(|| mismatch(what, "an object", value))
}

fn string(object: &Object, path: &str, key: &str) -> Result<Option<String>, String> {
    match field(object, key) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text.clone())),
        Some(other) => Err(mismatch(&format!("`{path}{key}`"), "a string", other)),
    }
}

fn required(object: &Object, path: &str, key: &str) -> Result<String, String> {
    string(object, path, key)?.ok_or_else(|| format!("`{path}{key}` is missing; give a string"))
}

fn mismatch(what: &str, expected: &str, found: &Value) -> String {
    format!("{what} must be {expected}, not {:.40}", found.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_parts_read_as_the_string_they_make() {
        let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
        assert_eq!(
            from_openai(&json!({"role": "user", "content": parts})),
            Ok(PluginMessage::new("user", "ab"))
        );
    }

    #[test]
    fn tool_calls_need_no_content() {
        let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"x\": 1}"}});
        let message = json!({"role": "assistant", "content": null, "tool_calls": [call], "name": "n"});
        let message = from_openai(&message).unwrap();
        assert_eq!(message.content, None);
        assert_eq!(message.tool_calls[0].arguments_json, "{\"x\": 1}");
        assert_eq!(message.extra_json, r#"{"name":"n"}"#);
    }

    #[test]
    fn errors_name_the_field() {
        for (message, field) in [
            (json!({"content": "a"}), "`role`"),
            (json!({"role": "user"}), "`content`"),
            (json!({"role": "user", "content": 1}), "`content`"),
            (json!({"role": "user", "content": [{"type": "image_url"}]}), "`content[0].type`"),
            (json!({"role": "assistant", "tool_calls": [{"function": {}}]}), "`tool_calls[0].function.name`"),
        ] {
            let error = from_openai(&message).unwrap_err();
            assert!(error.starts_with(field), "{message}: {error}");
        }
    }
}
