//! Allocating and freeing, at once or in stream order from a pool.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::pool::{Pool, PoolState};
use super::queue::Work;
use super::state::{Context, Driver, Handle};
use crate::address_space::{Allocation, Kind};
use crate::error::{Result, Status, require, violation};

// The values of `CUmemPool_attribute`.
const REUSE_POLICIES: std::ops::RangeInclusive<u32> = 1..=3;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_CURRENT: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_CURRENT: u32 = 7;
const USED_HIGH: u32 = 8;

/// `CUmemPoolProps` as of CUDA 12.0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    device: i32,
    security_attributes: usize,
    reserved: [u8; 64],
}

impl Driver {
    /// Allocates `bytes`, of which `reserve_bytes` must come from the device's free memory.
    fn allocate_on(
        &self,
        context: &Context,
        kind: Kind,
        bytes: u64,
        reserve_bytes: u64,
    ) -> Result<Arc<Allocation>> {
        let _guard = context.reservation_lock.lock().unwrap();
        if reserve_bytes > context.state.free_bytes() {
            return Err(Status::OutOfMemory.into());
        }
        let allocation = self.addresses.allocate(context.device, kind, bytes)?;
        context.usage().reserved_bytes.fetch_add(reserve_bytes, SeqCst);
        context.usage().held_bytes.fetch_add(if kind == Kind::Pinned { 0 } else { bytes }, SeqCst);
        context.state.counters.allocations.fetch_add(1, SeqCst);
        Ok(allocation)
    }

    pub fn allocate(&self, bytes: u64) -> Result<u64> {
        let context = self.current()?;
        self.forbid_during_capture(|_| false)?;
        Ok(self.allocate_on(context, Kind::Device, bytes, bytes)?.address)
    }

    pub fn allocate_pinned(&self, bytes: u64, flags: u32) -> Result<u64> {
        let context = self.current()?;
        require!(flags < 8, InvalidValue, "unknown flags {flags:#x}");
        self.forbid_during_capture(|_| false)?;
        Ok(self.allocate_on(context, Kind::Pinned, bytes, 0)?.address)
    }

    pub fn allocate_from_pool(&self, bytes: u64, pool: Handle, stream: Handle) -> Result<u64> {
        let ((context, stream), (_, pool)) = (self.stream(stream)?, self.object::<Pool>(pool)?);
        self.forbid_during_capture(|captured| std::ptr::eq(captured, &*stream))?;
        let shortfall =
            |pool: &PoolState| pool.used_bytes.saturating_add(bytes).saturating_sub(pool.reserved_bytes);
        if shortfall(&pool.0.lock().unwrap()) > context.state.free_bytes() {
            // CUDA can reuse at once what was freed earlier on the same stream.
            self.drain(context, &stream)?;
        }
        let mut pool = pool.0.lock().unwrap();
        require!(!pool.is_destroyed, InvalidValue, "the pool was destroyed");
        let allocation = self.allocate_on(context, Kind::Pooled, bytes, shortfall(&pool))?;
        pool.reserved_bytes += shortfall(&pool);
        pool.used_bytes += bytes;
        pool.highest_used_bytes = pool.highest_used_bytes.max(pool.used_bytes);
        pool.highest_reserved_bytes = pool.highest_reserved_bytes.max(pool.reserved_bytes);
        pool.live.insert(allocation.address);
        stream.push(Work::Allocate(allocation.clone()));
        Ok(allocation.address)
    }

    /// Counts an allocation as freed, and returns it with its pool. `finish_free` unmaps the memory.
    fn begin_free(&self, address: u64, kinds: &[Kind]) -> Result<(Arc<Allocation>, Option<Arc<Pool>>)> {
        let context = self.current()?;
        let allocation =
            self.addresses.containing(address).filter(|a| a.address == address && kinds.contains(&a.kind));
        let allocation = allocation
            .ok_or_else(|| violation!(InvalidValue, "{address:#x} is not a live allocation of this kind"))?;
        let mut pool = None;
        if allocation.kind != Kind::Pinned {
            require!(allocation.device == context.device, InvalidValue, "{address:#x} is on another device");
            require!(!allocation.is_freed.swap(true, SeqCst), InvalidValue, "{address:#x} is freed twice");
            let pools = self.objects_of::<Pool>(context.device);
            pool = pools.into_iter().find(|pool| pool.0.lock().unwrap().live.remove(&address));
            context.usage().held_bytes.fetch_sub(allocation.bytes(), SeqCst);
        }
        context.state.counters.frees.fetch_add(1, SeqCst);
        Ok((allocation, pool))
    }

    pub(super) fn finish_free(&self, allocation: &Allocation, pool: Option<&Pool>) {
        self.addresses.free(allocation.address);
        let context = &self.contexts[allocation.device];
        match pool {
            Some(pool) => pool.0.lock().unwrap().used_bytes -= allocation.bytes(),
            None if allocation.kind == Kind::Pinned => {}
            None => _ = context.usage().reserved_bytes.fetch_sub(allocation.bytes(), SeqCst),
        }
    }

    /// CUDA does not promise to wait for queued work here, so work that still needs the memory faults.
    fn free_now(&self, address: u64, kinds: &[Kind]) -> Result {
        self.current()?;
        self.forbid_during_capture(|_| false)?;
        if address != 0 {
            let (allocation, pool) = self.begin_free(address, kinds)?;
            self.finish_free(&allocation, pool.as_deref());
        }
        Ok(())
    }

    pub fn free(&self, address: u64) -> Result {
        self.free_now(address, &[Kind::Device, Kind::Pooled])
    }

    pub fn free_pinned(&self, address: u64) -> Result {
        self.free_now(address, &[Kind::Pinned])
    }

    pub fn free_in_order(&self, address: u64, stream: Handle) -> Result {
        let (_, stream) = self.stream(stream)?;
        self.forbid_during_capture(|captured| std::ptr::eq(captured, &*stream))?;
        let (allocation, pool) = self.begin_free(address, &[Kind::Device, Kind::Pooled])?;
        stream.push(Work::Free(allocation, pool));
        Ok(())
    }

    pub fn create_pool(&self, properties: PoolProperties) -> Result<Handle> {
        let context = self.context(properties.device)?;
        context.check_health()?;
        if !context.state.memory_pools.load(SeqCst) {
            return Err(Status::NotSupported.into());
        }
        let PoolProperties {
            allocation_type,
            handle_types,
            location_type,
            security_attributes,
            reserved,
            ..
        } = properties;
        require!(
            (allocation_type, location_type) == (1, 1),
            InvalidValue,
            "a pool must be pinned, and on a device"
        );
        require!(
            (handle_types, security_attributes, reserved) == (0, 0, [0; 64]),
            InvalidValue,
            "the other properties must be zero"
        );
        Ok(self.register(context.device, Arc::new(Pool::default())))
    }

    fn with_pool<T>(
        &self,
        pool: Handle,
        action: impl FnOnce(&Context, &mut PoolState) -> Result<T>,
    ) -> Result<T> {
        let (context, pool) = self.object_in_any_context::<Pool>(pool)?;
        let mut pool = pool.0.lock().unwrap();
        require!(!pool.is_destroyed, InvalidValue, "the pool was destroyed");
        action(context, &mut pool)
    }

    /// The pool stays registered, because its allocations remain valid until they are freed.
    pub fn destroy_pool(&self, pool: Handle) -> Result {
        self.with_pool(pool, |context, pool| {
            (pool.is_destroyed, pool.release_threshold_bytes) = (true, 0);
            pool.trim(context.usage(), 0);
            Ok(())
        })
    }

    pub fn trim_pool(&self, pool: Handle, keep_bytes: u64) -> Result {
        self.with_pool(pool, |context, pool| {
            pool.trim(context.usage(), keep_bytes);
            Ok(())
        })
    }

    /// At each synchronisation, a pool gives back what it has beyond its release threshold.
    pub(super) fn trim_pools(&self, context: &Context) {
        for pool in self.objects_of::<Pool>(context.device) {
            let mut pool = pool.0.lock().unwrap();
            let threshold_bytes = pool.release_threshold_bytes;
            pool.trim(context.usage(), threshold_bytes);
        }
    }

    /// `value` is called only for the attributes that have 64 bits.
    pub fn set_pool_attribute(
        &self,
        pool: Handle,
        attribute: u32,
        value: impl Fn() -> Result<u64>,
    ) -> Result {
        self.with_pool(pool, |_, pool| {
            match attribute {
                // The policies are about reuse across streams, and an address is never reused here.
                _ if REUSE_POLICIES.contains(&attribute) => {}
                RELEASE_THRESHOLD => pool.release_threshold_bytes = value()?,
                RESERVED_HIGH | USED_HIGH if value()? != 0 => {
                    return Err(violation!(InvalidValue, "a high mark can only be reset"));
                }
                RESERVED_HIGH => pool.highest_reserved_bytes = pool.reserved_bytes,
                USED_HIGH => pool.highest_used_bytes = pool.used_bytes,
                _ => return Err(violation!(InvalidValue, "the attribute {attribute} cannot be set")),
            }
            Ok(())
        })
    }

    pub fn pool_attribute(&self, pool: Handle, attribute: u32) -> Result<u64> {
        self.with_pool(pool, |_, pool| match attribute {
            RELEASE_THRESHOLD => Ok(pool.release_threshold_bytes),
            RESERVED_CURRENT => Ok(pool.reserved_bytes),
            RESERVED_HIGH => Ok(pool.highest_reserved_bytes),
            USED_CURRENT => Ok(pool.used_bytes),
            USED_HIGH => Ok(pool.highest_used_bytes),
            _ => Err(violation!(InvalidValue, "the stand-in does not know the attribute {attribute}")),
        })
    }
}
