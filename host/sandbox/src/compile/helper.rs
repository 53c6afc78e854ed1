//! The child's side of a job: limits itself, does the work and exits.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::{process, thread};

use super::protocol::{HELPER_FLAG, Order, Report, receive, send};
use super::snapshot;
use crate::error::{Fault, clip};
use crate::{Encoder, Error, Token, lock};

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`. The sandbox compiles plugins in a copy of the running program, and
/// in that copy this function does the work and never returns.
pub fn run_helper_if_asked() {
    IS_INSTALLED.store(true, Ordering::Relaxed);
    if std::env::args_os().nth(1).is_some_and(|argument| argument == HELPER_FLAG) {
        if let Err(error) = serve() {
            eprintln!("{error}");
            process::exit(1);
        }
        process::exit(0);
    }
}

pub(super) fn check_installed() -> Result<(), Error> {
    if IS_INSTALLED.load(Ordering::Relaxed) {
        return Ok(());
    }
    Err(Error::Internal(
        "plugins are compiled in a copy of this program; call `run_helper_if_asked()` first in `main`".into(),
    ))
}

fn serve() -> io::Result<()> {
    let order: Order = receive(io::stdin().lock(), u64::MAX)?;
    restrict(&order)?;
    let mut wasm = vec![0; order.wasm_bytes as usize];
    io::stdin().read_exact(&mut wasm)?;

    let (answer, answers) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        while let Ok(tokens) = receive(io::stdin().lock(), u64::MAX) {
            _ = answer.send(tokens);
        }
        // The server is gone, however it died, so no one wants the result.
        process::exit(1);
    })?;

    let outcome = futures::executor::block_on(snapshot::build(
        &order,
        wasm,
        Arc::new(ServerEncoder(Mutex::new(answers))),
    ));
    let outcome = outcome.map_err(|fault| match fault {
        Fault::Invalid(cause) => Fault::Invalid(clip(cause)),
        Fault::Failed(cause) => Fault::Failed(clip(cause)),
        fault => fault,
    });
    send(&mut io::stdout(), &Report::Done(outcome))
}

/// Must run before any thread starts, since Linux keeps niceness for each thread.
///
/// The limit is on data and not on address space, of which each Wasm memory reserves gigabytes.
#[expect(unsafe_code, reason = "the standard library cannot set limits or priority")]
fn restrict(order: &Order) -> io::Result<()> {
    for (resource, most) in [(libc::RLIMIT_DATA, order.limits.compile_memory_bytes), (libc::RLIMIT_CORE, 0)] {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a live `rlimit`, which the first call writes and the second reads.
        let is_set = unsafe {
            libc::getrlimit(resource, &mut limit) == 0 && {
                limit.rlim_cur = limit.rlim_cur.min(most);
                libc::setrlimit(resource, &limit) == 0
            }
        };
        // Only Linux counts mappings as data, so elsewhere the limit would not hold anyway.
        if !is_set && cfg!(target_os = "linux") {
            return Err(io::Error::last_os_error());
        }
    }
    // SAFETY: `nice` takes no pointer.
    unsafe { libc::nice(order.niceness) };
    // If the machine runs out of memory, this process should go and not the server.
    _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    Ok(())
}

/// Asks the server, which has the tokenizer.
struct ServerEncoder(Mutex<mpsc::Receiver<Vec<Token>>>);

impl Encoder for ServerEncoder {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        let asked = send(&mut io::stdout(), &Report::Encode(bytes.to_vec()));
        asked.ok().and_then(|()| lock(&self.0).recv().ok()).unwrap_or_else(|| process::exit(1))
    }
}
