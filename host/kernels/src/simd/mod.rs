//! The vector that kernels are written for: sixteen `f32` lanes, on every instruction set.
//!
//! One width gives one memory layout and one order of summation. It is a register in AVX-512, two
//! in AVX2, four in NEON and an array elsewhere.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

use std::f32::consts::LOG2_E;

pub(crate) const LANES: usize = 16;
pub(crate) const CACHE_LINE_BYTES: usize = 64;

/// Combines the halves of a vector, then the halves of the result, and so on down to one lane.
macro_rules! fold_lanes {
    ($s:ident, $combine:ident, $v:ident) => {{
        let v = $s.$combine($v, $s.swap_lanes::<8>($v));
        let v = $s.$combine(v, $s.swap_lanes::<4>(v));
        let v = $s.$combine(v, $s.swap_lanes::<2>(v));
        $s.to_array($s.$combine(v, $s.swap_lanes::<1>(v)))[0]
    }};
}

/// An instruction set. Holding a value of the type proves that this CPU has it.
///
/// Code that uses the methods must be `#[inline(always)]` all the way up to an [`enter`], or each
/// intrinsic becomes a function call.
///
/// [`enter`]: Simd::enter
pub(crate) trait Simd: Copy + Send + Sync {
    /// Sixteen `f32` lanes.
    type V: Copy;
    /// Sixteen words, each an integer or four bytes.
    type W: Copy;

    /// How many values of [`Simd::V`] the registers hold.
    const REGISTERS: usize = 8;
    /// Whether there is an instruction for [`Simd::dot_bf16`].
    const HAS_BF16_DOT: bool = false;
    /// Whether a lane of [`Simd::dot_bytes`] is two wrapping sums of 16 bits, one for each pair of bytes.
    const HAS_NARROW_SUMS: bool = false;
    /// What [`Simd::dot_bytes`] subtracts from each byte of `w` first, for an instruction that takes them signed.
    const BYTE_EXCESS: i32 = 0;

    /// Calls `f`, compiled for this instruction set.
    fn enter<T>(self, f: impl FnOnce() -> T) -> T;

    fn splat(self, x: f32) -> Self::V;
    fn load(self, x: &[f32; LANES]) -> Self::V;
    fn load_f16(self, x: &[u16; LANES]) -> Self::V;
    /// The bf16 in the low half of each word.
    fn load_low_bf16(self, x: &[u32; LANES]) -> Self::V;
    /// The bf16 in the high half of each word.
    fn load_high_bf16(self, x: &[u32; LANES]) -> Self::V;
    fn to_array(self, v: Self::V) -> [f32; LANES];
    fn to_f16(self, v: Self::V) -> [u16; LANES];

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// Moves the low bits of each lane into its exponent field.
    fn shift_to_exponent(self, v: Self::V) -> Self::V;

    fn splat_word(self, x: i32) -> Self::W;
    fn load_words(self, x: &[u32; LANES]) -> Self::W;
    /// `into | (from >> down & mask) << up`.
    fn or_bits(self, into: Self::W, from: Self::W, down: u32, mask: u32, up: u32) -> Self::W;
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W;
    /// Adds to each lane the dot product of its unsigned bytes in `w` with the signed bytes in `x`, which are
    /// above -128.
    fn dot_bytes(self, sum: Self::W, w: Self::W, x: u32) -> Self::W;
    fn to_floats(self, integers: Self::W) -> Self::V;

    /// Makes one integer of each lane that [`Simd::dot_bytes`] gave.
    #[inline(always)]
    fn widen_sums(self, sums: Self::W) -> Self::W {
        sums
    }

    #[inline(always)]
    fn abs(self, v: Self::V) -> Self::V {
        self.max(v, self.sub(self.splat(0.0), v))
    }

    /// Exchanges the lanes whose indices differ in `BIT`, which is 1, 2, 4 or 8.
    #[inline(always)]
    fn swap_lanes<const BIT: usize>(self, v: Self::V) -> Self::V {
        let lanes = self.to_array(v);
        self.load(&std::array::from_fn(|i| lanes[i ^ BIT]))
    }

    /// The lowest byte of each lane's bits.
    #[inline(always)]
    fn to_low_bytes(self, v: Self::V) -> [u8; LANES] {
        self.to_array(v).map(|x| x.to_bits() as u8)
    }

    #[inline(always)]
    fn to_bf16(self, v: Self::V) -> [u16; LANES] {
        self.to_array(v).map(|x| half::bf16::from_f32(x).to_bits())
    }

    /// Adds to each lane the dot product of its pair of bf16 in `w` with the pair in `x`.
    #[inline(always)]
    fn dot_bf16(self, sum: Self::V, w: &[u32; LANES], x: u32) -> Self::V {
        let sum = self.mul_add(self.load_high_bf16(w), self.splat(f32::from_bits(x & 0xffff_0000)), sum);
        self.mul_add(self.load_low_bf16(w), self.splat(f32::from_bits(x << 16)), sum)
    }

    /// Loads the start of `x`, and fills the lanes past its end with `fill`.
    #[inline(always)]
    fn load_or(self, x: &[f32], fill: f32) -> Self::V {
        if let Some(whole) = x.first_chunk() {
            return self.load(whole);
        }
        let mut padded = [fill; LANES];
        padded[..x.len()].copy_from_slice(x);
        self.load(&padded)
    }

    /// Writes as many lanes as fit at the start of `out`.
    #[inline(always)]
    fn store(self, v: Self::V, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.to_array(v),
            None => out.copy_from_slice(&self.to_array(v)[..out.len()]),
        }
    }

    #[inline(always)]
    fn sum_lanes(self, v: Self::V) -> f32 {
        fold_lanes!(self, add, v)
    }

    #[inline(always)]
    fn max_lane(self, v: Self::V) -> f32 {
        fold_lanes!(self, max, v)
    }

    /// `e^x` to about 3 parts in 10^7. It is exactly 1 at 0, and exactly 0 from -88 down and for
    /// NaN, which masks rely on. It stops growing at 88.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2_HEAD: f32 = 355.0 / 512.0;
        const LN_2_TAIL: f32 = (std::f64::consts::LN_2 - LN_2_HEAD as f64) as f32;

        let x = self.min(self.max(x, self.splat(-88.0)), self.splat(88.0));
        let rounded = self.mul_add(x, self.splat(LOG2_E), self.splat(ROUNDER));
        let n = self.sub(rounded, self.splat(ROUNDER));
        let r = self.mul_add(n, self.splat(-LN_2_TAIL), self.mul_add(n, self.splat(-LN_2_HEAD), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(coefficient));
        }
        self.mul(series, self.shift_to_exponent(rounded))
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Runs a block for each of some constants. The compiler would not unroll such long loops, and the bit fields and
/// registers that the constants select would then be chosen at run time.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the CPU has these instructions. Loads are unaligned and read
            // just the array they are given, and `transmute` is between plain numbers.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
