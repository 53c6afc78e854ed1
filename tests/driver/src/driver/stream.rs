//! Streams, whose work waits in a queue until some thread synchronises and runs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use super::queue::{Stream, Work};
use super::state::{Context, Driver, Handle};
use crate::error::{Result, require};
use crate::ptx::Scratch;

/// The null stream, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
pub const DEFAULT_STREAMS: std::ops::RangeInclusive<Handle> = 0..=2;

impl Driver {
    pub(super) fn stream(&self, handle: Handle) -> Result<(&Context, Arc<Stream>)> {
        if DEFAULT_STREAMS.contains(&handle) {
            return self.current().map(|context| (context, context.default_stream.clone()));
        }
        self.object(handle)
    }

    pub fn create_stream(&self, flags: u32) -> Result<Handle> {
        let device = self.current()?.device;
        require!(flags <= 1, InvalidValue, "unknown flags {flags:#x}");
        Ok(self.register(device, Arc::new(Stream::new(device))))
    }

    /// The work that is still queued runs first, since CUDA would let it finish too.
    pub fn destroy_stream(&self, handle: Handle) -> Result {
        let (context, stream) = self.object::<Stream>(handle)?;
        self.unregister(handle);
        self.captures.lock().unwrap().retain(|capture| !Arc::ptr_eq(&capture.stream, &stream));
        self.drain(context, &stream)
    }

    pub fn synchronize_stream(&self, handle: Handle) -> Result {
        let (context, stream) = self.stream(handle)?;
        self.forbid_during_capture(|captured| std::ptr::eq(captured, &*stream))?;
        self.drain(context, &stream)?;
        self.trim_pools(context);
        Ok(())
    }

    pub fn synchronize_context(&self) -> Result {
        let context = self.current()?;
        self.forbid_during_capture(|captured| captured.device == context.device)?;
        for stream in self.objects_of(context.device).iter().chain([&context.default_stream]) {
            self.drain(context, stream)?;
        }
        self.trim_pools(context);
        Ok(())
    }

    /// Queues work, or records it if the stream is being captured.
    pub(super) fn submit(&self, context: &Context, stream: &Stream, work: Work) -> Result {
        if !self.record(stream, &work)? {
            match &work {
                Work::Kernel(_) => _ = context.state.counters.kernel_launches.fetch_add(1, SeqCst),
                Work::Transfer(transfer) => transfer.count(&context.state.counters),
                Work::Allocate(_) | Work::Free(..) => {}
            }
            stream.push(work);
        }
        Ok(())
    }

    pub(super) fn drain(&self, context: &Context, stream: &Stream) -> Result {
        let mut scratch = stream.scratch.lock().unwrap();
        for work in stream.take_work() {
            context.check_health()?;
            if let Err(error) = self.run(context, &work, &mut scratch) {
                context.fault.lock().unwrap().get_or_insert(error.status);
                return Err(error);
            }
        }
        context.check_health()
    }

    fn run(&self, context: &Context, work: &Work, scratch: &mut Scratch) -> Result {
        match work {
            Work::Kernel(launch) => {
                while context.state.breakpoint.should_pause(&launch.kernel.name) {
                    thread::sleep(Duration::from_millis(1));
                    context.check_health()?;
                }
                launch.run(&self.addresses, scratch, context.state.broken_tensor_cores.load(SeqCst))?;
            }
            Work::Transfer(transfer) => {
                transfer
                    .run(&self.addresses, context.device)
                    .map_err(|error| error.within("a queued copy"))?;
            }
            Work::Allocate(allocation) => allocation.is_ready.store(true, SeqCst),
            Work::Free(allocation, pool) => self.finish_free(allocation, pool.as_deref()),
        }
        Ok(())
    }
}
