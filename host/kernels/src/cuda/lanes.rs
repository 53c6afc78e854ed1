//! Copies between the host and the device that do not queue behind a pass.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Result, Tensor};

use super::Gpu;
use super::driver::{Address, Driver, Stream, address, size_bytes};

/// The pinned host memory of a lane, and so the most that goes in one copy.
pub const STAGING_BYTES: usize = 2 << 20;

/// Of each kind. They are made at the start, because freeing pinned memory stalls the whole device.
pub(super) const LANES: usize = 8;

pub(super) struct Lanes {
    streams: Vec<Mutex<Box<dyn Stream>>>,
    next: AtomicUsize,
}

impl Lanes {
    pub(super) fn new(driver: &dyn Driver, is_urgent: bool) -> Result<Self> {
        let streams = (0..LANES).map(|_| driver.stream(is_urgent).map(Mutex::new));
        Ok(Self { streams: streams.collect::<Result<_>>()?, next: AtomicUsize::new(0) })
    }

    /// An idle lane and its index, or else the next in turn.
    pub(super) fn take(&self) -> (MutexGuard<'_, Box<dyn Stream>>, usize) {
        (0..LANES).find_map(|index| Some((self.streams[index].try_lock().ok()?, index))).unwrap_or_else(
            || {
                let index = self.next.fetch_add(1, Ordering::Relaxed) % LANES;
                (self.streams[index].lock().unwrap_or_else(PoisonError::into_inner), index)
            },
        )
    }
}

impl Gpu {
    /// Overwrites `targets`, which nothing else is using, with the bytes that `write` lays end to end.
    /// They take at most [`STAGING_BYTES`].
    pub fn upload<E>(
        &self,
        targets: &[Tensor],
        write: impl FnOnce(&mut [u8]) -> std::result::Result<(), E>,
    ) -> Result<std::result::Result<(), E>> {
        let (mut lane, _) = self.loading.take();
        if let Err(error) = write(&mut lane.staging()?[..targets.iter().map(size_bytes).sum()]) {
            return Ok(Err(error));
        }
        let mut end = 0;
        let sent = targets.iter().try_for_each(|target| {
            let start = end;
            end += size_bytes(target);
            // SAFETY: the copy is as long as the tensor, which is borrowed until after the wait below.
            unsafe { lane.send(start..end, address(target)?) }
        });
        lane.staging()?;
        sent.map(Ok)
    }

    /// The numbers of an `f32` tensor. candle would copy all that a view is cut from, and wait for the pass.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        assert_eq!(tensor.dtype(), DType::F32);
        let (mut lane, _) = self.sampling.take();
        let (source, mut numbers) = (address(tensor)?, vec![0.0; tensor.elem_count()]);
        for (index, piece) in bytemuck::cast_slice_mut(&mut numbers).chunks_mut(STAGING_BYTES).enumerate() {
            // SAFETY: the piece lies within the tensor, which is borrowed until after the wait below.
            unsafe { lane.fetch(source + (index * STAGING_BYTES) as Address, piece.len())? };
            piece.copy_from_slice(&lane.staging()?[..piece.len()]);
        }
        Ok(numbers)
    }
}
