//! The unified address space: which addresses are allocated, and the host memory behind them.

#![allow(unsafe_code, reason = "streams on several threads share an allocation, as they do on a GPU")]

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, RwLock};

use crate::error::{Result, Status, require, violation};

/// The byte that fills fresh memory.
pub const POISON: u8 = 0xff;
/// Device addresses start above every address of the host.
const FIRST_DEVICE_ADDRESS: u64 = 1 << 52;
/// Each allocation has a range of 256 GiB to itself, which is never used again.
pub const RANGE_BITS: u32 = 38;
/// An allocation has only the alignment that CUDA promises, and it straddles a multiple of 4 GiB, so
/// that address arithmetic in 32 bits goes wrong.
const START_IN_RANGE: u64 = (1 << 32) - ALIGNMENT as u64;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    /// Device memory from the stream-ordered allocator.
    Pooled,
    /// Page-locked host memory, which has the same address on the host and on every device.
    Pinned,
    /// A variable of a module.
    Variable,
}

pub struct Allocation {
    pub address: u64,
    pub kind: Kind,
    pub device: usize,
    /// A pool's allocation exists only once its stream has run as far as the call that made it.
    pub is_ready: AtomicBool,
    /// Whether a call has freed it. Work that was queued before that call may still use it.
    pub is_freed: AtomicBool,
    host: *mut u8,
    layout: Layout,
}

// SAFETY: The bytes are owned and are only reached through raw pointers. Keeping streams from racing
// for them is the duty of the program under test.
unsafe impl Send for Allocation {}
// SAFETY: As above.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn bytes(&self) -> u64 {
        self.layout.size() as u64
    }

    /// The host memory behind an address in this allocation.
    pub fn host(&self, address: u64) -> *mut u8 {
        self.host.wrapping_add((address - self.address) as usize)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `allocate` got the pointer with this layout.
        unsafe { alloc::dealloc(self.host, self.layout) }
    }
}

#[derive(Default)]
pub struct AddressSpace {
    ranges_used: AtomicU64,
    live: RwLock<BTreeMap<u64, Arc<Allocation>>>,
}

impl AddressSpace {
    pub fn allocate(&self, device: usize, kind: Kind, bytes: u64) -> Result<Arc<Allocation>> {
        require!(bytes > 0, InvalidValue, "an allocation of zero bytes");
        let layout = Layout::from_size_align(bytes as usize, ALIGNMENT).map_err(|_| Status::OutOfMemory)?;
        // SAFETY: The size is not zero.
        let host = unsafe { alloc::alloc(layout) };
        if host.is_null() {
            return Err(Status::OutOfMemory.into());
        }
        // SAFETY: The memory was just allocated with this size.
        unsafe { host.write_bytes(POISON, layout.size()) };
        let address = match kind {
            Kind::Pinned => host as u64,
            _ => {
                FIRST_DEVICE_ADDRESS + (self.ranges_used.fetch_add(1, SeqCst) << RANGE_BITS) + START_IN_RANGE
            }
        };
        let is_ready = AtomicBool::new(kind != Kind::Pooled);
        let allocation =
            Arc::new(Allocation { address, kind, device, is_ready, is_freed: false.into(), host, layout });
        self.live.write().unwrap().insert(address, allocation.clone());
        Ok(allocation)
    }

    pub fn free(&self, address: u64) {
        self.live.write().unwrap().remove(&address);
    }

    pub fn free_all_of(&self, device: usize) {
        self.live.write().unwrap().retain(|_, allocation| allocation.device != device);
    }

    fn at_or_below(&self, address: u64) -> Option<Arc<Allocation>> {
        self.live.read().unwrap().range(..=address).next_back().map(|(_, allocation)| allocation.clone())
    }

    pub fn containing(&self, address: u64) -> Option<Arc<Allocation>> {
        self.at_or_below(address).filter(|allocation| address - allocation.address < allocation.bytes())
    }

    /// The allocation that has all of these bytes, if `device` may name it.
    pub fn find(&self, device: usize, address: u64, bytes: u64) -> Result<Arc<Allocation>> {
        let allocation =
            self.at_or_below(address).filter(|a| a.address >> RANGE_BITS == address >> RANGE_BITS);
        let Some(allocation) = allocation else {
            let range = address.wrapping_sub(FIRST_DEVICE_ADDRESS) >> RANGE_BITS;
            let was_allocated = range < self.ranges_used.load(SeqCst);
            let why =
                if was_allocated { "was freed, or lies before its allocation" } else { "is not allocated" };
            return Err(violation!(IllegalAddress, "the address {address:#x} {why}"));
        };
        let (offset, size) = (address - allocation.address, allocation.bytes());
        require!(
            offset.saturating_add(bytes) <= size,
            IllegalAddress,
            "{bytes} bytes at offset {offset} are out of bounds of the {size} bytes at {:#x}",
            allocation.address
        );
        require!(
            allocation.kind == Kind::Pinned || allocation.device == device,
            IllegalAddress,
            "the address {address:#x} is on another device, number {}",
            allocation.device
        );
        Ok(allocation)
    }

    /// Like [`Self::find`], for work that is running now.
    pub fn access(&self, device: usize, address: u64, bytes: u64) -> Result<Arc<Allocation>> {
        let allocation = self.find(device, address, bytes)?;
        require!(
            allocation.is_ready.load(SeqCst),
            IllegalAddress,
            "the address {address:#x} is used before the stream that allocates it was synchronised"
        );
        Ok(allocation)
    }
}
