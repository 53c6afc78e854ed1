//! What a chat request says about tools, and the schema that enforces a call.

use std::collections::BTreeSet;

use bulkhead_engine::{ParseOptions, PluginCall};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::http::common::schema_filter;
use crate::http::error::ApiError;

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected "auto", "none", "required", {"type": "function", "function": {"name": ...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}"#
)]
pub enum ToolChoice {
    Mode(ToolMode),
    Function { function: FunctionName },
    Allowed { allowed_tools: AllowedTools },
}

/// The template sees all of `tools`, but only these may be called.
#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    mode: ToolMode,
    tools: Vec<AllowedTool>,
}

#[derive(Deserialize, ToSchema)]
struct AllowedTool {
    function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    Auto,
    None,
    Required,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionName {
    name: String,
}

struct Function<'a> {
    /// The function's position in `tools`.
    index: usize,
    name: &'a str,
    parameters: &'a Value,
}

/// How a reply is constrained and parsed.
pub struct ToolSetup {
    /// The grammar that holds the reply to a call or to `response_format`, if the reply needs one.
    pub filter: Option<PluginCall>,
    pub parse_options: ParseOptions,
    /// Whether the grammar allows nothing but one call.
    pub is_call_forced: bool,
}

/// Combines `tools`, `tool_choice` and the filter for `response_format`.
pub fn resolve(
    tools: &[Value],
    choice: Option<ToolChoice>,
    format: Option<PluginCall>,
) -> Result<ToolSetup, ApiError> {
    let mut functions = tools.iter().enumerate().map(function).collect::<Result<Vec<_>, _>>()?;
    let mode = match choice.unwrap_or(ToolChoice::Mode(ToolMode::Auto)) {
        ToolChoice::Mode(mode) => mode,
        ToolChoice::Function { function } => {
            keep_named(&mut functions, [function])?;
            ToolMode::Required
        }
        ToolChoice::Allowed { allowed_tools: AllowedTools { mode, tools } } => {
            keep_named(&mut functions, tools.into_iter().map(|tool| tool.function))?;
            mode
        }
    };
    let is_call_forced = match mode {
        ToolMode::Auto => false,
        ToolMode::None => {
            functions.clear();
            false
        }
        ToolMode::Required if functions.is_empty() => {
            return Err(ApiError::invalid(
                "tool_choice",
                "is \"required\", but there are no `tools` to call",
            ));
        }
        ToolMode::Required => true,
    };
    let filter = match format {
        _ if is_call_forced => Some(schema_filter(call_schema(&functions, None))),
        // The model may still choose between calling and answering.
        Some(format) if !functions.is_empty() && format.params.get("json_schema").is_some() => {
            Some(schema_filter(call_schema(&functions, format.params.get("json_schema"))))
        }
        format => format,
    };
    let mut parse_options = ParseOptions::default();
    // A grammar applies from the first token, so whatever looks like reasoning is part of the answer.
    parse_options.reasoning = filter.is_none();
    parse_options.tool_names = functions.iter().map(|function| function.name.to_owned()).collect();
    Ok(ToolSetup { filter, parse_options, is_call_forced })
}

/// Keeps only the functions that `tool_choice` names.
fn keep_named(
    functions: &mut Vec<Function<'_>>,
    names: impl IntoIterator<Item = FunctionName>,
) -> Result<(), ApiError> {
    let names: BTreeSet<_> = names.into_iter().map(|function| function.name).collect();
    functions.retain(|function| names.contains(function.name));
    let kept: BTreeSet<_> = functions.iter().map(|function| function.name).collect();
    match names.iter().find(|name| !kept.contains(name.as_str())) {
        Some(name) => {
            Err(ApiError::invalid("tool_choice", format!("names {name:?}, which is not one of the `tools`")))
        }
        None => Ok(()),
    }
}

fn function((index, tool): (usize, &Value)) -> Result<Function<'_>, ApiError> {
    let wrong = |field, problem| Err(ApiError::invalid(&format!("tools[{index}].{field}"), problem));
    let parameters = &tool["function"]["parameters"];
    match tool["function"]["name"].as_str() {
        _ if tool["type"] != "function" => wrong("type", "must be \"function\""),
        None | Some("") => wrong("function.name", "must be a string that is not empty"),
        _ if !parameters.is_object() && !parameters.is_null() => {
            wrong("function.parameters", "must be a JSON schema")
        }
        _ if parameters.get("type").is_some_and(|kind| kind != "object") => {
            wrong("function.parameters.type", "must be \"object\"")
        }
        Some(name) => Ok(Function { index, name, parameters }),
    }
}

/// A JSON schema that allows one `{"name", "arguments"}` call of any of the functions, or else an `answer`.
fn call_schema(functions: &[Function<'_>], answer: Option<&Value>) -> Value {
    let mut definitions = Map::new();
    // The grammar's errors give a path in the schema, so each part is named after the field that it came
    // from.
    let mut embed = |name: String, mut schema: Value| {
        let root = format!("#/$defs/{name}");
        rebase_references(&mut schema, &root);
        definitions.insert(name, schema);
        json!({ "$ref": root })
    };
    let mut options = Vec::new();
    for Function { index, name, parameters } in functions {
        let mut arguments = parameters.as_object().cloned().unwrap_or_default();
        // Arguments are always an object, and a function has no use for arguments that it did not declare.
        if ["$ref", "allOf", "anyOf", "oneOf"].iter().all(|keyword| !arguments.contains_key(*keyword)) {
            arguments.entry("type").or_insert("object".into());
            let declared =
                |name: &Value| name.as_str().is_some_and(|name| parameters["properties"].get(name).is_some());
            if parameters["required"].as_array().is_none_or(|required| required.iter().all(declared)) {
                arguments.entry("additionalProperties").or_insert(false.into());
            }
        }
        options.push(json!({
            "type": "object",
            "properties": { "name": { "const": name }, "arguments": embed(format!("tools.{index}.function.parameters"), arguments.into()) },
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    options.extend(answer.map(|schema| embed("response_format".into(), schema.clone())));
    json!({ "anyOf": options, "$defs": definitions })
}

/// Rewrites a schema's internal references so that they still hold once the schema has moved to `root`.
fn rebase_references(schema: &mut Value, root: &str) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| rebase_references(schema, root)),
        // References inside a schema with its own `$id` are relative to that id, so moving the schema keeps
        // them valid.
        Value::Object(keywords)
            if keywords.get("$id").and_then(Value::as_str).is_some_and(|id| !id.starts_with('#')) => {}
        Value::Object(keywords) => {
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("$ref", Value::String(target)) if target == "#" || target.starts_with("#/") => {
                        target.replace_range(..1, root);
                    }
                    ("const" | "enum" | "default" | "examples", _) => {}
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|schema| rebase_references(schema, root));
                    }
                    (_, value) => rebase_references(value, root),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_move_and_data_does_not() {
        let schema = |root: &str| {
            json!({
                "properties": { "default": { "$ref": format!("{root}/$defs/a") }, "$ref": { "items": { "$ref": root } } },
                "anyOf": [{ "const": { "$ref": "#/data" } }, { "$ref": "#anchor" }],
            })
        };
        let mut moved = schema("#");
        rebase_references(&mut moved, "#/$defs/x");
        assert_eq!(moved, schema("#/$defs/x"));
    }
}
