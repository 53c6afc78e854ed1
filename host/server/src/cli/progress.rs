//! What goes to standard error: the log, and progress bars that it does not garble.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, Mutex, PoisonError};

use bulkhead_engine::Download;
use bulkhead_engine::tools::size;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tracing_subscriber::EnvFilter;

const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
/// Smaller files are done before a bar could be read.
const SHOWN_BYTES: u64 = 1 << 20;

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static DOWNLOADS: LazyLock<Mutex<HashMap<String, ProgressBar>>> = LazyLock::new(Mutex::default);

/// `BULKHEAD_LOG` overrides `level`, in the syntax of `RUST_LOG`.
pub fn log_to_stderr(level: &str) {
    let filter =
        EnvFilter::try_from_env("BULKHEAD_LOG").unwrap_or_else(|_| format!("warn,bulkhead={level}").into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    log.with_ansi(io::stderr().is_terminal()).with_writer(|| BelowBars).init();
}

/// A bar on a terminal, and otherwise a log line for each tenth.
pub fn show_download(download: Download<'_>) {
    let Download { source, file, done_bytes, total_bytes, .. } = download;
    if total_bytes < SHOWN_BYTES {
        return;
    }
    let name = format!("{source}/{file}");
    let mut downloads = DOWNLOADS.lock().unwrap_or_else(PoisonError::into_inner);
    let bar = downloads.entry(name.clone()).or_insert_with(|| {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(total_bytes).with_style(style).with_message(name.clone());
        // What an earlier attempt left is no part of this one's speed.
        let bar = bar.with_position(done_bytes);
        bar.reset_eta();
        SCREEN.add(bar)
    });
    let tenths = |bytes: u64| bytes / total_bytes.div_ceil(10);
    if SCREEN.is_hidden() && (tenths(done_bytes) > tenths(bar.position()) || done_bytes >= total_bytes) {
        tracing::info!("downloading {name}: {} of {}", size(done_bytes), size(total_bytes));
    }
    bar.set_position(done_bytes);
    if done_bytes >= total_bytes {
        bar.finish();
        downloads.remove(&name);
    }
}

struct BelowBars;

impl Write for BelowBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        SCREEN.suspend(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
