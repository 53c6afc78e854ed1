//! A loaded model, whatever its back end.

use crate::{Error, Token};

/// Weights, a workspace and KV pages. Dropping it returns them all to the system.
pub struct Model(pub(crate) Box<dyn Forward>);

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
pub(crate) type OnLogits<'a> = &'a mut dyn FnMut(usize, usize, &[f32]);

pub(crate) trait Forward: Send + Sync {
    fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error>;
    fn free_page(&self, page: u32);
}

impl Model {
    /// Runs one pass over `chunks`, which hold at most `step_tokens` tokens together.
    ///
    /// A page is allocated when it is first written, and its id may be reused without freeing it.
    /// If the model [allows it](crate::Checkpoint::shares_pages), chunks may share full pages, even
    /// ones that this pass fills.
    ///
    /// `on_logits` gets, in order, a chunk's index, the position of a token and the logits of what
    /// follows that token. It must not start another pass of this model.
    pub fn forward(&self, chunks: &[Chunk<'_>], on_logits: OnLogits<'_>) -> Result<(), Error> {
        self.0.forward(chunks, on_logits)
    }

    /// Returns a page's memory, if it has any. It does not wait for a pass, which must not be using the page.
    pub fn free_page(&self, page: u32) {
        self.0.free_page(page);
    }
}
