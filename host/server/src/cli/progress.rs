//! Progress bars on standard error, which the log does not garble.

use std::collections::HashMap;
use std::sync::LazyLock;

use bulkhead_engine::Download;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use crate::units::size;

const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
/// Smaller files are done before a bar could be read.
const MIN_SHOWN_BYTES: u64 = 1 << 20;

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static DOWNLOADS: LazyLock<Mutex<HashMap<String, ProgressBar>>> = LazyLock::new(Mutex::default);

/// Takes the bars off the screen while `write` runs.
pub fn with_bars_hidden<T>(write: impl FnOnce() -> T) -> T {
    // `suspend` holds the bars' lock, which would stall downloads if `write` blocked on a full pipe.
    if SCREEN.is_hidden() { write() } else { SCREEN.suspend(write) }
}

/// Shows a download's progress as a bar on a terminal, and otherwise as a log line for each tenth.
pub fn show_download(download: Download<'_>) {
    let Download { source, file, done_bytes, total_bytes, .. } = download;
    if total_bytes < MIN_SHOWN_BYTES {
        return;
    }
    let name = format!("{source}/{file}");
    let mut downloads = DOWNLOADS.lock();
    let bar = downloads.entry(name.clone()).or_insert_with(|| {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(total_bytes).with_style(style).with_message(name.clone());
        // Bytes from an earlier attempt must not count towards this attempt's speed.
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
