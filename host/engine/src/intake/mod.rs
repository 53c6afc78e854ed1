//! The intake budget: a fixed part of the memory budget for what a request holds outside the scheduler.
//! That is its body, its prompt while it waits, the work of tokenizing, and its reply until that is sent.

mod memory;
mod queue;

use std::sync::Arc;

use bulkhead_scheduler::Share;
use bulkhead_tokenizer::ENCODE_SCRATCH_BYTES;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::memory::Pool;
pub use self::memory::Reservation;
use self::queue::Queue;
use crate::error::Error;
use crate::setting::Setting;
use crate::units::size;

/// How many prompts may be tokenized at once on blocking threads.
pub const TOKENIZING_THREADS: usize = 2;
/// Shorter texts take less time to tokenize than to hand to another thread.
const SHORT_TEXT_BYTES: usize = 1 << 10;
/// Longer texts take turns on one tokenizing thread, so that the other stays free for ordinary prompts.
const HUGE_TEXT_BYTES: usize = 128 << 10;

pub(crate) struct Intake {
    /// Set aside for the program that sends and receives over a network. The engine never charges to this
    /// part.
    pub transfer_bytes: usize,
    pub queue: Queue,
    pool: Arc<Mutex<Pool>>,
    tokenizing_threads: Arc<Semaphore>,
    /// Has a single permit. See [`HUGE_TEXT_BYTES`].
    huge_texts: Arc<Semaphore>,
}

impl Intake {
    pub fn new(budget_bytes: u64, capacity_requests: usize) -> Result<Self, Error> {
        let (scratch_bytes, transfer_bytes) =
            (TOKENIZING_THREADS as u64 * ENCODE_SCRATCH_BYTES, budget_bytes / 4);
        let capacity_bytes = (budget_bytes - transfer_bytes).saturating_sub(scratch_bytes);
        if capacity_bytes == 0 {
            return Err(Error::invalid_setting(
                Setting::IntakeBytes,
                format!("must be more than {}", size(scratch_bytes / 3 * 4)),
            ));
        }
        Ok(Self {
            transfer_bytes: transfer_bytes as usize,
            queue: Queue::new(capacity_requests),
            pool: Arc::new(Mutex::new(Pool::new(capacity_bytes as usize))),
            tokenizing_threads: Arc::new(Semaphore::new(TOKENIZING_THREADS)),
            huge_texts: Arc::new(Semaphore::new(1)),
        })
    }

    pub fn reserve(&self, share: Share, bytes: usize) -> Result<Reservation, Error> {
        let mut reservation = Reservation::empty(&self.pool, share.team);
        reservation.grow(bytes)?;
        Ok(reservation)
    }

    /// Runs `encode`, which works on `text_bytes` of text. All but short texts go to a blocking thread.
    pub async fn tokenize<T: Send + 'static>(
        &self,
        text_bytes: usize,
        encode: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        if text_bytes <= SHORT_TEXT_BYTES {
            return Ok(encode());
        }
        let huge_text =
            self.huge_texts.clone().acquire_many_owned(u32::from(text_bytes > HUGE_TEXT_BYTES)).await;
        let thread = self.tokenizing_threads.clone().acquire_owned().await;
        // The closure owns the permits, because the thread keeps running even if the caller is cancelled.
        let work = move || {
            let _permits = (huge_text, thread);
            encode()
        };
        Ok(tokio::task::spawn_blocking(work).await?)
    }
}
