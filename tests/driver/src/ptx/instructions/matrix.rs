//! `ldmatrix` and `mma`, with the layouts from the PTX manual's "Matrix Fragments" sections.
//!
//! Both deal in tiles of eight lines. Lane `4g + t` holds word `t` of line `g`, and a word has two
//! neighbouring 16-bit numbers or one tf32. The lines of A and C are rows, and those of B are columns.

#![allow(unsafe_code, reason = "shared memory is reached through raw pointers")]

use super::{elements, sources, targets, unknown};
use crate::error::Result;
use crate::ptx::decode::Decoder;
use crate::ptx::float::{Format, f16_to_f32};
use crate::ptx::opcode::{Opcode, Space, Type, U32};
use crate::ptx::registers::{ALL_LANES, LANES, Register, each_lane};
use crate::ptx::syntax::Operand;
use crate::ptx::warp::{Action, Members, Op, vectorised};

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
    decoder.emit(Action::Together(
        Members::WholeWarp,
        vectorised(
            #[inline(always)]
            move |warp, memory| {
                // Each run of eight lanes names the rows of one matrix.
                let pointers = memory.locate(warp, address, ALL_LANES >> (32 - 8 * count), 16)?;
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
    decoder.emit(Action::Together(Members::WholeWarp, op));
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
                let mut sums = [[0.0; LANES]; 4];
                for (sum, c) in sums.iter_mut().zip(&self.c) {
                    *sum = registers.read(c.low).map(f32::from_bits);
                }
                for (a, b) in self.a.chunks_exact(2).zip(&self.b) {
                    let words = [registers.read(a[0].low), registers.read(a[1].low), registers.read(b.low)];
                    let mut numbers = [[[0.0; LANES]; 3]; PARTS];
                    for (part, tiles) in numbers.iter_mut().enumerate() {
                        for (tile, words) in tiles.iter_mut().zip(words) {
                            *tile = each_lane(|lane| widen(words[lane], part));
                        }
                    }
                    for [upper, lower, columns] in &numbers {
                        add_products::<0>(&mut sums, upper, lower, columns);
                        add_products::<1>(&mut sums, upper, lower, columns);
                        add_products::<2>(&mut sums, upper, lower, columns);
                        if !memory.has_broken_tensor_cores {
                            add_products::<3>(&mut sums, upper, lower, columns);
                        }
                    }
                }
                for (sum, d) in sums.iter().zip(&self.d) {
                    registers.write(d.low, &sum.map(f32::to_bits));
                }
                Ok(())
            },
        )
    }
}

type Tile = [f32; LANES];

/// Adds to every sum the one product whose factors are in word `WORD` of their lines.
#[inline(always)]
fn add_products<const WORD: usize>(sums: &mut [Tile; 4], upper: &Tile, lower: &Tile, columns: &Tile) {
    let even = each_lane(|lane| columns[lane % 4 * 8 + WORD]);
    let odd = each_lane(|lane| columns[lane % 4 * 8 + 4 + WORD]);
    let (upper, lower) =
        (each_lane(|lane| upper[lane / 4 * 4 + WORD]), each_lane(|lane| lower[lane / 4 * 4 + WORD]));
    for lane in 0..LANES {
        sums[0][lane] += upper[lane] * even[lane];
        sums[1][lane] += upper[lane] * odd[lane];
        sums[2][lane] += lower[lane] * even[lane];
        sums[3][lane] += lower[lane] * odd[lane];
    }
}
