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
pub(crate) use weights::{Layout, MatrixId, Part, Stack, VectorId, Weights};

use crate::backend::{Backend, Pass};
use crate::model::{Forward, OnLogits};
use crate::{Chunk, Error};

pub(crate) struct Decoder<B: Backend> {
    architecture: Architecture,
    step_tokens: usize,
    turn: Mutex<()>,
    /// A pass takes out the pages that it uses, so this is never locked for long.
    pages: Mutex<HashMap<u32, B::Page>>,
    /// How far the encoder is with each sequence, by the id of its first page.
    encoded: Mutex<HashMap<u32, usize>>,
    backend: B,
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn new(backend: B, architecture: &Architecture, step_tokens: usize) -> Self {
        Self {
            architecture: architecture.clone(),
            step_tokens,
            turn: Mutex::default(),
            pages: Mutex::default(),
            encoded: Mutex::default(),
            backend,
        }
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
        let _turn = lock(&self.turn);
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

        let mut pass = self.backend.begin_pass(model, &mut lease.pages);
        if let Some(encoder) = &model.encoder {
            for share in &batch.shares {
                let mut done = lock(&self.encoded).remove(&share.first_page).unwrap_or(0);
                let result = encoder::encode(&mut pass, model, encoder, share, self.step_tokens, &mut done);
                lock(&self.encoded).insert(share.first_page, done);
                result?;
            }
        }
        if !batch.tokens.is_empty() {
            pass::decode(&mut pass, model, &batch, on_logits)?;
        }
        pass.finish()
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

/// A pass that panicked leaves nothing behind that the next one relies on.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
