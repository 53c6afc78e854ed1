//! Queues of work for a device, and recordings of such work.

use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys;

use super::address::Address;
use super::call::call;
use super::context::Context;
use super::module::Function;
use crate::error::Error;

/// Whose blocks a GPU starts first, when several streams have some waiting.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Background,
    Normal,
    Urgent,
}

pub(crate) struct Stream {
    raw: sys::CUstream,
    pub(super) context: Arc<Context>,
}

/// Launches that were recorded with their arguments, and that one call queues again.
pub struct Graph {
    raw: sys::CUgraphExec,
    context: Arc<Context>,
}

// SAFETY: The driver API is thread-safe.
unsafe impl Send for Stream {}
// SAFETY: As above.
unsafe impl Sync for Stream {}
// SAFETY: A graph may move between threads, though two may not use it at once.
unsafe impl Send for Graph {}

impl Stream {
    pub fn new(context: &Arc<Context>, priority: Priority) -> Result<Self, Error> {
        let (mut least, mut greatest, mut raw) = (0, 0, ptr::null_mut());
        context.bind()?;
        // SAFETY: The driver writes two integers.
        unsafe { call!(cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest))? };
        let priority = match priority {
            Priority::Background => least,
            Priority::Normal => least.midpoint(greatest),
            Priority::Urgent => greatest,
        };
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: The driver writes one handle.
        unsafe { call!(cuStreamCreateWithPriority(&raw mut raw, flags, priority))? };
        Ok(Self { raw, context: context.clone() })
    }

    /// The handle, once its context is current.
    pub(super) fn bound(&self) -> Result<sys::CUstream, Error> {
        self.context.bind().map(|()| self.raw)
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: The stream lives as long as `self`.
        unsafe { call!(cuStreamSynchronize(self.bound()?)) }
    }

    /// # Safety
    ///
    /// `source` must be pinned, and stay allocated and unchanged until the stream is synchronized.
    pub unsafe fn copy_to_device(&self, source: &[u8], target: Address) -> Result<(), Error> {
        // SAFETY: The caller keeps the bytes.
        unsafe { call!(cuMemcpyHtoDAsync_v2(target.0, source.as_ptr().cast(), source.len(), self.bound()?)) }
    }

    /// Waits for the copy, and so for all that was queued before it.
    pub fn copy_to_host(&self, source: Address, target: &mut [u8]) -> Result<(), Error> {
        let (stream, len_bytes) = (self.bound()?, target.len());
        // SAFETY: The target stays borrowed until the copy is over.
        unsafe { call!(cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast(), source.0, len_bytes, stream))? };
        self.synchronize()
    }

    pub fn copy(&self, source: Address, target: Address, len_bytes: usize) -> Result<(), Error> {
        // SAFETY: No host memory is involved.
        unsafe { call!(cuMemcpyDtoDAsync_v2(target.0, source.0, len_bytes, self.bound()?)) }
    }

    pub fn launch<P: Pod>(
        &self,
        function: &Function<P>,
        grid: [usize; 3],
        mut parameter: P,
    ) -> Result<(), Error> {
        let ([x, y, z], stream) = (grid.map(|blocks| blocks as u32), self.bound()?);
        let Function { raw, threads, shared_bytes, .. } = *function;
        let (mut parameters, extra) = ([(&raw mut parameter).cast()], ptr::null_mut());
        // SAFETY: The kernel takes one parameter of this size, which the driver copies before it returns.
        unsafe {
            call!(cuLaunchKernel(
                raw,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                parameters.as_mut_ptr(),
                extra
            ))
        }
    }

    /// From now on launches are recorded and do not run. Other threads are not affected.
    pub fn begin_capture(&self) -> Result<(), Error> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: The stream lives as long as `self`.
        unsafe { call!(cuStreamBeginCapture_v2(self.bound()?, mode)) }
    }

    pub fn end_capture(&self) -> Result<Graph, Error> {
        let (mut recording, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The driver writes one handle each time. The executable graph does not need the recording.
        unsafe {
            call!(cuStreamEndCapture(self.bound()?, &raw mut recording))?;
            let instantiated = call!(cuGraphInstantiateWithFlags(&raw mut raw, recording, 0));
            _ = call!(cuGraphDestroy(recording));
            instantiated?;
        }
        Ok(Graph { raw, context: self.context.clone() })
    }

    pub fn replay(&self, graph: &Graph) -> Result<(), Error> {
        // SAFETY: Both handles are alive.
        unsafe { call!(cuGraphLaunch(graph.raw, self.bound()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: It is destroyed once.
        _ = self.bound().and_then(|stream| unsafe { call!(cuStreamDestroy_v2(stream)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: It is destroyed once.
        _ = self.context.bind().and_then(|()| unsafe { call!(cuGraphExecDestroy(self.raw)) });
    }
}
