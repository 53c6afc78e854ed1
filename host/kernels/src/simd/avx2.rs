//! AVX2 with FMA and F16C: Haswell, Zen and later.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Simd, intrinsics};

/// With `VNNI`, bytes are multiplied by AVX-VNNI's `vpdpbusd`: Alder Lake and later, and Zen 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type V = [__m256; 2];
type W = [__m256i; 2];

/// Evaluates an expression for the lower and the upper eight lanes.
macro_rules! halves {
    ($h:ident => $half:expr) => {{
        let mut $h = 0;
        let lower = $half;
        $h += 1;
        [lower, $half]
    }};
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type V = V;
    type W = W;
    const HAS_NARROW_SUMS: bool = !VNNI;

    #[inline(always)]
    fn enter<T>(self, f: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enabled_with_vnni<T>(f: impl FnOnce() -> T) -> T {
            f()
        }
        // SAFETY: `detect` found these features.
        unsafe { if const { VNNI } { enabled_with_vnni(f) } else { enabled(f) } }
    }

    intrinsics! {
        fn splat(x: f32) -> V = [_mm256_set1_ps(x); 2];
        fn load(x: &[f32; LANES]) -> V = halves!(h => _mm256_loadu_ps(x[8 * h..].as_ptr()));
        fn load_f16(x: &[u16; LANES]) -> V = halves!(h => _mm256_cvtph_ps(_mm_loadu_si128(x[8 * h..].as_ptr().cast())));
        fn load_low_bf16(x: &[u32; LANES]) -> V = halves!(h =>
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_loadu_si256(x[8 * h..].as_ptr().cast()))));
        fn load_high_bf16(x: &[u32; LANES]) -> V = halves!(h =>
            _mm256_and_ps(_mm256_loadu_ps(x[8 * h..].as_ptr().cast()), _mm256_castsi256_ps(_mm256_set1_epi32(!0xffff))));
        fn to_array(v: V) -> [f32; LANES] = transmute::<V, [f32; LANES]>(v);
        fn to_f16(v: V) -> [u16; LANES] =
            transmute::<[__m128i; 2], [u16; LANES]>(halves!(h => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v[h])));
        fn add(a: V, b: V) -> V = halves!(h => _mm256_add_ps(a[h], b[h]));
        fn sub(a: V, b: V) -> V = halves!(h => _mm256_sub_ps(a[h], b[h]));
        fn mul(a: V, b: V) -> V = halves!(h => _mm256_mul_ps(a[h], b[h]));
        fn div(a: V, b: V) -> V = halves!(h => _mm256_div_ps(a[h], b[h]));
        fn mul_add(a: V, b: V, c: V) -> V = halves!(h => _mm256_fmadd_ps(a[h], b[h], c[h]));
        fn max(a: V, b: V) -> V = halves!(h => _mm256_max_ps(a[h], b[h]));
        fn min(a: V, b: V) -> V = halves!(h => _mm256_min_ps(a[h], b[h]));
        fn shift_to_exponent(v: V) -> V =
            halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v[h]))));
        fn splat_word(x: i32) -> W = [_mm256_set1_epi32(x); 2];
        fn load_words(x: &[u32; LANES]) -> W = halves!(h => _mm256_loadu_si256(x[8 * h..].as_ptr().cast()));
        fn or_bits(into: W, from: W, down: u32, mask: u32, up: u32) -> W = halves!(h => {
            let [down, mask, up] = [_mm256_set1_epi32(down as i32), _mm256_set1_epi32(mask as i32), _mm256_set1_epi32(up as i32)];
            _mm256_or_si256(into[h], _mm256_sllv_epi32(_mm256_and_si256(_mm256_srlv_epi32(from[h], down), mask), up))
        });
        fn add_words(a: W, b: W) -> W = halves!(h => _mm256_add_epi32(a[h], b[h]));
        fn dot_bytes(sum: W, w: W, x: u32) -> W = halves!(h => {
            let x = _mm256_set1_epi32(x.cast_signed());
            if VNNI { _mm256_dpbusd_avx_epi32(sum[h], w[h], x) } else { _mm256_add_epi16(sum[h], _mm256_maddubs_epi16(w[h], x)) }
        });
        fn widen_sums(sums: W) -> W = if VNNI { sums } else { halves!(h => _mm256_madd_epi16(sums[h], _mm256_set1_epi16(1))) };
        fn to_floats(integers: W) -> V = halves!(h => _mm256_cvtepi32_ps(integers[h]));
    }
}
