//! `mma` and `ldmatrix` against a plain product. The layouts are the PTX manual's formulas.

use crate::support::Fixture;

/// Small whole numbers, which every format holds exactly.
fn a(row: usize, k: usize) -> f32 {
    ((row * 7 + k * k * 3 + row * k) % 23) as f32 - 11.0
}

fn b(k: usize, column: usize) -> f32 {
    ((k * 5 + column * column + 2 * k * column) % 19) as f32 - 9.0
}

fn c(row: usize, column: usize) -> f32 {
    (row * 8 + column) as f32
}

fn bf16(number: f32) -> u32 {
    number.to_bits() >> 16
}

fn f16(number: f32) -> u32 {
    let bits = number.to_bits();
    if number == 0.0 { 0 } else { bits >> 31 << 15 | ((bits & 0x7fff_ffff) - (112 << 23)) >> 13 }
}

/// Four words for each lane, from `groupID`, `threadID_in_group` and the register's number.
fn fragments(word: impl Fn(usize, usize, usize) -> u32) -> Vec<u32> {
    (0..128).map(|index| word(index / 16, index / 4 % 4, index % 4)).collect()
}

fn accumulators(element: impl Fn(usize, usize) -> f32) -> Vec<u32> {
    fragments(|group, thread, i| element(group + if i < 2 { 0 } else { 8 }, thread * 2 + (i & 1)).to_bits())
}

fn plain_product(depth: usize) -> Vec<u32> {
    accumulators(|row, column| c(row, column) + (0..depth).map(|k| a(row, k) * b(k, column)).sum::<f32>())
}

/// `load` gets A into `%r4` to `%r7` and B into `%r8` and `%r9`, from the operands that follow C.
fn multiply(fixture: &Fixture, shape: &str, ty: &str, load: &str, operands: [Vec<u32>; 2]) -> Vec<u32> {
    let body = format!(
        "mad.wide.u32 %d0, %t, 16, %data; ld.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d0]; {load}
        mma.sync.aligned.{shape}.row.col.f32.{ty}.{ty}.f32
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}}, {{%r0, %r1, %r2, %r3}};
        st.v4.u32 [%d0], {{%r0, %r1, %r2, %r3}};"
    );
    fixture.run(&body, 32, &[accumulators(c), operands.concat()].concat())[..128].to_vec()
}

const LOAD_FRAGMENTS: &str = "ld.v4.u32 {%r4, %r5, %r6, %r7}, [%d0+512]; ld.v2.u32 {%r8, %r9}, [%d0+1024];";

#[test]
fn products_of_16_bit_numbers() {
    for (ty, encode) in [("f16", f16 as fn(f32) -> u32), ("bf16", bf16)] {
        let pairs = |element: fn(usize, usize, usize) -> f32| {
            fragments(|g, t, word| {
                encode(element(g, t, 2 * word)) | encode(element(g, t, 2 * word + 1)) << 16
            })
        };
        let operands = [
            pairs(|g, t, i| {
                a(
                    if i < 2 || (4..6).contains(&i) { g } else { g + 8 },
                    t * 2 + (i & 1) + if i < 4 { 0 } else { 8 },
                )
            }),
            pairs(|g, t, i| b(t * 2 + (i & 1) + if i < 2 { 0 } else { 8 }, g)),
        ];
        let fixture = Fixture::new();
        assert_eq!(multiply(&fixture, "m16n8k16", ty, LOAD_FRAGMENTS, operands.clone()), plain_product(16));
        fixture.gpu.break_tensor_cores();
        assert_ne!(multiply(&fixture, "m16n8k16", ty, LOAD_FRAGMENTS, operands), plain_product(16));
    }
}

#[test]
fn tf32_ignores_the_low_bits() {
    let operands = [
        fragments(|g, t, i| a([g, g + 8, g, g + 8][i], [t, t, t + 4, t + 4][i]).to_bits() | 0x1fff),
        fragments(|g, t, i| b(t + 4 * i, g).to_bits()),
    ];
    assert_eq!(multiply(&Fixture::new(), "m16n8k8", "tf32", LOAD_FRAGMENTS, operands), plain_product(8));
}

#[test]
fn ldmatrix_makes_fragments_of_row_major_matrices() {
    let row_major = |element: fn(usize, usize) -> f32| {
        (0..128).map(|i| f16(element(i / 8, i % 8 * 2)) | f16(element(i / 8, i % 8 * 2 + 1)) << 16).collect()
    };
    // Both matrices have 16 rows of 32 bytes, and a lane names half a row.
    let load = "mov.u32 %r10, dynamic; mad.lo.u32 %r11, %t, 16, %r10;
        cp.async.cg.shared.global [%r11], [%d0+512], 16; cp.async.cg.shared.global [%r11+512], [%d0+1024], 16;
        cp.async.wait_all; bar.sync 0;
        rem.u32 %r11, %t, 16; div.u32 %r12, %t, 16; mad.lo.u32 %r10, %r11, 32, %r10; mad.lo.u32 %r10, %r12, 16, %r10;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r10];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r8, %r9}, [%r10+512];";
    assert_eq!(
        multiply(&Fixture::new(), "m16n8k16", "f16", load, [row_major(a), row_major(b)]),
        plain_product(16)
    );
}
