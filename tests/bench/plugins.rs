//! Plugins leak nothing, cost little and hurt only their own requests.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::support::*;
use crate::{Finding, compare, start};

/// Resident memory after many requests through a leaking filter, and many schemas.
pub fn leak() -> Vec<Finding> {
    let server = Small.serve(&[]);
    server.upload("rogue", rogue_filter());
    let run = |requests: std::ops::Range<usize>| {
        concurrently(16, |client| {
            for index in requests.clone().skip(client).step_by(16) {
                let properties = json!({ format!("key{index}"): { "type": "integer", "maximum": index } });
                let filter = match index % 11 {
                    0 => {
                        json!({ "name": "grammar", "params": { "json_schema": { "type": "object", "properties": properties } } })
                    }
                    _ => json!({ "name": "rogue", "params": { "do": "leak" } }),
                };
                server.generate(&tgi("1", 2).with(json!({ "filters": [filter] })));
            }
        });
        server.resident_bytes_without_cache() as f64 / MIB as f64
    };
    let (early_mib, late_mib) = (run(0..200), run(200..11_000));
    let work = "10,000 requests through a filter that leaks 4 MiB a step, and 1,000 different schemas";
    let unit = "MiB more resident than at request 200, apart from the prefix cache";
    vec![Finding::new(work, late_mib - early_mib, unit).at_most(16.0)]
}

/// A JSON schema that leaves the model a choice at nearly every step, so that forced text gains nothing.
fn essay(client: usize, constrained: bool) -> Value {
    let schema =
        json!({ "type": "object", "properties": { "story": { "type": "string" } }, "required": ["story"] });
    let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
    let request = json!({ "prompt": format!("Story {client}:"), "max_tokens": 64, "seed": client, "logit_bias": { "2": -100, "18": -100 } });
    request.with(json!({ "response_format": constrained.then_some(format) }))
}

/// Tokens per second, and the texts, of clients that each post what `request` gives for their number.
pub fn speed_of(
    server: &Server,
    path: &str,
    clients: usize,
    request: impl Fn(usize) -> Value + Sync,
) -> (f64, Vec<Value>) {
    let started = Instant::now();
    let replies = concurrently(clients, |client| server.post(path, &request(client)).ok());
    let tokens: u64 = replies.iter().map(|reply| reply["usage"]["completion_tokens"].number()).sum();
    (
        tokens as f64 / started.elapsed().as_secs_f64(),
        replies.iter().map(|reply| reply["choices"].clone()).collect(),
    )
}

fn speed(server: &Server, clients: usize, constrained: bool) -> (f64, Vec<Value>) {
    speed_of(server, "/v1/completions", clients, |client| essay(client, constrained))
}

/// Eight completions with these fields against the same without.
fn cost_of(server: &Server, work: &str, fields: &Value) -> Finding {
    let (without, with) = compare(|has_fields| {
        let request = |client| essay(client, false).with(if has_fields { fields.clone() } else { json!({}) });
        speed_of(server, "/v1/completions", 8, request).0
    });
    Finding::share(format!("Eight clients with {work}"), with, without, "without").at_least(0.95)
}

pub fn schema() -> Vec<Finding> {
    let server = start();
    let (free, constrained) = compare(|constrained| speed(&server, 8, constrained).0);
    let work = "Eight clients with a JSON schema that forces almost nothing";
    vec![Finding::share(work, constrained, free, "without").at_least(0.95)]
}

pub fn parser() -> Vec<Finding> {
    let server = start();
    server.upload("redact", build_plugin("redact"));
    let schema =
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] });
    let tools = json!([{ "type": "function", "function": { "name": "weather", "parameters": schema } }]);
    let chat = |client: usize| {
        let messages = json!([{ "role": "user", "content": format!("Tell me story {client}.") }]);
        json!({ "messages": messages, "tools": tools, "parser": { "name": "hermes" } })
    };
    // Every chat runs a parser, so the same prompt without one is a completion.
    let render = |client| server.post("/apply-template", &chat(client)).ok()["prompt"].take();
    let prompts: Vec<_> = (0..8).map(render).collect();
    let (without, with) = compare(|is_parsed| {
        let request = |client: usize| {
            let mut request = essay(client, false);
            request["prompt"] = if is_parsed { Value::Null } else { prompts[client].clone() };
            if is_parsed { request.with(chat(client)) } else { request }
        };
        speed_of(&server, if is_parsed { "/v1/chat/completions" } else { "/v1/completions" }, 8, request).0
    });
    let work = "Eight clients with a parser: `hermes`, with a tool on offer";
    vec![
        Finding::share(work, with, without, "without").at_least(0.95),
        cost_of(&server, "a parser: the `redact` guard", &json!({ "parser": { "name": "redact" } })),
    ]
}

pub fn sampler() -> Vec<Finding> {
    let server = start();
    let cost =
        |name| cost_of(&server, &format!("a sampler: `{name}`"), &json!({ "sampler": { "name": name } }));
    ["top-n-sigma", "xtc", "mirostat"].map(cost).into()
}

/// An honest constrained reply beside four clients whose plugins misbehave without pause.
pub fn neighbours() -> Vec<Finding> {
    let server = start();
    server.upload("filter", rogue_filter());
    server.upload("template", build_plugin("rogue-template"));
    let expected = speed(&server, 1, true).1;
    let mut findings = Vec::new();
    for (name, acts) in [
        ("loop", &["loop"][..]),
        ("hog memory", &["hog"]),
        ("panic", &["panic"]),
        (
            "misbehave in seven ways",
            &["loop", "hog", "recurse", "panic", "log-flood", "host-calls", "oversized"],
        ),
    ] {
        let (alone, beside) = compare(|with_rogues| {
            let is_over = AtomicBool::new(!with_rogues);
            let speeds = concurrently(5, |client| {
                if client == 4 {
                    let (speed, texts) = speed(&server, 1, true);
                    is_over.store(true, Ordering::Relaxed);
                    assert_eq!(texts, expected);
                    return speed;
                }
                for act in acts.iter().cycle().skip(client).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let call = |name| json!({ "name": name, "params": { "do": act } });
                    let uses = if client == 0 {
                        json!({ "template": call("template") })
                    } else {
                        json!({ "filters": [call("filter")] })
                    };
                    server.post("/generate", &tgi("Hi", 4).with(uses)).fails(424, &[]);
                }
                0.0
            });
            speeds[4]
        });
        let work = format!("A constrained reply beside four clients whose plugins {name}");
        findings.push(Finding::share(work, beside, alone, "alone").at_least(0.5));
    }
    findings
}
