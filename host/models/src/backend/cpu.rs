//! The back end on Bulkhead's own kernels, with everything large in mappings of its own.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use bulkhead_kernels::{Block, Heads, Kernels, Matrix, Span};

use super::Backend;
use crate::checkpoint::Reader;
use crate::decoder::{self, Architecture, MatrixId, Stack, VectorId, lock};
use crate::{DType, Error, Footprint, Token};

/// Allows for what lives on the heap and on stacks: tables, names, task lists and the like.
const BOOKKEEPING_BYTES: usize = 1 << 20;

/// Allows for a page's entries in the tables of the model and of a pass.
const PAGE_ENTRIES_BYTES: usize = 256;

pub(crate) struct Cpu {
    kernels: Arc<Kernels>,
    heads: Heads,
    page_bytes: usize,
    dtype: DType,
    /// Every matrix, packed, in one mapping so that all but its last page can be huge.
    packed: Block,
    places: Vec<Place>,
    vectors: Vec<Vec<f32>>,
    scratch: Mutex<Block>,
}

/// Where a matrix lies in `packed`.
struct Place {
    offset_bytes: usize,
    rows: usize,
    columns: usize,
}

pub(crate) struct Rows {
    block: Block,
    rows: usize,
    width: usize,
}

impl Cpu {
    pub(crate) fn footprint(model: &Architecture, dtype: DType, step_tokens: usize) -> Footprint {
        let scratch_bytes = Block::resident_bytes(scratch_bytes(model, step_tokens));
        let page_bytes = Block::resident_bytes(model.heads.page_bytes(model.layers.len()));
        Footprint {
            weights_bytes: (Block::resident_bytes(packed_bytes(model, dtype)) + model.weights.vectors_bytes())
                as u64,
            workspace_bytes: (decoder::workspace_bytes(model, step_tokens)
                + scratch_bytes
                + BOOKKEEPING_BYTES) as u64,
            page_bytes: (page_bytes + PAGE_ENTRIES_BYTES) as u64,
        }
    }

    pub(crate) fn load(
        kernels: Arc<Kernels>,
        model: &Architecture,
        step_tokens: usize,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let dtype = reader.dtype;
        let mut packed = Block::huge(packed_bytes(model, dtype)).map_err(Error::no_memory)?;
        let (mut places, mut targets) = (Vec::new(), Vec::new());
        let (mut rest, mut offset_bytes) = (packed.get_mut::<u8>(), 0);
        for stack in &model.weights.matrices {
            let target;
            (target, rest) = rest.split_at_mut(matrix_bytes(stack, dtype));
            places.push(Place { offset_bytes, rows: stack.rows(), columns: stack.columns });
            offset_bytes += target.len();
            targets.push((stack, target));
        }
        reader
            .fill(targets, dtype, |stack, rows, panels| Matrix::pack(dtype, stack.columns, rows, panels))?;

        Ok(Self {
            kernels,
            heads: model.heads,
            page_bytes: model.heads.page_bytes(model.layers.len()),
            dtype,
            packed,
            places,
            vectors: reader.vectors(&model.weights)?,
            scratch: Mutex::new(Block::new(scratch_bytes(model, step_tokens)).map_err(Error::no_memory)?),
        })
    }

    fn matrix(&self, id: MatrixId) -> Matrix<'_> {
        let place = &self.places[id.0];
        Matrix::new(self.dtype, place.rows, place.columns, &self.packed.get()[place.offset_bytes..])
    }
}

fn matrix_bytes(stack: &Stack, dtype: DType) -> usize {
    Matrix::size_bytes(dtype, stack.rows(), stack.columns)
}

fn packed_bytes(model: &Architecture, dtype: DType) -> usize {
    model.weights.matrices.iter().map(|stack| matrix_bytes(stack, dtype)).sum()
}

/// Room for the widest input of a matrix, rounded to bf16.
fn scratch_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let widest = model.weights.matrices.iter().map(|stack| stack.columns).max().unwrap_or(0);
    step_tokens * widest * DType::Bf16.size_bytes()
}

impl Rows {
    fn get(&self) -> &[f32] {
        &self.block.get()[..self.rows * self.width]
    }

    fn resize(&mut self, rows: usize) -> &mut [f32] {
        self.rows = rows;
        &mut self.block.get_mut()[..rows * self.width]
    }
}

impl Backend for Cpu {
    type Rows = Rows;
    type Page = Block;

    fn rows(&self, rows: usize, width: usize) -> Result<Rows, Error> {
        Ok(Rows {
            block: Block::huge(rows * width * size_of::<f32>()).map_err(Error::no_memory)?,
            rows: 0,
            width,
        })
    }

    fn page(&self) -> Result<Block, Error> {
        Block::populated(self.page_bytes).map_err(Error::no_memory)
    }

    fn begin_pass(&self) -> impl Sized {
        self.kernels.pool.begin_pass()
    }

    fn write(&self, numbers: &[f32], out: &mut Rows) -> Result<(), Error> {
        out.resize(numbers.len() / out.width).copy_from_slice(numbers);
        Ok(())
    }

    fn read<'a>(&self, x: &'a Rows) -> Result<Cow<'a, [f32]>, Error> {
        Ok(Cow::Borrowed(x.get()))
    }

    fn select(&self, x: &Rows, rows: &[u32], out: &mut Rows) -> Result<(), Error> {
        for (out, &row) in out.resize(rows.len()).chunks_mut(x.width).zip(rows) {
            out.copy_from_slice(&x.get()[row as usize * x.width..][..x.width]);
        }
        Ok(())
    }

    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Rows) -> Result<(), Error> {
        self.kernels.embed(self.matrix(table), tokens, out.resize(tokens.len()));
        Ok(())
    }

    fn rms_norm(&self, x: &Rows, weight: VectorId, epsilon: f32, out: &mut Rows) -> Result<(), Error> {
        self.kernels.rms_norm(x.get(), &self.vectors[weight.0], epsilon, out.resize(x.rows));
        Ok(())
    }

    fn linear(&self, x: &Rows, w: MatrixId, out: &mut Rows) -> Result<(), Error> {
        self.kernels.linear(x.get(), self.matrix(w), lock(&self.scratch).get_mut(), out.resize(x.rows));
        Ok(())
    }

    fn add_linear(&self, x: &Rows, w: MatrixId, sum: &mut Rows) -> Result<(), Error> {
        self.kernels.add_linear(x.get(), self.matrix(w), lock(&self.scratch).get_mut(), sum.resize(x.rows));
        Ok(())
    }

    fn swiglu(&self, gate_up: &Rows, out: &mut Rows) -> Result<(), Error> {
        self.kernels.swiglu(gate_up.get(), out.width, out.resize(gate_up.rows));
        Ok(())
    }

    fn rope(&self, rotations: &Rows, qkv: &mut Rows) -> Result<(), Error> {
        self.kernels.rope(self.heads, rotations.get(), qkv.resize(rotations.rows));
        Ok(())
    }

    fn attend(
        &self,
        qkv: &Rows,
        layer: usize,
        spans: &[Span],
        pages: &mut [Block],
        out: &mut Rows,
    ) -> Result<(), Error> {
        self.kernels.attend(self.heads, layer, spans, pages, qkv.get(), out.resize(qkv.rows));
        Ok(())
    }
}
