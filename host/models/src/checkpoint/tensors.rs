//! The tensors that an architecture needs, each known to be there, whole and of the right shape.

use std::collections::HashMap;

use bulkhead_kernels::{Encoding, GROUP_COLUMNS, Quant};

use super::catalog::{Catalog, Kind, Place};
use super::gptq::{Gptq, GptqSettings};
use crate::decoder::{Layout, Part, Stack, Weights};
use crate::files::Stamp;
use crate::gguf::Blocks;
use crate::{DType, Error};

#[derive(Debug)]
pub(super) struct Tensors {
    pub files: Vec<Stamp>,
    pub sources: HashMap<String, Source>,
    /// The type of most of the numbers that are not quantized.
    pub dtype: DType,
}

/// Where a part's numbers come from.
#[derive(Debug)]
pub(super) enum Source {
    Floats(Place, DType),
    Blocks(Place, Blocks),
    Gptq(Gptq),
}

/// Neighbouring parts of a matrix that are held alike. Most matrices are a single band.
#[derive(Clone, Debug)]
pub(crate) struct Band {
    pub stack: Stack,
    pub encoding: Encoding,
    /// Whether its columns are held in [another order](super::Reader::column_order).
    pub is_shuffled: bool,
    /// Whether the file has each column's numbers together.
    pub is_by_column: bool,
}

impl Tensors {
    pub(super) fn find(
        catalog: Catalog,
        weights: &Weights,
        gptq: Option<GptqSettings>,
    ) -> Result<Self, Error> {
        let matrices = weights.matrices.iter().map(|stack| (stack, true));
        let mut sources = HashMap::new();
        let mut counts = [DType::F32, DType::F16, DType::Bf16].map(|dtype| (dtype, 0));
        for (stack, is_matrix) in matrices.chain(weights.vectors.iter().map(|vector| (&vector.stack, false)))
        {
            for part in &stack.parts {
                let source = Source::find(&catalog, part, stack.columns, is_matrix, gptq)?;
                for (dtype, count) in &mut counts {
                    if matches!(source, Source::Floats(_, stored) if stored == *dtype) {
                        *count += part.rows * stack.columns;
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
    pub(super) fn bands(&self, stack: &Stack, dtype: DType, q8: bool) -> Vec<Band> {
        let q8 = q8 && !stack.stays_float && stack.columns.is_multiple_of(GROUP_COLUMNS);
        let mut bands: Vec<Band> = Vec::new();
        for stack in stack.apart() {
            let source = &self.sources[&stack.parts[0].name];
            let encoding = match source {
                Source::Floats(..) if q8 => Encoding::Quantized(Quant::Q8),
                Source::Floats(..) => Encoding::Float(dtype),
                Source::Blocks(_, blocks) => Encoding::Quantized(blocks.quant),
                Source::Gptq(_) => Encoding::Quantized(Quant::Q4Offset),
            };
            let is_shuffled = matches!(source, Source::Gptq(gptq) if gptq.is_shuffled());
            let is_by_column =
                matches!(source, Source::Gptq(_)) || stack.parts[0].layout == Layout::Transposed;
            match bands.last_mut() {
                Some(last) if last.encoding == encoding && !is_shuffled => {
                    last.stack.parts.extend(stack.parts)
                }
                _ => bands.push(Band { stack, encoding, is_shuffled, is_by_column }),
            }
        }
        bands
    }
}

impl Source {
    fn find(
        catalog: &Catalog,
        part: &Part,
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
            (place, &Kind::Float(dtype)) => Ok(Self::Floats(place, dtype)),
            (place, &Kind::Blocks(blocks)) if is_matrix => Ok(Self::Blocks(place, blocks)),
            (place, other) => Err(catalog.fault(
                place,
                &part.name,
                format!("is {other}; the supported types are BF16, F16 and F32"),
            )),
        }
    }
}
