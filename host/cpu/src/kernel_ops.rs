//! The back end on Bulkhead's own kernels, with everything large in mappings of its own.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bulkhead_checkpoint::{Reader, Submatrix};
use bulkhead_kernels::{
    Activation, Attention, Bias, Decay, Encoding, HeadColumns, Heads, Kernels, KvKind, KvLayer, LowRankInput,
    Mapping, Matrix, Normalization, Span, States, ThreadPool,
};
use bulkhead_model::architecture::{Architecture, Conv, DeltaNet};
use bulkhead_model::backend::{AttentionParams, PageKind};
use bulkhead_model::weights::{MatrixId, VectorId};
use bulkhead_model::{DType, Error, Footprint, PAGE_TOKENS, Token};
use parking_lot::Mutex;

use crate::packed_adapter::PackedAdapter;
use crate::unfused::adapters::{AdapterInput, RowUpdate};
use crate::unfused::operations::Operations;
use crate::unfused::workspace::workspace_bytes;

/// Allows for what lives on the heap and on stacks: tables, names, task lists and the like.
const BOOKKEEPING_BYTES: usize = 1 << 20;

/// Allows for a page's entries in the tables of the model and of a pass.
const PAGE_ENTRIES_BYTES: usize = 256;

pub(crate) struct KernelOps {
    kernels: Arc<Kernels>,
    hidden_width: usize,
    full_page_bytes: usize,
    /// Every matrix, packed for the kernels. They share one mapping, so that nearly all of it can be in huge pages.
    weights: Mapping,
    /// The submatrices of each matrix.
    matrices: Vec<Vec<PackedSubmatrix>>,
    vectors: Vec<Vec<f32>>,
    scratch: Mutex<Mapping>,
}

/// Where a submatrix lies in `weights`, and in its matrix.
struct PackedSubmatrix {
    offset_bytes: usize,
    encoding: Encoding,
    rows: Range<usize>,
    columns: usize,
    column_order: Option<Vec<u32>>,
}

pub(crate) struct Rows {
    mapping: Mapping,
    rows: usize,
    width: usize,
}

impl KernelOps {
    pub(crate) fn footprint(
        model: &Architecture,
        submatrices: &[Vec<Submatrix>],
        step_tokens: usize,
    ) -> Footprint {
        let scratch_bytes = Mapping::resident_bytes(scratch_bytes(model, step_tokens));
        let act_order = submatrices.iter().flatten().filter(|submatrix| submatrix.is_act_order);
        let orders_bytes: usize = act_order.map(|submatrix| submatrix.fused.columns * size_of::<u32>()).sum();
        Footprint::paged(
            model,
            Mapping::resident_bytes(packed_bytes(submatrices)) + orders_bytes + model.weights.vectors_bytes(),
            workspace_bytes(model, step_tokens)
                + scratch_bytes
                + model.weights.names_bytes()
                + BOOKKEEPING_BYTES,
            |kind| Mapping::resident_bytes(page_bytes(model, kind)) + PAGE_ENTRIES_BYTES,
        )
    }

    pub(crate) fn load(
        kernels: Arc<Kernels>,
        model: &Architecture,
        step_tokens: usize,
        reader: &Reader<'_>,
    ) -> Result<Self, Error> {
        let mut weights = Mapping::huge(packed_bytes(reader.submatrices)).map_err(Error::no_memory)?;
        let (mut matrices, mut targets) = (Vec::new(), Vec::new());
        let (mut rest, mut offset_bytes) = (weights.get_mut::<u8>(), 0);
        for submatrices in reader.submatrices {
            let mut of_matrix: Vec<PackedSubmatrix> = Vec::new();
            for submatrix @ &Submatrix { ref fused, encoding, .. } in submatrices {
                let first_row = of_matrix.last().map_or(0, |packed| packed.rows.end);
                let (rows, column_order) =
                    (first_row..first_row + fused.rows(), reader.column_order(submatrix)?);
                of_matrix.push(PackedSubmatrix {
                    offset_bytes,
                    encoding,
                    rows,
                    columns: fused.columns,
                    column_order,
                });
                let target;
                (target, rest) = rest.split_at_mut(submatrix_bytes(submatrix));
                offset_bytes += target.len();
                targets.push((submatrix, target));
            }
            matrices.push(of_matrix);
        }
        reader.read_into(
            targets,
            |submatrix| submatrix.encoding.packed_row_bytes(submatrix.fused.columns),
            |submatrix, rows, panels| Matrix::pack(submatrix.encoding, submatrix.fused.columns, rows, panels),
        )?;

        Ok(Self {
            kernels,
            hidden_width: model.shape.hidden_width,
            full_page_bytes: page_bytes(model, PageKind::Kv(KvKind::Full)),
            weights,
            matrices,
            vectors: model.weights.read_vectors(reader)?,
            scratch: Mutex::new(Mapping::new(scratch_bytes(model, step_tokens)).map_err(Error::no_memory)?),
        })
    }

    fn submatrix<'a>(&'a self, packed: &'a PackedSubmatrix) -> Matrix<'a> {
        Matrix::new(
            packed.encoding,
            packed.rows.len(),
            packed.columns,
            &self.weights.get()[packed.offset_bytes..],
        )
        .starting_at(packed.rows.start)
        .with_column_order(packed.column_order.as_deref())
    }

    /// For each row of a span, gives its page and the range of that page which holds the row's hidden state.
    fn hidden_state_ranges(&self, span: &Span) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (first, width) = (self.full_page_bytes / size_of::<f32>(), self.hidden_width);
        (span.position..span.position + span.rows).map(move |position| {
            let start = first + position % PAGE_TOKENS * width;
            (span.block_table[position / PAGE_TOKENS], start..start + width)
        })
    }
}

fn submatrix_bytes(submatrix: &Submatrix) -> usize {
    Matrix::size_bytes(submatrix.encoding, submatrix.fused.rows(), submatrix.fused.columns)
}

fn packed_bytes(submatrices: &[Vec<Submatrix>]) -> usize {
    submatrices.iter().flatten().map(submatrix_bytes).sum()
}

fn page_bytes(model: &Architecture, kind: PageKind) -> usize {
    let kv = kind.kv(model);
    kv.heads.page_bytes(kv.layers) + kind.floats_len(model) * size_of::<f32>()
}

/// Room for the widest input of a matrix, rounded to bf16 or to bytes.
fn scratch_bytes(model: &Architecture, step_tokens: usize) -> usize {
    let widest = model.weights.matrices.iter().map(|fused| fused.columns).max().unwrap_or(0);
    step_tokens * widest * DType::Bf16.size_bytes()
}

impl Rows {
    fn get(&self) -> &[f32] {
        &self.mapping.get()[..self.rows * self.width]
    }

    fn get_mut(&mut self) -> &mut [f32] {
        self.resize(self.rows, self.width)
    }

    fn resize(&mut self, rows: usize, width: usize) -> &mut [f32] {
        (self.rows, self.width) = (rows, width);
        &mut self.mapping.get_mut()[..rows * width]
    }
}

impl Operations for KernelOps {
    type Rows = Rows;
    type Page = Mapping;
    type Adapter = PackedAdapter;

    fn allocate_rows(&self, rows: usize, width: usize) -> Result<Rows, Error> {
        Ok(Rows {
            mapping: Mapping::huge(rows * width * size_of::<f32>()).map_err(Error::no_memory)?,
            rows: 0,
            width,
        })
    }

    fn allocate_page(&self, model: &Architecture, kind: PageKind) -> Result<Mapping, Error> {
        Mapping::populated(page_bytes(model, kind)).map_err(Error::no_memory)
    }

    fn pool(&self) -> Option<&ThreadPool> {
        Some(&self.kernels.pool)
    }

    fn write(&self, numbers: &[f32], width: usize, out: &mut Rows) -> Result<(), Error> {
        out.resize(numbers.len() / width, width).copy_from_slice(numbers);
        Ok(())
    }

    fn read<'a>(&self, x: &'a Rows) -> Result<Cow<'a, [f32]>, Error> {
        Ok(Cow::Borrowed(x.get()))
    }

    fn read_vector(&self, vector: VectorId) -> Result<Cow<'_, [f32]>, Error> {
        Ok(Cow::Borrowed(&self.vectors[vector.0]))
    }

    fn zeros(&self, rows: usize, width: usize, out: &mut Rows) -> Result<(), Error> {
        out.resize(rows, width).fill(0.0);
        Ok(())
    }

    fn columns(&self, x: &Rows, columns: Range<usize>, out: &mut Rows) -> Result<(), Error> {
        for (out, row) in
            out.resize(x.rows, columns.len()).chunks_mut(columns.len()).zip(x.get().chunks(x.width))
        {
            out.copy_from_slice(&row[columns.clone()]);
        }
        Ok(())
    }

    fn select(&self, x: &Rows, rows: &[u32], out: &mut Rows) -> Result<(), Error> {
        for (out, &row) in out.resize(rows.len(), x.width).chunks_mut(x.width).zip(rows) {
            out.copy_from_slice(&x.get()[row as usize * x.width..][..x.width]);
        }
        Ok(())
    }

    fn embed(&self, table: MatrixId, tokens: &[Token], out: &mut Rows) -> Result<(), Error> {
        let packed = &self.matrices[table.0][0];
        self.kernels.embed(self.submatrix(packed), tokens, out.resize(tokens.len(), packed.columns));
        Ok(())
    }

    fn add(&self, x: &Rows, sum: &mut Rows) -> Result<(), Error> {
        self.kernels.add(x.get(), x.width, sum.get_mut());
        Ok(())
    }

    fn scatter_add(&self, x: &Rows, targets: &[(u32, f32)], sum: &mut Rows) -> Result<(), Error> {
        self.kernels.scatter_add(x.get(), targets, sum.get_mut());
        Ok(())
    }

    fn scale(&self, factor: f32, x: &mut Rows) -> Result<(), Error> {
        self.kernels.scale(factor, x.width, x.get_mut());
        Ok(())
    }

    fn gate(
        &self,
        function: Option<Activation>,
        gates: &Rows,
        start: usize,
        x: &mut Rows,
    ) -> Result<(), Error> {
        self.kernels.gate(function, gates.get(), start, x.width, x.get_mut());
        Ok(())
    }

    fn soft_cap(&self, cap: f32, x: &mut Rows) -> Result<(), Error> {
        self.kernels.soft_cap(cap, x.width, x.get_mut());
        Ok(())
    }

    fn add_bias(&self, bias: VectorId, sum: &mut Rows) -> Result<(), Error> {
        self.kernels.add(&self.vectors[bias.0], sum.width, sum.get_mut());
        Ok(())
    }

    fn norm(
        &self,
        normalization: Normalization,
        x: &Rows,
        weight: VectorId,
        out: &mut Rows,
    ) -> Result<(), Error> {
        self.kernels.norm(normalization, x.get(), &self.vectors[weight.0], out.resize(x.rows, x.width));
        Ok(())
    }

    fn norm_heads(
        &self,
        normalization: Normalization,
        heads: HeadColumns,
        weight: VectorId,
        x: &mut Rows,
    ) -> Result<(), Error> {
        self.kernels.norm_heads(normalization, heads, &self.vectors[weight.0], x.width, x.get_mut());
        Ok(())
    }

    fn linear(&self, x: &Rows, matrix: MatrixId, out: &mut Rows) -> Result<(), Error> {
        self.linear_part(x, matrix, 0..usize::MAX, out)
    }

    fn linear_part(
        &self,
        x: &Rows,
        matrix: MatrixId,
        outputs: Range<usize>,
        out: &mut Rows,
    ) -> Result<(), Error> {
        let submatrices = &self.matrices[matrix.0];
        let out = out.resize(x.rows, submatrices.iter().map(|packed| packed.rows.len()).sum());
        for part in submatrices.iter().filter_map(|packed| self.submatrix(packed).covering(outputs.clone())) {
            self.kernels.linear(x.get(), part, self.scratch.lock().get_mut(), out);
        }
        Ok(())
    }

    fn add_linear(&self, x: &Rows, matrix: MatrixId, sum: &mut Rows) -> Result<(), Error> {
        for packed in &self.matrices[matrix.0] {
            self.kernels.add_linear(
                x.get(),
                self.submatrix(packed),
                self.scratch.lock().get_mut(),
                sum.get_mut(),
            );
        }
        Ok(())
    }

    fn add_updates(
        &self,
        x: AdapterInput<'_, Rows>,
        updates: &[RowUpdate<'_, PackedAdapter>],
        sum: &mut Rows,
    ) -> Result<(), Error> {
        let x = match x {
            AdapterInput::Rows(x) => LowRankInput::Rows(x.get()),
            AdapterInput::Tokens(tokens) => LowRankInput::Tokens(tokens),
        };
        let products =
            updates.iter().map(|update| (update.rows.clone(), update.adapter.update(update.index)));
        self.kernels.add_low_rank(x, &Vec::from_iter(products), sum.width, sum.get_mut());
        Ok(())
    }

    fn activate(&self, function: Activation, x: &Rows, width: usize, out: &mut Rows) -> Result<(), Error> {
        self.kernels.activate(function, x.get(), width, out.resize(x.rows, width));
        Ok(())
    }

    fn rope(&self, heads: HeadColumns, rotations: &Rows, x: &mut Rows) -> Result<(), Error> {
        self.kernels.rope(heads, rotations.get(), x.width, x.get_mut());
        Ok(())
    }

    fn store(
        &self,
        heads: Heads,
        x: &Rows,
        layer: KvLayer,
        spans: &[Span],
        pages: &mut [Mapping],
    ) -> Result<(), Error> {
        self.kernels.store(heads, layer, spans, x.get(), pages);
        Ok(())
    }

    fn attend(
        &self,
        heads: Heads,
        params: AttentionParams<'_>,
        x: &Rows,
        spans: &[Span],
        pages: &[Mapping],
        out: &mut Rows,
    ) -> Result<(), Error> {
        let AttentionParams { layer, window, scoring, bias, sinks, .. } = params;
        let bias = bias.map(|bias| Bias { buckets: &bias.buckets, weights: &self.vectors[bias.weights.0] });
        let params =
            Attention { layer, window, scoring, bias, sinks: sinks.map(|sinks| &self.vectors[sinks.0][..]) };
        self.kernels.attend(heads, params, spans, pages, x.get(), out.resize(x.rows, heads.query_width()));
        Ok(())
    }

    fn convolve(
        &self,
        conv: &Conv,
        spans: &[Span],
        pages: &mut [Mapping],
        x: &mut Rows,
    ) -> Result<(), Error> {
        let (weights, bias) =
            (&self.vectors[conv.weights.0], conv.bias.map(|bias| &self.vectors[bias.0][..]));
        self.kernels.convolve(
            conv.shape,
            weights,
            bias,
            States { spans, pages, offset: conv.state_offset },
            x.get_mut(),
        );
        Ok(())
    }

    fn delta_rule(
        &self,
        net: &DeltaNet,
        x: &Rows,
        spans: &[Span],
        pages: &mut [Mapping],
        out: &mut Rows,
    ) -> Result<(), Error> {
        let decay =
            Decay { rates: &self.vectors[net.decay_rates.0], biases: &self.vectors[net.decay_biases.0] };
        let states = States { spans, pages, offset: net.state_offset };
        self.kernels.delta_rule(
            net.heads,
            decay,
            states,
            x.get(),
            out.resize(x.rows, net.heads.value_width()),
        );
        Ok(())
    }

    fn copy_state(&self, from: &Mapping, to: &mut Mapping) -> Result<(), Error> {
        to.get_mut::<u8>().copy_from_slice(from.get());
        Ok(())
    }

    fn save_hidden(&self, hidden: &Rows, span: &Span, pages: &mut [Mapping]) -> Result<(), Error> {
        for (row, (page, numbers)) in
            hidden.get().chunks(self.hidden_width).zip(self.hidden_state_ranges(span))
        {
            pages[page].get_mut()[numbers].copy_from_slice(row);
        }
        Ok(())
    }

    fn restore_hidden(&self, span: &Span, pages: &[Mapping], hidden: &mut Rows) -> Result<(), Error> {
        let rows = hidden.resize(span.rows, self.hidden_width).chunks_mut(self.hidden_width);
        for (row, (page, numbers)) in rows.zip(self.hidden_state_ranges(span)) {
            row.copy_from_slice(&pages[page].get()[numbers]);
        }
        Ok(())
    }
}
