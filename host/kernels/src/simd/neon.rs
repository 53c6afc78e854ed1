//! NEON, which every 64-bit Arm CPU has.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Simd, intrinsics};

/// With `DOT`, bytes are multiplied by `sdot`: Cortex-A55 and A75, Neoverse, Apple's M1, and later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub(crate) fn detect() -> Option<Self> {
        let present =
            is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }
}

type V = [float32x4_t; 4];
type W = [uint32x4_t; 4];

/// Evaluates an expression for each four lanes.
macro_rules! quarters {
    ($q:ident => $quarter:expr) => {
        quarters!($q => $quarter, 0 1 2 3)
    };
    ($q:ident => $quarter:expr, $($index:literal)*) => {
        [$({ let $q = $index; $quarter }),*]
    };
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type V = V;
    type W = W;
    const BYTE_EXCESS: i32 = 128;

    #[inline(never)]
    fn enter<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn enabled<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `detect` found this feature.
        if DOT { unsafe { enabled(f) } } else { f() }
    }

    intrinsics! {
        fn splat(x: f32) -> V = [vdupq_n_f32(x); 4];
        fn load(x: &[f32; LANES]) -> V = quarters!(q => vld1q_f32(x[4 * q..].as_ptr()));
        fn load_f16(x: &[u16; LANES]) -> V = quarters!(q => widen(vld1_u16(x[4 * q..].as_ptr())));
        fn load_low_bf16(x: &[u32; LANES]) -> V =
            quarters!(q => vreinterpretq_f32_u32(vshlq_n_u32::<16>(vld1q_u32(x[4 * q..].as_ptr()))));
        fn load_high_bf16(x: &[u32; LANES]) -> V =
            quarters!(q => vreinterpretq_f32_u32(vandq_u32(vld1q_u32(x[4 * q..].as_ptr()), vdupq_n_u32(!0xffff))));
        fn to_array(v: V) -> [f32; LANES] = transmute::<V, [f32; LANES]>(v);
        fn to_f16(v: V) -> [u16; LANES] = transmute::<[uint16x4_t; 4], [u16; LANES]>(quarters!(q => narrow(v[q])));
        fn add(a: V, b: V) -> V = quarters!(q => vaddq_f32(a[q], b[q]));
        fn sub(a: V, b: V) -> V = quarters!(q => vsubq_f32(a[q], b[q]));
        fn mul(a: V, b: V) -> V = quarters!(q => vmulq_f32(a[q], b[q]));
        fn div(a: V, b: V) -> V = quarters!(q => vdivq_f32(a[q], b[q]));
        fn mul_add(a: V, b: V, c: V) -> V = quarters!(q => vfmaq_f32(c[q], a[q], b[q]));
        // `fmax` and `fmin` would keep a NaN.
        fn max(a: V, b: V) -> V = quarters!(q => vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]));
        fn min(a: V, b: V) -> V = quarters!(q => vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q]));
        fn shift_to_exponent(v: V) -> V =
            quarters!(q => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(v[q]))));
        fn splat_word(x: i32) -> W = [vdupq_n_u32(x.cast_unsigned()); 4];
        fn load_words(x: &[u32; LANES]) -> W = quarters!(q => vld1q_u32(x[4 * q..].as_ptr()));
        fn or_bits(into: W, from: W, down: u32, mask: u32, up: u32) -> W = quarters!(q => {
            let bits = vandq_u32(vshlq_u32(from[q], vdupq_n_s32(-down.cast_signed())), vdupq_n_u32(mask));
            vorrq_u32(into[q], vshlq_u32(bits, vdupq_n_s32(up.cast_signed())))
        });
        fn add_words(a: W, b: W) -> W = quarters!(q => vaddq_u32(a[q], b[q]));
        fn dot_bytes(sum: W, w: W, x: u32) -> W = quarters!(q => {
            let w = veorq_s8(vreinterpretq_s8_u32(w[q]), vdupq_n_s8(i8::MIN));
            let (sum, x) = (vreinterpretq_s32_u32(sum[q]), vreinterpretq_s8_u32(vdupq_n_u32(x)));
            vreinterpretq_u32_s32(if DOT {
                sdot(sum, w, x)
            } else {
                // Two products fit in 16 bits, since no byte of `x` is -128.
                vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)))
            })
        });
        fn to_floats(integers: W) -> V = quarters!(q => vcvtq_f32_s32(vreinterpretq_s32_u32(integers[q])));
    }
}

/// Stable Rust has no intrinsic for `sdot`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: this function requires the instruction, which touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction is part of NEON, and touches only these registers.
    unsafe {
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
    };
    floats
}

#[inline(always)]
fn narrow(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: the instruction is part of NEON, and touches only these registers.
    unsafe {
        asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack))
    };
    halves
}
