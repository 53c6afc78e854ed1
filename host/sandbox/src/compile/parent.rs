//! The server's side of a job: it starts the child process, answers its calls, and kills it when its
//! time is up.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::job::Job;
use super::protocol::{COMPILER_FLAG, ChildMessage, CompileRequest, Metadata, receive, send};
use crate::error::Fault;
use crate::runtime::thread_cpu_time;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_MESSAGE_BYTES: u64 = 1 << 20;
const MAX_STDERR_BYTES: u64 = 4096;

/// Has a child write the job's machine code to `output`. Returns `None` if the child was preempted.
pub(super) fn run(
    job: &Job,
    output: &Path,
    niceness: i32,
    threads: usize,
    should_preempt: impl Fn() -> bool,
) -> Result<Option<Metadata>, Fault> {
    let request = CompileRequest {
        digest: job.code.digest().to_owned(),
        wasm_bytes: job.code.size_bytes().map_err(Fault::internal)?,
        init: job.init.as_ref().map(|(config_json, init)| (config_json.clone(), init.argument())),
        init_time: job.init_time,
        limits: job.limits.clone(),
        niceness,
    };
    let mut child = spawn(output, threads)
        .map_err(|error| Fault::Internal(format!("cannot start the compiler: {error}")))?;
    let (Some(stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(Fault::internal("the compiler has no pipes"));
    };

    let (started, time_limit) = (Instant::now(), job.limits.compile_time);
    let (send_result, child_result) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        scope.spawn(move || send_result.send(talk_to_child(job, &request, stdin, stdout)));
        // `None` means that the child died without giving a result.
        let result = loop {
            if started.elapsed() >= time_limit {
                let cause = format!("compiling it passed the time limit of {time_limit:?}");
                break Some(Err(Fault::Failed(cause)));
            }
            match child_result.recv_timeout(POLL_INTERVAL) {
                Ok(Ok(result)) => break Some(result.map(Some)),
                Ok(Err(_)) => break None,
                Err(RecvTimeoutError::Disconnected) => {
                    break Some(Err(Fault::internal("the tokenizer panicked")));
                }
                Err(RecvTimeoutError::Timeout) if should_preempt() => break Some(Ok(None)),
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        // Killing the child closes its pipes, which ends the thread that talks to it.
        _ = child.kill();
        _ = child.wait();
        result.unwrap_or_else(|| Err(explain_exit(&mut child, job)))
    })
}

fn spawn(output: &Path, threads: usize) -> io::Result<Child> {
    // This path still refers to the running program after an upgrade has replaced its file.
    let program =
        if cfg!(target_os = "linux") { PathBuf::from("/proc/self/exe") } else { std::env::current_exe()? };
    Command::new(program)
        .arg0("bulkhead")
        .arg(COMPILER_FLAG)
        .arg(output)
        .env("RAYON_NUM_THREADS", threads.to_string())
        .env("RUST_BACKTRACE", "0")
        // Its own process group keeps Ctrl-C from the child, since the server may want to finish its
        // requests first.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

/// The outer error means that the child is gone.
fn talk_to_child(
    job: &Job,
    request: &CompileRequest,
    stdin: impl Write,
    stdout: impl Read,
) -> io::Result<Result<Metadata, Fault>> {
    let (mut stdin, mut stdout) = (BufWriter::new(stdin), BufReader::new(stdout));
    send(&mut stdin, request)?;
    job.code.write_to(&mut stdin)?;
    stdin.flush()?;

    let encoder = job.init.as_ref().and_then(|(_, init)| init.encoder());
    let started = thread_cpu_time();
    loop {
        let bytes = match receive(&mut stdout, MAX_MESSAGE_BYTES)? {
            ChildMessage::Done(result) => return Ok(result),
            ChildMessage::Encode(bytes) => bytes,
        };
        // The child's CPU clock does not see the time that the server spends tokenizing for it.
        if thread_cpu_time().saturating_sub(started) > job.init_time {
            return Ok(Err(Fault::Failed(format!(
                "`init` passed its CPU time limit of {:?}",
                job.init_time
            ))));
        }
        send(&mut stdin, &encoder.as_ref().map(|encoder| encoder.encode(&bytes)).unwrap_or_default())?;
    }
}

fn explain_exit(child: &mut Child, job: &Job) -> Fault {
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
    // What the child printed may name the server's files, so only the operator sees it.
    tracing::warn!(digest = job.code.digest(), status, %stderr, "the plugin compiler died");
    Fault::Failed(format!("the compiler died on it ({status}); the server's log has the details"))
}
