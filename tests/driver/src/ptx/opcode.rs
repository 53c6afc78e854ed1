//! An instruction's name and the modifiers that follow it.

use super::float::{Format, Rounding};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// The `.b` types count as unsigned.
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two 16-bit floats in a word.
    Pair(Format),
}

pub const U32: Type = Type::Unsigned(32);
pub const U64: Type = Type::Unsigned(64);

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => {
                Self::Unsigned(name[1..].parse().ok()?)
            }
            "s8" | "s16" | "s32" | "s64" => Self::Signed(name[1..].parse().ok()?),
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::BF16),
            "tf32" => Self::Float(Format::TF32),
            "f32" => Self::Float(Format::F32),
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Pair(Format::F16),
            "bf16x2" => Self::Pair(Format::BF16),
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Pair(_) => 32,
        }
    }

    pub fn bytes(self) -> u64 {
        self.bits().div_ceil(8).into()
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// The integer that the low bits of a register stand for.
    pub fn integer(self, register: u64) -> i128 {
        let unused = 64 - self.bits();
        if self.is_signed() {
            ((register << unused) as i64 >> unused).into()
        } else {
            (register << unused >> unused).into()
        }
    }

    pub fn saturate(self, value: i128) -> i128 {
        let lowest = if self.is_signed() { -(1 << (self.bits() - 1)) } else { 0 };
        value.clamp(lowest, lowest + (1 << self.bits()) - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
}

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "const" => Self::Constant,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" => Self::Parameter,
            _ => return None,
        })
    }
}

/// A decoder takes out the modifiers that it understands. If any are left, the instruction is unknown.
pub struct Opcode<'a> {
    pub text: &'a str,
    pub name: &'a str,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        Self { text, name: parts.next().unwrap_or_default(), modifiers: parts.collect() }
    }

    pub fn is_understood(&self) -> bool {
        self.modifiers.is_empty()
    }

    /// Takes the first modifier that `parse` accepts.
    pub fn take_with<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|modifier| parse(modifier).is_some())?;
        parse(self.modifiers.remove(at))
    }

    pub fn take_any(&mut self, names: &[&'static str]) -> Option<&'static str> {
        self.take_with(|modifier| names.iter().copied().find(|&name| name == modifier))
    }

    pub fn take(&mut self, name: &'static str) -> bool {
        self.take_any(&[name]).is_some()
    }

    pub fn take_type(&mut self) -> Option<Type> {
        self.take_with(Type::parse)
    }

    pub fn take_space(&mut self) -> Space {
        self.take_with(Space::parse).unwrap_or(Space::Generic)
    }

    /// Takes a rounding mode that ends in `suffix`, which is `i` for rounding to a whole number.
    pub fn take_rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take_with(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    /// Drops the modifiers about caches and memory ordering, which change nothing here.
    pub fn drop_memory_hints(&mut self) {
        const HINTS: &[&str] = &[
            "ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak", "volatile", "relaxed", "acquire",
            "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys", "L1", "L2",
        ];
        self.modifiers.retain(|m| !(HINTS.contains(m) || m.starts_with("L1::") || m.starts_with("L2::")));
    }
}
