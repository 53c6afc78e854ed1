//! A loaded model, whatever its back end.

use std::sync::Arc;

use bulkhead_cuda::Gpu;

use crate::{Error, LogitsBatch, LogitsRow, Token};

/// Weights, a workspace and KV pages. Dropping it returns them all to the system.
pub struct Model {
    forward: Box<dyn Forward>,
    /// After the weights, so that it is dropped after them.
    trim: Option<TrimOnDrop>,
}

/// Hands what a model has freed back to its GPU's driver.
pub(crate) struct TrimOnDrop(pub Arc<Gpu>);

/// The next tokens of one sequence: a piece of its prompt, or the token that it has just generated.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The tokens to run.
    pub tokens: &'a [Token],
    /// The position of the first of them in the sequence.
    pub position: usize,
    /// The sequence's block table, which covers at least `position + tokens.len()` tokens.
    pub pages: &'a [u32],
    /// Logits are wanted for this many of the last tokens.
    pub logits: usize,
    /// Empty unless the model has an encoder. Then it is all that the encoder reads, and the
    /// sequence is these tokens, the [start token](crate::Checkpoint::start_token) and the output.
    /// The block table covers the whole input from the first chunk on, and the input has no logits.
    pub input: &'a [Token],
}

/// Takes some of a pass's rows of logits.
pub(crate) type OnLogits<'a> = &'a mut dyn FnMut(&mut LogitsBatch<'_>) -> Result<(), Error>;

pub(crate) trait Forward: Send + Sync {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error>;
    fn free_page(&self, page: u32);
}

impl Model {
    pub(crate) fn new(forward: Box<dyn Forward>, trim: Option<TrimOnDrop>) -> Self {
        Self { forward, trim }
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

    /// Like [`Model::step`], with every row of logits in host memory. `on_logits` gets a chunk's index,
    /// the position of a token, and the logits of what follows that token.
    pub fn forward(
        &self,
        chunks: &[Chunk<'_>],
        on_logits: &mut dyn FnMut(usize, usize, &[f32]),
    ) -> Result<(), Error> {
        self.step(chunks, &mut |batch| {
            for (index, &LogitsRow { chunk, position }) in batch.rows().iter().enumerate() {
                on_logits(chunk, position, &batch.numbers(index)?);
            }
            Ok(())
        })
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

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        if let Err(cause) = self.0.trim() {
            tracing::warn!("cannot hand memory back to the GPU's driver: {cause}");
        }
    }
}
