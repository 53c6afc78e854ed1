//! The real binary, real checkpoints and real plugins, for tests and benchmarks.

#![allow(dead_code, reason = "the tests and the benchmarks each use a part")]

mod files;
mod held;
mod model;
mod nginx;
mod process;
mod server;

pub use files::*;
#[allow(unused_imports, reason = "the benchmarks hold no stream")]
pub use held::*;
#[allow(unused_imports, reason = "the benchmarks do not serve the tiny chat model")]
pub use model::{Model::*, *};
#[allow(unused_imports, reason = "the benchmarks run one server")]
pub use nginx::Nginx;
pub use process::Process;
pub use serde_json::{Value, json};
pub use server::*;

pub const MIB: u64 = 1 << 20;

/// A body for `/generate`.
pub fn tgi(inputs: &str, max_new_tokens: usize) -> Value {
    json!({ "inputs": inputs, "parameters": { "max_new_tokens": max_new_tokens } })
}

/// The numbers from `first` on. The real models go on counting and never end their reply.
pub fn counting(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("{number}, ")).collect::<String>().trim_end().into()
}

/// A body for `/v1/completions` on a tiny checkpoint, whose prompt differs by `first`. The reply is
/// greedy and has exactly `new_tokens`, since the end token of the tiny Llama and Qwen is biased away.
pub fn tiny_completion(model: &str, first: usize, prompt_tokens: usize, new_tokens: usize) -> Value {
    let prompt: Vec<_> = (first..first + prompt_tokens).map(|id| 10 + id % 200).collect();
    let never = json!({ "290": -100 });
    json!({ "model": model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "logit_bias": never })
}

/// Text that is exactly `tokens` long for both the tiny Llama and SmolLM2.
pub fn filler(tokens: usize) -> String {
    " the".repeat(tokens)
}

/// Text that is exactly `tokens` long for the real models.
pub fn hellos(tokens: usize) -> String {
    " hello".repeat(tokens)
}

pub trait Json {
    /// Merges the fields of `more` into this object, recursively.
    fn with(self, more: Value) -> Value;
    fn text(&self) -> &str;
    fn number(&self) -> u64;
    fn list(&self) -> &[Value];
    /// One field of each element.
    fn each(&self, key: &str) -> Value;
}

impl Json for Value {
    fn with(mut self, more: Value) -> Value {
        let Value::Object(fields) = more else { return more };
        for (key, value) in fields {
            self[&key] = if self[&key].is_object() { self[&key].take().with(value) } else { value };
        }
        self
    }

    #[track_caller]
    fn text(&self) -> &str {
        self.as_str().unwrap_or_else(|| panic!("{self} is not a string"))
    }

    #[track_caller]
    fn number(&self) -> u64 {
        self.as_u64().unwrap_or_else(|| panic!("{self} is not a count"))
    }

    #[track_caller]
    fn list(&self) -> &[Value] {
        self.as_array().unwrap_or_else(|| panic!("{self} is not a list"))
    }

    fn each(&self, key: &str) -> Value {
        self.list().iter().map(|element| element[key].clone()).collect()
    }
}

/// Runs `work` for each index on a thread of its own.
pub fn concurrently<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
