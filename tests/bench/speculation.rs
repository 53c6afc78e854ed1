//! Speculation makes a reply that repeats known text much faster, and costs other replies next to nothing.

use std::time::Instant;

use crate::support::*;
use crate::{Finding, compare_in_pairs, start_with};

const BATCH_SIZE: usize = 32;

const FILE: &str = r#"def read_scores(path):
    scores = {}
    with open(path) as lines:
        for line in lines:
            name, value = line.strip().split(",")
            scores.setdefault(name, []).append(float(value))
    return scores


def average(values):
    if not values:
        raise ValueError("there are no values to average")
    return sum(values) / len(values)


def print_report(path):
    scores = read_scores(path)
    for name in sorted(scores):
        print(f"{name}: {average(scores[name]):.1f}")
"#;

const TOPICS: [&str; 8] = [
    "Tell me a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Write a letter to a friend who has moved abroad.",
    "What should I know before I adopt a dog?",
    "Describe a market in a small town.",
    "How did the printing press change Europe?",
    "Give me advice on learning the piano.",
    "Why do people enjoy hiking?",
];

/// One copy of the weights under two names, of which only `on` speculates.
fn start() -> Server {
    let server = start_with(&[&format!("--max-batch-size={BATCH_SIZE}")]);
    for (name, speculation) in [("on", "auto"), ("off", "off")] {
        server.put(&format!("/models/{name}"), &json!({ "source": LARGE, "speculation": speculation })).ok();
    }
    server
}

fn chat(content: &str, max_tokens: usize) -> Value {
    json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": max_tokens, "temperature": 0 })
}

/// A sampled reply of exactly this length, which differs with `seed`.
fn free_text(seed: usize, tokens: usize) -> Value {
    let sampled = json!({ "temperature": 0.7, "seed": seed, "logit_bias": { "2": -100 } });
    chat(TOPICS[seed % TOPICS.len()], tokens).with(sampled)
}

fn ask(server: &Server, model: &str, request: Value) -> Value {
    server.post("/v1/chat/completions", &request.with(json!({ "model": model }))).ok()
}

/// The speed of whole requests with speculation, against that without. `request` gets the number of the pair of
/// runs and that of the client. Both runs of a pair must give the same replies.
fn gain(
    server: &Server,
    work: &str,
    [pairs, clients]: [usize; 2],
    request: impl Fn(usize, usize) -> Value + Sync,
) -> Finding {
    let (mut pair, mut plain, mut counts) = (0, None, [0; 3]);
    let (without, with) = compare_in_pairs(pairs, |speculates| {
        pair += usize::from(!speculates);
        if !speculates {
            // Otherwise only the second run would find its prompts in the prefix cache.
            concurrently(clients, |client| {
                ask(server, "off", request(pair, client).with(json!({ "max_tokens": 1 })))
            });
        }
        let (model, started) = (if speculates { "on" } else { "off" }, Instant::now());
        let replies = Value::from(concurrently(clients, |client| ask(server, model, request(pair, client))));
        let seconds = started.elapsed().as_secs_f64();
        let sum =
            |field| replies.list().iter().map(|reply| reply["usage"].pointer(field).unwrap().number()).sum();
        let tokens: u64 = sum("/completion_tokens");
        match plain.take() {
            None if speculates => {}
            None => plain = Some(replies.each("choices")),
            Some(plain) => {
                assert_eq!(replies.each("choices"), plain);
                counts[0] += tokens;
                counts[1] += sum("/completion_tokens_details/accepted_prediction_tokens");
                counts[2] += sum("/completion_tokens_details/rejected_prediction_tokens");
            }
        }
        tokens as f64 / seconds
    });
    let [accepted, rejected] = [counts[1], counts[2]].map(|count| count as f64 * 100.0 / counts[0] as f64);
    let work = format!("{work}; {accepted:.0} drafts accepted and {rejected:.0} rejected in 100 tokens");
    Finding::share(work, with, without, "without")
}

pub fn edit() -> Vec<Finding> {
    let task = format!("```python\n{FILE}```\n\nChange the name `scores` to `results` in this code.");
    // The reply ends with the file, since what the model says after that is free text.
    let (server, request) = (start(), chat(&task, 200).with(json!({ "stop": ["\n```\n"] })));
    let reply = ask(&server, "off", request.clone());
    let text = reply["choices"][0]["message"]["content"].text();
    assert!(text.contains("results = {}") && text.contains("def print_report("), "this is no edit: {text}");
    vec![gain(&server, "An edit of a file in the prompt", [5, 1], |_, _| request.clone()).at_least(2.0)]
}

pub fn prediction() -> Vec<Finding> {
    let (server, request) = (start(), chat(TOPICS[0], 128));
    let content = ask(&server, "off", request.clone())["choices"][0]["message"]["content"].take();
    let request = request.with(json!({ "prediction": { "type": "content", "content": content } }));
    vec![gain(&server, "A correctly predicted reply", [5, 1], |_, _| request.clone()).at_least(3.0)]
}

pub fn free() -> Vec<Finding> {
    vec![gain(&start(), "Free text in one stream", [11, 1], |pair, _| free_text(pair, 96)).at_least(0.97)]
}

pub fn batch() -> Vec<Finding> {
    let work = format!("Free text in a full batch of {BATCH_SIZE}");
    vec![gain(&start(), &work, [7, BATCH_SIZE], |_, client| free_text(client, 24)).at_least(0.97)]
}
