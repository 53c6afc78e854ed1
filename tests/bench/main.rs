//! Measures the promises about serving, plugins, speculation and sharing on the real binary, and fails if
//! one is missed.
//!
//! `cargo bench --bench promises [-- GROUP | PART ...]`, on a quiet Linux machine. It prints Markdown.

#[path = "../support/mod.rs"]
mod support;

mod plugins;
mod serving;
mod sharing;
mod speculation;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use support::{LARGE, Server, wait_for};

/// A group, a name, and what measures it.
type Part = (&'static str, &'static str, fn() -> Vec<Finding>);

const PARTS: [Part; 18] = [
    ("serving", "http", serving::http),
    ("serving", "gap", serving::gap),
    ("serving", "stall", serving::stall),
    ("serving", "transcript", serving::transcript),
    ("serving", "forced", serving::forced),
    ("serving", "idle", serving::idle),
    ("serving", "busy", serving::busy),
    ("plugins", "leak", plugins::leak),
    ("plugins", "schema", plugins::schema),
    ("plugins", "parser", plugins::parser),
    ("plugins", "sampler", plugins::sampler),
    ("plugins", "neighbours", plugins::neighbours),
    ("speculation", "edit", speculation::edit),
    ("speculation", "prediction", speculation::prediction),
    ("speculation", "free", speculation::free),
    ("speculation", "batch", speculation::batch),
    ("sharing", "adapters", sharing::adapters),
    ("sharing", "flood", sharing::flood),
];
const ROUNDS: usize = 5;
const PAIRS: usize = 15;

fn main() -> ExitCode {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let names = |&(group, name, _): &Part, arg: &String| arg == group || arg == name;
    if let Some(arg) = chosen.iter().find(|arg| !PARTS.iter().any(|part| names(part, arg))) {
        eprintln!(
            "{arg} is neither serving, plugins, speculation, sharing nor one of {:?}",
            PARTS.map(|(_, name, _)| name)
        );
        return ExitCode::from(2);
    }

    println!("| Part | Work | Measured | Bound |\n|---|---|---|---|");
    let mut all_hold = true;
    let parts = PARTS.iter().filter(|part| chosen.is_empty() || chosen.iter().any(|arg| names(part, arg)));
    for (_, name, measure) in parts {
        for Finding { work, value, unit, bound, holds } in measure() {
            let value = if value.fract() == 0.0 { value.to_string() } else { format!("{value:.2}") };
            println!(
                "| `{name}` | {work} | {value} {unit} | {bound}{} |",
                if holds { "" } else { ", **missed**" }
            );
            all_hold &= holds;
        }
    }
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// One row of the table. A row counts as missed until it is given a bound that it meets.
struct Finding {
    work: String,
    value: f64,
    unit: String,
    bound: String,
    holds: bool,
}

impl Finding {
    fn new(work: impl Into<String>, value: f64, unit: impl Into<String>) -> Self {
        Self { work: work.into(), value, unit: unit.into(), bound: String::new(), holds: false }
    }

    /// One speed as a multiple of another, which `base` describes.
    fn share(work: impl Into<String>, speed: f64, base_speed: f64, base: &str) -> Self {
        Self::new(work, speed / base_speed, format!("times the {base_speed:.0} tokens/s {base}"))
    }

    fn at_least(self, least: f64) -> Self {
        Self { bound: format!("≥ {least}"), holds: self.value >= least, ..self }
    }

    fn at_most(self, most: f64) -> Self {
        Self { bound: format!("≤ {most}"), holds: self.value <= most, ..self }
    }
}

/// A server whose steps give one token each. Drafts would favour whichever side of a comparison happened to
/// repeat itself more, and the time between two tokens would no longer be that of a step.
fn start() -> Server {
    start_with(&["--speculation=off"])
}

fn start_with(flags: &[&str]) -> Server {
    once_quiet(Server::start("", &[&["--model", LARGE], flags].concat()))
}

/// Waits until the server is no longer compiling its built-in plugins in a child process.
fn once_quiet(server: Server) -> Server {
    let mut compiled_at = Instant::now();
    wait_for("the compiler", || {
        if !server.process().children().is_empty() {
            compiled_at = Instant::now();
        }
        compiled_at.elapsed() > Duration::from_secs(1)
    });
    server
}

/// Two speeds that are measured in turns. The machine's own speed swings by more than the bounds allow, so each
/// pair gives a ratio, and the second speed is the median of the first times the median of those ratios.
fn compare(measure: impl FnMut(bool) -> f64) -> (f64, f64) {
    compare_in_pairs(PAIRS, measure)
}

fn compare_in_pairs(pairs: usize, mut measure: impl FnMut(bool) -> f64) -> (f64, f64) {
    measure(true);
    let pair = |_| {
        let without = measure(false);
        (without, measure(true) / without)
    };
    let (without, ratios) = (0..pairs).map(pair).unzip();
    let without = median(without);
    (without, without * median(ratios))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
