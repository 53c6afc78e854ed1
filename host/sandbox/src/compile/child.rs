//! The server's side of a job: starts the child, serves it, and kills it when its time is up.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::Job;
use super::protocol::{Facts, HELPER_FLAG, Order, Report, receive, send};
use crate::error::Fault;
use crate::runtime::thread_cpu_time;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_REPORT_BYTES: u64 = 1 << 20;
const MAX_STDERR_BYTES: u64 = 4096;

/// Has a child write the job's machine code to `output`. Gives `None` if `must_yield` ended it.
pub(super) fn run(
    job: &Job,
    output: &Path,
    niceness: i32,
    threads: usize,
    must_yield: impl Fn() -> bool,
) -> Result<Option<Facts>, Fault> {
    let order = Order {
        digest: job.code.digest.clone(),
        wasm_bytes: job.code.size_bytes().map_err(Fault::internal)?,
        init: job.init.as_ref().map(|(config_json, init)| (config_json.clone(), init.argument())),
        init_time: job.init_time,
        limits: job.limits.clone(),
        niceness,
        output: output.into(),
    };
    let mut child =
        spawn(threads).map_err(|error| Fault::Internal(format!("cannot start the compiler: {error}")))?;
    let (Some(stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(Fault::internal("the compiler has no pipes"));
    };

    let (started, time_limit) = (Instant::now(), job.limits.compile_time);
    let (report, reported) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        scope.spawn(move || report.send(converse(job, &order, stdin, stdout)));
        let outcome = loop {
            match reported.recv_timeout(POLL_INTERVAL) {
                Ok(Ok(outcome)) => break Some(outcome.map(Some)),
                Ok(Err(_)) => break None,
                Err(RecvTimeoutError::Disconnected) => {
                    break Some(Err(Fault::internal("the tokenizer panicked")));
                }
                Err(RecvTimeoutError::Timeout) if started.elapsed() > time_limit => {
                    break Some(Err(Fault::Failed(format!(
                        "compiling it passed the time limit of {time_limit:?}"
                    ))));
                }
                Err(RecvTimeoutError::Timeout) if must_yield() => break Some(Ok(None)),
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        // This closes the pipes, which ends the other thread.
        _ = child.kill();
        _ = child.wait();
        outcome.unwrap_or_else(|| Err(cause_of_death(&mut child, job)))
    })
}

fn spawn(threads: usize) -> io::Result<Child> {
    // This name still means the running program after an upgrade has replaced its file.
    let program =
        if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
    Command::new(program)
        .arg0("bulkhead")
        .arg(HELPER_FLAG)
        .env("RAYON_NUM_THREADS", threads.to_string())
        .env("RUST_BACKTRACE", "0")
        // Ctrl-C is for the server, which may want to finish its requests first.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

/// The outer error means that the child is gone.
fn converse(
    job: &Job,
    order: &Order,
    stdin: impl Write,
    stdout: impl Read,
) -> io::Result<Result<Facts, Fault>> {
    let (mut stdin, mut stdout) = (BufWriter::new(stdin), BufReader::new(stdout));
    send(&mut stdin, order)?;
    job.code.write_to(&mut stdin)?;
    stdin.flush()?;

    let encoder = job.init.as_ref().and_then(|(_, init)| init.encoder());
    let started = thread_cpu_time();
    loop {
        let bytes = match receive(&mut stdout, MAX_REPORT_BYTES)? {
            Report::Done(outcome) => return Ok(outcome),
            Report::Encode(bytes) => bytes,
        };
        // The child cannot count the time that its calls take here.
        if thread_cpu_time().saturating_sub(started) > job.init_time {
            return Ok(Err(Fault::Failed(format!(
                "`init` passed its CPU time limit of {:?}",
                job.init_time
            ))));
        }
        send(&mut stdin, &encoder.as_ref().map(|encoder| encoder.encode(&bytes)).unwrap_or_default())?;
    }
}

fn cause_of_death(child: &mut Child, job: &Job) -> Fault {
    let mut stderr = Vec::new();
    if let Some(pipe) = child.stderr.take() {
        _ = pipe.take(MAX_STDERR_BYTES).read_to_end(&mut stderr);
    }
    let stderr = String::from_utf8_lossy(&stderr);
    if stderr.contains("memory allocation of") {
        let limit_bytes = job.limits.compile_memory_bytes;
        return Fault::Failed(format!("compiling it passed the memory limit of {limit_bytes} bytes"));
    }
    let status = child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
    // What it printed may name the server's files, so only the operator sees it.
    tracing::warn!(digest = job.code.digest, status, %stderr, "the plugin compiler died");
    Fault::Failed(format!("the compiler died on it ({status}); the server's log has the details"))
}
