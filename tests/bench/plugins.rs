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

/// Tokens per second, and the texts.
fn speed(server: &Server, clients: usize, constrained: bool) -> (f64, Vec<Value>) {
    let started = Instant::now();
    let replies =
        concurrently(clients, |client| server.post("/v1/completions", &essay(client, constrained)).ok());
    let tokens: u64 = replies.iter().map(|reply| reply["usage"]["completion_tokens"].number()).sum();
    (
        tokens as f64 / started.elapsed().as_secs_f64(),
        replies.iter().map(|reply| reply["choices"].clone()).collect(),
    )
}

pub fn schema() -> Vec<Finding> {
    let server = start();
    let (free, constrained) = compare(|constrained| speed(&server, 8, constrained).0);
    let work = "Eight clients with a JSON schema that forces almost nothing";
    vec![Finding::share(work, constrained, free, "without").at_least(0.95)]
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
