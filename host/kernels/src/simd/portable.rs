//! Plain arrays, which the compiler vectorises for whatever it targets.

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

type V = [f32; LANES];
type W = [u32; LANES];

/// Defines methods of [`Simd`] by what they give in lane `i`.
macro_rules! lanewise {
    ($i:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            std::array::from_fn(|$i| $lane)
        }
    )*};
}

impl Simd for Portable {
    type V = V;
    type W = W;

    #[inline(never)]
    fn enter<T>(self, f: impl FnOnce() -> T) -> T {
        f()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> V {
        [x; LANES]
    }

    #[inline(always)]
    fn splat_word(self, x: i32) -> W {
        [x.cast_unsigned(); LANES]
    }

    // Inlined into every tile, this method would take longer to compile than the rest of the crate.
    #[inline(never)]
    fn dot_bytes(self, sum: W, w: W, x: u32) -> W {
        std::array::from_fn(|i| sum[i].wrapping_add_signed(dot_word(w[i], x)))
    }

    lanewise! { i:
        fn load(x: &V) -> V = x[i];
        fn load_f16(x: &[u16; LANES]) -> V = widen_f16(x[i]);
        fn load_low_bf16(x: &[u32; LANES]) -> V = f32::from_bits(x[i] << 16);
        fn load_high_bf16(x: &[u32; LANES]) -> V = f32::from_bits(x[i] & 0xffff_0000);
        fn to_array(v: V) -> V = v[i];
        fn to_f16(v: V) -> [u16; LANES] = f16::from_f32(v[i]).to_bits();
        fn add(a: V, b: V) -> V = a[i] + b[i];
        fn sub(a: V, b: V) -> V = a[i] - b[i];
        fn mul(a: V, b: V) -> V = a[i] * b[i];
        fn div(a: V, b: V) -> V = a[i] / b[i];
        // Where the target has no fused instruction, `f32::mul_add` is a slow library call.
        fn mul_add(a: V, b: V, c: V) -> V = a[i] * b[i] + c[i];
        fn max(a: V, b: V) -> V = if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: V, b: V) -> V = if a[i] < b[i] { a[i] } else { b[i] };
        fn shift_to_exponent(v: V) -> V = f32::from_bits(v[i].to_bits() << 23);
        fn load_words(x: &W) -> W = x[i];
        fn or_bits(into: W, from: W, down: u32, mask: u32, up: u32) -> W = into[i] | (from[i] >> down & mask) << up;
        fn add_words(a: W, b: W) -> W = a[i].wrapping_add(b[i]);
        fn to_floats(integers: W) -> V = integers[i].cast_signed() as f32;
    }
}

#[inline(always)]
fn dot_word(unsigned: u32, signed: u32) -> i32 {
    let product = |shift: u32| i32::from((unsigned >> shift) as u8) * i32::from((signed >> shift) as i8);
    product(0) + product(8) + product(16) + product(24)
}

/// Exact for finite numbers, and free of the branches that keep `f16::to_f32` from vectorising.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(bits);
    f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * REBIAS
}
