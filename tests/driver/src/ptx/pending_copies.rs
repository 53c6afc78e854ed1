//! The `cp.async` copies that a warp has begun and not yet waited for.

#![allow(unsafe_code, reason = "shared memory is reached through raw pointers")]

use std::collections::VecDeque;

use super::registers::{LANES, Lanes, lanes_of};

/// One `cp.async` that has yet to land in some lanes.
struct Pending {
    lanes: u32,
    /// The group that the copy belongs to in each lane.
    groups: Lanes,
    bytes: usize,
    targets: [*mut u8; LANES],
    data: [[u8; 16]; LANES],
}

// SAFETY: The pointers are used only during the block that made them, which one thread runs.
unsafe impl Send for Pending {}

/// A warp's copies in flight. Groups are counted for each lane, because lanes may commit separately.
#[derive(Default)]
pub struct PendingCopies {
    committed: Lanes,
    pending: VecDeque<Pending>,
}

impl PendingCopies {
    pub fn clear(&mut self) {
        self.committed = [0; LANES];
        self.pending.clear();
    }

    /// Adds a copy to the group that each of `lanes` commits next.
    ///
    /// # Safety
    ///
    /// Each target must be valid for writing `bytes` bytes, at most 16, until the block ends.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        lanes: u32,
        bytes: usize,
        targets: [*mut u8; LANES],
        data: [[u8; 16]; LANES],
    ) {
        self.pending.push_back(Pending { lanes, groups: self.committed, bytes, targets, data });
    }

    pub fn commit(&mut self, lanes: u32) {
        lanes_of(lanes).for_each(|lane| self.committed[lane] += 1);
    }

    /// Lands the copies of all but the latest `max_pending_groups` groups.
    #[inline(always)]
    pub fn wait(&mut self, lanes: u32, max_pending_groups: u32) {
        for copy in &mut self.pending {
            let is_due =
                |lane: usize| u32::from(self.committed[lane] - copy.groups[lane] > max_pending_groups);
            let landing = (0..LANES).fold(0, |mask, lane| mask | is_due(lane) << lane) & copy.lanes & lanes;
            for lane in lanes_of(landing) {
                // SAFETY: The target was checked when the copy began, and shared memory outlives the block.
                unsafe { copy_bytes(copy.data[lane].as_ptr(), copy.targets[lane], copy.bytes) };
            }
            copy.lanes &= !landing;
        }
        while self.pending.pop_front_if(|copy| copy.lanes == 0).is_some() {}
    }
}

/// Copies bytes, with a branch for the usual size of 16 that avoids a call to `memcpy`.
///
/// # Safety
///
/// The requirements are those of [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub unsafe fn copy_bytes(source: *const u8, target: *mut u8, bytes: usize) {
    // SAFETY: The caller vouches for both pointers.
    unsafe {
        if bytes == 16 {
            target.cast::<u128>().write_unaligned(source.cast::<u128>().read_unaligned());
        } else {
            target.copy_from_nonoverlapping(source, bytes);
        }
    }
}
