//! The log. A dedicated thread writes it, so a reader that stalls loses log lines but holds up no request.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use anyhow::bail;
use tracing_subscriber::EnvFilter;

use super::progress;

const MAX_WAITING_LINES: usize = 4096;
const FLUSH_WAIT: Duration = Duration::from_secs(1);

/// Dropping this guard waits briefly for the lines that are not yet written.
pub struct LogGuard(Arc<Queue>);

struct Queue {
    entries: SyncSender<Entry>,
    lost_lines: AtomicU64,
}

enum Entry {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

/// `BULKHEAD_LOG` overrides `level`, in the syntax of `RUST_LOG`.
pub fn start(level: &str) -> anyhow::Result<LogGuard> {
    let (entries, waiting) = mpsc::sync_channel(MAX_WAITING_LINES);
    let queue = Arc::new(Queue { entries, lost_lines: AtomicU64::new(0) });
    let directives = std::env::var("BULKHEAD_LOG").ok().filter(|text| !text.trim().is_empty());
    let filter = directives.and_then(|text| EnvFilter::try_new(text).ok());
    let filter = filter.unwrap_or_else(|| format!("warn,bulkhead={level}").into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(queue.clone());
    match &*std::env::var_os("BULKHEAD_LOG_FORMAT").unwrap_or_default().to_string_lossy() {
        "" | "text" => log.with_ansi(io::stderr().is_terminal()).init(),
        "json" => log.json().flatten_event(true).init(),
        other => bail!("BULKHEAD_LOG_FORMAT must be `text` or `json`, not {other:?}"),
    }
    let log = LogGuard(queue.clone());
    std::thread::Builder::new().name("log".into()).spawn(move || queue.write_out(&waiting))?;
    Ok(log)
}

impl Queue {
    fn write_out(&self, waiting: &Receiver<Entry>) {
        while let Ok(first) = waiting.recv() {
            for entry in std::iter::once(first).chain(waiting.try_iter()) {
                match entry {
                    Entry::Line(line) => _ = progress::with_bars_hidden(|| io::stderr().write_all(&line)),
                    Entry::Flush(done) => _ = done.send(()),
                }
            }
            if let lines @ 1.. = self.lost_lines.swap(0, Ordering::Relaxed) {
                tracing::warn!(lines, "the log was not read fast enough, and lines were lost");
            }
        }
    }
}

/// Each write is one whole line.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            self.lost_lines.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(1);
        _ = self.0.entries.try_send(Entry::Flush(done));
        _ = flushed.recv_timeout(FLUSH_WAIT);
    }
}
