//! The fixed share of the budget for requests that have not started: their bodies, their prompts
//! and the work of tokenizing them.

use std::sync::Arc;

use bulkhead_models::ENCODE_SCRATCH_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::setting::Setting;
use crate::units::size;
use crate::{Error, ErrorKind};

const ENCODERS: usize = 2;
/// Shorter texts take less time to tokenize than to hand to another thread.
const SHORT_TEXT_BYTES: usize = 1 << 10;
/// Longer texts take turns on one encoder, so that the other stays free for ordinary prompts.
const HUGE_TEXT_BYTES: usize = 128 << 10;

pub(crate) struct Intake {
    /// Left to whoever moves requests and replies over a network.
    pub transfer_bytes: usize,
    capacity_bytes: usize,
    bytes: Arc<Semaphore>,
    capacity_requests: usize,
    places: Semaphore,
    encoders: Arc<Semaphore>,
    huge_texts: Arc<Semaphore>,
}

/// Bytes of the intake share, returned when it is dropped.
pub struct Reservation {
    capacity_bytes: usize,
    permit: OwnedSemaphorePermit,
}

impl Intake {
    pub fn new(share_bytes: u64, capacity_requests: usize) -> Result<Self, Error> {
        let (scratch_bytes, transfer_bytes) = (ENCODERS as u64 * ENCODE_SCRATCH_BYTES, share_bytes / 4);
        let capacity_bytes = (share_bytes - transfer_bytes).saturating_sub(scratch_bytes);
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
            places: Semaphore::new(capacity_requests),
            encoders: Arc::new(Semaphore::new(ENCODERS)),
            huge_texts: Arc::new(Semaphore::new(1)),
        })
    }

    /// A place in the queue.
    pub fn enter(&self) -> Result<tokio::sync::SemaphorePermit<'_>, Error> {
        self.places.try_acquire().map_err(|_| {
            let message =
                format!("the queue is full, with {} requests; try again shortly", self.capacity_requests);
            Error::new(ErrorKind::Overloaded, message)
        })
    }

    pub fn requests(&self) -> usize {
        self.capacity_requests - self.places.available_permits()
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation, Error> {
        let permit = self.bytes.clone().try_acquire_many_owned(0).map_err(Error::internal)?;
        let mut reservation = Reservation { capacity_bytes: self.capacity_bytes, permit };
        reservation.grow(bytes)?;
        Ok(reservation)
    }

    /// Runs `encode`, which works on `text_bytes` of text, where it holds up no other request.
    pub async fn encode<T: Send + 'static>(
        &self,
        text_bytes: usize,
        encode: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        if text_bytes <= SHORT_TEXT_BYTES {
            return Ok(encode());
        }
        let turn = self.huge_texts.clone().acquire_many_owned(u32::from(text_bytes > HUGE_TEXT_BYTES)).await;
        let encoder = self.encoders.clone().acquire_owned().await;
        // The thread keeps the permits, since it goes on if the caller leaves.
        let work = move || {
            let _permits = (turn, encoder);
            encode()
        };
        Ok(tokio::task::spawn_blocking(work).await?)
    }
}

impl Reservation {
    /// What it holds.
    pub fn bytes(&self) -> usize {
        self.permit.num_permits()
    }

    /// Takes `bytes` more, or fails at once.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        let total_bytes = self.bytes().saturating_add(bytes);
        // Large requests leave an eighth, so that a few of them cannot shut out all the small ones.
        let spared_bytes = if total_bytes > HUGE_TEXT_BYTES { self.capacity_bytes / 8 } else { 0 };
        if total_bytes > self.capacity_bytes - spared_bytes {
            let (total, room) = (size(total_bytes as u64), size((self.capacity_bytes - spared_bytes) as u64));
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!("the request would take {total} of memory, and the "),
            )
            .and_setting(Setting::IntakeBytes)
            .and_text(format!(" limit leaves {room}")));
        }
        let share = self.permit.semaphore().clone();
        match share.clone().try_acquire_many_owned(bytes as u32) {
            Ok(more) if share.available_permits() >= spared_bytes => self.permit.merge(more),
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
