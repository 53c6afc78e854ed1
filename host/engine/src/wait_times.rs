//! Why a request has had to wait before it could start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Records how long one request waits before it starts, by cause.
///
/// Give the request a clone. The times can then be read however it ends, even if it fails or is dropped.
#[derive(Clone, Debug, Default)]
pub struct WaitTimes(Arc<Mutex<[Duration; 3]>>);

#[derive(Clone, Copy)]
pub(crate) enum WaitCause {
    Queue,
    Load,
    PluginPreparation,
}

/// Records when it is dropped, so a wait that is cancelled counts too.
struct Timer<'a> {
    times: &'a WaitTimes,
    cause: WaitCause,
    began: Instant,
}

impl WaitTimes {
    /// The wait for other requests to leave memory or a place in the batch.
    pub fn queue(&self) -> Duration {
        self.0.lock()[WaitCause::Queue as usize]
    }

    /// The wait for a model, an adapter or a tokenizer to be downloaded and read.
    pub fn load(&self) -> Duration {
        self.0.lock()[WaitCause::Load as usize]
    }

    /// The wait for plugins to be compiled, and for their `init`.
    pub fn plugin_preparation(&self) -> Duration {
        self.0.lock()[WaitCause::PluginPreparation as usize]
    }

    pub(crate) fn add(&self, cause: WaitCause, time: Duration) {
        self.0.lock()[cause as usize] += time;
    }

    /// Counts the time that `work` takes.
    pub(crate) async fn during<T>(&self, cause: WaitCause, work: impl Future<Output = T>) -> T {
        let _timer = Timer { times: self, cause, began: Instant::now() };
        work.await
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.times.add(self.cause, self.began.elapsed());
    }
}
