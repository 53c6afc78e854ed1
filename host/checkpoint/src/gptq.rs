//! 4-bit GPTQ tensors, as AutoGPTQ and GPTQModel write them.
//!
//! `qweight` packs eight columns of a row into a 32-bit word, and is stored column-major. `scales` and
//! `qzeros` have an entry for each group of each row, and `g_idx` gives each column's group.

use std::array::from_fn;
use std::ops::Range;

use bulkhead_kernels::{DType, GROUP_COLUMNS, Group};
use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};

use crate::catalog::Catalog;
use crate::error::{Error, unsupported};
use crate::foreign::EXL2_REMEDY;
use crate::settings::Settings;
use crate::tensor_info::{Location, TensorType};

const CODES_PER_WORD: usize = 8;

/// The `quantization_config` of a GPTQ checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct GptqSettings {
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
    settings: GptqSettings,
    rows: usize,
    columns: usize,
    qweight: Location,
    qzeros: Location,
    scales: (Location, DType),
    g_idx: Option<Location>,
}

/// Fills a buffer from a tensor, starting at an offset in bytes.
pub(super) type ReadAt<'a> = &'a dyn Fn(Location, usize, &mut [u8]) -> Result<(), String>;

impl GptqSettings {
    /// Reads the settings from `config.json`. Returns `None` for a checkpoint that is not quantized.
    pub fn read(config: Settings<'_>) -> Result<Option<Self>, String> {
        let config = Settings { json: &config.json["quantization_config"] };
        if config.json.is_null() {
            return Ok(None);
        }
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
        self,
        catalog: &Catalog,
        module: &str,
        rows: usize,
        columns: usize,
    ) -> Result<GptqMatrix, Error> {
        let find = |tensor: &str, shape, kinds: &[TensorType]| {
            let name = format!("{module}.{tensor}");
            match catalog.find(&name, shape)? {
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
        let words = |tensor, shape| find(tensor, shape, &[TensorType::I32]).map(|(location, _)| location);
        let groups = columns.div_ceil(self.group_columns.unwrap_or(columns));
        let (scales, kind) =
            find("scales", [groups, rows], &[DType::F16, DType::Bf16].map(TensorType::Float))?;
        let has_g_idx = self.is_act_order || catalog.has(&format!("{module}.g_idx"));
        Ok(GptqMatrix {
            settings: self,
            rows,
            columns,
            qweight: words("qweight", [columns / CODES_PER_WORD, rows])?,
            qzeros: words("qzeros", [groups, rows / CODES_PER_WORD])?,
            scales: (scales, if *kind == TensorType::Float(DType::F16) { DType::F16 } else { DType::Bf16 }),
            g_idx: has_g_idx.then(|| words("g_idx", [columns, 1])).transpose()?,
        })
    }
}

impl GptqMatrix {
    pub(super) fn is_act_order(&self) -> bool {
        self.settings.is_act_order
    }

    pub(super) fn file(&self) -> usize {
        self.qweight.file
    }

    /// The columns, sorted by group.
    pub(super) fn column_order(&self, read: ReadAt<'_>) -> Result<Vec<u32>, String> {
        let mut order = Vec::from_iter(0..self.columns as u32);
        let Some(location) = self.g_idx else { return Ok(order) };
        let groups: Vec<u32> = read_elements(read, location, 0..self.columns)?;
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
    /// [`GptqMatrix::column_order`]. `words` is scratch space.
    pub(super) fn read(
        &self,
        read: ReadAt<'_>,
        rows: Range<usize>,
        words: &mut [u32],
        out: &mut [Group],
    ) -> Result<(), String> {
        for (line, words) in words.chunks_mut(rows.len()).take(self.columns / CODES_PER_WORD).enumerate() {
            read(self.qweight, (line * self.rows + rows.start) * size_of::<u32>(), cast_slice_mut(words))?;
        }
        let nibble = |word: u32, index: usize| word >> (index % CODES_PER_WORD * 4) & 0xf;
        for (run, columns) in self.column_order(read)?.chunks(GROUP_COLUMNS).enumerate() {
            let first = self.group_of(run * GROUP_COLUMNS) * self.rows + rows.start;
            let scales: Vec<u16> = read_elements(read, self.scales.0, first..first + rows.len())?;
            let zeros: Vec<u32> = read_elements(
                read,
                self.qzeros,
                first / CODES_PER_WORD..(first + rows.len()).div_ceil(CODES_PER_WORD),
            )?;
            for (row, bits) in scales.into_iter().enumerate() {
                let scale = if self.scales.1 == DType::F16 {
                    f16::from_bits(bits).to_f32()
                } else {
                    bf16::from_bits(bits).to_f32()
                };
                let zero = nibble(zeros[(first % CODES_PER_WORD + row) / CODES_PER_WORD], first + row);
                let zero = ((zero + self.settings.zero_offset) & 0xf) as f32;
                let code =
                    |column: usize| nibble(words[column / CODES_PER_WORD * rows.len() + row], column) as u8;
                out[row * (self.columns / GROUP_COLUMNS) + run] =
                    Group::new(from_fn(|i| code(columns[i] as usize)), [scale, -scale * zero]);
            }
        }
        Ok(())
    }

    /// The group of the column at this index in [`GptqMatrix::column_order`].
    fn group_of(&self, index: usize) -> usize {
        index / self.settings.group_columns.unwrap_or(self.columns)
    }
}

fn read_elements<T: Pod>(
    read: ReadAt<'_>,
    location: Location,
    indices: Range<usize>,
) -> Result<Vec<T>, String> {
    let mut elements = vec![T::zeroed(); indices.len()];
    read(location, indices.start * size_of::<T>(), cast_slice_mut(&mut elements))?;
    Ok(elements)
}
