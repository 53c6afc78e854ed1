//! The one forward pass: a paged decoder over a ragged batch, after an encoder if the model has one.

mod architecture;
mod batch;
mod encoder;
mod pass;
mod weights;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use architecture::{
    Architecture, CrossAttention, Encoder, Layer, Linear, Norm, Positions, RelativeBias, Rope, Shape,
};
use batch::Batch;
pub(crate) use batch::check;
use pass::{Pass, Steps};
pub(crate) use weights::{Layout, MatrixId, Part, Stack, VectorId, Weights};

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
    /// How far the encoder is with each sequence, by the id of its first page.
    encoded: Mutex<HashMap<u32, usize>>,
    backend: B,
}

/// Everything that a pass writes, apart from pages.
pub(crate) struct Workspace<Rows> {
    hidden: Rows,
    normed: Rows,
    qkv: Rows,
    attended: Rows,
    up: Rows,
    activated: Rows,
    rotations: Rows,
    wanted: Rows,
    logits: Rows,
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn new(backend: B, architecture: Architecture, step_tokens: usize) -> Result<Self, Error> {
        let workspace =
            Workspace::new(architecture.shape, step_tokens, |rows, width| backend.rows(rows, width))?;
        Ok(Self {
            architecture,
            step_tokens,
            workspace: Mutex::new(workspace),
            pages: Mutex::default(),
            encoded: Mutex::default(),
            backend,
        })
    }
}

impl<B: Backend> Forward for Decoder<B> {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        let model = &self.architecture;
        check(chunks, model, self.step_tokens)?;
        let batch = Batch::new(chunks, model);
        if batch.pages.is_empty() {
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

        let _awake = self.backend.begin_pass();
        let mut pass =
            Pass { steps: Steps { b: &self.backend, model }, w: &mut workspace, pages: &mut lease.pages };
        if let Some(encoder) = &model.encoder {
            for share in &batch.shares {
                let mut done = lock(&self.encoded).remove(&share.first_page).unwrap_or(0);
                let result = pass.encode(encoder, share, self.step_tokens, &mut done);
                lock(&self.encoded).insert(share.first_page, done);
                result?;
            }
        }
        if batch.tokens.is_empty() { Ok(()) } else { pass.decode(&batch, on_logits) }
    }

    fn free_page(&self, page: u32) {
        lock(&self.encoded).remove(&page);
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
        model: Shape,
        tokens: usize,
        mut rows: impl FnMut(usize, usize) -> Result<Rows, E>,
    ) -> Result<Self, E> {
        Ok(Self {
            hidden: rows(tokens, model.hidden_width)?,
            normed: rows(tokens, model.hidden_width)?,
            qkv: rows(tokens, model.heads.qkv_width())?,
            attended: rows(tokens, model.heads.queries * model.heads.dim)?,
            up: rows(tokens, 2 * model.mlp_width)?,
            activated: rows(tokens, model.mlp_width)?,
            rotations: rows(tokens, model.heads.dim)?,
            wanted: rows(tokens.min(LOGITS_ROWS), model.hidden_width)?,
            logits: rows(tokens.min(LOGITS_ROWS), model.logits_len)?,
        })
    }
}

/// The size of a workspace in `f32`. It is added up by the code that allocates one, so the two agree.
pub(crate) fn workspace_bytes(model: Shape, step_tokens: usize) -> usize {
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
