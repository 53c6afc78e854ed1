//! Stream capture, and the graphs that it makes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::queue::{Capture, CaptureMode, Stream, Work};
use super::state::{Driver, Handle};
use super::stream::DEFAULT_STREAMS;
use crate::error::{Result, Status, require, violation};

struct Graph(Vec<Work>);

struct GraphExec(Vec<Work>);

impl Driver {
    pub fn begin_capture(&self, handle: Handle, mode: u32) -> Result {
        let (_, stream) = self.stream(handle)?;
        require!(
            !DEFAULT_STREAMS.contains(&handle),
            CaptureUnsupported,
            "the default stream cannot be captured"
        );
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        let &mode =
            modes.get(mode as usize).ok_or_else(|| violation!(InvalidValue, "unknown mode {mode}"))?;
        let mut captures = self.captures.lock().unwrap();
        require!(
            !captures.iter().any(|capture| capture.is_of(&stream)),
            IllegalState,
            "the stream is already being captured"
        );
        captures.push(Capture { stream, thread: thread::current().id(), mode, work: Some(Vec::new()) });
        Ok(())
    }

    pub fn end_capture(&self, handle: Handle) -> Result<Handle> {
        let (context, stream) = self.stream(handle)?;
        let capture = self.captures.lock().unwrap().extract_if(.., |capture| capture.is_of(&stream)).next();
        let capture = capture.ok_or_else(|| violation!(IllegalState, "the stream is not being captured"))?;
        let is_own = capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        require!(is_own, CaptureWrongThread, "another thread began the capture");
        Ok(self.register(context.device, Arc::new(Graph(capture.work.ok_or(Status::CaptureInvalidated)?))))
    }

    /// Adds work to the capture of a stream, and says whether the stream is being captured.
    pub(super) fn record(&self, stream: &Stream, work: &Work) -> Result<bool> {
        let mut captures = self.captures.lock().unwrap();
        let Some(capture) = captures.iter_mut().find(|capture| capture.is_of(stream)) else {
            return Ok(false);
        };
        capture.work.as_mut().ok_or(Status::CaptureInvalidated)?.push(work.clone());
        Ok(true)
    }

    /// Guards a call that allocates, frees or waits. The call invalidates every capture whose mode
    /// restricts this thread, and every capture of a stream for which `touches` is true.
    pub(super) fn forbid_during_capture(&self, touches: impl Fn(&Stream) -> bool) -> Result {
        self.invalidate(|capture| match capture.mode {
            _ if touches(&capture.stream) => true,
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        })
    }

    /// Guards a call that cannot become part of a graph.
    pub(super) fn forbid_if_captured(&self, stream: &Stream) -> Result {
        self.invalidate(|capture| capture.is_of(stream))
    }

    fn invalidate(&self, is_affected: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.lock().unwrap().iter_mut().filter(|capture| is_affected(capture)) {
            capture.work = None;
            result = Err(violation!(CaptureUnsupported, "the call is not allowed during graph capture"));
        }
        result
    }

    pub fn instantiate_graph(&self, graph: Handle, flags: u64) -> Result<Handle> {
        let (context, graph) = self.object::<Graph>(graph)?;
        // The flags that free on launch and that use the nodes' priorities change nothing here.
        require!(flags & !0b1001 == 0, InvalidValue, "unsupported flags {flags:#x}");
        Ok(self.register(context.device, Arc::new(GraphExec(graph.0.clone()))))
    }

    pub fn launch_graph(&self, graph: Handle, stream: Handle) -> Result {
        let ((context, graph), (_, stream)) = (self.object::<GraphExec>(graph)?, self.stream(stream)?);
        self.forbid_if_captured(&stream)?;
        let loaded = self.loaded_modules(context.device);
        for work in &graph.0 {
            if let Work::Kernel(launch) = work {
                let is_loaded = loaded.iter().any(|module| Arc::ptr_eq(module, &launch.module));
                require!(
                    is_loaded,
                    InvalidHandle,
                    "the module of the kernel {} was unloaded",
                    launch.kernel.name
                );
            }
        }
        context.state.counters.graph_launches.fetch_add(1, SeqCst);
        for work in &graph.0 {
            if let Work::Transfer(transfer) = work {
                transfer.count(&context.state.counters);
            }
            stream.push(work.clone());
        }
        Ok(())
    }

    pub fn destroy_graph(&self, graph: Handle) -> Result {
        self.object_in_any_context::<Graph>(graph).map(|_| self.unregister(graph))
    }

    pub fn destroy_graph_exec(&self, graph: Handle) -> Result {
        self.object_in_any_context::<GraphExec>(graph).map(|_| self.unregister(graph))
    }
}
