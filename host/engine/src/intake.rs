//! The intake budget: a fixed part of the memory budget for what a request holds outside the scheduler.
//! That is its body, its prompt while it waits, the work of tokenizing, and its reply until that is sent.

use std::sync::Arc;

use bulkhead_tokenizer::ENCODE_SCRATCH_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, ErrorKind};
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
    capacity_bytes: usize,
    bytes: Arc<Semaphore>,
    capacity_requests: usize,
    queue_slots: Semaphore,
    tokenizing_threads: Arc<Semaphore>,
    /// Has a single permit. See [`HUGE_TEXT_BYTES`].
    huge_texts: Arc<Semaphore>,
}

/// Memory that is charged to the intake budget until this value is dropped.
/// See [`Engine::reserve_intake`](crate::Engine::reserve_intake).
#[derive(Debug)]
#[must_use = "the memory is released when the reservation is dropped"]
pub struct Reservation {
    capacity_bytes: usize,
    permit: OwnedSemaphorePermit,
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
        let capacity_bytes = capacity_bytes.min(u32::MAX.into()) as usize;
        Ok(Self {
            transfer_bytes: transfer_bytes as usize,
            capacity_bytes,
            bytes: Arc::new(Semaphore::new(capacity_bytes)),
            capacity_requests,
            queue_slots: Semaphore::new(capacity_requests),
            tokenizing_threads: Arc::new(Semaphore::new(TOKENIZING_THREADS)),
            huge_texts: Arc::new(Semaphore::new(1)),
        })
    }

    /// Takes a slot in the queue of waiting requests, or fails at once if the queue is full.
    pub fn enter(&self) -> Result<tokio::sync::SemaphorePermit<'_>, Error> {
        self.queue_slots.try_acquire().map_err(|_| {
            let message =
                format!("the queue is full, with {} requests; try again shortly", self.capacity_requests);
            Error::new(ErrorKind::Overloaded, message)
        })
    }

    /// How many requests hold a slot in the queue.
    pub fn requests(&self) -> usize {
        self.capacity_requests - self.queue_slots.available_permits()
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Error> {
        let permit = self.bytes.clone().try_acquire_many_owned(0).map_err(Error::internal)?;
        let mut reservation = Reservation { capacity_bytes: self.capacity_bytes, permit };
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

impl Reservation {
    /// How many bytes are reserved.
    pub fn bytes(&self) -> usize {
        self.permit.num_permits()
    }

    /// Reserves `bytes` more, or fails as [`Engine::reserve_intake`](crate::Engine::reserve_intake) does.
    /// After a failure the reservation is unchanged.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        let total_bytes = self.bytes().saturating_add(bytes);
        // Large requests must leave an eighth free, so that a few of them cannot shut out all the small
        // requests.
        let headroom_bytes = if total_bytes > HUGE_TEXT_BYTES { self.capacity_bytes / 8 } else { 0 };
        if total_bytes > self.capacity_bytes - headroom_bytes {
            let (total, available) =
                (size(total_bytes as u64), size((self.capacity_bytes - headroom_bytes) as u64));
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("the request would take {total} of memory, and the "),
            )
            .and_setting(Setting::IntakeBytes)
            .and_text(format!(" limit leaves {available}")));
        }
        let semaphore = self.permit.semaphore().clone();
        match semaphore.clone().try_acquire_many_owned(bytes as u32) {
            Ok(more) if semaphore.available_permits() >= headroom_bytes => self.permit.merge(more),
            _ => {
                return Err(Error::new(
                    ErrorKind::Overloaded,
                    "the queue's memory is full; try again shortly",
                ));
            }
        }
        Ok(())
    }
}
