//! Serving keeps the engine's speed, shares it fairly and wastes none.

use std::process::{Child, Command};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use stand_in_driver::{Device, StandIn};

use crate::support::*;
use crate::{Finding, ROUNDS, compare, median, start};

/// A sampled completion that never draws the end token. No two clients share a KV page.
pub fn completion(client: usize, prompt_tokens: usize, max_tokens: usize) -> Value {
    json!({
        "prompt": format!("{client}{}", hellos(prompt_tokens - 1)), "max_tokens": max_tokens,
        "temperature": 0.7, "top_p": 0.95, "seed": client, "logit_bias": { "2": -100 },
    })
}

/// When each token came.
fn arrivals(server: &Server, request: Value) -> impl Iterator<Item = Instant> {
    let events = server.stream("/v1/completions", &request.with(json!({ "stream": true })));
    events.filter(Value::is_object).map(|_| Instant::now())
}

fn gaps(times: &[Instant]) -> Vec<f64> {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect()
}

/// Tokens per second while every client is decoding, at the mean context of `bench engine`.
fn decoding_speed(server: &Server, clients: usize, tokens: usize) -> f64 {
    let request = |client| completion(client, 144 - tokens / 2, tokens);
    let streams: Vec<Vec<_>> = concurrently(clients, |client| arrivals(server, request(client)).collect());
    assert!(streams.iter().all(|stream| stream.len() == tokens));
    let from = streams.iter().map(|stream| stream[0]).max().unwrap();
    let until = streams.iter().map(|stream| stream[tokens - 1]).min().unwrap();
    // Each stream is timed between two tokens of its own, so that no step is cut in two.
    let speed = |stream: &Vec<Instant>| {
        let within: Vec<_> = stream.iter().copied().filter(|time| (from..=until).contains(time)).collect();
        (within.len() - 1) as f64 / gaps(&within).iter().sum::<f64>()
    };
    streams.iter().map(speed).sum()
}

pub fn http() -> Vec<Finding> {
    let engine_speed = || {
        let output =
            bulkhead(scratch().path()).args(["bench", "engine", "--json", "--model", LARGE]).output();
        let figures: Value = serde_json::from_str(&stdout_of(output.unwrap())).unwrap();
        figures["decode_batch_8"].as_f64().unwrap()
    };
    // Speed differs by up to a third between processes, so each side runs in several, alternating.
    let (engine, served) = (0..ROUNDS).map(|_| (engine_speed(), decoding_speed(&start(), 8, 64))).unzip();
    let work = "Eight clients that sample and stream, timed while all of them decode";
    vec![Finding::share(work, median(served), median(engine), "of `bench engine`").at_least(0.9)]
}

/// What a GPU's compute thread does between passes. The stand-in driver makes only the passes slow.
pub fn gap() -> Vec<Finding> {
    const STREAMS: usize = 64;
    let (stand_in, llama) = (StandIn::new(&[Device::default()]), long_context_llama());
    let server = Server::with_driver(stand_in.env(), "", &[&llama.flag("m")]);
    let request = |client| tiny_completion("m", client, 4, 20_000).with(json!({ "stream": true }));
    let _streams: Vec<_> =
        (0..STREAMS).map(|client| server.stream("/v1/completions", &request(client))).collect();
    let steps = |status: &Value| status["devices"][1]["steps"]["count"].number();
    let gap_micros = |_| {
        let before = server.status();
        sleep(Duration::from_secs(2));
        let after = server.status();
        assert_eq!(after["requests"]["running"], STREAMS);
        let [from, to] =
            [&before, &after].map(|status| status["devices"][1]["steps"]["gap_seconds"].as_f64().unwrap());
        (to - from) * 1e6 / (steps(&after) - steps(&before)) as f64
    };
    let work = format!("A GPU's compute thread between two passes of a tiny model, with {STREAMS} streams");
    vec![Finding::new(work, median((0..ROUNDS).map(gap_micros).collect()).round(), "µs").at_most(200.0)]
}

pub fn stall() -> Vec<Finding> {
    let finding = |(streams, name): (usize, &str)| {
        let (server, all_run, is_over) = (start(), Barrier::new(streams + 1), AtomicBool::new(false));
        let delays = concurrently(streams + 1, |client| {
            if client == streams {
                all_run.wait();
                server.post("/v1/completions", &completion(client, 4000, 1)).ok();
                is_over.store(true, Ordering::Relaxed);
                return None;
            }
            let mut tokens = arrivals(&server, completion(client, 32, 4000));
            let step = median(gaps(&tokens.by_ref().take(64).collect::<Vec<_>>()));
            all_run.wait();
            let mut times = vec![Instant::now()];
            while !is_over.load(Ordering::Relaxed) {
                times.push(tokens.next().expect("the stream outlasts the prompt"));
            }
            Some((gaps(&times).into_iter().fold(0.0, f64::max) / step, step))
        });
        let (steps, step) = delays.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let work = format!("The longest wait for a token in {name}, as a 4,000-token prompt arrives");
        Finding::new(work, steps, format!("normal steps of {:.0} ms", step * 1e3)).at_most(10.0)
    };
    [(1, "one stream"), (8, "eight streams")].map(finding).into()
}

pub fn transcript() -> Vec<Finding> {
    const TRANSCRIPT_TOKENS: usize = 2000;
    let server = start();
    let ask = |index| {
        let prompt = format!("{} What does speaker {index} want?", hellos(TRANSCRIPT_TOKENS));
        server.post("/v1/completions", &json!({ "prompt": prompt, "max_tokens": 8 })).ok()
    };
    let replies = concurrently(8, ask);
    // Each request prefills its own question, and the KV page in which the transcript ends.
    let own_tokens = |reply: &Value| {
        reply["usage"]["prompt_tokens"].number() as usize - TRANSCRIPT_TOKENS + bulkhead_model::PAGE_TOKENS
    };
    let most = TRANSCRIPT_TOKENS + replies.iter().map(own_tokens).sum::<usize>();
    let prefilled = server.status()["tokens"]["prefilled"].number();
    let work = "Eight questions at once about one 2,000-token transcript";
    vec![Finding::new(work, prefilled as f64, "tokens prefilled").at_most(most as f64)]
}

pub fn forced() -> Vec<Finding> {
    let keys = [
        "customer_has_confirmed_the_delivery_address",
        "payment_was_received_before_the_due_date",
        "order_contains_fragile_or_hazardous_items",
        "customer_asked_to_be_called_back_by_an_agent",
    ];
    let properties: Value = keys.iter().map(|&key| (key, json!({ "type": "boolean" }))).collect();
    let schema = json!({ "type": "object", "properties": properties, "required": keys, "additionalProperties": false });
    let (server, mut tokens) = (start(), 200);
    // The constrained reply goes first and sets the length. The free reply is the baseline, because
    // running one step for each forced token could be no faster than that.
    let (stepped, forced) = compare(|is_forced| {
        let mut request =
            json!({ "prompt": "The order's record as JSON:", "temperature": 0, "max_tokens": tokens });
        request = request.with(match is_forced {
            true => {
                json!({ "max_tokens": 200, "response_format": { "type": "json_object", "schema": schema } })
            }
            false => json!({ "logit_bias": { "2": -100 } }),
        });
        let started = Instant::now();
        let reply = server.post("/v1/completions", &request).ok();
        assert_eq!(reply["choices"][0]["finish_reason"], if is_forced { "stop" } else { "length" });
        tokens = reply["usage"]["completion_tokens"].number();
        tokens as f64 / started.elapsed().as_secs_f64()
    });
    let work = "A schema with four long keys, whose text is appended and not sampled";
    vec![Finding::share(work, forced, stepped, "of a free reply as long").at_least(1.5)]
}

pub fn idle() -> Vec<Finding> {
    let server = start();
    let cpu_ms = || server.process().cpu_ms();
    let length = json!({ "filters": [{ "name": "length" }] });
    server.post("/v1/completions", &completion(0, 32, 8).with(length)).ok();
    // Spare threads must end first, because a thread's time drops out of the sum when it ends.
    sleep(Duration::from_secs(12));
    let before_ms = cpu_ms();
    assert!(before_ms > 0.0, "this kernel does not account for threads' time");
    sleep(Duration::from_secs(10));
    let work = "Ten seconds with a model and a plugin loaded, and no request";
    vec![Finding::new(work, (cpu_ms() - before_ms).abs(), "ms of CPU time").at_most(5.0)]
}

pub fn busy() -> Vec<Finding> {
    let server = start();
    let finding = |(clients, name): (usize, &str)| {
        let (alone, beside) = compare(|is_busy| {
            let _spinner = is_busy.then(Spinner::start);
            decoding_speed(&server, clients, 48)
        });
        // When the spinning process gets its fair share of two cores, the server keeps half to two thirds.
        Finding::share(format!("{name} beside a process that spins"), beside, alone, "alone").at_least(0.4)
    };
    [(1, "One stream"), (8, "Eight streams")].map(finding).into()
}

struct Spinner(Child);

impl Spinner {
    fn start() -> Self {
        Self(Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap())
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
