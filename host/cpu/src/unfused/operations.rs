//! The single operations that a back end on the CPU provides.

use std::borrow::Cow;

use bulkhead_kernels::{Activation, Normalization, Span, ThreadPool};
use bulkhead_model::backend::{AttentionParams, PageKind};
use bulkhead_model::weights::{MatrixId, VectorId};
use bulkhead_model::{Error, Token};

/// One model's weights in host memory, and the operations on them. Each operation replaces its `out`
/// with as many rows as its input has.
pub(crate) trait Operations: Send + Sync + 'static {
    /// A vector for each token.
    type Rows: Send;
    /// See [`Backend::Page`](bulkhead_model::backend::Backend::Page).
    type Page: Send;

    /// Room for up to `rows` rows of up to `width` numbers.
    fn rows(&self, rows: usize, width: usize) -> Result<Self::Rows, Error>;
    fn allocate_page(&self, kind: PageKind) -> Result<Self::Page, Error>;
    /// The threads, if they are Bulkhead's own.
    fn pool(&self) -> Option<&ThreadPool> {
        None
    }

    fn write(&self, numbers: &[f32], width: usize, out: &mut Self::Rows) -> Result<(), Error>;
    fn read<'a>(&self, x: &'a Self::Rows) -> Result<Cow<'a, [f32]>, Error>;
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

    /// Writes to the pages the keys and values that each row ends with.
    fn store(
        &self,
        x: &Self::Rows,
        layer: usize,
        spans: &[Span],
        pages: &mut [Self::Page],
    ) -> Result<(), Error>;
    /// Attends with the queries that each row starts with.
    fn attend(
        &self,
        how: AttentionParams<'_>,
        x: &Self::Rows,
        spans: &[Span],
        pages: &[Self::Page],
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Keeps a span's hidden rows in its pages, exactly.
    fn save(&self, hidden: &Self::Rows, span: &Span, pages: &mut [Self::Page]) -> Result<(), Error>;
    fn restore(&self, span: &Span, pages: &[Self::Page], hidden: &mut Self::Rows) -> Result<(), Error>;
}
