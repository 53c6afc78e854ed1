//! Speculation changes how many steps a reply takes, and nothing else.
//!
//! A tiny model's text repeats little, so these tests get their drafts by predicting a reply that a server
//! without speculation has already given.

mod boundaries;
mod interface;
pub mod property;

use crate::support::*;

const PATH: &str = "/v1/completions";

/// Two servers that differ only in speculation.
pub struct Pair<'a> {
    pub on: &'a Server,
    pub off: &'a Server,
}

/// Starts both with these flags, and gives them to `test`.
fn with_pair(flags: &[&str], test: impl FnOnce(Pair<'_>)) {
    let [on, off] =
        ["--speculation=auto", "--speculation=off"].map(|flag| Tiny.serve(&[flags, &[flag]].concat()));
    test(Pair { on: &on, off: &off });
}

impl Pair<'_> {
    /// Asks without speculation, and then with it and with what `predict` makes of the reply. Returns the second
    /// reply, which must be the same.
    #[track_caller]
    fn assert_same(&self, request: &Value, predict: impl FnOnce(&str) -> String) -> Value {
        let plain = self.off.post(PATH, request).ok();
        let request = request.clone().with(predicting(&predict(text(&plain))));
        let reply = self.on.post(PATH, &request).ok();
        assert_eq!(reply["choices"], plain["choices"], "{request}");
        assert_eq!(reply["usage"]["completion_tokens"], plain["usage"]["completion_tokens"], "{request}");
        assert_eq!(drafts(&plain), [0, 0]);
        reply
    }
}

fn predicting(content: &str) -> Value {
    json!({ "prediction": { "type": "content", "content": content } })
}

fn text(reply: &Value) -> &str {
    reply["choices"][0]["text"].text()
}

/// The numbers of accepted and of rejected draft tokens.
fn drafts(reply: &Value) -> [u64; 2] {
    let details = &reply["usage"]["completion_tokens_details"];
    ["accepted_prediction_tokens", "rejected_prediction_tokens"].map(|field| details[field].number())
}

fn steps(server: &Server) -> u64 {
    server.wait_until_idle()["devices"].list().iter().map(|device| device["steps"]["count"].number()).sum()
}

/// A completion whose reply is all digits. They are a token each, so its text can be tokenized back to its tokens.
fn digits(server: &Server, model: &str, new_tokens: usize) -> Value {
    let tokens = server.post("/tokenize", &tgi("a0123456789", 1).with(json!({ "model": model }))).ok();
    let ids = tokens.list().iter().rev().take(10).map(|token| (token["id"].to_string(), json!(50)));
    json!({
        "model": model, "prompt": "The ferry", "max_tokens": new_tokens, "logit_bias": Value::from_iter(ids),
        "temperature": 5, "seed": 1, "logprobs": 1,
    })
}

fn regex(pattern: &str) -> Value {
    json!({ "name": "grammar", "params": { "regex": pattern } })
}
