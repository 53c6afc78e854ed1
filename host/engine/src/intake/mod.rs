//! The intake budget: a fixed part of the memory budget for what a request holds outside the scheduler.
//! That is its body, its prompt while it waits, the work of tokenizing, and its reply until that is sent.

mod memory;
mod queue;
mod tokenizing;

use std::sync::Arc;

use bulkhead_scheduler::Share;
use bulkhead_tokenizer::ENCODE_SCRATCH_BYTES;
use parking_lot::Mutex;

use self::memory::Pool;
pub use self::memory::Reservation;
use self::queue::Queue;
pub use self::tokenizing::TOKENIZING_THREADS;
use self::tokenizing::TokenizingThreads;
use crate::error::Error;
use crate::setting::Setting;
use crate::units::size;

pub(crate) struct Intake {
    /// Set aside for the program that sends and receives over a network. The engine never charges to this
    /// part.
    pub transfer_bytes: usize,
    pub queue: Queue,
    pub tokenizing: TokenizingThreads,
    pool: Arc<Mutex<Pool>>,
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
            tokenizing: TokenizingThreads::default(),
        })
    }

    pub fn reserve(&self, share: Share, bytes: usize) -> Result<Reservation, Error> {
        let mut reservation = Reservation::empty(&self.pool, share.team);
        reservation.grow(bytes)?;
        Ok(reservation)
    }
}
