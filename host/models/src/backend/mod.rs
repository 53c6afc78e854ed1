//! What the decoder asks of a device.

pub(crate) mod candle;
pub(crate) mod cpu;

use std::borrow::Cow;

use bulkhead_kernels::Span;

use crate::decoder::{MatrixId, VectorId};
use crate::{Error, Token};

/// One model's weights on a device, and the operations on them. Each operation replaces its `out`
/// with as many rows as its input has.
pub(crate) trait Backend: Send + Sync + 'static {
    /// A vector for each token.
    type Rows: Send;
    /// The keys and values of [`crate::PAGE_TOKENS`] tokens, for every layer, in f16.
    type Page: Send;

    /// Room for up to `rows` rows of `width` numbers.
    fn rows(&self, rows: usize, width: usize) -> Result<Self::Rows, Error>;
    fn page(&self) -> Result<Self::Page, Error>;
    /// Something to hold for as long as a pass lasts.
    fn begin_pass(&self) -> impl Sized;

    fn write(&self, numbers: &[f32], out: &mut Self::Rows) -> Result<(), Error>;
    fn read<'a>(&self, x: &'a Self::Rows) -> Result<Cow<'a, [f32]>, Error>;
    fn select(&self, x: &Self::Rows, rows: &[u32], out: &mut Self::Rows) -> Result<(), Error>;
    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Self::Rows) -> Result<(), Error>;

    fn rms_norm(
        &self,
        x: &Self::Rows,
        weight: VectorId,
        epsilon: f32,
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
    /// `out = x wᵀ`.
    fn linear(&self, x: &Self::Rows, w: MatrixId, out: &mut Self::Rows) -> Result<(), Error>;
    /// `sum += x wᵀ`.
    fn add_linear(&self, x: &Self::Rows, w: MatrixId, sum: &mut Self::Rows) -> Result<(), Error>;
    /// The SiLU of each row's first half, times its second.
    fn swiglu(&self, gate_up: &Self::Rows, out: &mut Self::Rows) -> Result<(), Error>;
    /// Rotates the queries and keys. A row of `rotations` holds cosines and then sines.
    fn rope(&self, rotations: &Self::Rows, qkv: &mut Self::Rows) -> Result<(), Error>;
    /// Writes all the rows' keys and values to their pages, and then attends causally.
    fn attend(
        &self,
        qkv: &Self::Rows,
        layer: usize,
        spans: &[Span],
        pages: &mut [Self::Page],
        out: &mut Self::Rows,
    ) -> Result<(), Error>;
}
