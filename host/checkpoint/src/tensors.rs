//! The tensors that a caller needs, each known to be there, whole and of the right shape.

use std::collections::HashMap;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Quant};

use crate::catalog::Catalog;
use crate::entry::{Kind, Location};
use crate::error::Error;
use crate::files::FileStamp;
use crate::fused::{FusedTensor, Layout, TensorPart};
use crate::gguf::blocks::Blocks;
use crate::gptq::{Gptq, GptqSettings};

/// The tensors that were asked for, and where their numbers are.
#[derive(Debug)]
pub struct Tensors {
    /// The files of weights, as they were when they were checked.
    pub files: Vec<FileStamp>,
    pub(crate) sources: HashMap<String, Source>,
    /// The type of most of the numbers that are not quantized.
    pub dtype: DType,
}

/// Where a part's numbers come from.
#[derive(Debug)]
pub(super) enum Source {
    Floats(Location, DType),
    Blocks(Location, Blocks),
    Gptq(Gptq),
}

/// Neighbouring parts of a matrix that are held alike. Most matrices are a single submatrix.
#[derive(Clone, Debug)]
pub struct Submatrix {
    /// Its parts.
    pub fused: FusedTensor,
    /// How its weights are held in memory.
    pub encoding: Encoding,
    /// Whether its columns are held in [another order](crate::Reader::column_order).
    pub is_act_order: bool,
    /// Whether the file has each column's numbers together.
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
                let source = Source::find(&catalog, part, fused.columns, is_matrix, gptq)?;
                for (dtype, count) in &mut counts {
                    if matches!(source, Source::Floats(_, stored) if stored == *dtype) {
                        *count += part.rows * fused.columns;
                    }
                }
                sources.insert(part.name.clone(), source);
            }
        }
        let dtype = counts.into_iter().max_by_key(|&(_, count)| count).map_or(DType::Bf16, |most| most.0);
        Ok(Self { files: catalog.files, sources, dtype })
    }

    /// What is quantized in the file stays as it is. The rest is in 8 bits if that is asked for and
    /// its rows are whole groups, and otherwise in `dtype`.
    pub fn submatrices(&self, fused: &FusedTensor, dtype: DType, q8: bool) -> Vec<Submatrix> {
        let q8 = q8 && !fused.stays_float && fused.columns.is_multiple_of(GROUP_COLUMNS);
        let mut submatrices: Vec<Submatrix> = Vec::new();
        for fused in fused.split() {
            let source = &self.sources[&fused.parts[0].name];
            let encoding = match source {
                Source::Floats(..) if q8 => Encoding::Quantized(Quant::Q8),
                Source::Floats(..) => Encoding::Float(dtype),
                Source::Blocks(_, blocks) => Encoding::Quantized(blocks.quant),
                Source::Gptq(_) => Encoding::Quantized(Quant::Q4Offset),
            };
            let is_act_order = matches!(source, Source::Gptq(gptq) if gptq.is_act_order());
            let is_column_major =
                matches!(source, Source::Gptq(_)) || fused.parts[0].layout == Layout::Transposed;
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

impl Source {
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
            return Err(Error::Input(format!(
                "{} is quantized, but config.json does not say how; {remedy}",
                part.name
            )));
        }
        let shape =
            if part.layout == Layout::Transposed { [columns, part.rows] } else { [part.rows, columns] };
        match catalog.find(&part.name, shape)? {
            (location, &Kind::Float(dtype)) => Ok(Self::Floats(location, dtype)),
            (location, &Kind::Blocks(blocks)) if is_matrix => Ok(Self::Blocks(location, blocks)),
            (location, other) => Err(catalog.fault(
                location,
                &part.name,
                format!("is {other}; the supported types are BF16, F16 and F32"),
            )),
        }
    }
}
