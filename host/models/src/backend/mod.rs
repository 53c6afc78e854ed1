//! What the decoder asks of a device.
//!
//! The steps are coarse, so that a GPU can fuse each into one or two kernels. The back ends on the CPU
//! provide single operations instead, and [`unfused`] builds the steps from those.

pub(crate) mod candle;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod unfused;

use bulkhead_kernels::{Sight, Span};

use crate::decoder::{Architecture, Linear, Norm, RelativeBias, VectorId};
use crate::{Error, LogitsBatch, LogitsRow, Token};

/// One model's weights and workspace on a device.
pub(crate) trait Backend: Send + Sync + 'static {
    /// The keys and values of [`crate::PAGE_TOKENS`] tokens, for every layer, and
    /// room for an encoder to [`Pass::save`] their rows.
    type Page: Send;

    fn page(&self) -> Result<Self::Page, Error>;
    /// Takes the workspace. The tables of the pass's spans index `pages`.
    fn begin_pass<'a>(&'a self, model: &'a Architecture, pages: &'a mut [Self::Page]) -> impl Pass + 'a;
}

/// The steps of a forward pass. Each reads and writes arrays in the workspace, which have a row for
/// each token: `hidden`, `normed`, `projected` and `attended`.
///
/// A device may run the steps later than they are called, but it has run them all when the pass is dropped.
pub(crate) trait Pass {
    /// The rows of logits that exist at once. Each such tile reads the output matrix again.
    fn logits_rows(&self) -> usize;

    /// Announces the rows that the next steps work on.
    fn lay_out(&mut self, spans: &[Span], tokens: &[Token]) -> Result<(), Error>;
    /// Lays out at most [`Pass::logits_rows`] sequences of one row each, and runs `steps` on them. The steps
    /// must be the same in every call, so that a device can record them once and replay them.
    fn decode(
        &mut self,
        spans: &[Span],
        tokens: &[Token],
        steps: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.lay_out(spans, tokens)?;
        steps(self)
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
    fn attend(&mut self, how: Attending<'_>) -> Result<(), Error>;
    /// `hidden += linear(attended)`.
    fn add_attended(&mut self, linear: Linear) -> Result<(), Error>;
    /// `hidden += down(activation(up(normed)))`.
    fn feed_forward(&mut self, up: Linear, down: Linear) -> Result<(), Error>;
    /// Keeps `hidden` in the pages, exactly.
    fn save(&mut self) -> Result<(), Error>;
    fn restore(&mut self) -> Result<(), Error>;

    /// Computes the logits of these rows of `hidden`, or with `None` of all.
    fn compute_logits(&mut self, selected: Option<&[u32]>) -> Result<(), Error>;
    /// The logits that were last computed, under these names.
    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error>;
    /// Waits for the steps, and reports a failure that dropping the pass would hide.
    fn finish(self) -> Result<(), Error>;
}

/// See [`bulkhead_kernels::Attention`].
#[derive(Clone, Copy)]
pub(crate) struct Attending<'a> {
    pub layer: usize,
    pub sight: Sight,
    pub scale: f32,
    pub bias: Option<&'a RelativeBias>,
}
