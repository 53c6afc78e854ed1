//! The accounts of a memory pool.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use crate::control::Usage;

#[derive(Default)]
pub struct Pool(pub Mutex<PoolState>);

#[derive(Default)]
pub struct PoolState {
    /// The allocations that no call has freed yet.
    pub live: HashSet<u64>,
    /// Memory stays in use until the stream that frees it has run that far.
    pub used_bytes: u64,
    pub reserved_bytes: u64,
    pub highest_used_bytes: u64,
    pub highest_reserved_bytes: u64,
    pub release_threshold_bytes: u64,
    pub is_destroyed: bool,
}

impl PoolState {
    pub fn trim(&mut self, usage: &Usage, keep_bytes: u64) {
        let kept = self.reserved_bytes.min(keep_bytes).max(self.used_bytes);
        usage.reserved_bytes.fetch_sub(self.reserved_bytes - kept, SeqCst);
        self.reserved_bytes = kept;
    }
}
