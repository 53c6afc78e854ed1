//! Tool calls, enforced and recognised.

use crate::chat::{PATH, both_ways, saying, scripted};
use crate::support::*;

on_tiny_and_real_models! {
    a_required_call_always_fits_its_schema,
    unasked_tools_leave_a_normal_reply,
}

fn with_tools(more: Value) -> Value {
    let weather = json!({
        "type": "object",
        "properties": { "unit": { "$ref": "#/$defs/unit" }, "days": { "type": "integer", "minimum": 1, "maximum": 7 } },
        "required": ["unit", "days"],
        "$defs": { "unit": { "enum": ["C", "F"] } },
    });
    let tool = |function| json!({ "type": "function", "function": function });
    let tools = [tool(json!({ "name": "weather", "parameters": weather })), tool(json!({ "name": "time" }))];
    saying("Tell me a joke.").with(json!({ "tools": tools, "max_tokens": 200 })).with(more)
}

fn named(name: &str) -> Value {
    json!({ "tool_choice": { "type": "function", "function": { "name": name } } })
}

/// Checks that a choice is one call whose arguments fit, and gives its function's name.
#[track_caller]
fn called(choice: &Value) -> &str {
    let [call] = choice["message"]["tool_calls"].list() else { panic!("{choice}") };
    assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
    let arguments: Value = serde_json::from_str(call["function"]["arguments"].text()).unwrap();
    match call["function"]["name"].text() {
        "weather" => assert!(
            ["C", "F"].contains(&arguments["unit"].text()) && (1..=7).contains(&arguments["days"].number())
        ),
        _ => assert_eq!(arguments, json!({})),
    }
    call["function"]["name"].text()
}

fn a_required_call_always_fits_its_schema(model: Model) {
    let server = model.serve(&[]);
    for name in ["weather", "time"] {
        assert_eq!(called(&both_ways(&server, &with_tools(named(name)).with(json!({ "stop": "\"" })))), name);
    }
    let wild = server
        .post(PATH, &with_tools(json!({ "tool_choice": "required", "temperature": 50, "n": 12, "seed": 1 })))
        .ok();
    let names: std::collections::BTreeSet<_> = wild["choices"].list().iter().map(called).collect();
    assert!(names.into_iter().eq(["time", "weather"]));

    let cut = both_ways(&server, &with_tools(named("weather")).with(json!({ "max_tokens": 9 })));
    assert!(cut["finish_reason"] == "length" && cut["message"]["tool_calls"].is_null(), "{cut}");
}

#[test]
fn calls_are_recognised_in_each_format() {
    let server = Tiny.serve(&[]);
    let arguments = r#"{"unit": "C", "days": 2}"#;
    let hermes = format!("<tool_call>\n{{\"name\": \"weather\", \"arguments\": {arguments}}}\n</tool_call>");
    let llama = format!(r#"{{"name": "weather", "parameters": {arguments}}}"#);
    let mistral = format!(r#"[TOOL_CALLS][{{"name": "weather", "arguments": {arguments}}}]"#);
    for reply in [&hermes, &llama, &mistral] {
        assert_eq!(called(&both_ways(&server, &with_tools(scripted(reply)))), "weather");
        let unasked = both_ways(&server, &with_tools(scripted(reply)).with(json!({ "tool_choice": "none" })));
        assert_eq!(unasked["message"], json!({ "role": "assistant", "content": reply }));
    }
    let twice = with_tools(scripted(&format!("{hermes}\n{hermes}")));
    let ids = both_ways(&server, &twice)["message"]["tool_calls"].each("id");
    assert!(ids.list().len() == 2 && ids[0] != ids[1]);
    called(&both_ways(&server, &twice.with(json!({ "parallel_tool_calls": false }))));
}

#[test]
fn only_allowed_tools_are_called() {
    let server = Tiny.serve(&[]);
    let allowing = |mode: &str, names: &[&str]| {
        let tools: Value = names.iter().map(|name| named(name)["tool_choice"].take()).collect();
        let allowed = json!({ "mode": mode, "tools": tools });
        with_tools(json!({ "tool_choice": { "type": "allowed_tools", "allowed_tools": allowed } }))
    };
    for name in ["weather", "time"] {
        assert_eq!(called(&both_ways(&server, &allowing("required", &[name]))), name);
    }
    let call = r#"{"name": "time", "parameters": {}}"#;
    let offered = |names| both_ways(&server, &allowing("auto", names).with(scripted(call)));
    assert_eq!(called(&offered(&["weather", "time"])), "time");
    assert_eq!(offered(&["weather"])["message"], json!({ "role": "assistant", "content": call }));

    server.post(PATH, &allowing("auto", &["time", "other"])).fails(400, &["`tool_choice`", "\"other\""]);
    server.post(PATH, &allowing("required", &[])).fails(400, &["no `tools`"]);
    server.post(PATH, &allowing("always", &["time"])).fails(400, &["allowed_tools"]);
}

#[test]
fn a_response_format_leaves_room_for_a_call() {
    let server = Tiny.serve(&[]);
    let format = json!({ "response_format": { "type": "json_schema", "json_schema": { "name": "n", "schema": { "const": [1] } } } });
    let starting = |start| {
        with_tools(format.clone())
            .with(json!({ "filters": [{ "name": "prefix", "params": { "strings": [start] } }] }))
    };
    called(&both_ways(&server, &starting("{")));
    assert_eq!(both_ways(&server, &starting("[1]"))["message"]["content"], "[1]");
}

fn unasked_tools_leave_a_normal_reply(model: Model) {
    let server = model.serve(&[]);
    let normal = server.post(PATH, &saying("Tell me a joke.")).ok()["choices"].take();
    for tools in [json!([]), with_tools(json!({}))["tools"].take()] {
        assert_eq!(
            server.post(PATH, &saying("Tell me a joke.").with(json!({ "tools": tools }))).ok()["choices"],
            normal
        );
    }
    let required = |parameters| {
        let tool = json!({ "type": "function", "function": { "name": "f", "parameters": parameters } });
        json!({ "tools": [tool], "tool_choice": "required" })
    };
    for (more, part) in [
        (named("other"), "\"other\""),
        (json!({ "tools": [], "tool_choice": "required" }), "no `tools`"),
        (json!({ "tool_choice": "always" }), "`tool_choice`"),
        (json!({ "tools": [{ "type": "function" }] }), "`tools[0].function.name`"),
        (required(json!({ "type": "string" })), "`tools[0].function.parameters.type`"),
        (
            required(json!({ "properties": { "a": { "not": { "const": 1 } } } })),
            "tools.0.function.parameters/properties/a",
        ),
        (json!({ "tools": [3] }), "`tools[0].type`"),
    ] {
        server.post(PATH, &with_tools(more)).fails(400, &[part]);
    }
}
