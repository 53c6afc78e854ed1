//! The misbehaviour that every kind of plugin is capable of.
//!
//! A rogue plugin takes `{"do": ACT}` as its params, or as its config to misbehave in `init`.
//! Without an act it behaves.

mod wasi;

use std::hint::black_box;

use bulkhead_sdk::{Error, Result, log};

/// More than one value from a plugin may hold, and less than its memory.
pub const OVERSIZED_BYTES: usize = 20 << 20;

/// What to do wrong.
#[derive(serde::Deserialize)]
pub struct Order {
    #[serde(default, rename = "do")]
    pub act: String,
}

/// Carries out an act. Only the empty one, `leak` and `keep-handle` should ever return `Ok`.
pub fn commit(act: &str) -> Result<()> {
    match act {
        "" => {}
        "leak" => leak(4 << 20),
        "loop" => loop {
            black_box(());
        },
        "hog" => loop {
            leak(1 << 20);
        },
        "recurse" => _ = black_box(recurse(0)),
        "panic" => panic!("on purpose"),
        "log-flood" => {
            let line = "x".repeat(4096);
            loop {
                log(&line);
            }
        }
        "host-calls" => loop {
            log("");
        },
        "fail" => return Err(Error::failed("on purpose")),
        "long-error" => return Err(Error::failed("é".repeat(1 << 20))),
        "file" => return Err(Error::failed(format!("it found {} folders", wasi::folders()))),
        "socket" => wasi::create_socket(),
        "sleep" => wasi::sleep(),
        "handle-flood" => loop {
            wasi::keep_stdout();
        },
        // Harmless, but after it `init` cannot be snapshotted.
        "keep-handle" => {
            log("holding a handle");
            wasi::keep_stdout();
        }
        _ => return Err(Error::invalid(format!("there is no act {act:?}"))),
    }
    Ok(())
}

/// Fills the memory, so that it is resident and not just reserved.
fn leak(bytes: usize) {
    black_box(vec![1u8; bytes].leak());
}

/// Keeps nothing in linear memory, so that it is the native stack that overflows.
fn recurse(depth: u64) -> u64 {
    static NEXT: fn(u64) -> u64 = recurse;
    // SAFETY: `NEXT` is an initialised static that nothing writes to.
    let next = unsafe { std::ptr::read_volatile(&NEXT) };
    next(depth + 1) ^ depth
}
