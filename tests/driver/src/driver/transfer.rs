//! A copy or a fill that waits in a stream's queue.

#![allow(unsafe_code, reason = "device memory is reached through raw pointers")]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::address_space::AddressSpace;
use crate::control::Counters;
use crate::error::Result;

/// The addresses are looked up again when the transfer runs, since the memory may be freed by then.
#[derive(Clone)]
pub struct Transfer {
    pub source: Source,
    pub target: u64,
    pub bytes: u64,
    pub direction: Direction,
}

#[derive(Clone)]
pub enum Source {
    Address(u64),
    /// A snapshot of pageable memory, which CUDA reads before the call returns.
    Staged(Arc<[u8]>),
    Fill(u8),
}

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
    OnDevice,
}

impl Transfer {
    pub fn count(&self, counters: &Counters) {
        self.direction.count(counters, self.bytes);
    }

    pub fn run(&self, addresses: &AddressSpace, device: usize) -> Result {
        let allocation = addresses.access(device, self.target, self.bytes)?;
        let (target, bytes) = (allocation.host(self.target), self.bytes as usize);
        // SAFETY: Both ranges are checked, and their allocations are held until the copy is done.
        unsafe {
            match &self.source {
                &Source::Address(source) => {
                    target.copy_from(addresses.access(device, source, self.bytes)?.host(source), bytes)
                }
                Source::Staged(staged) => target.copy_from(staged.as_ptr(), bytes),
                &Source::Fill(byte) => target.write_bytes(byte, bytes),
            }
        }
        Ok(())
    }
}

impl Direction {
    pub fn count(self, counters: &Counters, bytes: u64) {
        let (copies, total_bytes) = match self {
            Self::ToDevice => (&counters.copies_to_device, &counters.bytes_to_device),
            Self::ToHost => (&counters.copies_to_host, &counters.bytes_to_host),
            Self::OnDevice => return,
        };
        copies.fetch_add(1, SeqCst);
        total_bytes.fetch_add(bytes, SeqCst);
    }
}
