//! Floats of every format, by way of `f64`, with each of the rounding modes.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// The zeros below the fraction, which only tf32 has.
    padding_bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// A result that may have more bits than an `f64`.
#[derive(Clone, Copy)]
pub struct Unrounded {
    pub nearest: f64,
    /// Its sign says on which side of `nearest` the true result lies. Zero and NaN mean on neither.
    pub residual: f64,
}

impl From<f64> for Unrounded {
    fn from(nearest: f64) -> Self {
        Self { nearest, residual: 0.0 }
    }
}

impl Unrounded {
    pub fn sum(a: f64, b: f64, rounding: Rounding) -> Self {
        let nearest = a + b;
        if nearest == 0.0 && rounding == Rounding::Down {
            // In this mode alone, numbers that cancel give a negative zero.
            return (if a.is_sign_negative() || b.is_sign_negative() { -0.0 } else { 0.0 }).into();
        }
        let b_part = nearest - a;
        Self { nearest, residual: (a - (nearest - b_part)) + (b - b_part) }
    }

    pub fn product(a: f64, b: f64) -> Self {
        Self { nearest: a * b, residual: a.mul_add(b, -(a * b)) }
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        Self { nearest: a / b, residual: (-(a / b)).mul_add(b, a) * b.signum() }
    }

    pub fn square_root(a: f64) -> Self {
        Self { nearest: a.sqrt(), residual: (-a.sqrt()).mul_add(a.sqrt(), a) }
    }

    pub fn integer(value: i128) -> Self {
        Self { nearest: value as f64, residual: (value - value as f64 as i128) as f64 }
    }
}

impl Format {
    pub const F16: Self = Self { exponent_bits: 5, fraction_bits: 10, padding_bits: 0 };
    pub const BF16: Self = Self { exponent_bits: 8, fraction_bits: 7, padding_bits: 0 };
    pub const TF32: Self = Self { exponent_bits: 8, fraction_bits: 10, padding_bits: 13 };
    pub const F32: Self = Self { exponent_bits: 8, fraction_bits: 23, padding_bits: 0 };
    pub const F64: Self = Self { exponent_bits: 11, fraction_bits: 52, padding_bits: 0 };

    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.fraction_bits + self.padding_bits
    }

    pub fn sign_bit(self) -> u64 {
        1 << (self.bits() - 1)
    }

    fn infinity(self) -> u64 {
        ((1 << self.exponent_bits) - 1) << (self.fraction_bits + self.padding_bits)
    }

    pub fn is_subnormal(self, bits: u64) -> bool {
        bits & self.infinity() == 0 && bits & (self.sign_bit() - 1) != 0
    }

    /// Turns a subnormal number into a zero of the same sign.
    pub fn flush(self, bits: u64) -> u64 {
        if self.is_subnormal(bits) { bits & self.sign_bit() } else { bits }
    }

    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F16 => {
                let (exponent, fraction) = (bits >> 10 & 31, bits & 1023);
                let magnitude = match exponent {
                    0 => fraction as f64 / f64::from(1 << 24),
                    31 if fraction == 0 => f64::INFINITY,
                    31 => f64::NAN,
                    _ => ((1024 + fraction) << exponent) as f64 / f64::from(1 << 25),
                };
                if bits & self.sign_bit() == 0 { magnitude } else { -magnitude }
            }
            _ => f32::from_bits(bits as u32).into(),
        }
    }

    pub fn encode(self, value: impl Into<Unrounded>, rounding: Rounding) -> u64 {
        let Unrounded { nearest, residual } = value.into();
        let sign = if nearest.is_sign_negative() { self.sign_bit() } else { 0 };
        if !nearest.is_finite() {
            return if nearest.is_nan() { self.sign_bit() - 1 } else { sign | self.infinity() };
        }

        // Two more bits below the significand are enough to record on which side the result lies.
        let bits = nearest.abs().to_bits();
        let mut exponent = (bits >> 52).max(1) as i32;
        let mut significand = (bits - ((exponent as u64 - 1) << 52)) << 2;
        if residual.abs() > 0.0 && nearest != 0.0 {
            significand = if (residual < 0.0) == (sign != 0) { significand + 1 } else { significand - 1 };
            if significand < 1 << 54 && exponent > 1 {
                (significand, exponent) = (significand << 1 | 1, exponent - 1);
            }
        }

        exponent += (1 << (self.exponent_bits - 1)) - 1024;
        let dropped = (54 - self.fraction_bits as i32 + (1 - exponent).max(0)).min(63);
        let (kept, rest, half) =
            (significand >> dropped, significand & ((1 << dropped) - 1), 1 << (dropped - 1));
        let outwards = rounding == if sign == 0 { Rounding::Up } else { Rounding::Down };
        let (rounds_up, may_overflow) = match rounding {
            Rounding::Nearest => (rest + (kept & 1) > half, true),
            Rounding::NearestAway => (rest >= half, true),
            _ => (outwards && rest != 0, outwards),
        };
        // The leading one of a normal number adds the one that is taken from its exponent here.
        let magnitude = ((exponent.max(1) as u64 - 1) << self.fraction_bits) + kept + u64::from(rounds_up);
        let limit = (self.infinity() >> self.padding_bits) - u64::from(!may_overflow);
        sign | magnitude.min(limit) << self.padding_bits
    }
}

/// Like [`Format::decode`] for the low half of a word, in a form that the compiler vectorises.
#[inline(always)]
pub fn f16_to_f32(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let rebias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let subnormal = magnitude as i32 as f32 * (1.0 / 16_777_216.0);
    let wide = if magnitude < 0x400 { subnormal.to_bits() } else { (magnitude << 13) + rebias };
    f32::from_bits(wide | (bits & 0x8000) << 16)
}

/// Like [`Format::encode`] to the nearest, in a form that the compiler vectorises.
#[inline(always)]
pub fn f32_to_f16(value: f32) -> u32 {
    let magnitude = value.abs().to_bits();
    // Beside one half, the last place of an `f32` is worth as much as that of a subnormal `f16`.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(112 << 23) >> 13;
    let narrow = if magnitude < 113 << 23 { subnormal } else { normal.min(0x7c00) };
    if value.is_nan() { 0x7fff } else { narrow | value.to_bits() >> 16 & 0x8000 }
}

/// Like [`Format::encode`] to the nearest, in a form that the compiler vectorises.
#[inline(always)]
pub fn f32_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}
