//! AVX-512 with VNNI: Cascade Lake, Ice Lake, Zen 4 and later.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Simd, intrinsics};

/// With `BF16`, bf16 weights are multiplied by `vdpbf16ps`: Zen 4, Cooper Lake, Sapphire Rapids and later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512<const BF16: bool>(());

impl<const BF16: bool> Avx512<BF16> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type V = __m512;
    type W = __m512i;
    const REGISTERS: usize = 32;
    const HAS_BF16_DOT: bool = BF16;

    #[inline(always)]
    fn enter<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni,avx512bf16")]
        fn enabled_with_bf16<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `detect` found these features.
        unsafe { if const { BF16 } { enabled_with_bf16(f) } else { enabled(f) } }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn load(x: &[f32; LANES]) -> __m512 = _mm512_loadu_ps(x.as_ptr());
        fn load_f16(x: &[u16; LANES]) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(x.as_ptr().cast()));
        fn load_low_bf16(x: &[u32; LANES]) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_loadu_si512(x.as_ptr().cast())));
        fn load_high_bf16(x: &[u32; LANES]) -> __m512 =
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(x.as_ptr().cast()), _mm512_set1_epi32(!0xffff)));
        fn to_array(v: __m512) -> [f32; LANES] = transmute::<__m512, [f32; LANES]>(v);
        fn to_f16(v: __m512) -> [u16; LANES] =
            transmute::<__m256i, [u16; LANES]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v));
        fn to_bf16(v: __m512) -> [u16; LANES] = {
            assert!(BF16);
            transmute::<__m256bh, [u16; LANES]>(_mm512_cvtneps_pbh(v))
        };
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn shift_to_exponent(v: __m512) -> __m512 = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v)));
        fn dot_bf16(sum: __m512, w: &[u32; LANES], x: u32) -> __m512 = {
            assert!(BF16);
            let w = transmute::<__m512i, __m512bh>(_mm512_loadu_si512(w.as_ptr().cast()));
            _mm512_dpbf16_ps(sum, w, transmute::<__m512i, __m512bh>(_mm512_set1_epi32(x.cast_signed())))
        };
        fn splat_word(x: i32) -> __m512i = _mm512_set1_epi32(x);
        fn load_words(x: &[u32; LANES]) -> __m512i = _mm512_loadu_si512(x.as_ptr().cast());
        fn or_bits(into: __m512i, from: __m512i, down: u32, mask: u32, up: u32) -> __m512i = {
            let [down, mask, up] = [_mm512_set1_epi32(down as i32), _mm512_set1_epi32(mask as i32), _mm512_set1_epi32(up as i32)];
            _mm512_or_si512(into, _mm512_sllv_epi32(_mm512_and_si512(_mm512_srlv_epi32(from, down), mask), up))
        };
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn dot_bytes(sum: __m512i, w: __m512i, x: u32) -> __m512i = _mm512_dpbusd_epi32(sum, w, _mm512_set1_epi32(x.cast_signed()));
        fn to_floats(integers: __m512i) -> __m512 = _mm512_cvtepi32_ps(integers);
    }
}
