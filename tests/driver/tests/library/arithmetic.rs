//! The scalar instructions that are easy to get wrong. The results follow from the PTX manual.

use crate::support::Fixture;

/// Each line of PTX leaves its result in `%r0`.
fn check(cases: &[(&str, u32)]) {
    let fixture = Fixture::new();
    for &(code, expected) in cases {
        let result = fixture.run(&format!("{code}; st.global.u32 [%data], %r0;"), 1, &[0, 0x8081_82f3])[0];
        assert_eq!(result, expected, "{code} gave {result:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 40", u32::MAX),
        ("shr.u32 %r0, -8, 1", 0x7fff_fffc),
        ("mul.hi.s32 %r0, -2, 3", u32::MAX),
        ("mul.hi.u32 %r0, -2, 3", 2),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", 0xffff_fffe),
        ("mul.wide.s16 %r0, -2, 3", -6i32 as u32),
        ("mul24.lo.s32 %r0, 0xffffff, 5", -5i32 as u32),
        ("div.s32 %r0, -7, 2", -3i32 as u32),
        ("rem.s32 %r0, -7, 2", u32::MAX),
        ("add.sat.s32 %r0, 0x7fffffff, 1", 0x7fff_ffff),
        ("clz.b64 %r0, 1", 63),
        ("clz.b32 %r0, 0", 32),
        ("popc.b32 %r0, -1", 32),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("bfind.s32 %r0, -5", 2),
        ("bfind.shiftamt.u32 %r0, 0", u32::MAX),
        ("bfe.s32 %r0, 0xf0, 4, 4", u32::MAX),
        ("bfe.s32 %r0, 0x80000000, 30, 8", 0xffff_fffe),
        ("bfe.u32 %r0, 0x80000000, 30, 8", 2),
        ("bfi.b32 %r0, 0xab, 0x11111111, 28, 8", 0xb111_1111),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8740", 0xff77_4480),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 5, 9, 40", 9),
        ("dp4a.s32.u32 %r0, 0xff02, 0xff03, 1", -248i32 as u32),
        ("setp.lt.s32 %p0, -1, 0; setp.lo.or.u32 %p1, -1, 0, !%p0; selp.u32 %r0, 1, 2, %p1", 2),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("add.rn.f32 %r0, 0f3F800000, 0f33800000", 0x3f80_0000),
        ("add.rp.f32 %r0, 0f3F800000, 0f00000001", 0x3f80_0001),
        ("add.rz.f32 %r0, 0f3F800000, 0f80000001", 0x3f7f_ffff),
        ("sub.rm.f32 %r0, 1.0, 1.0", 0x8000_0000),
        ("mul.rz.f32 %r0, 0f7F000000, 4.0", 0x7f7f_ffff),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", 0x8000_0000),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("add.sat.f32 %r0, 0.75, 0.75", 0x3f80_0000),
        ("div.rn.f32 %r0, 1.0, 3.0", 0x3eaa_aaab),
        ("div.rz.f32 %r0, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("max.f32 %r0, 0f7FC00000, 2.0", 0x4000_0000),
        ("max.NaN.f32 %r0, 0f7FC00000, 2.0", 0x7fff_ffff),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 %r0, -1.0, 2.0", 0xc000_0000),
        ("ex2.approx.ftz.f32 %r0, -127.0", 0),
        ("set.ne.u32.f32 %r0, 0f7FC00000, 1.0", 0),
        ("set.neu.u32.f32 %r0, 0f7FC00000, 1.0", u32::MAX),
        // The product is a tie, which only the tiny addend breaks.
        ("fma.rn.f16x2 %r0, 0x3c013c01, 0x5e005e00, 0x00008001", 0x5e02_5e01),
        ("div.rp.f64 %d0, 1.0, 3.0; cvt.u32.u64 %r0, %d0", 0x5555_5556),
        ("add.rz.f64 %d0, 1.0, 0d8000000000000001; cvt.u32.u64 %r0, %d0", u32::MAX),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rn.f16x2.f32 %r0, 1.0, -2.0", 0x3c00_c000),
        ("cvt.rn.f16x2.f32 %r0, 65520.0, 0f33000001", 0x7c00_0001),
        ("cvt.rz.relu.f16x2.f32 %r0, 70000.0, -1.0", 0x7bff_0000),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3f80_3f82),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3f80_2000),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0", 0x3380_0000),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rmi.s32.f32 %r0, -0.5", u32::MAX),
        ("cvt.rzi.u32.f32 %r0, -5.0", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001", 0x5f00_0001),
        ("cvt.s32.s8 %r0, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, 300", 255),
    ]);
}

#[test]
fn moves_and_address_spaces() {
    check(&[
        ("ld.global.s8 %r0, [%data+4]", 0xffff_fff3),
        ("ld.global.nc.s16 %d0, [%data+6]; mov.b64 {%r1, %r0}, %d0", u32::MAX),
        ("ld.v2.u16 {%h0, %h1}, [%data+4]; mov.b32 %r0, {%h1, %h0}", 0x82f3_8081),
        ("mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; } add.u32 %r0, %r0, WARP_SZ", 33),
        ("ld.global.u32 %r0, [table+4]", -8i32 as u32),
        ("st.shared.u32 [dynamic+8], 5; cvta.shared.u64 %d0, dynamic; ld.u32 %r0, [%d0+8]", 5),
        ("ld.shared.u32 %r0, [dynamic]", u32::MAX),
        (
            "atom.cas.b32 %r1, [%data+4], 0x808182f3, 4; atom.inc.u32 %r1, [%data+4], 4; ld.u32 %r0, [%data+4]",
            0,
        ),
    ]);
}
