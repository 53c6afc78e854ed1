//! Weights as a device holds them: as small as in the checkpoint, and in plain tensors.
//!
//! Floats are one tensor. Quantized weights are up to three, the *planes*: the low bits of the codes,
//! their high bits, and each group's factors in f16. Within a byte, the first column is lowest.

use candle_core::{D, DType, Device, Result, Tensor};

use crate::{Encoding, GROUP_COLUMNS, Group, Quant};

/// Rows of a matrix that are held alike.
#[derive(Clone)]
pub struct Packed {
    pub(super) encoding: Encoding,
    pub(super) columns: usize,
    pub(super) planes: Vec<Tensor>,
}

/// A [`Quant`], spelled out. A weight is `scale * (code - zero) + offset`.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub low_bits: usize,
    pub high_bits: usize,
    pub zero: f32,
    /// How many equal parts of a group have a scale of their own.
    pub scales: usize,
    pub has_offset: bool,
}

impl Format {
    pub(super) fn of(quant: Quant) -> Self {
        let plain = Self { low_bits: 4, high_bits: 0, zero: quant.zero(), scales: 1, has_offset: false };
        match quant {
            Quant::Q8 => Self { low_bits: 8, zero: 128.0, ..plain },
            Quant::Q6 => Self { high_bits: 2, scales: 2, ..plain },
            Quant::Q5 => Self { high_bits: 1, ..plain },
            Quant::Q4 => plain,
            Quant::Q5Offset => Self { high_bits: 1, has_offset: true, ..plain },
            Quant::Q4Offset => Self { has_offset: true, ..plain },
        }
    }

    fn factors(self) -> usize {
        self.scales + usize::from(self.has_offset)
    }
}

impl Packed {
    /// Room for weights, to be filled through [`Packed::planes`].
    pub fn zeros(encoding: Encoding, rows: usize, columns: usize, device: &Device) -> Result<Self> {
        let planes =
            planes(encoding, columns).map(|(dtype, width)| Tensor::zeros((rows, width), dtype, device));
        Ok(Self { encoding, columns, planes: planes.collect::<Result<_>>()? })
    }

    /// A matrix that is in `f32` already.
    pub fn from_f32(weights: Tensor) -> Result<Self> {
        assert_eq!(weights.dtype(), DType::F32);
        Ok(Self {
            encoding: Encoding::Float(crate::DType::F32),
            columns: weights.dim(1)?,
            planes: vec![weights],
        })
    }

    /// What a row takes in all the planes together.
    pub fn row_bytes(encoding: Encoding, columns: usize) -> usize {
        planes(encoding, columns).map(|(dtype, width)| width * dtype.size_in_bytes()).sum()
    }

    /// How many bits of a [`Group`]'s codes count.
    pub fn code_bits(quant: Quant) -> usize {
        Format::of(quant).low_bits + Format::of(quant).high_bits
    }

    /// Lays the planes of some rows end to end.
    pub fn pack(quant: Quant, groups: &[Group], out: &mut [u8]) {
        let format = Format::of(quant);
        let (low, rest) = out.split_at_mut(groups.len() * GROUP_COLUMNS * format.low_bits / 8);
        let (high, factors) = rest.split_at_mut(groups.len() * GROUP_COLUMNS * format.high_bits / 8);
        let parts = || groups.iter().map(|group| bytemuck::bytes_of(group).split_at(GROUP_COLUMNS));
        let codes = || parts().map(|(codes, _)| codes);
        match format.low_bits {
            8 => pack_bits::<8>(codes(), |signed| signed ^ 0x80, low),
            _ => pack_bits::<4>(codes(), |code| code & 0xf, low),
        }
        match format.high_bits {
            0 => {}
            1 => pack_bits::<1>(codes(), |code| code >> 4, high),
            _ => pack_bits::<2>(codes(), |code| code >> 4, high),
        }
        for (out, (_, factors)) in factors.chunks_mut(format.factors() * size_of::<u16>()).zip(parts()) {
            out.copy_from_slice(&factors[..out.len()]);
        }
    }

    /// How the weights are held.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Its tensors, each with a row for each output.
    pub fn planes(&self) -> &[Tensor] {
        &self.planes
    }

    /// The outputs.
    pub fn rows(&self) -> usize {
        self.planes[0].dims()[0]
    }

    /// Views of its rows, with at most `rows` in each.
    pub fn tiles(&self, rows: usize) -> impl Iterator<Item = Result<Self>> {
        let tile = move |start| self.map(|plane| plane.narrow(0, start, rows.min(self.rows() - start)));
        (0..self.rows()).step_by(rows).map(tile)
    }

    /// A copy of these rows.
    pub fn select(&self, rows: &Tensor) -> Result<Self> {
        self.map(|plane| plane.index_select(rows, 0))
    }

    /// The weights in `f32`, by tensor operations.
    pub fn widen(&self) -> Result<Tensor> {
        let Encoding::Quantized(quant) = self.encoding else { return self.planes[0].to_dtype(DType::F32) };
        let format = Format::of(quant);
        let mut codes = unpack_bits(&self.planes[0], format.low_bits)?;
        if format.high_bits > 0 {
            codes = (codes + (unpack_bits(&self.planes[1], format.high_bits)? * 16.0)?)?;
        }
        let codes = (codes - f64::from(format.zero))?.reshape(((), GROUP_COLUMNS / format.scales))?;
        let factors =
            self.planes[self.planes.len() - 1].to_dtype(DType::F32)?.reshape((codes.dim(0)?, ()))?;
        let mut weights = codes.broadcast_mul(&factors.narrow(1, 0, 1)?)?;
        if format.has_offset {
            weights = weights.broadcast_add(&factors.narrow(1, 1, 1)?)?;
        }
        weights.reshape(((), self.columns))
    }

    fn map(&self, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { planes: self.planes.iter().map(f).collect::<Result<_>>()?, ..*self })
    }
}

/// The type and the width of each.
fn planes(encoding: Encoding, columns: usize) -> impl Iterator<Item = (DType, usize)> {
    let planes = match encoding {
        Encoding::Float(crate::DType::Bf16) => vec![(DType::BF16, columns)],
        Encoding::Float(crate::DType::F16) => vec![(DType::F16, columns)],
        Encoding::Float(crate::DType::F32) => vec![(DType::F32, columns)],
        Encoding::Quantized(quant) => {
            let format = Format::of(quant);
            vec![
                (DType::U8, columns * format.low_bits / 8),
                (DType::U8, columns * format.high_bits / 8),
                (DType::F16, columns / GROUP_COLUMNS * format.factors()),
            ]
        }
    };
    planes.into_iter().filter(|&(_, width)| width > 0)
}

fn pack_bits<'a, const BITS: usize>(
    groups: impl Iterator<Item = &'a [u8]>,
    field: impl Fn(u8) -> u8,
    out: &mut [u8],
) {
    for (codes, out) in groups.zip(out.chunks_exact_mut(GROUP_COLUMNS * BITS / 8)) {
        for (codes, byte) in codes.chunks_exact(8 / BITS).zip(out) {
            *byte = codes.iter().enumerate().fold(0, |byte, (i, &code)| byte | field(code) << (i * BITS));
        }
    }
}

/// A plane's fields in a row. candle has no shifts, but these divisions are exact.
fn unpack_bits(plane: &Tensor, bits: usize) -> Result<Tensor> {
    let bytes = plane.to_dtype(DType::F32)?.flatten_all()?;
    if bits == 8 {
        return Ok(bytes);
    }
    let shifts = Tensor::from_iter((0..8).step_by(bits).map(|shift| 0.5f32.powi(shift)), plane.device())?;
    let (shifted, base) =
        (bytes.unsqueeze(D::Minus1)?.broadcast_mul(&shifts)?.floor()?, f64::from(1 << bits));
    (&shifted - ((&shifted / base)?.floor()? * base)?)?.flatten_all()
}
