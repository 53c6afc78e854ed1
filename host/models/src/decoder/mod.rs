//! The one forward pass: a paged decoder over a ragged batch.

mod architecture;
mod batch;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use architecture::{Architecture, Layer, MatrixId, Stack, VectorId, Weights};
use batch::Batch;

use crate::backend::Backend;
use crate::model::{Forward, OnLogits};
use crate::{Chunk, Error};

/// The rows of logits that exist at once. Each such tile reads the output matrix again.
pub(crate) const LOGITS_ROWS: usize = 32;

pub(crate) struct Decoder<B: Backend> {
    architecture: Architecture,
    step_tokens: usize,
    workspace: Mutex<Workspace<B::Rows>>,
    /// A pass takes out the pages that it uses, so this is never locked for long.
    pages: Mutex<HashMap<u32, B::Page>>,
    backend: B,
}

/// Everything that a pass writes, apart from pages.
pub(crate) struct Workspace<Rows> {
    hidden: Rows,
    normed: Rows,
    qkv: Rows,
    attended: Rows,
    gate_up: Rows,
    gated: Rows,
    rotations: Rows,
    wanted: Rows,
    logits: Rows,
}

impl<B: Backend> Decoder<B> {
    fn run(
        &self,
        batch: &Batch,
        pages: &mut [B::Page],
        w: &mut Workspace<B::Rows>,
        on_logits: OnLogits<'_>,
    ) -> Result<(), Error> {
        let (b, model) = (&self.backend, &self.architecture);
        let _pass = b.begin_pass();

        b.write(&batch.rotations(&model.rope_frequencies), &mut w.rotations)?;
        b.embed(model.embedding, &batch.tokens, &mut w.hidden)?;
        for (index, layer) in model.layers.iter().enumerate() {
            b.rms_norm(&w.hidden, layer.attention_norm, model.norm_epsilon, &mut w.normed)?;
            b.linear(&w.normed, layer.qkv, &mut w.qkv)?;
            b.rope(&w.rotations, &mut w.qkv)?;
            b.attend(&w.qkv, index, &batch.spans, pages, &mut w.attended)?;
            b.add_linear(&w.attended, layer.attention_output, &mut w.hidden)?;

            b.rms_norm(&w.hidden, layer.mlp_norm, model.norm_epsilon, &mut w.normed)?;
            b.linear(&w.normed, layer.gate_up, &mut w.gate_up)?;
            b.swiglu(&w.gate_up, &mut w.gated)?;
            b.add_linear(&w.gated, layer.down, &mut w.hidden)?;
        }

        for outputs in batch.outputs.chunks(LOGITS_ROWS) {
            let rows: Vec<u32> = outputs.iter().map(|output| output.row).collect();
            b.select(&w.hidden, &rows, &mut w.wanted)?;
            b.rms_norm(&w.wanted, model.final_norm, model.norm_epsilon, &mut w.normed)?;
            b.linear(&w.normed, model.output, &mut w.logits)?;
            for (output, logits) in outputs.iter().zip(b.read(&w.logits)?.chunks(model.logits_len)) {
                on_logits(output.chunk, output.position, logits);
            }
        }
        Ok(())
    }

    pub(crate) fn new(backend: B, architecture: Architecture, step_tokens: usize) -> Result<Self, Error> {
        let workspace = Workspace::new(&architecture, step_tokens, |rows, width| backend.rows(rows, width))?;
        Ok(Self {
            architecture,
            step_tokens,
            workspace: Mutex::new(workspace),
            pages: Mutex::default(),
            backend,
        })
    }
}

impl<B: Backend> Forward for Decoder<B> {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        let batch = Batch::new(chunks, self.step_tokens, self.architecture.logits_len)?;
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let mut workspace = lock(&self.workspace);
        let mut lease = Lease { home: &self.pages, ids: Vec::new(), pages: Vec::new() };
        for used in &batch.pages {
            let held = lock(&self.pages).remove(&used.id);
            lease.pages.push(match held {
                Some(page) => page,
                None if used.is_written => self.backend.page()?,
                None => return Err(Error::Input(format!("page {} is read, but was never written", used.id))),
            });
            lease.ids.push(used.id);
        }
        self.run(&batch, &mut lease.pages, &mut workspace, on_logits)
    }

    fn free_page(&self, page: u32) {
        let page = lock(&self.pages).remove(&page);
        drop(page);
    }
}

/// The pages of a pass. They go home however it ends, because other sequences may share them.
struct Lease<'a, Page> {
    home: &'a Mutex<HashMap<u32, Page>>,
    ids: Vec<u32>,
    pages: Vec<Page>,
}

impl<Page> Drop for Lease<'_, Page> {
    fn drop(&mut self) {
        lock(self.home).extend(self.ids.drain(..).zip(self.pages.drain(..)));
    }
}

impl<Rows> Workspace<Rows> {
    fn new<E>(
        model: &Architecture,
        tokens: usize,
        mut rows: impl FnMut(usize, usize) -> Result<Rows, E>,
    ) -> Result<Self, E> {
        Ok(Self {
            hidden: rows(tokens, model.hidden_width)?,
            normed: rows(tokens, model.hidden_width)?,
            qkv: rows(tokens, model.heads.qkv_width())?,
            attended: rows(tokens, model.heads.queries * model.heads.dim)?,
            gate_up: rows(tokens, 2 * model.mlp_width)?,
            gated: rows(tokens, model.mlp_width)?,
            rotations: rows(tokens, model.heads.dim)?,
            wanted: rows(tokens.min(LOGITS_ROWS), model.hidden_width)?,
            logits: rows(tokens.min(LOGITS_ROWS), model.logits_len)?,
        })
    }
}

/// The size of a workspace in `f32`. It is added up by the code that allocates one, so the two agree.
pub(crate) fn workspace_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let mut total_bytes = 0;
    let Ok(_) = Workspace::new(model, step_tokens, |rows, width| {
        total_bytes += bulkhead_kernels::Block::resident_bytes(rows * width * size_of::<f32>());
        Ok::<(), std::convert::Infallible>(())
    });
    total_bytes
}

/// A pass that panicked leaves nothing behind that the next one relies on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
