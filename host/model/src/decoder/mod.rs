//! The one forward pass: a paged decoder over a ragged batch, after an encoder if the model has one.

mod batch;
mod encoder;
mod layers;

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::architecture::Architecture;
use crate::backend::{Backend, ForwardPass};
use crate::chunk::{Chunk, check_chunks};
use crate::decoder::batch::Batch;
use crate::error::Error;
use crate::model::{Forward, OnLogits};

/// Runs any [`Architecture`] on a back end, and owns the pages.
pub struct Decoder<B: Backend> {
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
    /// `step_tokens` is the most tokens that the back end's workspace holds.
    pub fn new(backend: B, architecture: &Architecture, step_tokens: usize) -> Self {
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
        check_chunks(chunks, model, self.step_tokens)?;
        let batch = Batch::new(chunks, model);
        if batch.pages.is_empty() {
            return Ok(());
        }
        let _turn = self.turn.lock();
        let mut lease = Lease { home: &self.pages, ids: Vec::new(), pages: Vec::new() };
        for used in &batch.pages {
            let held = self.pages.lock().remove(&used.id);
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
                let mut done = self.encoded.lock().remove(&share.first_page).unwrap_or(0);
                let result = encoder::encode(&mut pass, model, encoder, share, self.step_tokens, &mut done);
                self.encoded.lock().insert(share.first_page, done);
                result?;
            }
        }
        if !batch.tokens.is_empty() {
            layers::decode(&mut pass, model, &batch, on_logits)?;
        }
        pass.finish()
    }

    fn free_page(&self, page: u32) {
        self.encoded.lock().remove(&page);
        let page = self.pages.lock().remove(&page);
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
        self.home.lock().extend(self.ids.drain(..).zip(self.pages.drain(..)));
    }
}
