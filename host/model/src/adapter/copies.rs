//! The copies of the embedding and of the output layer that PEFT saves with an adapter that targets either.
//!
//! PEFT loads such a copy in place of the base's tensor. It is nearly always the same tensor, since it was frozen. It
//! differs if tokens were added for the fine-tune, and the adapter must then be refused.
//!
//! PEFT also saves both if they were resized. Many training scripts resize them to the tokenizer's length, which only
//! cuts off the padding of a base such as Qwen. So a copy may lack the base's last rows.

use bulkhead_checkpoint::{Catalog, FusedTensor, Precision, Reader, Submatrix, TensorPart, Tensors};
use bulkhead_kernels::{DType, Encoding, Mapping};

use crate::adapter::Target;
use crate::adapter::config::MERGE_REMEDY;
use crate::adapter::modules::Modules;
use crate::architecture::Architecture;
use crate::error::Error;

const WEIGHTS_PER_READ: usize = 64 << 10;

/// How far a row may be from the base's, as a share of its length. The first allows for another type of float, and the
/// second for a base that is quantized to as few as two bits.
const FLOAT_TOLERANCE: f32 = 1.0 / 64.0;
const QUANTIZED_TOLERANCE: f32 = 0.5;

/// Allows for numbers that f16 rounds to zero.
const TINY: f32 = 1e-6;

#[derive(Debug)]
pub(super) struct SavedCopy {
    pub saved: FusedTensor,
    original: FusedTensor,
}

/// Reads a tensor in `f32`, a few rows at a time.
struct RowReader<'a> {
    reader: Reader<'a>,
    column_order: Option<Vec<u32>>,
    scratch: Mapping,
    encoded: Mapping,
}

impl SavedCopy {
    /// `name` is the tensor's name without PEFT's prefix.
    pub(super) fn find(
        catalog: &Catalog,
        tensor: &str,
        name: &str,
        modules: &Modules<'_>,
        model: &Architecture,
    ) -> Option<Self> {
        let (module, parameter) = name.rsplit_once('.')?;
        let target = modules.find(module.trim_end_matches(".base_layer")).first()?.target;
        let output = model.output_layer().filter(|output| target == Target::Linear(output.matrix));
        let original = match parameter {
            "weight" if target == Target::Embedding => &model.weights.matrices[model.embedding.0],
            "weight" => &model.weights.matrices[output?.matrix.0],
            "bias" => &model.weights.vectors[output?.bias?.0].fused,
            _ => return None,
        };
        let parts = vec![TensorPart::new(tensor.to_owned(), catalog.rows(tensor).filter(|&rows| rows > 0)?)];
        Some(Self { saved: FusedTensor { parts, ..*original }, original: original.clone() })
    }

    /// Refuses a copy that has rows for added tokens.
    pub(super) fn check_rows(self) -> Result<Self, String> {
        let (name, rows, base_rows) = (&self.saved.parts[0].name, self.saved.rows(), self.original.rows());
        if rows > base_rows {
            return Err(format!(
                "the tensor {name} has rows for {rows} tokens and the base has {base_rows}, and an adapter cannot add \
                 tokens; check that the adapter was trained on this base, or {MERGE_REMEDY}"
            ));
        }
        Ok(self)
    }

    /// The most memory that [`SavedCopy::check`] takes.
    pub(super) fn scratch_bytes(&self, adapter: &Tensors, base: &Tensors) -> u64 {
        let buffers_bytes = 3 * Mapping::resident_bytes(self.read_len() * size_of::<f32>()) as u64;
        self.submatrices(adapter, base).iter().map(|of| Reader::scratch_bytes(of, 1) + buffers_bytes).sum()
    }

    /// Refuses a copy that is not the base's tensor.
    pub(super) fn check(&self, adapter: &Tensors, base: &Tensors) -> Result<(), Error> {
        let ([of_adapter, of_base], columns) = (self.submatrices(adapter, base), self.saved.columns);
        let is_float = matches!(of_base[0][0].encoding, Encoding::Float(_));
        let tolerance = if is_float { FLOAT_TOLERANCE } else { QUANTIZED_TOLERANCE };
        let mut saved = RowReader::open(adapter, &of_adapter, self.read_len())?;
        let mut original = RowReader::open(base, &of_base, self.read_len())?;
        let (rows, rows_per_read) = (self.saved.rows(), self.read_len() / columns);
        for first in (0..rows).step_by(rows_per_read) {
            let count = rows_per_read.min(rows - first);
            let (saved, original) = (saved.read(first, count)?, original.read(first, count)?);
            let mut pairs = saved.chunks(columns).zip(original.chunks(columns));
            if let Some(row) = pairs.position(|(saved, original)| differs(saved, original, tolerance)) {
                let (name, row) = (&self.saved.parts[0].name, first + row);
                let cause = format!(
                    "the tensor {name} differs from the base's in row {row}, and an adapter cannot replace it; check \
                     that the adapter was trained on this base, or {MERGE_REMEDY}"
                );
                return Err(Error::in_file(&adapter.files[0].path, cause));
            }
        }
        Ok(())
    }

    fn read_len(&self) -> usize {
        WEIGHTS_PER_READ.next_multiple_of(self.saved.columns)
    }

    fn submatrices(&self, adapter: &Tensors, base: &Tensors) -> [[Vec<Submatrix>; 1]; 2] {
        let precision = Precision { dtype: DType::F32, q8: false, keeps_super_blocks: true };
        [[adapter.submatrices(&self.saved, precision)], [base.submatrices(&self.original, precision)]]
    }
}

fn differs(saved: &[f32], original: &[f32], tolerance: f32) -> bool {
    let distance: f32 = saved.iter().zip(original).map(|(a, b)| (a - b).powi(2)).sum();
    distance > original.iter().map(|x| (tolerance * x).powi(2) + TINY.powi(2)).sum()
}

impl<'a> RowReader<'a> {
    fn open(tensors: &'a Tensors, submatrices: &'a [Vec<Submatrix>], read_len: usize) -> Result<Self, Error> {
        let reader = Reader::open(tensors, submatrices, 1)?;
        Ok(Self {
            column_order: reader.column_order(&submatrices[0][0])?,
            scratch: reader.scratch()?,
            encoded: Mapping::new(read_len * size_of::<f32>()).map_err(Error::no_memory)?,
            reader,
        })
    }

    fn read(&mut self, first_row: usize, rows: usize) -> Result<Vec<f32>, Error> {
        let submatrix @ Submatrix { fused, encoding, .. } = &self.reader.submatrices[0][0];
        let encoded = &mut self.encoded.get_mut()[..rows * encoding.row_bytes(fused.columns)];
        self.reader.read_rows(submatrix, first_row, &mut self.scratch, encoded)?;
        let mut numbers = vec![0.0; rows * fused.columns];
        encoding.dequantize(encoded, &mut numbers);
        if let Some(order) = &self.column_order {
            bulkhead_checkpoint::restore_column_order(order, &mut numbers);
        }
        Ok(numbers)
    }
}
