//! A loaded model, whatever its back end.

use crate::chunk::Chunk;
use crate::error::Error;
use crate::logits::LogitsBatch;

/// Weights, a workspace and KV pages. Dropping it returns them all to the system.
pub struct Model {
    forward: Box<dyn Forward>,
    /// After the weights, so that it is dropped after them.
    trim: Option<Box<dyn Send + Sync>>,
}

/// Takes some of a pass's rows of logits.
pub type OnLogits<'a> = &'a mut dyn FnMut(&mut LogitsBatch<'_>) -> Result<(), Error>;

/// What a back end puts inside a [`Model`].
pub trait Forward: Send + Sync {
    /// See [`Model::step`].
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error>;
    /// See [`Model::free_page`].
    fn free_page(&self, page: u32);
}

impl Model {
    /// `trim` is dropped after the model, and hands the freed memory back to a driver.
    pub fn new(forward: impl Forward + 'static, trim: Option<Box<dyn Send + Sync>>) -> Self {
        Self { forward: Box::new(forward), trim }
    }

    /// Runs one pass over `chunks`, which hold at most `step_tokens` tokens together.
    ///
    /// A page is allocated when it is first written, and its id may be reused without freeing it.
    /// If the model [allows it](crate::Checkpoint::shares_pages), chunks may share full pages, even
    /// ones that this pass fills.
    ///
    /// `on_logits` gets the rows of logits in order, as many at once as the workspace holds. A GPU may
    /// still be computing them. It must not start another pass. If it fails, so does the pass.
    ///
    /// After [`Error::OutOfDeviceMemory`] it is as if the pass had not run, except that it may have
    /// allocated pages and called `on_logits`.
    pub fn step(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        self.forward.forward(chunks, on_logits)
    }

    /// Returns a page's memory, if it has any. It does not wait for a pass, which must not be using the page.
    pub fn free_page(&self, page: u32) {
        self.forward.free_page(page);
    }

    /// Frees it without waiting for the device. If that leaves memory to hand back to a driver, which
    /// does wait, it happens when the result is dropped.
    pub fn retire(self) -> Option<impl Send + 'static> {
        self.trim
    }
}
