//! A stream's queue of work, and the capture that records the work for a graph instead.

use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use super::pool::Pool;
use super::transfer::Transfer;
use crate::address_space::Allocation;
use crate::ptx::{Launch, Scratch};

#[derive(Clone)]
pub enum Work {
    Kernel(Arc<Launch>),
    Transfer(Transfer),
    Allocate(Arc<Allocation>),
    Free(Arc<Allocation>, Option<Arc<Pool>>),
}

pub struct Stream {
    pub device: usize,
    queue: Mutex<Vec<Work>>,
    /// The thread that runs the work holds this lock, while other threads can still add to the queue.
    pub scratch: Mutex<Scratch>,
}

impl Stream {
    pub fn new(device: usize) -> Self {
        Self { device, queue: Mutex::default(), scratch: Mutex::default() }
    }

    pub fn discard_work(&self) {
        self.queue.lock().unwrap().clear();
    }

    pub fn take_work(&self) -> Vec<Work> {
        std::mem::take(&mut *self.queue.lock().unwrap())
    }

    pub fn push(&self, work: Work) {
        self.queue.lock().unwrap().push(work);
    }
}

/// Which threads may not make unsafe calls during a capture, as in `CUstreamCaptureMode`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    pub stream: Arc<Stream>,
    pub thread: ThreadId,
    pub mode: CaptureMode,
    /// The recorded work, or `None` once a forbidden call has invalidated the capture.
    pub work: Option<Vec<Work>>,
}

impl Capture {
    pub fn is_of(&self, stream: &Stream) -> bool {
        std::ptr::eq(&*self.stream, stream)
    }
}
