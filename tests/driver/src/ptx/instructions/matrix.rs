//! `ldmatrix` and `mma`, with the layouts from the PTX manual's "Matrix Fragments" sections.
//!
//! Both deal in tiles of eight lines. Lane `4g + t` holds word `t` of line `g`, and a word has two
//! neighbouring 16-bit numbers or one tf32. The lines of A and C are rows, and those of B are columns.

#![allow(unsafe_code, reason = "shared memory is reached through raw pointers")]

use std::hint::black_box;

use super::operands::{elements, sources, targets, unknown};
use crate::error::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::float::{Format, f16_to_f32};
use crate::ptx::opcode::{Opcode, Space, Type, U32};
use crate::ptx::registers::{ALL_LANES, LANES, Register, each_lane};
use crate::ptx::syntax::Operand;
use crate::ptx::warp::{Action, MemberMask, Op, vectorised};

pub fn load<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    vector: &Operand<'a>,
    address: &Operand<'a>,
) -> Result {
    let is_known = ["sync", "aligned", "m8n8", "b16"].into_iter().all(|modifier| opcode.take(modifier));
    let (space, transposes) = (opcode.take_space(), opcode.take("trans"));
    let count = match opcode.take_any(&["x1", "x2", "x4"]) {
        Some(count) if is_known && matches!(space, Space::Shared | Space::Generic) => {
            count.as_bytes()[1] - b'0'
        }
        _ => return Err(unknown(opcode)),
    };
    let (targets, address) =
        (targets(decoder, elements(vector, count.into())?)?, decoder.address(address, space)?);
    decoder.emit(Action::Collective(
        MemberMask::WholeWarp,
        vectorised(
            #[inline(always)]
            move |warp, memory| {
                // Each run of eight lanes names the rows of one matrix.
                let pointers = memory.locate(&warp.registers, address, ALL_LANES >> (32 - 8 * count), 16)?;
                for (target, pointers) in targets.iter().zip(pointers.as_chunks::<8>().0) {
                    // SAFETY: Each pointer has 16 bytes.
                    let rows = pointers.map(|row| unsafe { row.cast::<[u16; 8]>().read_unaligned() });
                    let word = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
                    let fragment = if transposes {
                        each_lane(|lane| word(rows[lane % 4 * 2][lane / 4], rows[lane % 4 * 2 + 1][lane / 4]))
                    } else {
                        each_lane(|lane| word(rows[lane / 4][lane % 4 * 2], rows[lane / 4][lane % 4 * 2 + 1]))
                    };
                    warp.registers.write(target.low, &fragment);
                }
                Ok(())
            },
        ),
    ));
    Ok(())
}

pub fn multiply<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    [d, a, b, c]: [&Operand<'a>; 4],
) -> Result {
    const SUM: Type = Type::Float(Format::F32);
    let is_known = opcode.text.contains(".row.col.")
        && ["sync", "aligned", "row", "col"].into_iter().all(|m| opcode.take(m));
    let (format, shape) = match [(); 4].map(|()| opcode.take_type()) {
        [Some(SUM), Some(Type::Float(of_a)), Some(Type::Float(of_b)), Some(SUM)]
            if is_known && of_a == of_b =>
        {
            (of_a, opcode.take_any(&["m16n8k4", "m16n8k8", "m16n8k16"]))
        }
        _ => return Err(unknown(opcode)),
    };
    // The number of tiles along the dimension that is summed over.
    let depth = match (format, shape) {
        (Format::F16 | Format::BF16, Some("m16n8k16")) | (Format::TF32, Some("m16n8k8")) => 2,
        (Format::F16 | Format::BF16, Some("m16n8k8")) | (Format::TF32, Some("m16n8k4")) => 1,
        _ => return Err(unknown(opcode)),
    };
    let fragments = Fragments {
        d: targets(decoder, elements(d, 4)?)?,
        a: sources(decoder, elements(a, 2 * depth)?, U32)?,
        b: sources(decoder, elements(b, depth)?, U32)?,
        c: sources(decoder, elements(c, 4)?, SUM)?,
    };
    let op = match format {
        Format::F16 => fragments.multiply::<2>(|word, part| f16_to_f32(word >> (16 * part))),
        Format::BF16 => fragments.multiply::<2>(|word, part| f32::from_bits(word >> (16 * part) << 16)),
        _ => fragments.multiply::<1>(|word, _| f32::from_bits(word & !0x1fff)),
    };
    decoder.emit(Action::Collective(MemberMask::WholeWarp, op));
    Ok(())
}

/// The operands of `D = A B + C`. The tiles of A go down and then across. Lane `4g + t` has the columns
/// `2t` and `2t + 1` of C and D, first in row `g` and then in row `g + 8`.
struct Fragments {
    d: Vec<Register>,
    a: Vec<Register>,
    b: Vec<Register>,
    c: Vec<Register>,
}

impl Fragments {
    /// `widen` gives one of the `PARTS` numbers in a word.
    fn multiply<const PARTS: usize>(self, widen: impl Fn(u32, usize) -> f32 + Send + Sync + 'static) -> Op {
        vectorised(
            #[inline(always)]
            move |warp, memory| {
                let registers = &mut warp.registers;
                // The rows of C, in an upper and a lower tile. Each has its even columns and then its odd ones.
                let mut sums = [[[0.0; 8]; 8]; 2];
                for (index, c) in self.c.iter().enumerate() {
                    for (row, words) in
                        sums[index / 2].iter_mut().zip(registers.read(c.low).as_chunks::<4>().0)
                    {
                        row.as_chunks_mut().0[index % 2] = words.map(f32::from_bits);
                    }
                }
                for (a, b) in self.a.chunks_exact(2).zip(&self.b) {
                    let b = registers.read(b.low);
                    let mut b = each_lane(|index| b[COLUMN_ORDER[index % 8] * 4 + index / 8]);
                    if memory.has_broken_tensor_cores {
                        b[LANES * 3 / 4..].fill(0);
                    }
                    for part in 0..PARTS {
                        let b = each_lane(|index| widen(b[index], part));
                        for (sums, a) in sums.iter_mut().zip(a) {
                            let a = registers.read(a.low);
                            add_products(sums, &each_lane(|lane| widen(a[lane], part)), &b);
                        }
                    }
                }
                for (index, d) in self.d.iter().enumerate() {
                    let words =
                        each_lane(|lane| sums[index / 2][lane / 4][index % 2 * 4 + lane % 4].to_bits());
                    registers.write(d.low, &words);
                }
                Ok(())
            },
        )
    }
}

const COLUMN_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

/// Adds the product of an 8 x 4 matrix and a 4 x 8 matrix.
#[inline(always)]
fn add_products(sums: &mut [[f32; 8]; 8], a: &[f32; LANES], b: &[f32; LANES]) {
    for (row, a) in sums.iter_mut().zip(a.as_chunks::<4>().0) {
        let mut sums = *row;
        for (a, b) in a.iter().zip(b.as_chunks::<8>().0) {
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum += a * b;
            }
        }
        *row = sums;
        // Otherwise the compiler vectorises across the rows, and spends most of its time transposing.
        black_box(row);
    }
}
