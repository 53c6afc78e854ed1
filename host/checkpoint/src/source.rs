//! Where and how the weights of one [`TensorPart`] are stored, and how they are converted as they are read.

use std::fs::File;

use bulkhead_kernels::{DType, Encoding, GROUP_COLUMNS, Group, Quant};
use bytemuck::cast_slice_mut;

use crate::catalog::Catalog;
use crate::error::Error;
use crate::files::CONFIG;
use crate::fused::TensorPart;
use crate::ggml_blocks::BlockType;
use crate::scaled::{Quantization, ScaledMatrix};
use crate::stored::StoredArray;
use crate::tensor_info::TensorType;

#[derive(Debug)]
pub(crate) enum TensorSource {
    Floats(StoredArray, DType),
    Blocks(StoredArray, BlockType),
    Scaled(Box<ScaledMatrix>),
}

impl TensorSource {
    pub(crate) fn find(
        catalog: &Catalog,
        part: &TensorPart,
        columns: usize,
        quantization: Option<&Quantization>,
    ) -> Result<Self, Error> {
        if let Some(matrix) =
            quantization.map_or(Ok(None), |settings| settings.find(catalog, part, columns))?
        {
            return Ok(Self::Scaled(matrix.into()));
        }
        if !catalog.has(&part.name) && catalog.has_weights(&part.name) {
            let remedy = "if there is a quantize_config.json or a quant_config.json, copy it into config.json as \
                 quantization_config, with quant_method \"gptq\" or \"awq\"";
            return Err(Error::in_file(
                &catalog.index_path.with_file_name(CONFIG),
                format!("{} is quantized, but this file does not say how; {remedy}", part.name),
            ));
        }

        let [quantized_rows, quantized_columns] = part.quantized_shape(columns);
        let shape = if part.is_transposed { [columns, part.rows] } else { [part.rows, columns] };
        let (location, &kind) = catalog.find(&part.name, &part.stacked_shape(&shape))?;
        let array = |rows, columns, element_bytes, is_column_major| {
            StoredArray { location, rows, columns, element_bytes, is_column_major }.nth(part.stack_index())
        };
        let refusal = |cause| Err(catalog.tensor_error(location, &part.name, cause));
        let is_transposed = part.is_transposed && !shape.contains(&1);
        match kind {
            TensorType::Float(dtype) => Ok(Self::Floats(
                array(part.rows, columns, dtype.size_bytes(), is_transposed).untransposed(),
                dtype,
            )),
            TensorType::Blocks(blocks)
                if is_transposed || !quantized_columns.is_multiple_of(blocks.columns) =>
            {
                refusal(format!("is {kind}, and its blocks do not lie along the rows that the model needs"))
            }
            TensorType::Blocks(blocks) => {
                let count = quantized_columns / blocks.columns;
                Ok(Self::Blocks(array(quantized_rows, count, blocks.size_bytes, false), blocks))
            }
            _ => refusal(format!(
                "is {kind}; the supported types are BF16, F16 and F32, and those that a quantization_config explains"
            )),
        }
    }

    /// The array that holds the weights or their codes.
    pub(crate) fn array(&self) -> &StoredArray {
        match self {
            Self::Floats(array, _) | Self::Blocks(array, _) => array,
            Self::Scaled(matrix) => matrix.array(),
        }
    }

    /// What the weights become, if the file has them quantized.
    pub(crate) fn quant(&self) -> Option<Quant> {
        match self {
            Self::Floats(..) => None,
            Self::Blocks(_, blocks) => Some(blocks.quant),
            Self::Scaled(matrix) => Some(matrix.quant()),
        }
    }

    pub(crate) fn is_act_order(&self) -> bool {
        matches!(self, Self::Scaled(matrix) if matrix.is_act_order)
    }

    /// For an act-order matrix, the index of the input that each column multiplies.
    pub(crate) fn column_order(&self, files: &[File]) -> Result<Option<Vec<u32>>, String> {
        match self {
            Self::Scaled(matrix) if matrix.is_act_order => matrix.column_order(files),
            _ => Ok(None),
        }
    }

    /// Fills `out` with these rows of the file. Rows that need converting pass through `scratch`, which has room
    /// for them in `f32`.
    pub(crate) fn read(
        &self,
        files: &[File],
        rows: &[usize],
        encoding: Encoding,
        scratch: &mut [u8],
        out: &mut [u8],
    ) -> Result<(), String> {
        match *self {
            Self::Floats(array, dtype) if encoding == Encoding::Float(dtype) => {
                return check_finite(dtype.are_finite(array.read(files, rows, out)?));
            }
            Self::Floats(array, dtype) => {
                let stored = array.read(files, rows, scratch)?;
                check_finite(dtype.are_finite(stored))?;
                if let Encoding::Float(to) = encoding {
                    dtype.convert(stored, to, out);
                    let too_large =
                        || format!("it has a number that is too large for {to}; choose another `dtype`");
                    return to.are_finite(out).then_some(()).ok_or_else(too_large);
                }
                let groups = stored.chunks(GROUP_COLUMNS * dtype.size_bytes()).zip(cast_slice_mut(out));
                groups.for_each(|(numbers, group)| *group = Group::q8(dtype, numbers));
            }
            Self::Blocks(array, blocks) => blocks.decode(array.read(files, rows, scratch)?, encoding, out),
            Self::Scaled(ref matrix) => matrix.read(files, rows, scratch, cast_slice_mut(out))?,
        }
        check_finite(encoding.are_finite(out))
            .map_err(|cause| format!("{cause}, or it has a scale that is too large for f16"))
    }
}

fn check_finite(is_finite: bool) -> Result<(), String> {
    if is_finite { Ok(()) } else { Err("it holds NaN or infinity, so the checkpoint is damaged".to_owned()) }
}
