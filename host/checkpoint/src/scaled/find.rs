//! The names, types and shapes of the tensors that make up a quantized matrix in each format.

use bulkhead_kernels::{DType, GROUP_COLUMNS};
use safetensors::Dtype;

use crate::catalog::Catalog;
use crate::error::Error;
use crate::fused::TensorPart;
use crate::scaled::matrix::{Codes, Packing, ScaledMatrix, Scales};
use crate::scaled::settings::{Code, Format, Quantization, Scheme};
use crate::stored::StoredArray;
use crate::tensor_info::TensorType;

const I32: TensorType = TensorType::I32;
const I8: TensorType = TensorType::Other(Dtype::I8);
const U8: TensorType = TensorType::Other(Dtype::U8);
const FP8: TensorType = TensorType::Other(Dtype::F8_E4M3);
const F32: TensorType = TensorType::Float(DType::F32);
const SCALE_TYPES: [TensorType; 6] = [
    TensorType::Float(DType::F16),
    TensorType::Float(DType::Bf16),
    F32,
    FP8,
    TensorType::Other(Dtype::F8_E8M0),
    U8,
];

/// Looks for one part's tensors, as one scheme would have them.
struct Finder<'a> {
    catalog: &'a Catalog,
    part: &'a TensorPart,
    scheme: Scheme,
    shape: [usize; 2],
}

impl Quantization {
    /// Finds a part as the first scheme that fits its tensors. Returns `None` if it is in no scheme's format.
    pub(crate) fn find(
        &self,
        catalog: &Catalog,
        part: &TensorPart,
        columns: usize,
    ) -> Result<Option<ScaledMatrix>, Error> {
        let mut first_error = None;
        for &scheme in &self.schemes {
            let name = codes_name(scheme.format, &part.name);
            if catalog.entries.get(&name).is_none_or(|info| matches!(info.kind, TensorType::Float(_))) {
                continue;
            }
            match (Finder { catalog, part, scheme, shape: part.quantized_shape(columns) }).matrix(&name) {
                Ok(matrix) => return Ok(Some(matrix)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(None), Err)
    }
}

impl Catalog {
    /// Whether there is a tensor of this name, or there are packed codes in its place, such as `qweight` for `weight`.
    pub fn has_weights(&self, name: &str) -> bool {
        let formats = [Format::Bytes, Format::Awq, Format::Packed, Format::Blocks];
        formats.iter().any(|&format| self.has(&codes_name(format, name)))
    }
}

fn codes_name(format: Format, name: &str) -> String {
    match format {
        Format::Gptq { .. } | Format::Awq => sibling(name, "qweight"),
        Format::Packed => format!("{name}_packed"),
        Format::Bytes => name.to_owned(),
        Format::Blocks => format!("{name}_blocks"),
    }
}

/// The name of another tensor of the module that `name` is the weight of.
fn sibling(name: &str, tensor: &str) -> String {
    match name.strip_suffix(".weight") {
        Some(module) => format!("{module}.{tensor}"),
        None => format!("{name}_{tensor}"),
    }
}

impl Finder<'_> {
    fn matrix(&self, codes_name: &str) -> Result<ScaledMatrix, Error> {
        let (Scheme { format, code, block, .. }, [rows, columns]) = (self.scheme, self.shape);
        let name = &self.part.name;
        let codes = self.codes(codes_name)?;
        let refusal = |cause| Err(self.catalog.tensor_error(codes.array.location, codes_name, cause));
        if !columns.is_multiple_of(GROUP_COLUMNS) {
            return refusal(format!(
                "has rows of {columns} weights, which is not a multiple of {GROUP_COLUMNS}"
            ));
        }
        if format == Format::Packed && self.part.is_transposed && rows > 1 {
            return refusal("is packed, which is not supported for a transposed matrix".to_owned());
        }

        let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let (scales_name, is_column_major) = match format {
            Format::Gptq { .. } | Format::Awq => (sibling(name, "scales"), true),
            Format::Blocks => (format!("{name}_scales"), false),
            Format::Packed | Format::Bytes => {
                // Despite its name, `weight_scale_inv` multiplies the codes just as `weight_scale` does.
                let other = self.optional(format!("{name}_scale_inv"), false);
                (other.unwrap_or_else(|| format!("{name}_scale")), codes.array.is_column_major)
            }
        };
        let (array, kind) = self.array(&scales_name, &grid, is_column_major, &SCALE_TYPES)?;

        let g_idx = match format {
            Format::Gptq { .. } => self.optional(sibling(name, "g_idx"), self.scheme.is_act_order),
            _ => self.optional(format!("{name}_g_idx"), false),
        };
        let row = |name: String, len, kind| Ok::<_, Error>(self.array(&name, &[1, len], false, &[kind])?.0);
        let global_scale = self.optional(format!("{name}_global_scale"), self.scheme.has_global_scale);
        Ok(ScaledMatrix {
            code,
            columns,
            block: [block[0], block[1].min(columns)],
            codes,
            scales: Scales { array, kind, divisor: global_scale.map(|name| row(name, 1, F32)).transpose()? },
            zeros: self.zeros(grid, is_column_major)?,
            // GPTQ saves `g_idx` in any case, and compressed-tensors only for an activation order.
            is_act_order: self.scheme.is_act_order
                || g_idx.is_some() && !matches!(format, Format::Gptq { .. }),
            g_idx: g_idx.map(|name| row(name, columns, I32)).transpose()?,
        })
    }

    fn codes(&self, name: &str) -> Result<Codes, Error> {
        let (Scheme { format, code, .. }, [rows, columns]) = (self.scheme, self.shape);
        let (words, is_transposed) = (self.words(columns), self.part.is_transposed);
        let (shape, is_column_major, kind, packing) = match (format, code) {
            (Format::Gptq { .. }, _) => (vec![rows, words], true, I32, Packing::Columns),
            (Format::Awq, _) => (vec![self.words(rows), columns], true, I32, Packing::AwqRows),
            (Format::Packed, Code::Fp4) => (vec![rows, columns / 2], false, U8, Packing::Columns),
            (Format::Packed, _) => (vec![rows, words], false, I32, Packing::Columns),
            (Format::Bytes, Code::Fp8) => (vec![rows, columns], is_transposed, FP8, Packing::Columns),
            (Format::Bytes, _) => (vec![rows, columns], is_transposed, I8, Packing::SignedBytes),
            (Format::Blocks, _) => (vec![rows, columns / 32, 16], false, U8, Packing::Columns),
        };
        Ok(Codes { array: self.array(name, &shape, is_column_major, &[kind])?.0, packing, offset: 0 })
    }

    fn zeros(&self, grid: [usize; 2], is_column_major: bool) -> Result<Option<Codes>, Error> {
        let (name, packing, offset) = match (self.scheme.format, self.scheme.code) {
            (_, Code::Fp4 | Code::Fp8) => return Ok(None),
            (Format::Gptq { zero_offset }, _) => {
                (sibling(&self.part.name, "qzeros"), Packing::Rows, zero_offset)
            }
            (Format::Awq, _) => (sibling(&self.part.name, "qzeros"), Packing::AwqRows, 0),
            _ => (format!("{}_zero_point", self.part.name), Packing::Rows, 0),
        };
        let Some(name) = self.optional(name, self.scheme.needs_zeros) else { return Ok(None) };
        // compressed-tensors packs zero points only beside packed weights, and its early versions never did.
        let (shape, kind, packing) = match self.catalog.entries.get(&name) {
            Some(info) if info.kind == I8 => (grid, I8, Packing::SignedBytes),
            _ => ([self.words(grid[0]), grid[1]], I32, packing),
        };
        Ok(Some(Codes { array: self.array(&name, &shape, is_column_major, &[kind])?.0, packing, offset }))
    }

    /// How many 32-bit words this many codes take.
    fn words(&self, codes: usize) -> usize {
        codes.div_ceil(32 / self.scheme.code.bits())
    }

    fn optional(&self, name: String, is_needed: bool) -> Option<String> {
        (is_needed || self.catalog.has(&name)).then_some(name)
    }

    /// Finds this part's share of a tensor. `shape` has the rows first, even if the file has them last.
    fn array(
        &self,
        name: &str,
        shape: &[usize],
        is_column_major: bool,
        kinds: &[TensorType],
    ) -> Result<(StoredArray, TensorType), Error> {
        let (rows, columns) = (shape[0], shape[1..].iter().product());
        let transposed = [columns, rows];
        let stored_shape = self.part.stacked_shape(if is_column_major { &transposed } else { shape });
        let (location, &kind) = self.catalog.find(name, &stored_shape)?;
        if !kinds.contains(&kind) {
            return Err(self.catalog.tensor_error(
                location,
                name,
                format!("is {kind}, and should be {}", kinds[0]),
            ));
        }
        let element_bytes = match kind {
            TensorType::Float(dtype) => dtype.size_bytes(),
            TensorType::I32 => 4,
            _ => 1,
        };
        let is_column_major = is_column_major && !shape.contains(&1);
        let array = StoredArray { location, rows, columns, element_bytes, is_column_major };
        Ok((array.nth(self.part.stack_index()), kind))
    }
}
