//! Counts the bytes that requests hold of the intake budget, so that no caller can take them all.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_scheduler::TeamId;
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};
use crate::setting::Setting;
use crate::units::size;

/// A reservation of more than this is large.
const MAX_SMALL_BYTES: usize = 128 << 10;

/// The last eighth of the pool is open only to a [`Holder`] that would hold no more than it leaves free. So
/// a flood cannot shut out another team, and a few large requests cannot shut out the small ones.
#[derive(Debug)]
pub(super) struct Pool {
    capacity_bytes: usize,
    free_bytes: usize,
    /// Only the holders that hold something.
    held_bytes: HashMap<Holder, usize>,
}

/// The large or the small reservations of one team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Holder {
    team: TeamId,
    is_large: bool,
}

/// Memory that is charged to the intake budget until this value is dropped.
/// See [`Engine::reserve_intake`](crate::Engine::reserve_intake).
#[derive(Debug)]
#[must_use = "the memory is released when the reservation is dropped"]
pub struct Reservation {
    pool: Arc<Mutex<Pool>>,
    team: TeamId,
    bytes: usize,
}

impl Pool {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, free_bytes: capacity_bytes, held_bytes: HashMap::new() }
    }

    fn check(&self, team: TeamId, bytes: usize) -> Result<(), Error> {
        let headroom_bytes = self.capacity_bytes / 8;
        if bytes > self.capacity_bytes - headroom_bytes {
            let (total, available) =
                (size(bytes as u64), size((self.capacity_bytes - headroom_bytes) as u64));
            let message = format!("the request would take {total} of memory, and the ");
            return Err(Error::new(ErrorKind::TooLarge, message)
                .and_setting(Setting::IntakeBytes)
                .and_text(format!(" limit leaves {available}")));
        }
        let held_bytes = self.held_bytes.get(&Holder::of(team, bytes)).unwrap_or(&0) + bytes;
        if bytes + headroom_bytes.min(held_bytes) > self.free_bytes {
            return Err(Error::new(ErrorKind::Overloaded, "the queue's memory is full; try again shortly"));
        }
        Ok(())
    }

    fn charge(&mut self, team: TeamId, bytes: usize) {
        if bytes > 0 {
            self.free_bytes -= bytes;
            *self.held_bytes.entry(Holder::of(team, bytes)).or_default() += bytes;
        }
    }

    fn credit(&mut self, team: TeamId, bytes: usize) {
        let holder = Holder::of(team, bytes);
        self.free_bytes += bytes;
        if let Some(held) = self.held_bytes.remove(&holder).filter(|&held| held > bytes) {
            self.held_bytes.insert(holder, held - bytes);
        }
    }
}

impl Holder {
    fn of(team: TeamId, reservation_bytes: usize) -> Self {
        Self { team, is_large: reservation_bytes > MAX_SMALL_BYTES }
    }
}

impl Reservation {
    pub(super) fn empty(pool: &Arc<Mutex<Pool>>, team: TeamId) -> Self {
        Self { pool: pool.clone(), team, bytes: 0 }
    }

    /// How many bytes are reserved.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Reserves `bytes` more, or fails as [`Engine::reserve_intake`](crate::Engine::reserve_intake) does.
    /// After a failure the reservation is unchanged.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        if bytes == 0 {
            return Ok(());
        }
        // Growing may make it large, so it is taken out of the pool and put back.
        let (mut pool, total_bytes) = (self.pool.lock(), self.bytes.saturating_add(bytes));
        pool.credit(self.team, self.bytes);
        let result = pool.check(self.team, total_bytes).map(|()| self.bytes = total_bytes);
        pool.charge(self.team, self.bytes);
        result
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.lock().credit(self.team, self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY_BYTES: usize = 32 << 20;

    /// Reserves `bytes` at a time until that is refused.
    fn flood(pool: &Arc<Mutex<Pool>>, team: u128, bytes: usize) -> Vec<Reservation> {
        let reserve = || {
            let mut reservation = Reservation::empty(pool, TeamId(team));
            reservation.grow(bytes / 2).and_then(|()| reservation.grow(bytes / 2)).ok().map(|()| reservation)
        };
        std::iter::from_fn(reserve).collect()
    }

    #[test]
    fn a_flood_of_any_sizes_leaves_room_for_another_team() {
        for sizes in [[1 << 10, 200 << 10], [200 << 10, 1 << 10], [100 << 10, 4 << 20]] {
            let pool = Arc::new(Mutex::new(Pool::new(CAPACITY_BYTES)));
            let floods = sizes.map(|bytes| flood(&pool, 1, bytes));
            let flooded_bytes: usize = floods.iter().flatten().map(Reservation::bytes).sum();
            assert!(flooded_bytes >= CAPACITY_BYTES / 8 * 7 - sizes[0], "{sizes:?}");
            assert!(flood(&pool, 2, 1 << 10).len() >= 1024, "{sizes:?}");
            assert!(flood(&pool, 2, 256 << 10).len() >= 4, "{sizes:?}");

            drop(floods);
            let pool = pool.lock();
            assert_eq!((pool.free_bytes, pool.held_bytes.len()), (CAPACITY_BYTES, 0));
        }
    }

    #[test]
    fn large_requests_leave_room_for_the_small_ones_of_their_own_team() {
        let pool = Arc::new(Mutex::new(Pool::new(CAPACITY_BYTES)));
        let large = flood(&pool, 1, 1 << 20);
        assert_eq!((large.len(), flood(&pool, 1, 1 << 10).len()), (28, 2048));
    }
}
