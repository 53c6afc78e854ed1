//! The tensors that a caller needs, each checked for its presence, type and shape.

use std::collections::HashMap;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Quant};

use crate::catalog::Catalog;
use crate::error::Error;
use crate::files::FileStamp;
use crate::fused::{FusedTensor, TensorPart};
use crate::scaled::Quantization;
use crate::source::TensorSource;

/// The tensors that were asked for, and where their weights are.
#[derive(Debug)]
pub struct Tensors {
    /// The weight files, as they were when they were checked.
    pub files: Vec<FileStamp>,
    pub(crate) sources: HashMap<TensorPart, TensorSource>,
    /// The type that most of the unquantized weights have.
    pub dtype: DType,
}

/// Adjacent parts of a fused matrix that have the same encoding. Most matrices are a single submatrix, but a
/// GGUF file may quantize `attn_v` differently from `attn_q`, for example.
#[derive(Clone, Debug)]
pub struct Submatrix {
    /// The parts.
    pub fused: FusedTensor,
    /// How the weights are held in memory.
    pub encoding: Encoding,
    /// Whether the columns are [permuted](crate::Reader::column_order), as GPTQ's `desc_act` does.
    pub is_act_order: bool,
    /// Whether the file stores the weights column by column.
    pub is_column_major: bool,
}

/// How weights are to be held in memory.
#[derive(Clone, Copy, Debug)]
pub struct Precision {
    /// The type of weights that stay floats.
    pub dtype: DType,
    /// Whether floats are held in 8 bits instead, where a row is a whole number of groups.
    pub q8: bool,
    /// Whether GGML's K types keep their two levels of scales, and are not [flattened](Quant::flat).
    pub keeps_super_blocks: bool,
}

impl Tensors {
    /// Checks that the catalog has every part of the matrices and the vectors, in the right shape.
    pub fn find<'a>(
        catalog: Catalog,
        matrices: &'a [FusedTensor],
        vectors: impl Iterator<Item = &'a FusedTensor>,
        quantization: Option<&Quantization>,
    ) -> Result<Self, Error> {
        let matrices = matrices.iter().map(|fused| (fused, true));
        let mut sources = HashMap::new();
        let mut counts = [DType::F32, DType::F16, DType::Bf16].map(|dtype| (dtype, 0));
        for (fused, is_matrix) in matrices.chain(vectors.map(|fused| (fused, false))) {
            for part in &fused.parts {
                let source = TensorSource::find(&catalog, part, fused.columns, quantization)?;
                let refusal = |cause| Err(catalog.tensor_error(source.array().location, &part.name, cause));
                if !part.is_consistent() {
                    return refusal(format!("cannot be read as the settings ask, which is as {part:?}"));
                }
                if is_matrix && fused.columns == 1 && source.quant().is_some() {
                    return refusal("is quantized, but the model needs it as a single column".to_owned());
                }
                for (dtype, count) in &mut counts {
                    if matches!(source, TensorSource::Floats(_, stored) if stored == *dtype) {
                        *count += part.rows * fused.columns;
                    }
                }
                sources.insert(part.clone(), source);
            }
        }
        let dtype = counts.into_iter().max_by_key(|&(_, count)| count).map_or(DType::Bf16, |most| most.0);
        Ok(Self { files: catalog.files, sources, dtype })
    }

    /// Chooses an encoding for each part, and joins adjacent parts that have the same encoding.
    /// A part that is quantized in the file keeps its quantization.
    pub fn submatrices(&self, fused: &FusedTensor, precision: Precision) -> Vec<Submatrix> {
        let Precision { dtype, q8, keeps_super_blocks } = precision;
        let q8 = q8 && !fused.stays_float && fused.columns.is_multiple_of(GROUP_COLUMNS);
        let mut submatrices: Vec<Submatrix> = Vec::new();
        for fused in fused.split() {
            let source = &self.sources[&fused.parts[0]];
            let quant = source.quant().or(q8.then_some(Quant::Q8));
            let quant = if keeps_super_blocks { quant } else { quant.map(Quant::flat) };
            let encoding = quant.map_or(Encoding::Float(dtype), Encoding::Quantized);
            let (is_act_order, is_column_major) = (source.is_act_order(), source.array().is_column_major);
            match submatrices.last_mut() {
                Some(last) if last.encoding == encoding && !last.is_act_order && !is_act_order => {
                    last.fused.parts.extend(fused.parts);
                    last.is_column_major |= is_column_major;
                }
                _ => submatrices.push(Submatrix { fused, encoding, is_act_order, is_column_major }),
            }
        }
        submatrices
    }
}
