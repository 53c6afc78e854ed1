//! A loaded model, whatever its back end.

use std::sync::Arc;

use bulkhead_kernels::cuda::Gpu;

use crate::backend::candle::{Device, failed};
use crate::decoder::{Architecture, LOGITS_ROWS};
use crate::{Error, Footprint, PAGE_TOKENS, Row, Token};

/// Weights, a workspace and KV pages. Dropping it returns them all to the system.
pub struct Model {
    forward: Box<dyn Forward>,
    /// After the weights, so that it is dropped after them.
    tenancy: Option<Tenancy>,
}

/// A model's stay in a device's memory. When it ends, what the model has freed goes back to the driver.
pub(crate) struct Tenancy {
    device: Arc<Device>,
    /// What a pass allocates and frees again.
    pass_bytes: u64,
    excess_bytes: u64,
}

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

/// Takes the index of a chunk, the position of one of its tokens, and the logits that follow it.
pub(crate) type OnLogits<'a> = &'a mut dyn FnMut(usize, usize, Row<'_>) -> Result<(), Error>;

pub(crate) trait Forward: Send + Sync {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error>;
    fn free_page(&self, page: u32);

    /// The rows of logits that exist at once.
    fn logits_rows(&self) -> usize {
        LOGITS_ROWS
    }
}

impl Model {
    pub(crate) fn on_host(forward: Box<dyn Forward>) -> Self {
        Self { forward, tenancy: None }
    }

    /// Ends a load with the largest step, which also has the driver load the code that it needs.
    pub(crate) fn warm_up(
        forward: Box<dyn Forward>,
        tenancy: Tenancy,
        model: &Architecture,
        step_tokens: usize,
        footprint: Footprint,
    ) -> Result<Self, Error> {
        let pages = Vec::from_iter(0..warm_up_pages(step_tokens) as u32);
        let mut loaded = Self { forward, tenancy: Some(tenancy) };

        let tokens = vec![0; step_tokens.min(model.shape.context_tokens)];
        let input = &tokens[..if model.encoder.is_some() { (tokens.len() - 1).max(1) } else { 0 }];
        let logits = (tokens.len() - input.len()).min(loaded.forward.logits_rows());
        let chunk = Chunk { tokens: &tokens, position: 0, pages: &pages, logits, input };
        if let Some(tenancy) = &mut loaded.tenancy {
            tenancy.pass_bytes = footprint.workspace_bytes - pages.len() as u64 * footprint.page_bytes;
            let (gpu, mut result) = (tenancy.gpu(), Ok(()));
            let turn = gpu.take_turn().map_err(failed)?;
            let pass = || result = tenancy.pass(&*loaded.forward, &[chunk], &mut |_, _, _| Ok(()));
            let taken_bytes = gpu.measure(pass).map_err(failed)?;
            drop(turn);
            result?;
            tenancy.excess_bytes = taken_bytes.saturating_sub(footprint.workspace_bytes);
        }
        pages.iter().for_each(|&page| loaded.free_page(page));
        Ok(loaded)
    }

    /// By how much the warm-up on a device took more than [`Footprint::workspace_bytes`], by the
    /// driver's figures. It is normally 0.
    pub fn excess_bytes(&self) -> u64 {
        self.tenancy.as_ref().map_or(0, |tenancy| tenancy.excess_bytes)
    }

    /// Runs one pass over `chunks`, which hold at most `step_tokens` tokens together.
    ///
    /// A page is allocated when it is first written, and its id may be reused without freeing it.
    /// If the model [allows it](crate::Checkpoint::shares_pages), chunks may share full pages, even
    /// ones that this pass fills.
    ///
    /// `on_logits` gets, in order, a chunk's index, the position of a token and the logits of what
    /// follows that token. It must not start another pass. If it fails, so does the pass.
    ///
    /// After [`Error::OutOfDeviceMemory`] it is as if the pass had not run, except that it may have
    /// allocated pages and called `on_logits`.
    pub fn step(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        let Some(tenancy) = &self.tenancy else { return self.forward.forward(chunks, on_logits) };
        let _turn = tenancy.gpu().take_turn().map_err(failed)?;
        tenancy.pass(&*self.forward, chunks, on_logits)
    }

    /// Like [`Model::step`], with every row of logits in host memory.
    pub fn forward(
        &self,
        chunks: &[Chunk<'_>],
        on_logits: &mut dyn FnMut(usize, usize, &[f32]),
    ) -> Result<(), Error> {
        self.step(chunks, &mut |chunk, position, row| {
            row.numbers().map(|row| on_logits(chunk, position, &row))
        })
    }

    /// Returns a page's memory, if it has any. It does not wait for a pass, which must not be using the page.
    pub fn free_page(&self, page: u32) {
        self.bind();
        self.forward.free_page(page);
    }

    /// Frees it without waiting for the device. If that leaves memory to hand back to a driver, which
    /// does wait, it happens when the result is dropped.
    pub fn retire(mut self) -> Option<impl Send + 'static> {
        self.bind();
        self.tenancy.take()
    }

    fn bind(&self) {
        if let Some(tenancy) = &self.tenancy {
            _ = tenancy.gpu().bind();
        }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.bind();
    }
}

impl Tenancy {
    pub(crate) fn begin(device: &Arc<Device>) -> Option<Self> {
        device.gpu().map(|_| Self { device: device.clone(), pass_bytes: 0, excess_bytes: 0 })
    }

    fn gpu(&self) -> &Gpu {
        self.device.gpu().expect("a tenancy begins only on a GPU")
    }

    fn pass(&self, model: &dyn Forward, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        let _workspace = self.gpu().charge(self.pass_bytes as usize).map_err(failed)?;
        let result = model.forward(chunks, on_logits);
        // Logits that were kept are read on other streams.
        self.gpu().synchronize().map_err(failed).and(result)
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.device.trim();
    }
}

/// They count as workspace.
pub(crate) fn warm_up_pages(step_tokens: usize) -> usize {
    step_tokens.div_ceil(PAGE_TOKENS)
}
