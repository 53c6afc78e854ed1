//! The child process's side of a job: it limits itself, does the work and exits.

use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::{process, thread};

use parking_lot::Mutex;

use super::protocol::{COMPILER_FLAG, ChildMessage, CompileRequest, receive, send};
use super::snapshot;
use crate::error::{Error, Fault, truncate_message};
use crate::vocabulary::{Token, Tokenize};

/// Whether `main` has called [`run_compiler_if_asked`]. If not, a child would start the whole program again.
static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

/// Call this first in `main`. The sandbox compiles plugins in a copy of the running program, and
/// in that copy this function does the work and never returns.
pub fn run_compiler_if_asked() {
    IS_INSTALLED.store(true, Ordering::Relaxed);
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|argument| argument == COMPILER_FLAG) {
        if let Err(error) = run_job(arguments.next().unwrap_or_default().as_ref()) {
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
        "plugins are compiled in a copy of this program; call `bulkhead_engine::init()` first in `main`"
            .into(),
    ))
}

fn run_job(output: &Path) -> io::Result<()> {
    let request: CompileRequest = receive(io::stdin().lock(), u64::MAX)?;
    limit_this_process(&request)?;
    let mut wasm = vec![0; request.wasm_bytes as usize];
    io::stdin().read_exact(&mut wasm)?;

    let (answer, answers) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        while let Ok(tokens) = receive(io::stdin().lock(), u64::MAX) {
            _ = answer.send(tokens);
        }
        // Standard input closes however the server ends, and then nobody wants the result.
        process::exit(1);
    })?;

    let outcome = futures::executor::block_on(snapshot::build(
        &request,
        wasm,
        output,
        Arc::new(ServerEncoder(Mutex::new(answers))),
    ));
    let outcome = outcome.map_err(|fault| match fault {
        Fault::Invalid(cause) => Fault::Invalid(truncate_message(cause)),
        Fault::Failed(cause) => Fault::Failed(truncate_message(cause)),
        fault => fault,
    });
    send(&mut io::stdout(), &ChildMessage::Done(outcome))
}

/// Must run before any thread starts, since on Linux a nice value belongs to one thread and is inherited.
///
/// The limit is on data and not on address space, of which each Wasm memory reserves gigabytes.
#[expect(unsafe_code, reason = "the standard library cannot set limits or priority")]
fn limit_this_process(request: &CompileRequest) -> io::Result<()> {
    for (resource, max) in [(libc::RLIMIT_DATA, request.limits.compile_memory_bytes), (libc::RLIMIT_CORE, 0)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a live `rlimit`, which the first call writes and the second reads.
        let is_set = unsafe {
            libc::getrlimit(resource, &mut limit) == 0 && {
                limit.rlim_cur = limit.rlim_cur.min(max);
                libc::setrlimit(resource, &limit) == 0
            }
        };
        // Only Linux counts mappings as data, so elsewhere the limit would not hold anyway.
        if !is_set && cfg!(target_os = "linux") {
            return Err(io::Error::last_os_error());
        }
    }
    // SAFETY: `nice` takes no pointer.
    unsafe { libc::nice(request.niceness) };
    // If the machine runs out of memory, the kernel should kill this process and not the server.
    _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    Ok(())
}

/// Asks the server, which has the tokenizer.
struct ServerEncoder(Mutex<mpsc::Receiver<Vec<Token>>>);

impl Tokenize for ServerEncoder {
    fn encode(&self, bytes: &[u8]) -> Vec<Token> {
        let asked = send(&mut io::stdout(), &ChildMessage::Encode(bytes.to_vec()));
        asked.ok().and_then(|()| self.0.lock().recv().ok()).unwrap_or_else(|| process::exit(1))
    }
}
