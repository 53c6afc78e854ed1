//! What the decoder asks of a device.
//!
//! The operations are coarse, so that a GPU can fuse each into one or two kernels.

use bulkhead_kernels::{AttentionWindow, PAGE_TOKENS, Span};

use crate::architecture::{Architecture, Mlp, RelativeBias, Shape};
use crate::error::Error;
use crate::logits::{LogitsBatch, LogitsRow};
use crate::token::Token;
use crate::weights::{Linear, Norm, VectorId};

/// One model's weights and workspace on a device.
pub trait Backend: Send + Sync + 'static {
    /// The keys and values of [`PAGE_TOKENS`] tokens, for every layer.
    type Page: Send;

    /// Allocates a page.
    fn allocate_page(&self, kind: PageKind) -> Result<Self::Page, Error>;
    /// Starts a pass, which has the workspace to itself. The block tables of the pass's spans index `pages`.
    fn begin_pass<'a>(
        &'a self,
        model: &'a Architecture,
        pages: &'a mut [Self::Page],
    ) -> impl ForwardPass + 'a;
}

/// What a page has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// Keys and values.
    Kv,
    /// Keys and values, laid out in the same way, and after them the hidden state of each token. An encoder's
    /// state slot is made of such pages, so the kernels need not know about slots.
    Encoder,
}

impl PageKind {
    /// The size of what a page of this kind holds after its keys and values.
    pub fn hidden_state_bytes(self, shape: Shape) -> usize {
        match self {
            Self::Kv => 0,
            Self::Encoder => PAGE_TOKENS * shape.hidden_width * size_of::<f32>(),
        }
    }
}

/// The operations of a forward pass. Each reads and writes arrays in the workspace, which have a row for
/// each token: `hidden`, `normed`, `projected` and `attended`.
///
/// A device may run the operations later than they are called, but it has run them all when the pass is dropped.
pub trait ForwardPass {
    /// The most rows of logits that the workspace holds. Each further group of rows reads the output matrix again.
    fn max_logits_rows(&self) -> usize;

    /// Sets the rows that the following operations work on.
    fn set_batch(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error>;
    /// Sets a batch of at most [`ForwardPass::max_logits_rows`] sequences with one row each, and runs `run_layers` on
    /// it. The operations must be the same in every call, so that a device can record them once and replay them.
    fn decode_step(
        &mut self,
        spans: &[Span],
        tokens: &[Token],
        run_layers: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.set_batch(spans, tokens)?;
        run_layers(self)
    }

    /// `hidden` = the tokens' embeddings, plus those of their positions if the model has learned any.
    fn embed(&mut self) -> Result<(), Error>;
    /// `normed = norm(hidden)`.
    fn norm(&mut self, norm: Norm) -> Result<(), Error>;
    /// `projected = linear(normed)`.
    fn project(&mut self, linear: Linear) -> Result<(), Error>;
    /// Normalizes and rotates the heads in `projected`, if the model does that, and writes to the pages
    /// the keys and values that each row ends with.
    fn rope_and_store(&mut self, layer: usize, head_norms: Option<VectorId>) -> Result<(), Error>;
    /// `attended` = attention with the queries that the rows of `projected` start with.
    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error>;
    /// `hidden += linear(attended)`.
    fn add_attended(&mut self, linear: Linear) -> Result<(), Error>;
    /// `hidden += down(activation(up(normed)))`.
    fn feed_forward(&mut self, mlp: Mlp) -> Result<(), Error>;
    /// Keeps `hidden` exactly, in pages of the kind [`PageKind::Encoder`].
    fn save_hidden(&mut self) -> Result<(), Error>;
    /// Reads back into `hidden` what [`ForwardPass::save_hidden`] kept.
    fn restore_hidden(&mut self) -> Result<(), Error>;

    /// Computes the logits of the selected rows of `hidden`, or of all the rows with `None`.
    fn compute_logits(&mut self, selected: Option<&[u32]>) -> Result<(), Error>;
    /// Gives the logits that were last computed. `rows` says which token each row follows.
    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error>;
    /// Waits for the operations, and reports a failure that dropping the pass would hide.
    fn finish(self) -> Result<(), Error>;
}

/// One use of attention.
#[derive(Clone, Copy)]
pub struct AttentionParams<'a> {
    /// The layer whose keys and values are read from each page.
    pub layer: usize,
    /// The positions that a query sees.
    pub window: AttentionWindow,
    /// Multiplies a score, with its bias.
    pub scale: f32,
    /// Added to each score.
    pub bias: Option<&'a RelativeBias>,
}
