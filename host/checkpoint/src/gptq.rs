//! 4-bit GPTQ tensors, as AutoGPTQ and GPTQModel write them.
//!
//! `qweight` packs eight columns of a row into a 32-bit word, and is stored column-major. `scales` and
//! `qzeros` have an entry for each group of each row, and `g_idx` gives each column's group.

use std::array::from_fn;
use std::fs::File;

use bulkhead_kernels::{DType, GROUP_COLUMNS, Group};
use bytemuck::cast_slice_mut;

use crate::catalog::Catalog;
use crate::error::{Error, unsupported};
use crate::foreign::EXL2_REMEDY;
use crate::settings::Settings;
use crate::stored::StoredArray;
use crate::tensor_info::TensorType;

const CODES_PER_WORD: usize = 8;

/// The `quantization_config` of a GPTQ checkpoint.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// `group_size`, or `None` if each row is one group.
    group_columns: Option<usize>,
    /// `desc_act`: the columns were grouped by importance, so a group's columns are not adjacent.
    is_act_order: bool,
    /// Added to each zero point. The `gptq` format stores zero points minus one, and `gptq_v2` does not.
    zero_offset: u32,
}

/// Where the tensors of one quantized matrix are.
#[derive(Debug)]
pub(super) struct GptqMatrix {
    settings: Quantization,
    columns: usize,
    pub qweight: StoredArray,
    qzeros: StoredArray,
    scales: (StoredArray, DType),
    g_idx: Option<StoredArray>,
}

impl Quantization {
    /// Reads the settings from `config.json`. Returns `None` for a checkpoint that is not quantized.
    pub fn read(config: Settings<'_>) -> Result<Option<Self>, String> {
        let places =
            [&config.json["quantization_config"], &config.json["text_config"]["quantization_config"]];
        let Some(json) = places.into_iter().find(|json| !json.is_null()) else { return Ok(None) };
        let config = Settings { json };
        let method = config.get("quant_method")?.unwrap_or_else(|| "(unnamed)".to_owned());
        if method != "gptq" {
            let remedy = if method == "exl2" {
                EXL2_REMEDY
            } else {
                "GGUF files and `quantize` are other ways to save memory"
            };
            return Err(format!("{}; {remedy}", unsupported("the quantization", &method, ["gptq"])));
        }
        let bits: u32 = config.require("bits")?;
        if bits != 4 {
            return Err(format!("GPTQ in {bits} bits is not supported; the supported size is 4 bits"));
        }
        let format: Option<String> = config.get("checkpoint_format")?.or(config.get("format")?);
        let zero_offset = match format.as_deref() {
            None | Some("gptq") => 1,
            Some("gptq_v2") => 0,
            Some(other) => return Err(unsupported("checkpoint_format", other, ["gptq", "gptq_v2"])),
        };
        let group_columns = match config.get::<i32>("group_size")?.unwrap_or(128) {
            -1 => None,
            size @ 1.. if (size as usize).is_multiple_of(GROUP_COLUMNS) => Some(size as usize),
            size => {
                return Err(format!("group_size must be -1 or a multiple of {GROUP_COLUMNS}, and is {size}"));
            }
        };
        Ok(Some(Self { group_columns, is_act_order: config.flag("desc_act", false)?, zero_offset }))
    }

    pub(super) fn find(
        &self,
        catalog: &Catalog,
        module: &str,
        rows: usize,
        columns: usize,
    ) -> Result<GptqMatrix, Error> {
        let find = |tensor: &str, shape: [usize; 2], kinds: &[TensorType]| {
            let name = format!("{module}.{tensor}");
            match catalog.find(&name, &shape)? {
                (location, _)
                    if !columns.is_multiple_of(GROUP_COLUMNS) || !rows.is_multiple_of(CODES_PER_WORD) =>
                {
                    Err(catalog.tensor_error(
                        location,
                        &name,
                        format!("is for {rows} by {columns} weights, which are not whole groups"),
                    ))
                }
                (location, kind) if kinds.contains(kind) => Ok((location, kind)),
                (location, kind) => Err(catalog.tensor_error(
                    location,
                    &name,
                    format!("is {kind}, and should be {}", kinds[0]),
                )),
            }
        };
        let array = |location, [columns, rows]: [usize; 2], element_bytes| StoredArray {
            location,
            rows,
            columns,
            element_bytes,
            is_column_major: true,
        };
        let words = |tensor, shape| {
            find(tensor, shape, &[TensorType::I32]).map(|(location, _)| array(location, shape, 4))
        };
        let groups = columns.div_ceil(self.group_columns.unwrap_or(columns));
        let (scales, kind) =
            find("scales", [groups, rows], &[DType::F16, DType::Bf16].map(TensorType::Float))?;
        let has_g_idx = self.is_act_order || catalog.has(&format!("{module}.g_idx"));
        Ok(GptqMatrix {
            settings: self.clone(),
            columns,
            qweight: words("qweight", [columns / CODES_PER_WORD, rows])?,
            qzeros: words("qzeros", [groups, rows / CODES_PER_WORD])?,
            scales: (
                array(scales, [groups, rows], 2),
                if *kind == TensorType::Float(DType::F16) { DType::F16 } else { DType::Bf16 },
            ),
            g_idx: has_g_idx.then(|| words("g_idx", [columns, 1])).transpose()?,
        })
    }
}

impl GptqMatrix {
    pub(super) fn is_act_order(&self) -> bool {
        self.settings.is_act_order
    }

    /// The columns, sorted by group.
    pub(super) fn column_order(&self, files: &[File]) -> Result<Vec<u32>, String> {
        let mut order = Vec::from_iter(0..self.columns as u32);
        let Some(g_idx) = self.g_idx else { return Ok(order) };
        let mut groups = vec![0u32; self.columns];
        g_idx.read(files, &[0], cast_slice_mut(&mut groups))?;
        if self.is_act_order() {
            order.sort_by_key(|&column| groups[column as usize]);
        }
        let matches_settings =
            order.iter().enumerate().all(|(i, &column)| groups[column as usize] as usize == self.group_of(i));
        if matches_settings {
            Ok(order)
        } else {
            Err("g_idx does not agree with group_size and desc_act".to_owned())
        }
    }

    /// Reads rows as [`Quant::Q4Offset`](bulkhead_kernels::Quant) groups, with the columns in
    /// [`GptqMatrix::column_order`].
    pub(super) fn read(
        &self,
        files: &[File],
        rows: &[usize],
        scratch: &mut [u8],
        out: &mut [Group],
    ) -> Result<(), String> {
        let (order, (scales, dtype)) = (self.column_order(files)?, self.scales);
        let (codes, scratch) = scratch.split_at_mut(rows.len() * self.qweight.row_bytes());
        let (zeros, scratch) = scratch.split_at_mut(rows.len() * self.qzeros.row_bytes());
        self.qweight.read(files, rows, codes)?;
        self.qzeros.read(files, &Vec::from_iter(rows.iter().map(|row| row / CODES_PER_WORD)), zeros)?;
        let stored_scales = scales.read(files, rows, scratch)?;
        let nibble = |bytes: &[u8], index: usize| bytes[index / 2] >> (index % 2 * 4) & 0xf;
        for (i, out) in out.chunks_mut(self.columns / GROUP_COLUMNS).enumerate() {
            for (run, (out, columns)) in out.iter_mut().zip(order.chunks(GROUP_COLUMNS)).enumerate() {
                let (group, mut scale) = (i * scales.columns + self.group_of(run * GROUP_COLUMNS), [0.0f32]);
                dtype.convert(&stored_scales[2 * group..][..2], DType::F32, cast_slice_mut(&mut scale));
                let zero = nibble(zeros, group * CODES_PER_WORD + rows[i] % CODES_PER_WORD);
                let zero = ((u32::from(zero) + self.settings.zero_offset) & 0xf) as f32;
                let codes = from_fn(|at| nibble(codes, i * self.columns + columns[at] as usize));
                *out = Group::new(codes, [scale[0], -scale[0] * zero]);
            }
        }
        Ok(())
    }

    /// The group of the column at this index in [`GptqMatrix::column_order`].
    fn group_of(&self, index: usize) -> usize {
        index / self.settings.group_columns.unwrap_or(self.columns)
    }
}
