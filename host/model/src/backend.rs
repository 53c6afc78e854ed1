//! What the decoder asks of a device.
//!
//! The operations are coarse, so that a GPU can fuse each into one or two kernels.

use std::borrow::Cow;
use std::ops::Range;

use bulkhead_kernels::{AttentionWindow, KvKind, KvLayer, PAGE_TOKENS, Scoring, Span};

use crate::adapter::{self, AdapterRows};
use crate::architecture::{
    Architecture, DeltaNet, FeedForward, HeadSteps, KvLayout, PerLayerInput, RelativeBias, ShortConv,
};
use crate::error::Error;
use crate::logits::{LogitsBatch, LogitsRow};
use crate::token::Token;
use crate::weights::{Linear, MatrixId, Norm, VectorId};

/// One model's weights and workspace on a device.
pub trait Backend: Send + Sync + 'static {
    /// Memory of one of the kinds in [`PageKind`].
    type Page: Send;

    /// Allocates a page.
    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Self::Page, Error>;
    /// Starts a pass, which has the workspace to itself. The block tables of the pass's spans index `pages`.
    fn begin_pass<'a>(
        &'a self,
        model: &'a Architecture,
        pages: &'a mut [Self::Page],
    ) -> impl ForwardPass + 'a;
}

/// What a page has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PageKind {
    /// The keys and values of [`PAGE_TOKENS`] tokens, for every layer of one kind.
    Kv(KvKind),
    /// Keys and values, laid out as for full attention, and after them the hidden state of each token. An encoder's
    /// state slot is made of such pages, so the kernels need not know about slots.
    Encoder,
    /// The state of all the recurrent layers. Their state slot is one such page.
    State,
}

impl PageKind {
    /// The keys and values that a page of this kind starts with.
    pub fn kv(self, model: &Architecture) -> KvLayout {
        match self {
            Self::Kv(kind) => model.cache.kv(kind),
            Self::Encoder => model.cache.full,
            Self::State => KvLayout { layers: 0, ..model.cache.full },
        }
    }

    /// How many `f32` numbers it holds after those.
    pub fn floats_len(self, model: &Architecture) -> usize {
        match self {
            Self::Kv(_) => 0,
            Self::Encoder => PAGE_TOKENS * model.shape.hidden_width,
            Self::State => model.cache.state_len,
        }
    }
}

/// The operations of a forward pass. Each reads and writes arrays in the workspace, which have a row for
/// each token: `hidden`, `normed`, `projected` and `mixed`.
///
/// A device may run the operations later than they are called, but it has run them all when the pass is dropped.
pub trait ForwardPass {
    /// The most rows of logits that the workspace holds. Each further group of rows reads the output matrix again.
    fn max_logits_rows(&self) -> usize;

    /// Says which rows of the next batch have adapters, in order. Every product with a [target](adapter::Target)
    /// then adds those rows' updates. It is called before each batch is set.
    fn set_adapters(&mut self, adapters: &[AdapterRows<'_>]) -> Result<(), Error> {
        if adapters.is_empty() { Ok(()) } else { Err(adapter::unsupported()) }
    }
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

    /// `hidden` = the tokens' scaled embeddings, plus those of their positions if the model has learned any. It also
    /// works out the per-layer embedding, if the model has one.
    fn embed(&mut self) -> Result<(), Error>;
    /// Adds to each row of `hidden` the row of `table` that `ids` gives for it.
    fn add_embedding(&mut self, table: MatrixId, ids: &[u32]) -> Result<(), Error>;
    /// `normed = norm(hidden)`.
    fn norm(&mut self, norm: Norm) -> Result<(), Error>;
    /// `hidden = norm(hidden)`.
    fn norm_in_place(&mut self, norm: Norm) -> Result<(), Error>;
    /// `projected = linear(normed)`.
    fn project(&mut self, linear: Linear) -> Result<(), Error>;
    /// Like [`ForwardPass::project`], but the columns of `projected` outside `outputs` may be left with anything.
    fn project_part(&mut self, linear: Linear, _outputs: Range<usize>) -> Result<(), Error> {
        self.project(linear)
    }
    /// Normalizes and rotates the heads in `projected`, and writes the keys and values to the pages.
    fn rope_and_store(&mut self, params: StoreParams) -> Result<(), Error>;
    /// `mixed` = attention with the queries that the rows of `projected` start with.
    fn attend(&mut self, params: AttentionParams<'_>) -> Result<(), Error>;
    /// `mixed = net(projected)`, which advances each sequence's state.
    fn delta_net(&mut self, net: &DeltaNet) -> Result<(), Error>;
    /// `mixed = conv(projected)`, which advances each sequence's state.
    fn short_conv(&mut self, conv: &ShortConv) -> Result<(), Error>;
    /// `hidden += post_norm(linear(mixed))`.
    fn add_mixed(&mut self, linear: Linear, post_norm: Option<Norm>) -> Result<(), Error>;
    /// `hidden += post_norm(block(normed))`. It reads the weights of each chosen expert once, and of no other.
    fn feed_forward(&mut self, block: &FeedForward, post_norm: Option<Norm>) -> Result<(), Error>;
    /// Adds a layer's per-layer input to `hidden`.
    fn add_per_layer_input(&mut self, input: PerLayerInput) -> Result<(), Error>;
    /// Multiplies `hidden` by the one number in a vector.
    fn scale_hidden(&mut self, factor: VectorId) -> Result<(), Error>;

    /// Copies one page of the kind [`PageKind::State`] to another. It needs no batch.
    fn copy_state(&mut self, from_page: usize, to_page: usize) -> Result<(), Error>;
    /// Keeps `hidden` exactly, in pages of the kind [`PageKind::Encoder`].
    fn save_hidden(&mut self) -> Result<(), Error>;
    /// Reads back into `hidden` what [`ForwardPass::save_hidden`] kept.
    fn restore_hidden(&mut self) -> Result<(), Error>;

    /// Gives some rows of `hidden` in host memory. It may overwrite `normed`.
    fn read_hidden(&mut self, rows: Range<usize>) -> Result<Cow<'_, [f32]>, Error>;
    /// Computes the soft-capped logits of the selected rows of `hidden`, or of all the rows with `None`. The
    /// selected rows are in ascending order.
    fn compute_logits(&mut self, output: Linear, selected: Option<&[u32]>) -> Result<(), Error>;
    /// Gives the logits that were last computed. `rows` says which token each row follows.
    fn logits<'a>(&'a mut self, rows: &'a [LogitsRow]) -> Result<LogitsBatch<'a>, Error>;
    /// Waits for the operations, and reports a failure that dropping the pass would hide.
    fn finish(self) -> Result<(), Error>;
}

/// What happens to the heads in `projected` before attention.
#[derive(Clone, Copy)]
pub struct StoreParams {
    /// Where the keys and values go. Its kind gives the heads.
    pub layer: KvLayer,
    /// What is done to the queries that each row starts with, or `None` if the rows have no queries.
    pub queries: Option<HeadSteps>,
    /// What is done to the keys, or `None` if nothing is stored. Each row ends with its keys and then its values.
    pub keys: Option<HeadSteps>,
    /// The weight of a norm over each value head.
    pub value_norm: Option<VectorId>,
}

/// One use of attention.
#[derive(Clone, Copy)]
pub struct AttentionParams<'a> {
    /// The keys and values that are read. Its kind gives the heads.
    pub layer: KvLayer,
    /// The positions that a query sees.
    pub window: AttentionWindow,
    /// How a product, with its bias, becomes a score.
    pub scoring: Scoring,
    /// Added to each product.
    pub bias: Option<&'a RelativeBias>,
    /// The score of each head's [sink](bulkhead_kernels::Attention::sinks).
    pub sinks: Option<VectorId>,
    /// Whether the result is multiplied by the sigmoid of the numbers that follow the queries in `projected`.
    pub is_gated: bool,
}

impl StoreParams {
    /// Stores the keys and values as they are.
    pub(crate) fn plain(layer: KvLayer) -> Self {
        Self { layer, queries: None, keys: Some(HeadSteps::default()), value_norm: None }
    }
}

impl<'a> AttentionParams<'a> {
    /// Attention to all of an encoder's input.
    pub(crate) fn to_encoder_input(layer: KvLayer, scoring: Scoring, bias: Option<&'a RelativeBias>) -> Self {
        Self { layer, window: AttentionWindow::EncoderInput, scoring, bias, sinks: None, is_gated: false }
    }
}
