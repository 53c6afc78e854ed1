//! What the test binaries of this crate share.

use std::path::PathBuf;

use bulkhead_hub::{Files, Hub};
use bulkhead_model::{Chunk, Error, LogitsRow, Model};

pub trait HostForward {
    /// Like [`Model::step`], with every row of logits in host memory. `on_logits` gets a chunk's index,
    /// the position of a token, and the logits of what follows that token.
    fn forward(
        &self,
        chunks: &[Chunk<'_>],
        on_logits: &mut dyn FnMut(usize, usize, &[f32]),
    ) -> Result<(), Error>;
}

impl HostForward for Model {
    fn forward(
        &self,
        chunks: &[Chunk<'_>],
        on_logits: &mut dyn FnMut(usize, usize, &[f32]),
    ) -> Result<(), Error> {
        self.step(chunks, &mut |batch| {
            for (index, &LogitsRow { chunk, position }) in batch.rows().iter().enumerate() {
                on_logits(chunk, position, &batch.read(index)?);
            }
            Ok(())
        })
    }
}

/// The folder of a model from the Hub.
pub fn download(model: &str) -> PathBuf {
    Hub::from_env().fetch(model, None, Files::All, &|_| {}).unwrap()
}
