//! 4-bit GPTQ tensors, as AutoGPTQ and GPTQModel write them.
//!
//! `qweight` has a word for every eight columns of a row, stored column by column. `scales` and
//! `qzeros` have an entry for each group of each row, and `g_idx` gives each column's group.

use std::array::from_fn;
use std::ops::Range;

use bulkhead_kernels::{DType, GROUP_COLUMNS, Group};
use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};

use crate::catalog::Catalog;
use crate::entry::{Kind, Location};
use crate::error::{Error, unsupported};
use crate::foreign::EXL2_REMEDY;
use crate::settings::Settings;

const WORD_CODES: usize = 8;

/// The `quantization_config` of a GPTQ checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct GptqSettings {
    /// `None` for whole rows.
    group_columns: Option<usize>,
    /// Whether groups were formed in order of importance, and so are not runs of columns.
    is_act_order: bool,
    /// The first format stores each zero point less one.
    zero_offset: u32,
}

/// One matrix.
#[derive(Debug)]
pub(super) struct Gptq {
    settings: GptqSettings,
    rows: usize,
    columns: usize,
    codes: Location,
    zeros: Location,
    scales: (Location, DType),
    groups: Option<Location>,
}

/// Fills a buffer from some bytes into a tensor on.
pub(super) type Read<'a> = &'a dyn Fn(Location, usize, &mut [u8]) -> Result<(), String>;

impl GptqSettings {
    /// Reads them from `config.json`. Gives `None` for a checkpoint that is not quantized.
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
    ) -> Result<Gptq, Error> {
        let find = |tensor: &str, shape, kinds: &[Kind]| {
            let name = format!("{module}.{tensor}");
            match catalog.find(&name, shape)? {
                (location, _)
                    if !columns.is_multiple_of(GROUP_COLUMNS) || !rows.is_multiple_of(WORD_CODES) =>
                {
                    Err(catalog.fault(
                        location,
                        &name,
                        format!("is for {rows} by {columns} weights, which are not whole groups"),
                    ))
                }
                (location, kind) if kinds.contains(kind) => Ok((location, kind)),
                (location, kind) => {
                    Err(catalog.fault(location, &name, format!("is {kind}, and should be {}", kinds[0])))
                }
            }
        };
        let words = |tensor, shape| find(tensor, shape, &[Kind::I32]).map(|(location, _)| location);
        let groups = columns.div_ceil(self.group_columns.unwrap_or(columns));
        let (scales, kind) = find("scales", [groups, rows], &[DType::F16, DType::Bf16].map(Kind::Float))?;
        let has_groups = self.is_act_order || catalog.has(&format!("{module}.g_idx"));
        Ok(Gptq {
            settings: self,
            rows,
            columns,
            codes: words("qweight", [columns / WORD_CODES, rows])?,
            zeros: words("qzeros", [groups, rows / WORD_CODES])?,
            scales: (scales, if *kind == Kind::Float(DType::F16) { DType::F16 } else { DType::Bf16 }),
            groups: has_groups.then(|| words("g_idx", [columns, 1])).transpose()?,
        })
    }
}

impl Gptq {
    pub(super) fn is_act_order(&self) -> bool {
        self.settings.is_act_order
    }

    pub(super) fn file(&self) -> usize {
        self.codes.file
    }

    /// The columns, sorted by group.
    pub(super) fn column_order(&self, read: Read<'_>) -> Result<Vec<u32>, String> {
        let mut order = Vec::from_iter(0..self.columns as u32);
        let Some(location) = self.groups else { return Ok(order) };
        let groups: Vec<u32> = numbers(read, location, 0..self.columns)?;
        if self.is_act_order() {
            order.sort_by_key(|&column| groups[column as usize]);
        }
        let is_regular =
            order.iter().enumerate().all(|(i, &column)| groups[column as usize] as usize == self.group_of(i));
        if is_regular {
            Ok(order)
        } else {
            Err("g_idx does not agree with group_size and desc_act".to_owned())
        }
    }

    /// Some rows as [`Quant::Q4Offset`](bulkhead_kernels::Quant), with the columns in that order.
    pub(super) fn read(
        &self,
        read: Read<'_>,
        rows: Range<usize>,
        words: &mut [u32],
        out: &mut [Group],
    ) -> Result<(), String> {
        for (line, words) in words.chunks_mut(rows.len()).take(self.columns / WORD_CODES).enumerate() {
            read(self.codes, (line * self.rows + rows.start) * size_of::<u32>(), cast_slice_mut(words))?;
        }
        let nibble = |word: u32, index: usize| word >> (index % WORD_CODES * 4) & 0xf;
        for (run, columns) in self.column_order(read)?.chunks(GROUP_COLUMNS).enumerate() {
            let first = self.group_of(run * GROUP_COLUMNS) * self.rows + rows.start;
            let scales: Vec<u16> = numbers(read, self.scales.0, first..first + rows.len())?;
            let zeros: Vec<u32> =
                numbers(read, self.zeros, first / WORD_CODES..(first + rows.len()).div_ceil(WORD_CODES))?;
            for (row, bits) in scales.into_iter().enumerate() {
                let scale = if self.scales.1 == DType::F16 {
                    f16::from_bits(bits).to_f32()
                } else {
                    bf16::from_bits(bits).to_f32()
                };
                let zero = nibble(zeros[(first % WORD_CODES + row) / WORD_CODES], first + row);
                let zero = ((zero + self.settings.zero_offset) & 0xf) as f32;
                let code =
                    |column: usize| nibble(words[column / WORD_CODES * rows.len() + row], column) as u8;
                out[row * (self.columns / GROUP_COLUMNS) + run] =
                    Group::new(from_fn(|i| code(columns[i] as usize)), [scale, -scale * zero]);
            }
        }
        Ok(())
    }

    /// Of the column at this place in the sorted order.
    fn group_of(&self, place: usize) -> usize {
        place / self.settings.group_columns.unwrap_or(self.columns)
    }
}

fn numbers<T: Pod>(read: Read<'_>, location: Location, indices: Range<usize>) -> Result<Vec<T>, String> {
    let mut numbers = vec![T::zeroed(); indices.len()];
    read(location, indices.start * size_of::<T>(), cast_slice_mut(&mut numbers))?;
    Ok(numbers)
}
