//! What the decoder asks of a device.

pub(crate) mod candle;
pub(crate) mod cpu;

use std::borrow::Cow;

use bulkhead_kernels::{Activation, Normalization, Sight, Span};

use crate::decoder::{MatrixId, RelativeBias, VectorId};
use crate::logits::Place;
use crate::{Error, Row, Token};

/// One model's weights on a device, and the operations on them. Each operation replaces its `out`
/// with as many rows as its input has.
pub(crate) trait Backend: Send + Sync + 'static {
    /// A vector for each token.
    type Rows: Send;
    /// The keys and values of [`crate::PAGE_TOKENS`] tokens, for every layer, and
    /// room for an encoder to [`Backend::save`] their rows.
    type Page: Send;

    /// Room for up to `rows` rows of up to `width` numbers.
    fn rows(&self, rows: usize, width: usize) -> Result<Self::Rows, Error>;
    fn page(&self) -> Result<Self::Page, Error>;
    /// Something to hold for as long as a pass lasts.
    fn begin_pass(&self) -> impl Sized;

    fn write(&self, numbers: &[f32], width: usize, out: &mut Self::Rows) -> Result<(), Error>;
    fn read<'a>(&self, x: &'a Self::Rows) -> Result<Cow<'a, [f32]>, Error>;
    /// Calls `f` with the index of each row of logits, and the row.
    fn hand_out(&self, logits: &Self::Rows, width: usize, f: OnRow<'_>) -> Result<(), Error> {
        let logits = self.read(logits)?;
        logits.chunks(width).enumerate().try_for_each(|(index, row)| f(index, Row(Place::Host(row))))
    }
    fn select(&self, x: &Self::Rows, rows: &[u32], out: &mut Self::Rows) -> Result<(), Error>;
    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Self::Rows) -> Result<(), Error>;

    fn add(&self, x: &Self::Rows, sum: &mut Self::Rows) -> Result<(), Error>;
    fn add_bias(&self, bias: VectorId, sum: &mut Self::Rows) -> Result<(), Error>;
    fn norm(
        &self,
        how: Normalization,
        x: &Self::Rows,
        weight: VectorId,
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Normalizes each query head by the first half of `weights`, and each key head by the second.
    fn norm_heads(&self, how: Normalization, weights: VectorId, qkv: &mut Self::Rows) -> Result<(), Error>;
    /// `out = x wᵀ`.
    fn linear(&self, x: &Self::Rows, w: MatrixId, out: &mut Self::Rows) -> Result<(), Error>;
    /// `sum += x wᵀ`.
    fn add_linear(&self, x: &Self::Rows, w: MatrixId, sum: &mut Self::Rows) -> Result<(), Error>;
    /// `function` of each row's first `width` numbers, times the rest if there are more.
    fn activate(
        &self,
        function: Activation,
        x: &Self::Rows,
        width: usize,
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Rotates the queries and keys. A row of `rotations` holds cosines and then sines.
    fn rope(&self, rotations: &Self::Rows, qkv: &mut Self::Rows) -> Result<(), Error>;

    /// Announces the spans and pages of every store and attention until it is next called.
    fn lay_out(&self, _spans: &[Span], _pages: &[Self::Page]) -> Result<(), Error> {
        Ok(())
    }
    /// Writes to the pages the keys and values that each row ends with.
    fn store(
        &self,
        x: &Self::Rows,
        layer: usize,
        spans: &[Span],
        pages: &mut [Self::Page],
    ) -> Result<(), Error>;
    /// The two in one, for a back end that gains by that.
    fn rope_and_store(
        &self,
        rotations: &Self::Rows,
        qkv: &mut Self::Rows,
        layer: usize,
        spans: &[Span],
        pages: &mut [Self::Page],
    ) -> Result<(), Error> {
        self.rope(rotations, qkv)?;
        self.store(qkv, layer, spans, pages)
    }
    /// Attends with the queries that each row starts with.
    fn attend(
        &self,
        how: Attending<'_>,
        x: &Self::Rows,
        spans: &[Span],
        pages: &[Self::Page],
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Keeps a span's hidden rows in its pages, exactly.
    fn save(&self, hidden: &Self::Rows, span: &Span, pages: &mut [Self::Page]) -> Result<(), Error>;
    fn restore(&self, span: &Span, pages: &[Self::Page], hidden: &mut Self::Rows) -> Result<(), Error>;
}

pub(crate) type OnRow<'a> = &'a mut dyn FnMut(usize, Row<'_>) -> Result<(), Error>;

/// See [`bulkhead_kernels::Attention`].
#[derive(Clone, Copy)]
pub(crate) struct Attending<'a> {
    pub layer: usize,
    pub sight: Sight,
    pub scale: f32,
    pub bias: Option<&'a RelativeBias>,
}
