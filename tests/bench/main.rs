//! Measures the promises about memory and plugins on the real binary, and fails if one is missed.
//!
//! `cargo bench --bench promises [peak | leak | schema | neighbours]`, on a quiet Linux machine.

#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use support::*;

const ROUNDS: usize = 5;

fn main() -> ExitCode {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let all =
        [("peak", peak as fn() -> bool), ("leak", leak), ("schema", schema), ("neighbours", neighbours)];
    let runs = all.into_iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|arg| arg == name));
    let missed: Vec<_> = runs.filter(|(_, run)| !run()).map(|(name, _)| name).collect();
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("missed: {}", missed.join(", "));
    ExitCode::FAILURE
}

/// Peak resident memory under a mix of models, long prompts, huge bodies, plugins and disconnects.
fn peak() -> bool {
    const BUDGET_MIB: u64 = 860;
    let twin = Twin::new();
    let server = Server::start(&[
        &format!("--model=large={LARGE}"),
        &twin.flag("twin"),
        &format!("--memory={BUDGET_MIB}MiB"),
    ]);
    let (started, most_charged) = (Instant::now(), AtomicUsize::new(0));
    at_once(8, |client| {
        for round in (0..).take_while(|_| started.elapsed() < Duration::from_secs(60)) {
            let model = json!({ "model": (["s", "large", "twin"][(client + round) % 3]) });
            let prompt =
                |numbers: usize| tgi(&counting(100 * (client + 8 * round), numbers), 24).with(model.clone());
            let request = match client {
                0 => prompt(60)
                    .with(json!({ "parameters": { "decoder_input_details": true, "top_n_tokens": 20 } })),
                1 => prompt(250),
                2 => prompt(10).with(
                    json!({ "parameters": { "grammar": { "type": "json", "value": { "type": "object" } } } }),
                ),
                3 => prompt(700_000).with(json!({ "parameters": { "truncate": 64 } })),
                4 => prompt(700_000),
                5 | 6 => {
                    let _socket = server.open("/generate_stream", &prompt(200 * (client - 4)));
                    std::thread::sleep(Duration::from_millis(3000));
                    continue;
                }
                _ => {
                    most_charged
                        .fetch_max(server.status()["memory"]["used"].number() as usize, Ordering::Relaxed);
                    std::thread::sleep(Duration::from_millis(100));
                    continue;
                }
            };
            let reply = server.post("/generate", &request);
            assert!([200, 422, 429].contains(&reply.status), "{reply:?}");
        }
    });
    let loads: u64 = server.idle()["models"].each("loads").list().iter().map(Value::number).sum();
    let (peak_mib, charged_mib) = (server.kernel_bytes("VmHWM") / MIB, most_charged.into_inner() >> 20);
    println!(
        "peak: {peak_mib} MiB resident and {charged_mib} MiB charged, of a budget of {BUDGET_MIB} MiB, over {loads} loads"
    );
    peak_mib < BUDGET_MIB + 96
}

/// Resident memory after many requests through a leaking filter, and many schemas.
fn leak() -> bool {
    let server = Server::start(&[]);
    server.upload("rogue", "rogue-filter");
    let run = |requests: std::ops::Range<usize>| {
        at_once(16, |client| {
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
        server.resident_bytes() as f64 / MIB as f64
    };
    let (early_mib, late_mib) = (run(0..200), run(200..11_000));
    println!(
        "leak: {early_mib:.1} MiB after 200 requests, {late_mib:.1} MiB after 10,000 that leak and 1,000 schemas"
    );
    late_mib <= early_mib + 16.0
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
    let replies = at_once(clients, |client| server.post("/v1/completions", &essay(client, constrained)).ok());
    let tokens: u64 = replies.iter().map(|reply| reply["usage"]["completion_tokens"].number()).sum();
    (
        tokens as f64 / started.elapsed().as_secs_f64(),
        replies.iter().map(|reply| reply["choices"].clone()).collect(),
    )
}

/// The medians of two measurements that take turns.
fn compare(mut measure: impl FnMut(bool) -> f64) -> (f64, f64) {
    measure(true);
    let (mut without, mut with): (Vec<_>, Vec<_>) =
        (0..ROUNDS).map(|_| (measure(false), measure(true))).unzip();
    without.sort_by(f64::total_cmp);
    with.sort_by(f64::total_cmp);
    (without[ROUNDS / 2], with[ROUNDS / 2])
}

fn schema() -> bool {
    let server = Server::exactly("", &["--model", LARGE]);
    let (free, constrained) = compare(|constrained| speed(&server, 8, constrained).0);
    println!(
        "schema: eight clients get {constrained:.1} tokens/s with one and {free:.1} without, {:.3} times",
        constrained / free
    );
    constrained >= 0.95 * free
}

/// An honest constrained reply beside four clients whose plugins misbehave without pause.
fn neighbours() -> bool {
    let server = Server::exactly("", &["--model", LARGE]);
    server.upload("filter", "rogue-filter");
    server.upload("template", "rogue-template");
    let expected = speed(&server, 1, true).1;
    let mut all_hold = true;
    for acts in [
        &["loop"][..],
        &["hog"],
        &["panic"],
        &["loop", "hog", "recurse", "panic", "log-flood", "host-calls", "oversized"],
    ] {
        let (alone, beside) = compare(|with_rogues| {
            let is_over = AtomicBool::new(!with_rogues);
            let speeds = at_once(5, |client| {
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
        println!(
            "neighbours: {beside:.1} tokens/s beside {acts:?} and {alone:.1} alone, {:.2} times",
            beside / alone
        );
        all_hold &= beside >= 0.5 * alone;
    }
    all_hold
}
