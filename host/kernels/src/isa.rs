//! The instruction sets that the kernels are compiled for, and which of them this CPU has.

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
use crate::simd::portable::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) IsaKind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IsaKind {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(Neon<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    Portable(Portable),
}

/// Evaluates `$body`, compiled for `$isa`, with `$s` as its [`Simd`](crate::simd::Simd).
macro_rules! with_simd {
    ($isa:expr, $s:ident => $body:expr) => {
        with_simd!($isa, $s => $body,
            #[cfg(target_arch = "x86_64")] Avx512
            #[cfg(target_arch = "x86_64")] Avx512Vnni
            #[cfg(target_arch = "x86_64")] AvxVnni
            #[cfg(target_arch = "x86_64")] Avx2
            #[cfg(target_arch = "aarch64")] NeonDot
            #[cfg(target_arch = "aarch64")] Neon
            Portable
        )
    };
    ($isa:expr, $s:ident => $body:expr, $($(#[$target:meta])? $kind:ident)*) => {
        match $isa.0 {
            $($(#[$target])? $crate::isa::IsaKind::$kind($s) => $s.enter(#[inline(always)] || $body),)*
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Plain Rust, which runs on any CPU.
    pub const PORTABLE: Isa = Isa(IsaKind::Portable(Portable));

    /// Every instruction set that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(IsaKind::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaKind::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(IsaKind::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(IsaKind::NeonDot),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(IsaKind::Neon),
            Some(IsaKind::Portable(Portable)),
        ];
        kinds.into_iter().flatten().map(Isa)
    }

    /// The name that `BULKHEAD_ISA` takes.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            IsaKind::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            IsaKind::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            IsaKind::NeonDot(_) => "neon-dot",
            #[cfg(target_arch = "aarch64")]
            IsaKind::Neon(_) => "neon",
            IsaKind::Portable(_) => "portable",
        }
    }
}
