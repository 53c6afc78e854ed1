//! Allocations, pools and the books that a test reads.

use crate::support::*;

fn create_pool(fixture: &Fixture) -> u64 {
    let mut properties = [0u64; 11];
    // Pinned memory, on a device, and that device's ordinal.
    properties[..2].copy_from_slice(&[1, 1 | (fixture.gpu.ordinal() as u64) << 32]);
    call!(cuMemPoolCreate(_, properties.as_ptr()))
}

#[test]
fn memory_is_poisoned_counted_and_limited() {
    let fixture = Fixture::new();
    let address = call!(cuMemAlloc_v2(_, 1000u64));
    assert_eq!(fixture.download(address, 250), [u32::MAX; 250]);
    assert_eq!((fixture.gpu.held_bytes(), fixture.gpu.free_bytes()), (1000, MEMORY_BYTES - 1000));
    fixture.gpu.take_memory(MEMORY_BYTES - 1500);
    assert_eq!(status!(cuMemAlloc_v2(&mut 0u64, 501u64)), OUT_OF_MEMORY);
    assert_eq!(fixture.gpu.violations(), [""; 0]);

    let overrun = status!(cuMemsetD8Async(address + 1, 0u8, 1000u64, fixture.stream));
    fixture.assert_violation(overrun, INVALID_VALUE, "out of bounds");
    call!(cuMemFree_v2(address));
    assert_eq!(fixture.gpu.held_bytes(), 0);
    fixture.assert_violation(status!(cuMemFree_v2(address)), INVALID_VALUE, "not a live allocation");
}

#[test]
fn queued_work_faults_on_memory_that_was_freed() {
    let fixture = Fixture::new();
    call!(cuMemFree_v2(fixture.upload(&[1])));
    fixture.assert_violation(fixture.synchronize(), ILLEGAL_ADDRESS, "was freed");
}

#[test]
fn a_pool_keeps_freed_memory_until_it_is_trimmed() {
    let fixture = Fixture::new();
    let (pool, bytes) = (create_pool(&fixture), MEMORY_BYTES * 3 / 4);
    call!(cuMemPoolSetAttribute(pool, 4, &u64::MAX));
    // The second allocation fits only because the first is freed earlier on the same stream.
    for _ in 0..2 {
        let address = call!(cuMemAllocFromPoolAsync(_, bytes, pool, fixture.stream));
        call!(cuMemsetD8Async(address, 0u8, bytes, fixture.stream));
        call!(cuMemFreeAsync(address, fixture.stream));
    }
    call!(cuMemPoolTrimTo(pool, 0u64));
    let mut reserved_bytes = 0u64;
    call!(cuMemPoolGetAttribute(pool, 5, &raw mut reserved_bytes));
    assert_eq!(reserved_bytes, bytes, "the last free has not run yet");
    assert_eq!(fixture.synchronize(), 0);
    assert_eq!((fixture.gpu.held_bytes(), fixture.gpu.free_bytes()), (0, MEMORY_BYTES - bytes));
    call!(cuMemPoolTrimTo(pool, 0u64));
    assert_eq!(fixture.gpu.free_bytes(), MEMORY_BYTES);
}

#[test]
fn another_stream_can_use_an_allocation_only_after_a_sync() {
    let fixture = Fixture::new();
    let (other, pool) = (fixture.fork(), create_pool(&fixture));
    let allocate_and_fill = || {
        let address = call!(cuMemAllocFromPoolAsync(_, 4u64, pool, fixture.stream));
        call!(cuMemsetD8Async(address, 0u8, 4u64, other.stream));
    };
    allocate_and_fill();
    assert_eq!((fixture.synchronize(), other.synchronize()), (0, 0));
    allocate_and_fill();
    fixture.assert_violation(other.synchronize(), ILLEGAL_ADDRESS, "before the stream that allocates it");
}
