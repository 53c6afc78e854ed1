//! A stream, with the memory that carries data to it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use parking_lot::MutexGuard;

use crate::driver::{Address, Buffer, Function, Graph, MemoryPool, Pinned, Priority, Stream};
use crate::error::Error;

/// Every array in the staging buffer starts at a multiple of this.
pub(crate) const ARRAY_ALIGNMENT: usize = 16;

/// A stream, a pinned buffer, and a mirror of that buffer on the device.
///
/// Arrays for the kernels are laid end to end in the pinned buffer, and cross the bus in one copy.
/// Waiting for the stream frees the buffer for the next arrays. So a step allocates nothing.
pub struct StagedStream {
    raw: Stream,
    pinned: Pinned,
    mirror: Buffer,
    /// The pinned bytes before this may be in flight, and must not be written.
    sent_bytes: usize,
    used_bytes: usize,
    is_capturing: bool,
}

/// An array in a stream's staging buffer. It is valid until the stream is waited for.
pub(crate) struct StagedArray<T> {
    pub address: Address,
    at_bytes: usize,
    len_bytes: usize,
    _element: PhantomData<T>,
}

/// The sole use of a stream. Dropping it waits for the stream's work, so nothing is in use afterwards.
pub struct StreamGuard<'a>(pub(crate) MutexGuard<'a, StagedStream>);

impl StagedStream {
    pub(crate) fn new(pool: &Arc<MemoryPool>, priority: Priority, len_bytes: usize) -> Result<Self, Error> {
        Ok(Self {
            raw: Stream::new(pool.context(), priority)?,
            pinned: Pinned::new(pool.context(), len_bytes)?,
            mirror: pool.zeros(len_bytes)?,
            sent_bytes: 0,
            used_bytes: 0,
            is_capturing: false,
        })
    }

    /// Returns when all the work that was queued is done.
    pub fn wait(&mut self) -> Result<(), Error> {
        let result = self.raw.synchronize();
        (self.sent_bytes, self.used_bytes) = (0, 0);
        result
    }

    /// Sends an array for the next launch to read.
    pub fn stage<T: Pod>(&mut self, array: &[T]) -> Result<Address, Error> {
        self.make_room(size_of_val(array))?;
        let address = self.push(array)?;
        self.send().map(|()| address)
    }

    /// Queues a copy of an array of any length to the device.
    pub fn upload<T: Pod>(&mut self, array: &[T], target: Address) -> Result<(), Error> {
        let piece_bytes = self.capacity_bytes();
        for (index, piece) in cast_slice::<T, u8>(array).chunks(piece_bytes).enumerate() {
            let staged = self.stage(piece)?;
            self.copy(staged, target.at::<u8>(index * piece_bytes), piece.len())?;
        }
        Ok(())
    }

    /// Waits for the stream's work, and reads an array from the device.
    pub fn download<T: Pod>(&mut self, source: Address, len: usize) -> Result<Vec<T>, Error> {
        let mut array = vec![T::zeroed(); len];
        self.raw.copy_to_host(source, cast_slice_mut(&mut array))?;
        Ok(array)
    }

    /// Queues a copy within the device.
    pub fn copy(&mut self, source: Address, target: Address, len_bytes: usize) -> Result<(), Error> {
        self.raw.copy(source, target, len_bytes)
    }

    /// Starts to record launches instead of running them. Nothing may be staged or waited for meanwhile.
    pub fn begin_capture(&mut self) -> Result<(), Error> {
        self.raw.begin_capture().inspect(|()| self.is_capturing = true)
    }

    /// Stops recording, and returns the launches since [`StagedStream::begin_capture`].
    pub fn end_capture(&mut self) -> Result<Graph, Error> {
        self.is_capturing = false;
        self.raw.end_capture()
    }

    /// Queues the launches of a recording.
    pub fn replay(&mut self, graph: &Graph) -> Result<(), Error> {
        self.raw.replay(graph)
    }

    pub(crate) fn launch<P: Pod>(
        &mut self,
        function: &Function<P>,
        grid: [usize; 3],
        parameter: P,
    ) -> Result<(), Error> {
        self.raw.launch(function, grid, parameter)
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        self.pinned.len_bytes()
    }

    /// Waits for the stream if that is the only way to have this much room.
    pub(crate) fn make_room(&mut self, len_bytes: usize) -> Result<(), Error> {
        if self.used_bytes + len_bytes > self.capacity_bytes() { self.wait() } else { Ok(()) }
    }

    pub(crate) fn reserve<T>(&mut self, len: usize) -> Result<StagedArray<T>, Error> {
        let (at_bytes, len_bytes) = (self.used_bytes, len * size_of::<T>());
        if at_bytes + len_bytes > self.capacity_bytes() {
            return Err(Error::TooLarge(self.capacity_bytes()));
        }
        self.used_bytes += len_bytes.next_multiple_of(ARRAY_ALIGNMENT);
        Ok(StagedArray {
            address: self.mirror.address().at::<u8>(at_bytes),
            at_bytes,
            len_bytes,
            _element: PhantomData,
        })
    }

    /// The host's copy of an array that has not been sent yet.
    pub(crate) fn contents<T: Pod>(&mut self, staged: &StagedArray<T>) -> &mut [T] {
        assert!(staged.at_bytes >= self.sent_bytes, "the array may be in flight");
        cast_slice_mut(self.pinned.part(staged.at_bytes, staged.len_bytes))
    }

    /// Copies an array into the staging buffer.
    pub(crate) fn push<T: Pod>(&mut self, array: &[T]) -> Result<Address, Error> {
        let staged = self.reserve(array.len())?;
        self.contents(&staged).copy_from_slice(array);
        Ok(staged.address)
    }

    /// Queues one copy of all the new arrays.
    #[allow(unsafe_code, reason = "the copy outlives the call")]
    pub(crate) fn send(&mut self) -> Result<(), Error> {
        let start = std::mem::replace(&mut self.sent_bytes, self.used_bytes);
        let source = self.pinned.part(start, self.used_bytes - start);
        // SAFETY: `contents` refuses these bytes until `wait` has synchronized the stream, and a guard
        // waits before the stream can be dropped.
        unsafe { self.raw.copy_to_device(source, self.mirror.address().at::<u8>(start)) }
    }

    /// Waits for the stream's work, and returns what that work has written to a staged array.
    pub(crate) fn receive<T: Pod>(&mut self, staged: &StagedArray<T>) -> Result<&[T], Error> {
        let target = self.pinned.part(staged.at_bytes, staged.len_bytes);
        self.raw.copy_to_host(staged.address, target)?;
        (self.sent_bytes, self.used_bytes) = (0, 0);
        Ok(cast_slice(target))
    }
}

impl Deref for StreamGuard<'_> {
    type Target = StagedStream;

    fn deref(&self) -> &StagedStream {
        &self.0
    }
}

impl DerefMut for StreamGuard<'_> {
    fn deref_mut(&mut self) -> &mut StagedStream {
        &mut self.0
    }
}

impl Drop for StreamGuard<'_> {
    fn drop(&mut self) {
        // After an error or a panic in the middle of a recording, the next user must find a stream that runs its work.
        if self.is_capturing {
            _ = self.end_capture();
        }
        _ = self.wait();
    }
}
