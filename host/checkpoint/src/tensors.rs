//! The tensors that a caller needs, each checked for its presence, type and shape.

use std::collections::HashMap;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Quant};

use crate::catalog::Catalog;
use crate::error::Error;
use crate::files::{CONFIG, FileStamp};
use crate::fused::{FusedTensor, Layout, TensorPart};
use crate::ggml_blocks::BlockType;
use crate::gptq::{GptqMatrix, GptqSettings};
use crate::tensor_info::{Location, TensorType};

/// The tensors that were asked for, and where their weights are.
#[derive(Debug)]
pub struct Tensors {
    /// The weight files, as they were when they were checked.
    pub files: Vec<FileStamp>,
    pub(crate) sources: HashMap<String, TensorSource>,
    /// The type that most of the unquantized weights have.
    pub dtype: DType,
}

/// Where and how a tensor is stored.
#[derive(Debug)]
pub(super) enum TensorSource {
    Floats(Location, DType),
    Blocks(Location, BlockType),
    Gptq(GptqMatrix),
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

impl Tensors {
    /// Checks that the catalog has every part of the matrices and the vectors, in the right shape.
    pub fn find<'a>(
        catalog: Catalog,
        matrices: &'a [FusedTensor],
        vectors: impl Iterator<Item = &'a FusedTensor>,
        gptq: Option<GptqSettings>,
    ) -> Result<Self, Error> {
        let matrices = matrices.iter().map(|fused| (fused, true));
        let mut sources = HashMap::new();
        let mut counts = [DType::F32, DType::F16, DType::Bf16].map(|dtype| (dtype, 0));
        for (fused, is_matrix) in matrices.chain(vectors.map(|fused| (fused, false))) {
            for part in &fused.parts {
                let source = TensorSource::find(&catalog, part, fused.columns, is_matrix, gptq)?;
                for (dtype, count) in &mut counts {
                    if matches!(source, TensorSource::Floats(_, stored) if stored == *dtype) {
                        *count += part.rows * fused.columns;
                    }
                }
                sources.insert(part.name.clone(), source);
            }
        }
        let dtype = counts.into_iter().max_by_key(|&(_, count)| count).map_or(DType::Bf16, |most| most.0);
        Ok(Self { files: catalog.files, sources, dtype })
    }

    /// Chooses an encoding for each part, and joins adjacent parts that have the same encoding.
    ///
    /// A part that is quantized in the file keeps its quantization. Any other part is held in 8 bits if `q8` is
    /// set and its width is a multiple of the group size, and otherwise in `dtype`.
    pub fn submatrices(&self, fused: &FusedTensor, dtype: DType, q8: bool) -> Vec<Submatrix> {
        let q8 = q8 && !fused.stays_float && fused.columns.is_multiple_of(GROUP_COLUMNS);
        let mut submatrices: Vec<Submatrix> = Vec::new();
        for fused in fused.split() {
            let source = &self.sources[&fused.parts[0].name];
            let encoding = match source {
                TensorSource::Floats(..) if q8 => Encoding::Quantized(Quant::Q8),
                TensorSource::Floats(..) => Encoding::Float(dtype),
                TensorSource::Blocks(_, blocks) => Encoding::Quantized(blocks.quant),
                TensorSource::Gptq(_) => Encoding::Quantized(Quant::Q4Offset),
            };
            let is_act_order = matches!(source, TensorSource::Gptq(gptq) if gptq.is_act_order());
            let is_column_major =
                matches!(source, TensorSource::Gptq(_)) || fused.parts[0].layout == Layout::Transposed;
            match submatrices.last_mut() {
                Some(last) if last.encoding == encoding && !is_act_order => {
                    last.fused.parts.extend(fused.parts)
                }
                _ => submatrices.push(Submatrix { fused, encoding, is_act_order, is_column_major }),
            }
        }
        submatrices
    }
}

impl TensorSource {
    fn find(
        catalog: &Catalog,
        part: &TensorPart,
        columns: usize,
        is_matrix: bool,
        gptq: Option<GptqSettings>,
    ) -> Result<Self, Error> {
        let module = part
            .name
            .strip_suffix(".weight")
            .filter(|module| is_matrix && catalog.has(&format!("{module}.qweight")));
        if let Some((settings, module)) = gptq.zip(module) {
            return settings.find(catalog, module, part.rows, columns).map(Self::Gptq);
        }
        if module.is_some() {
            let remedy = "copy quantize_config.json into config.json as quantization_config, with quant_method \"gptq\"";
            return Err(Error::in_file(
                &catalog.index_path.with_file_name(CONFIG),
                format!("{} is quantized, but this file does not say how; {remedy}", part.name),
            ));
        }
        let shape =
            if part.layout == Layout::Transposed { [columns, part.rows] } else { [part.rows, columns] };
        match catalog.find(&part.name, shape)? {
            (location, &TensorType::Float(dtype)) => Ok(Self::Floats(location, dtype)),
            (location, &TensorType::Blocks(blocks)) if is_matrix => Ok(Self::Blocks(location, blocks)),
            (location, other) => Err(catalog.tensor_error(
                location,
                &part.name,
                format!("is {other}; the supported types are BF16, F16 and F32"),
            )),
        }
    }
}
