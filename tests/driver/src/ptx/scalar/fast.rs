//! Fast paths for the common instructions, as loops over the lanes that the compiler vectorises.

use crate::ptx::float::{f16_to_f32, f32_to_bf16, f32_to_f16};
use crate::ptx::registers::{LANES, Register};
use crate::ptx::warp::{Op, vectorised};

/// A Rust type that stands for the contents of a register.
trait Value: Copy {
    fn from_words(low: u32, high: u32) -> Self;
    fn to_words(self) -> (u32, u32);
}

macro_rules! values {
    ($($ty:ty: |$low:ident, $high:pat_param| $from:expr, |$value:ident| $to:expr;)*) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn from_words($low: u32, $high: u32) -> Self {
                $from
            }

            #[inline(always)]
            fn to_words(self) -> (u32, u32) {
                let $value = self;
                $to
            }
        }
    )*};
}

values! {
    bool: |low, _| low & 1 == 1, |value| (value.into(), 0);
    u32: |low, _| low, |value| (value, 0);
    i32: |low, _| low as i32, |value| (value as u32, 0);
    f32: |low, _| f32::from_bits(low), |value| (value.to_bits(), 0);
    u64: |low, high| u64::from(high) << 32 | u64::from(low), |value| (value as u32, (value >> 32) as u32);
    i64: |low, high| u64::from_words(low, high) as i64, |value| (value as u64).to_words();
}

macro_rules! twins {
    ($($($opcode:literal)|+ => |$($input:ident: $ty:ty),+| $result:expr,)*) => {
        #[cfg(test)]
        const OPCODES: &[&str] = &[$($($opcode,)+)*];

        pub fn bind(opcode: &str, target: Register, sources: &[Register]) -> Option<Op> {
            match (opcode, sources) {
                $(($($opcode)|+, &[$($input),+]) => Some(vectorised(#[inline(always)] move |warp, _| {
                    let registers = &mut warp.registers;
                    $(let $input = (registers.read($input.low), registers.read($input.high));)+
                    let (mut low, mut high, mut is_wide) = ([0; LANES], [0; LANES], false);
                    for lane in 0..LANES {
                        $(let $input = <$ty>::from_words($input.0[lane], $input.1[lane]);)+
                        let result = $result;
                        is_wide = size_of_val(&result) == 8;
                        (low[lane], high[lane]) = result.to_words();
                    }
                    registers.write(target.low, &low);
                    if is_wide {
                        registers.write(target.high, &high);
                    }
                    Ok(())
                })),)*
                _ => None,
            }
        }
    };
}

twins! {
    "mov.b32" | "mov.u32" | "mov.s32" | "mov.f32" | "cvt.u32.u64" => |a: u32| a,
    "mov.b64" | "mov.u64" => |a: u64| a,
    "mov.b16" | "mov.u16" | "cvt.u32.u16" | "cvt.u16.u32" => |a: u32| a & 0xffff,
    "selp.b32" | "selp.u32" | "selp.s32" | "selp.f32" => |a: u32, b: u32, c: bool| if c { a } else { b },
    "selp.b16" | "selp.u16" => |a: u32, b: u32, c: bool| (if c { a } else { b }) & 0xffff,
    "selp.b64" | "selp.u64" => |a: u64, b: u64, c: bool| if c { a } else { b },

    "add.s32" | "add.u32" => |a: u32, b: u32| a.wrapping_add(b),
    "sub.s32" | "sub.u32" => |a: u32, b: u32| a.wrapping_sub(b),
    "add.s64" | "add.u64" => |a: u64, b: u64| a.wrapping_add(b),
    "sub.s64" | "sub.u64" => |a: u64, b: u64| a.wrapping_sub(b),
    "mul.lo.s32" => |a: u32, b: u32| a.wrapping_mul(b),
    "mul.lo.s64" => |a: u64, b: u64| a.wrapping_mul(b),
    "mad.lo.s32" => |a: u32, b: u32, c: u32| a.wrapping_mul(b).wrapping_add(c),
    "mul.wide.u32" => |a: u32, b: u32| u64::from(a) * u64::from(b),
    "mul.wide.s32" => |a: i32, b: i32| i64::from(a) * i64::from(b),
    "div.u32" => |a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX),
    "rem.u32" => |a: u32, b: u32| a.checked_rem(b).unwrap_or(u32::MAX),
    "min.u32" => |a: u32, b: u32| a.min(b),
    "max.u32" => |a: u32, b: u32| a.max(b),
    "max.u64" => |a: u64, b: u64| a.max(b),

    "and.b32" => |a: u32, b: u32| a & b,
    "or.b32" => |a: u32, b: u32| a | b,
    "xor.b32" => |a: u32, b: u32| a ^ b,
    "not.b32" => |a: u32| !a,
    "and.b64" => |a: u64, b: u64| a & b,
    "or.b64" => |a: u64, b: u64| a | b,
    "and.pred" => |a: bool, b: bool| a & b,
    "or.pred" => |a: bool, b: bool| a | b,
    "not.pred" => |a: bool| !a,
    "lop3.b32" => |a: u32, b: u32, c: u32, table: u32| look_up(a, b, c, table),
    "shl.b32" => |a: u32, by: u32| a.unbounded_shl(by),
    "shr.u32" => |a: u32, by: u32| a.unbounded_shr(by),
    "shr.s32" => |a: i32, by: u32| a >> by.min(31),
    "shl.b64" => |a: u64, by: u32| a.unbounded_shl(by),
    "shr.u64" => |a: u64, by: u32| a.unbounded_shr(by),
    "bfi.b32" => |field: u32, base: u32, start: u32, len: u32| {
        let mask = (!u32::MAX.unbounded_shl(len & 255)).unbounded_shl(start & 255);
        base & !mask | field.unbounded_shl(start & 255) & mask
    },
    "bfi.b64" => |field: u64, base: u64, start: u32, len: u32| {
        let mask = (!u64::MAX.unbounded_shl(len & 255)).unbounded_shl(start & 255);
        base & !mask | field.unbounded_shl(start & 255) & mask
    },

    "setp.eq.s32" | "setp.eq.b32" => |a: u32, b: u32| a == b,
    "setp.ne.s32" => |a: u32, b: u32| a != b,
    "setp.lt.u32" => |a: u32, b: u32| a < b,
    "setp.le.u32" => |a: u32, b: u32| a <= b,
    "setp.gt.u32" => |a: u32, b: u32| a > b,
    "setp.ge.u32" => |a: u32, b: u32| a >= b,
    "setp.lt.s32" => |a: i32, b: i32| a < b,
    "setp.gt.s32" => |a: i32, b: i32| a > b,
    "setp.eq.s64" => |a: u64, b: u64| a == b,
    "setp.lt.u64" => |a: u64, b: u64| a < b,
    "setp.ge.u64" => |a: u64, b: u64| a >= b,
    "setp.lt.f32" => |a: f32, b: f32| a < b,
    "setp.gt.f32" => |a: f32, b: f32| a > b,
    "setp.ge.f32" => |a: f32, b: f32| a >= b,

    "add.f32" | "add.rn.f32" => |a: f32, b: f32| a + b,
    "sub.f32" | "sub.rn.f32" => |a: f32, b: f32| a - b,
    "mul.f32" | "mul.rn.f32" => |a: f32, b: f32| a * b,
    "fma.rn.f32" => |a: f32, b: f32, c: f32| a.mul_add(b, c),
    "min.f32" => |a: f32, b: f32| minimum(a, b),
    "max.f32" => |a: f32, b: f32| -minimum(-a, -b),
    "ex2.approx.ftz.f32" => |a: f32| if a < -126.0 { 0.0 } else { f64::from(a).exp2() as f32 },
    "fma.rn.f16x2" => |a: u32, b: u32, c: u32| fma_f16(a, b, c) | fma_f16(a >> 16, b >> 16, c >> 16) << 16,

    "cvt.u64.u32" => |a: u32| u64::from(a),
    "cvt.s64.s32" => |a: i32| i64::from(a),
    "cvt.rn.f32.u32" => |a: u32| a as f32,
    "cvt.rzi.u32.f32" => |a: f32| a as u32,
    "cvt.f32.f16" => |a: u32| f16_to_f32(a),
    "cvt.rn.f16.f32" => |a: f32| f32_to_f16(a),
    "cvt.rn.bf16.f32" => |a: f32| f32_to_bf16(a),
    "cvt.rn.f16x2.f32" => |high: f32, low: f32| f32_to_f16(high) << 16 | f32_to_f16(low),
    "cvt.rn.bf16x2.f32" => |high: f32, low: f32| f32_to_bf16(high) << 16 | f32_to_bf16(low),
}

#[inline(always)]
fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let select = |bits: u32, ones: u32, zeros: u32| bits & ones | !bits & zeros;
    let entry = |index: u32| (table >> index & 1).wrapping_neg();
    let by_c = |first: u32| select(c, entry(first + 1), entry(first));
    select(a, select(b, by_c(6), by_c(4)), select(b, by_c(2), by_c(0)))
}

#[inline(always)]
fn minimum(a: f32, b: f32) -> f32 {
    if b.is_nan() | (a < b) | (a == b) & a.is_sign_negative() { a } else { b }
}

/// The product is exact in `f32`, and the sum is rounded to an odd last bit if it is not exact.
/// Rounding that to `f16` gives the same result as rounding the true sum once.
#[inline(always)]
fn fma_f16(a: u32, b: u32, c: u32) -> u32 {
    let (product, c) = (f16_to_f32(a) * f16_to_f32(b), f16_to_f32(c));
    let sum = product + c;
    let c_part = sum - product;
    let residual = (product - (sum - c_part)) + (c - c_part);
    let truncated = sum.to_bits().wrapping_sub((sum.to_bits() ^ residual.to_bits()) >> 31);
    f32_to_f16(if residual.abs() > 0.0 { f32::from_bits(truncated | 1) } else { sum })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address_space::AddressSpace;
    use crate::ptx::memory::Memory;
    use crate::ptx::opcode::{Opcode, Type};
    use crate::ptx::scalar::Scalar;
    use crate::ptx::warp::Warp;

    /// Zeros, shift counts, infinities, NaNs, subnormal numbers, ties and the ends of each range.
    const EDGES: [u32; 20] = [
        0,
        1,
        31,
        32,
        64,
        256,
        0x8000_0000,
        0xffff_ffff,
        0x7fff_ffff,
        0x7f80_0000,
        0xff80_0000,
        0x3f80_1000,
        0x3f81_8000,
        0x477f_f000,
        0x3300_0000,
        0x387f_e000,
        0xc2fc_0000,
        0x7c00_fbff,
        0x3c01_0001,
        0x1000_3e00,
    ];

    #[test]
    fn every_twin_agrees_with_the_plain_definition() {
        let mut state = 1u64;
        let mut random_word = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let (choice, word) = (state >> 62, (state >> 28) as u32);
            [EDGES[word as usize % EDGES.len()], word % 70, word, word & 0x87ff_ffff | 0x3800_0000]
                [choice as usize]
        };
        let (addresses, mut warp) = (AddressSpace::default(), Warp::default());
        let mut memory = Memory::new(&addresses, 0);
        let registers = [2, 4, 6, 8, 10, 12].map(|low| Register { low, high: low + 1 });
        let [of_twin, of_plain, sources @ ..] = registers;
        warp.registers.reserve(14);
        warp.registers.active = u32::MAX;

        for &opcode in OPCODES {
            let scalar = Scalar::decode(&mut Opcode::new(opcode)).unwrap();
            let (output, sources) = (scalar.output, &sources[..scalar.inputs.len()]);
            let ops =
                [bind(opcode, of_twin, sources).unwrap(), scalar.bind_plain(of_plain, sources.to_vec())];
            for _ in 0..500 {
                for word in sources.iter().flat_map(|source| [source.low, source.high]) {
                    warp.registers.write(word, &std::array::from_fn(|_| random_word()));
                }
                ops.iter().for_each(|op| op(&mut warp, &mut memory).unwrap());
                for lane in 0..LANES {
                    let read = |register| warp.registers.read_lane(register, lane);
                    let result = |register| match output {
                        Type::Float(format) if format.decode(read(register)).is_nan() => None,
                        _ => Some(output.integer(read(register))),
                    };
                    let inputs = || sources.iter().map(|&source| read(source)).collect::<Vec<_>>();
                    assert_eq!(result(of_twin), result(of_plain), "{opcode} of {:x?}", inputs());
                }
            }
        }
    }
}
