use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Reasoning, content and calls.
type Parsed = (String, String, Vec<String>);

fn parse(pieces: &[impl AsRef<str>], thinking: bool) -> Parsed {
    let options = ParseOptions { tool_names: vec!["f".into(), "g".into()], reasoning: true };
    let mut parser =
        ReplyParser::new(options, if thinking { b"assistant\n<think>\n" } else { b"assistant\n" });
    let mut events: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece.as_ref(), false)).collect();
    events.extend(parser.push("", true));
    let mut parsed = Parsed::default();
    for event in events {
        match event {
            ReplyEvent::Reasoning(text) => parsed.0 += &text,
            ReplyEvent::Content(text) => parsed.1 += &text,
            ReplyEvent::ToolCall { name } => parsed.2.push(name),
            ReplyEvent::ToolArguments(json) => {
                *parsed.2.last_mut().expect("arguments follow a call") += &json
            }
        }
    }
    parsed
}

fn chars(text: &str) -> Vec<String> {
    text.chars().map(String::from).collect()
}

#[track_caller]
fn check(reply: &str, reasoning: &str, content: &str, calls: &[&str]) {
    let expected = (reasoning.into(), content.into(), calls.iter().map(|&call| call.into()).collect());
    assert_eq!(parse(&[reply], false), expected);
    assert_eq!(parse(&chars(reply), false), expected);
}

#[test]
fn reasoning() {
    check("<think>\nhm, a < b\n</think>\n\nYes. ", "hm, a < b", "Yes. ", &[]);
    check("<think>cut sho", "cut sho", "", &[]);
    check(" plain <think>text</think>", "", " plain <think>text</think>", &[]);
    assert_eq!(
        parse(&["opened", " before</think>\nso"], true),
        ("opened before".into(), "so".into(), vec![])
    );
}

#[test]
fn hermes() {
    let call =
        |name| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"a\": 1}}}}\n</tool_call>");
    check(
        &format!("<think>x</think>Sure.{}\n{}", call("f"), call("g")),
        "x",
        "Sure.",
        &[r#"f{"a": 1}"#, r#"g{"a": 1}"#],
    );
    check(
        r#"<tool_call>{"name":"f","arguments":{"a":"</tool_call>"}}</tool_call>"#,
        "",
        "",
        &[r#"f{"a":"</tool_call>"}"#],
    );
    check(r#"<tool_call>{"name":"f","arguments":"{\"a\":2}"}"#, "", "", &[r#"f{"a":2}"#]);
    check(&call("unknown"), "", &call("unknown"), &[]);
    check("<tool_call>{\"name\": \"f\", \"argu", "", "<tool_call>{\"name\": \"f\", \"argu", &[]);
}

#[test]
fn granite() {
    let calls = r#"[{"arguments": {"a": 1}, "name": "f"}, {"name": "g", "arguments": {}}]"#;
    for marker in [HERMES, GRANITE] {
        check(&format!("{marker}{calls}"), "", "", &[r#"f{"a": 1}"#, "g{}"]);
        for not_calls in ["[]", "[1]", r#"[{"name": "unknown"}]"#, &calls[..40]] {
            let reply = format!("{marker}{not_calls}");
            check(&reply, "", &reply, &[]);
        }
    }
}

#[test]
fn llama() {
    check(r#"{"name": "f", "parameters": {"a": 1}}"#, "", "", &[r#"f{"a": 1}"#]);
    check(r#"{"type": "function", "name": "f", "parameters": {}}"#, "", "", &["f{}"]);
    check(
        r#"<|python_tag|>{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}"#,
        "",
        "",
        &["f{}", "g{}"],
    );
    for answer in [r#"{"name": "f"}"#, r#"{"name": "Ada", "parameters": {}}"#, r#"{"age": 3}"#] {
        check(answer, "", answer, &[]);
    }
}

#[test]
fn mistral() {
    check(
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "g", "arguments": {"b": []}}]"#,
        "",
        "",
        &["f{}", r#"g{"b": []}"#],
    );
    check(
        r#"On it.[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[CALL_ID]x1[ARGS]{}"#,
        "",
        "On it.",
        &[r#"f{"a": 1}"#, "g{}"],
    );
    check("[TOOL_CALLS][]", "", "[TOOL_CALLS][]", &[]);
}

#[test]
fn content_is_not_held_back() {
    let mut parser = ReplyParser::new(ParseOptions { tool_names: vec!["f".into()], reasoning: false }, b"");
    assert_eq!(parser.push("{\"ci", false), [ReplyEvent::Content("{\"ci".into())]);
    assert_eq!(parser.push("ty <tool", false), [ReplyEvent::Content("ty ".into())]);
    assert_eq!(parser.push("box>", false), [ReplyEvent::Content("<toolbox>".into())]);
}

#[test]
fn appending_joins_pieces_of_one_kind_and_keeps_calls_apart() {
    use ReplyEvent::{Content, Reasoning, ToolArguments};
    let call = || ReplyEvent::ToolCall { name: "f".into() };
    let pieces = [
        Reasoning("a".into()),
        Reasoning("b".into()),
        Content("c".into()),
        Content("d".into()),
        call(),
        ToolArguments("{".into()),
        ToolArguments("}".into()),
        call(),
        call(),
    ];
    let mut events = Vec::new();
    pieces.into_iter().for_each(|event| event.append_to(&mut events));
    assert_eq!(
        events,
        [Reasoning("ab".into()), Content("cd".into()), call(), ToolArguments("{}".into()), call(), call()]
    );
}

const FRAGMENTS: &[&str] = &[
    THINK,
    THINK_END,
    HERMES,
    HERMES_END,
    GRANITE,
    LLAMA,
    MISTRAL,
    MISTRAL_ARGS,
    r#"{"name": "f", "arguments": {}}"#,
    "{}",
    "{",
    "[",
    "]",
    "<",
    "</",
    "\"",
    " ",
    "\n",
    "f",
    "é",
    "1",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn how_a_reply_is_split_makes_no_difference(
        fragments in prop::collection::vec(prop::sample::select(FRAGMENTS), 0..8),
        thinking: bool,
    ) {
        let reply = fragments.concat();
        prop_assert_eq!(parse(&chars(&reply), thinking), parse(&[&reply], thinking));
    }
}
