//! Reading codes, scales and zero points, and converting them to the kernels' groups.

use std::array::from_fn;
use std::fs::File;

use bulkhead_kernels::{DType, GROUP_COLUMNS, Group, Quant};
use bytemuck::{bytes_of, bytes_of_mut, cast_slice_mut};
use safetensors::Dtype;

use crate::minifloat::{FP4_DOUBLED, FP8, e8m0, fp4_group};
use crate::scaled::settings::{Code, MIN_BLOCK_COLUMNS};
use crate::stored::StoredArray;
use crate::tensor_info::TensorType;

/// Where the tensors of one quantized matrix are.
#[derive(Debug)]
pub(crate) struct ScaledMatrix {
    pub(super) code: Code,
    pub(super) columns: usize,
    /// The rows and the columns that share a scale and a zero point.
    pub(super) block: [usize; 2],
    pub(super) codes: Codes,
    pub(super) scales: Scales,
    /// Without these, an integer's zero point is the middle of its range.
    pub(super) zeros: Option<Codes>,
    /// The block of each column.
    pub(super) g_idx: Option<StoredArray>,
    pub is_act_order: bool,
}

/// The weights' codes, or the zero points.
#[derive(Clone, Copy, Debug)]
pub(super) struct Codes {
    pub array: StoredArray,
    pub packing: Packing,
    /// Added to each code.
    pub offset: u8,
}

/// Which codes share a word. The first is always in the lowest bits.
#[derive(Clone, Copy, Debug)]
pub(super) enum Packing {
    /// Those of adjacent columns in one row.
    Columns,
    /// Those of adjacent rows in one column.
    Rows,
    /// Those of eight adjacent rows in one column, with the even rows before the odd ones.
    AwqRows,
    /// Each code is a byte of its own, counted from the middle of the range.
    SignedBytes,
}

#[derive(Debug)]
pub(super) struct Scales {
    pub array: StoredArray,
    pub kind: TensorType,
    /// A single `f32`.
    pub divisor: Option<StoredArray>,
}

impl ScaledMatrix {
    pub(crate) fn array(&self) -> &StoredArray {
        &self.codes.array
    }

    /// The smallest encoding that keeps the codes as they are, or else the most precise one.
    pub(crate) fn quant(&self) -> Quant {
        match self.code {
            Code::Int8 | Code::Fp8 => Quant::Q8,
            _ if !self.block[1].is_multiple_of(GROUP_COLUMNS) => Quant::Q6,
            Code::Fp4 => Quant::Q5,
            Code::Int4 if self.zeros.is_some() => Quant::Q4Offset,
            Code::Int4 => Quant::Q4,
        }
    }

    /// The columns sorted by block, if they have an activation order.
    pub(crate) fn column_order(&self, files: &[File]) -> Result<Option<Vec<u32>>, String> {
        let Some(g_idx) = self.g_idx else { return Ok(None) };
        let (mut order, mut blocks) = (Vec::from_iter(0..self.columns as u32), vec![0u32; self.columns]);
        g_idx.read(files, &[0], cast_slice_mut(&mut blocks))?;
        if self.is_act_order {
            order.sort_by_key(|&column| blocks[column as usize]);
        }
        if order.iter().enumerate().any(|(i, &column)| blocks[column as usize] as usize != i / self.block[1])
        {
            return Err("g_idx does not agree with group_size and desc_act".to_owned());
        }
        Ok(self.is_act_order.then_some(order))
    }

    /// Reads rows in [`ScaledMatrix::quant`], with the columns in [`ScaledMatrix::column_order`].
    pub(crate) fn read(
        &self,
        files: &[File],
        rows: &[usize],
        scratch: &mut [u8],
        out: &mut [Group],
    ) -> Result<(), String> {
        let (bits, order) = (self.code.bits(), self.column_order(files)?);
        let block_rows = Vec::from_iter(rows.iter().map(|row| row / self.block[0]));
        let buffer = |array: &StoredArray| vec![0; rows.len() * array.row_bytes()];
        let mut scales_buffer = buffer(&self.scales.array);
        let mut zeros_buffer = self.zeros.map_or(Vec::new(), |zeros| buffer(&zeros.array));

        let stored_codes = self.codes.read(files, rows, bits, scratch)?;
        let stored_scales = read_shared(&self.scales.array, files, &block_rows, &mut scales_buffer)?;
        let stored_zeros = self.zeros.map(|zeros| zeros.read(files, &block_rows, bits, &mut zeros_buffer));
        let stored_zeros = self.zeros.zip(stored_zeros.transpose()?);
        let mut divisor = 1.0f32;
        if let Some(array) = self.scales.divisor {
            array.read(files, &[0], bytes_of_mut(&mut divisor))?;
        }

        let blocks = self.scales.array.columns;
        let (mut codes, mut scales, mut zeros) =
            (vec![0; self.columns], vec![0.0; blocks], vec![middle(bits); blocks]);
        for (i, out) in out.chunks_mut(self.columns / GROUP_COLUMNS).enumerate() {
            self.codes.unpack(stored_codes[i], rows[i], bits, &mut codes);
            self.scales.convert(stored_scales[i], &mut scales);
            if let Some((layout, stored)) = &stored_zeros {
                layout.unpack(stored[i], block_rows[i], bits, &mut zeros);
            }
            for (out, first) in out.iter_mut().zip((0..).step_by(GROUP_COLUMNS)) {
                let codes = match &order {
                    Some(order) => from_fn(|i| codes[order[first + i] as usize]),
                    None => codes.as_chunks().0[first / GROUP_COLUMNS],
                };
                let halves = [first, first + MIN_BLOCK_COLUMNS].map(|column| column / self.block[1]);
                *out = self.group(codes, halves.map(|i| scales[i] / divisor), halves.map(|i| zeros[i]));
            }
        }
        Ok(())
    }

    /// Converts a group, given the scale and the zero point of each of its halves.
    fn group(&self, codes: [u8; GROUP_COLUMNS], scales: [f32; 2], zeros: [u8; 2]) -> Group {
        let integer = |i: usize| i16::from(codes[i]) - i16::from(zeros[i / MIN_BLOCK_COLUMNS]);
        let rounded = |levels: [f32; GROUP_COLUMNS]| {
            let weights: [f32; GROUP_COLUMNS] = from_fn(|i| levels[i] * scales[i / MIN_BLOCK_COLUMNS]);
            Group::q8(DType::F32, bytes_of(&weights))
        };
        match (self.code, self.quant()) {
            (Code::Fp8, _) => {
                let values = &*FP8;
                rounded(codes.map(|code| values[usize::from(code)]))
            }
            (Code::Fp4, Quant::Q6) => Group::new(
                codes.map(|code| (FP4_DOUBLED[usize::from(code)] + 32) as u8),
                scales.map(|scale| scale / 2.0),
            ),
            (Code::Fp4, _) => fp4_group(codes, scales[0]),
            (Code::Int4, Quant::Q6) => Group::new(from_fn(|i| (integer(i) + 32) as u8), scales),
            (Code::Int4, _) => Group::new(codes, [scales[0], -scales[0] * f32::from(zeros[0])]),
            (Code::Int8, _) => {
                // A zero point away from the middle can take a code out of a signed byte's range.
                let integers: [i16; GROUP_COLUMNS] = from_fn(integer);
                if scales[0] == scales[1] && integers.iter().all(|&integer| i8::try_from(integer).is_ok()) {
                    Group::new(integers.map(|integer| integer as u8), [scales[0], 0.0])
                } else {
                    rounded(integers.map(f32::from))
                }
            }
        }
    }
}

impl Codes {
    /// For each of `rows`, the row of the array that holds its codes.
    fn read<'a>(
        &self,
        files: &[File],
        rows: &[usize],
        bits: usize,
        buffer: &'a mut [u8],
    ) -> Result<Vec<&'a [u8]>, String> {
        let rows_per_word =
            if matches!(self.packing, Packing::Rows | Packing::AwqRows) { 32 / bits } else { 1 };
        read_shared(&self.array, files, &Vec::from_iter(rows.iter().map(|row| row / rows_per_word)), buffer)
    }

    /// Gives each code of one row a byte, as a number without a sign.
    fn unpack(&self, stored: &[u8], row: usize, bits: usize, out: &mut [u8]) {
        let mask = u8::MAX >> (8 - bits);
        let mut from_words = |index: usize| {
            for (code, &word) in out.iter_mut().zip(stored.as_chunks().0) {
                *code = ((u32::from_le_bytes(word) >> (index * bits)) as u8).wrapping_add(self.offset) & mask;
            }
        };
        match self.packing {
            Packing::Rows => from_words(row % (32 / bits)),
            Packing::AwqRows => from_words(row % 2 * 4 + row % 8 / 2),
            Packing::Columns if bits == 8 => out.copy_from_slice(stored),
            Packing::Columns => {
                for (pair, byte) in out.as_chunks_mut().0.iter_mut().zip(stored) {
                    *pair = [byte & 0xf, byte >> 4];
                }
            }
            Packing::SignedBytes => {
                out.iter_mut()
                    .zip(stored)
                    .for_each(|(code, byte)| *code = byte.wrapping_add(middle(bits)) & mask);
            }
        }
    }
}

impl Scales {
    fn convert(&self, stored: &[u8], out: &mut [f32]) {
        let from_byte: fn(u8) -> f32 = match self.kind {
            TensorType::Float(dtype) => return dtype.convert(stored, DType::F32, cast_slice_mut(out)),
            TensorType::Other(Dtype::F8_E4M3) => |code| FP8[usize::from(code)],
            _ => e8m0,
        };
        out.iter_mut().zip(stored).for_each(|(scale, &code)| *scale = from_byte(code));
    }
}

fn middle(bits: usize) -> u8 {
    1 << (bits - 1)
}

/// Gives the bytes of each of `rows`. A row that is named several times running is read once.
fn read_shared<'a>(
    array: &StoredArray,
    files: &[File],
    rows: &[usize],
    buffer: &'a mut [u8],
) -> Result<Vec<&'a [u8]>, String> {
    let runs = rows.chunk_by(usize::eq);
    let stored = array.read(files, &Vec::from_iter(runs.clone().map(|run| run[0])), buffer)?;
    Ok(runs
        .zip(stored.chunks(array.row_bytes()))
        .flat_map(|(run, bytes)| run.iter().map(move |_| bytes))
        .collect())
}
