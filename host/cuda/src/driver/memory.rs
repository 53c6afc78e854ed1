//! Memory on the device, and memory on the host that the device can reach.
//!
//! `cuMemFree` waits for all the work on a device, so dropping a page would stall every stream.
//! Device memory therefore comes from a pool of the stream-ordered allocator.

use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys;

use super::address::Address;
use super::call::call;
use super::context::Context;
use super::stream::{Priority, Stream};
use crate::error::Error;

/// What a pool rounds an allocation up to.
const GRANULE_BYTES: usize = 512;

/// The device memory of this process. What is freed stays in the pool until it is trimmed.
pub(crate) struct MemoryPool {
    raw: sys::CUmemoryPool,
    /// It only allocates, zeroes and frees, so waiting for it never waits for a pass.
    stream: Stream,
}

// SAFETY: The driver API is thread-safe.
unsafe impl Send for MemoryPool {}
// SAFETY: As above.
unsafe impl Sync for MemoryPool {}

/// Memory on a device. It must not be dropped while a stream still has work that uses it.
pub struct Buffer {
    address: Address,
    len_bytes: usize,
    pool: Arc<MemoryPool>,
}

impl MemoryPool {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: context.ordinal,
            },
            win32SecurityAttributes: ptr::null_mut(),
            reserved: [0; 64],
        };
        let (stream, mut raw) = (Stream::new(context, Priority::Urgent)?, ptr::null_mut());
        // SAFETY: The driver reads the properties and writes one handle.
        unsafe { call!(cuMemPoolCreate(&raw mut raw, &raw const properties))? };
        let pool = Self { raw, stream };

        // By default a pool gives back all that is free whenever a stream is synchronized.
        let (attribute, mut kept_bytes) =
            (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: This attribute is a `u64`.
        unsafe { call!(cuMemPoolSetAttribute(raw, attribute, (&raw mut kept_bytes).cast()))? };
        Ok(Arc::new(pool))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.stream.context
    }

    /// Any stream may use the buffer as soon as this returns.
    pub fn zeros(self: &Arc<Self>, len_bytes: usize) -> Result<Buffer, Error> {
        let (stream, mut address) = (self.stream.bound()?, 0);
        // CUDA has no empty allocations.
        let size_bytes = len_bytes.max(1);
        // SAFETY: The driver writes one address.
        unsafe { call!(cuMemAllocFromPoolAsync(&raw mut address, size_bytes, self.raw, stream))? };
        let buffer = Buffer { address: Address(address), len_bytes, pool: self.clone() };
        // SAFETY: No host memory is involved.
        unsafe { call!(cuMemsetD8Async(address, 0, size_bytes, stream))? };
        self.synchronize()?;
        Ok(buffer)
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.stream.synchronize()
    }

    /// The bytes in live buffers.
    pub fn used_bytes(&self) -> Result<u64, Error> {
        let (attribute, mut used_bytes) = (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT, 0u64);
        self.synchronize()?;
        // SAFETY: This attribute is a `u64`.
        unsafe { call!(cuMemPoolGetAttribute(self.raw, attribute, (&raw mut used_bytes).cast()))? };
        Ok(used_bytes)
    }

    /// Hands what is free back to the driver.
    pub fn trim(&self) -> Result<(), Error> {
        // A free counts only once the host has seen it finish.
        self.synchronize()?;
        // SAFETY: The pool lives as long as `self`.
        unsafe { call!(cuMemPoolTrimTo(self.raw, 0)) }
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        // SAFETY: Every buffer holds an `Arc` of the pool, so none is left.
        _ = self.synchronize().and_then(|()| unsafe { call!(cuMemPoolDestroy(self.raw)) });
    }
}

impl Buffer {
    /// What a buffer of this length takes from a device.
    pub fn resident_bytes(len_bytes: usize) -> usize {
        len_bytes.max(1).next_multiple_of(GRANULE_BYTES)
    }

    /// Where it starts. That is aligned for any type.
    pub fn address(&self) -> Address {
        self.address
    }

    /// How long it is.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: The address came from this pool, and is freed once.
        let free = |stream| unsafe { call!(cuMemFreeAsync(self.address.0, stream)) };
        _ = self.pool.stream.bound().and_then(free);
    }
}

/// Page-locked host memory, which a stream can copy from and to while the host does other things.
pub(crate) struct Pinned {
    start: *mut u8,
    len_bytes: usize,
    context: Arc<Context>,
}

// SAFETY: It owns its memory, as a `Box` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<Context>, len_bytes: usize) -> Result<Self, Error> {
        let mut start = ptr::null_mut();
        context.bind()?;
        // SAFETY: The driver writes one pointer, to as many bytes as are zeroed here.
        unsafe {
            call!(cuMemHostAlloc(&raw mut start, len_bytes, 0)).map_err(|error| match error {
                Error::OutOfMemory => Error::Unsupported(format!("the host cannot pin {len_bytes} bytes")),
                error => error,
            })?;
            start.write_bytes(0, len_bytes);
        }
        Ok(Self { start: start.cast(), len_bytes, context: context.clone() })
    }

    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Other parts of the memory may be in flight, so this borrows only the part that is asked for.
    pub fn part(&mut self, at_bytes: usize, len_bytes: usize) -> &mut [u8] {
        assert!(at_bytes + len_bytes <= self.len_bytes);
        // SAFETY: The part is inside the allocation, which is initialized.
        unsafe { slice::from_raw_parts_mut(self.start.add(at_bytes), len_bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: The pointer came from `cuMemHostAlloc`, and is freed once.
        _ = self.context.bind().and_then(|()| unsafe { call!(cuMemFreeHost(self.start.cast())) });
    }
}
