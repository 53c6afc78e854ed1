//! The single operations that a back end on the CPU provides.

use std::borrow::Cow;
use std::ops::Range;

use bulkhead_kernels::{Activation, HeadColumns, Heads, KvLayer, Normalization, Span, ThreadPool};
use bulkhead_model::architecture::{Architecture, Conv, DeltaNet};
use bulkhead_model::backend::{AttentionParams, PageKind};
use bulkhead_model::weights::{MatrixId, VectorId};
use bulkhead_model::{Error, Token};

use crate::unfused::adapters::{AdapterInput, RowUpdate};

/// One model's weights in host memory, and the operations on them. Each operation replaces its `out`
/// with as many rows as its input has.
pub(crate) trait Operations: Send + Sync + 'static {
    /// A vector for each token.
    type Rows: Send;
    /// See [`Backend::Page`](bulkhead_model::backend::Backend::Page).
    type Page: Send;
    /// An adapter's weights.
    type Adapter: Send + Sync + 'static;

    /// Allocates room for up to `rows` rows of up to `width` numbers.
    fn allocate_rows(&self, rows: usize, width: usize) -> Result<Self::Rows, Error>;
    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Self::Page, Error>;
    /// The threads, if they are Bulkhead's own.
    fn pool(&self) -> Option<&ThreadPool> {
        None
    }

    fn write(&self, numbers: &[f32], width: usize, out: &mut Self::Rows) -> Result<(), Error>;
    fn read<'a>(&self, x: &'a Self::Rows) -> Result<Cow<'a, [f32]>, Error>;
    fn read_vector(&self, vector: VectorId) -> Result<Cow<'_, [f32]>, Error>;
    fn zeros(&self, rows: usize, width: usize, out: &mut Self::Rows) -> Result<(), Error>;
    fn columns(&self, x: &Self::Rows, columns: Range<usize>, out: &mut Self::Rows) -> Result<(), Error>;
    fn select(&self, x: &Self::Rows, rows: &[u32], out: &mut Self::Rows) -> Result<(), Error>;
    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Self::Rows) -> Result<(), Error>;

    fn add(&self, x: &Self::Rows, sum: &mut Self::Rows) -> Result<(), Error>;
    /// Adds each row of `x`, times its weight, to the row of `sum` that `targets` gives with that weight.
    fn scatter_add(&self, x: &Self::Rows, targets: &[(u32, f32)], sum: &mut Self::Rows) -> Result<(), Error>;
    fn scale(&self, factor: f32, x: &mut Self::Rows) -> Result<(), Error>;
    /// Multiplies `x` by the columns of `gates` from `start` on, after `function` if there is one.
    fn gate(
        &self,
        function: Option<Activation>,
        gates: &Self::Rows,
        start: usize,
        x: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// `x = cap * tanh(x / cap)`.
    fn soft_cap(&self, cap: f32, x: &mut Self::Rows) -> Result<(), Error>;
    fn add_bias(&self, bias: VectorId, sum: &mut Self::Rows) -> Result<(), Error>;
    fn norm(
        &self,
        normalization: Normalization,
        x: &Self::Rows,
        weight: VectorId,
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Normalizes some heads of each row, in place.
    fn norm_heads(
        &self,
        normalization: Normalization,
        heads: HeadColumns,
        weight: VectorId,
        x: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// `out = x matrixᵀ`.
    fn linear(&self, x: &Self::Rows, matrix: MatrixId, out: &mut Self::Rows) -> Result<(), Error>;
    /// Like [`Operations::linear`], but the columns of `out` outside `outputs` may be left with anything.
    fn linear_part(
        &self,
        x: &Self::Rows,
        matrix: MatrixId,
        _outputs: Range<usize>,
        out: &mut Self::Rows,
    ) -> Result<(), Error> {
        self.linear(x, matrix, out)
    }
    /// `sum += x matrixᵀ`.
    fn add_linear(&self, x: &Self::Rows, matrix: MatrixId, sum: &mut Self::Rows) -> Result<(), Error>;
    /// Adds the products of adapters to some rows and columns of `sum`.
    fn add_updates(
        &self,
        x: AdapterInput<'_, Self::Rows>,
        updates: &[RowUpdate<'_, Self::Adapter>],
        sum: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Applies `function` to the first `width` numbers of each row. If a row is twice that wide, the results gate
    /// its second half.
    fn activate(
        &self,
        function: Activation,
        x: &Self::Rows,
        width: usize,
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Rotates some heads of each row. A row of `rotations` holds cosines and then sines.
    fn rope(&self, heads: HeadColumns, rotations: &Self::Rows, x: &mut Self::Rows) -> Result<(), Error>;

    /// Writes to the pages the keys and values that each row ends with.
    fn store(
        &self,
        heads: Heads,
        x: &Self::Rows,
        layer: KvLayer,
        spans: &[Span],
        pages: &mut [Self::Page],
    ) -> Result<(), Error>;
    /// Attends with the queries that each row starts with. It leaves the gates to its caller.
    fn attend(
        &self,
        heads: Heads,
        params: AttentionParams<'_>,
        x: &Self::Rows,
        spans: &[Span],
        pages: &[Self::Page],
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// Convolves the first columns of `x` in place.
    fn convolve(
        &self,
        conv: &Conv,
        spans: &[Span],
        pages: &mut [Self::Page],
        x: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// See [`Kernels::delta_rule`](bulkhead_kernels::Kernels::delta_rule).
    fn delta_rule(
        &self,
        net: &DeltaNet,
        x: &Self::Rows,
        spans: &[Span],
        pages: &mut [Self::Page],
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    fn copy_state(&self, from: &Self::Page, to: &mut Self::Page) -> Result<(), Error>;
    /// Copies a span's hidden states to the pages of its state slot, without rounding.
    fn save_hidden(&self, hidden: &Self::Rows, span: &Span, pages: &mut [Self::Page]) -> Result<(), Error>;
    fn restore_hidden(&self, span: &Span, pages: &[Self::Page], hidden: &mut Self::Rows)
    -> Result<(), Error>;
}
