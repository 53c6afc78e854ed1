//! Decodes one instruction into the actions that a warp runs.

mod access;
mod async_copy;
mod collective;
mod matrix;
mod operands;

use self::operands::{sources, targets, unknown};
use super::decoder::Decoder;
use super::memory::{space_of, window};
use super::opcode::{Opcode, Space, Type, U64};
use super::registers::{Register, SINK, ZERO, each_lane};
use super::scalar::Scalar;
use super::syntax::Operand;
use super::warp::{Action, vectorised};
use crate::error::{Result, require, violation};

pub fn decode<'a>(decoder: &mut Decoder<'a>, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result {
    match (opcode.name, operands) {
        ("bra", &[Operand::Name(label, 0)]) => {
            opcode.take("uni");
            decoder.emit_branch(label);
        }
        ("ret" | "exit", []) => {
            opcode.take("uni");
            decoder.emit(Action::Exit);
        }
        ("trap", []) => {
            decoder.emit(Action::Run(Box::new(|_, _| Err(violation!(LaunchFailed, "the kernel trapped")))))
        }
        // A prefetch never faults, and one thread's accesses already happen in order.
        ("prefetch" | "prefetchu" | "membar" | "fence" | "nanosleep", _) => {
            opcode.drop_memory_hints();
            opcode.take_any(&["global", "local", "u32"]);
        }
        ("mov", [Operand::Vector(parts), whole]) => unpack(decoder, opcode, parts, whole)?,
        ("mov", [whole, Operand::Vector(parts)]) => pack(decoder, opcode, whole, parts)?,
        ("cvta", [target, source]) => convert_address(decoder, opcode, target, source)?,
        ("isspacep", [target, source]) => {
            let (space, target, source) =
                (opcode.take_space(), decoder.target(target)?, decoder.source(source, U64)?);
            decoder.emit(Action::Run(Box::new(move |warp, _| {
                let is_inside =
                    each_lane(|lane| u32::from(space_of(warp.registers.read_lane(source, lane)) == space));
                warp.registers.write(target.low, &is_inside);
                Ok(())
            })));
        }
        // A third operand is a cache policy.
        ("ld" | "ldu", [targets, address, ..]) => access::load(decoder, opcode, targets, address)?,
        ("st", [address, sources, ..]) => access::store(decoder, opcode, address, sources)?,
        ("atom", [target, address, sources @ ..]) => {
            access::atomic(decoder, opcode, target, address, sources)?
        }
        ("red", [address, sources @ ..]) => {
            access::atomic(decoder, opcode, &Operand::Name("_", 0), address, sources)?
        }
        ("cp", _) => async_copy::decode(decoder, opcode, operands)?,
        ("bar" | "barrier", _) => collective::barrier(decoder, opcode, operands)?,
        ("shfl", [target, sources @ ..]) => collective::shuffle(decoder, opcode, target, sources)?,
        ("vote" | "redux" | "match", [target, source, members]) => {
            collective::reduce(decoder, opcode, target, source, members)?;
        }
        ("activemask", [target]) if opcode.take("b32") => {
            let target = decoder.target(target)?;
            decoder.emit(Action::Run(Box::new(move |warp, _| {
                warp.registers.write(target.low, &[warp.registers.active; _]);
                Ok(())
            })));
        }
        ("ldmatrix", [targets, address]) => matrix::load(decoder, opcode, targets, address)?,
        ("mma", [d, a, b, c]) => matrix::multiply(decoder, opcode, [d, a, b, c])?,
        (_, [target, sources @ ..]) => {
            let scalar = Scalar::decode(opcode).ok_or_else(|| unknown(opcode))?;
            require!(sources.len() == scalar.inputs.len(), InvalidPtx, "wrong number of operands");
            let sources = sources.iter().zip(&scalar.inputs).map(|(source, &ty)| decoder.source(source, ty));
            let sources = sources.collect::<Result<Vec<_>>>()?;
            let op = scalar.bind(opcode.text, decoder.target(target)?, &sources);
            decoder.emit(Action::Run(op));
        }
        _ => return Err(unknown(opcode)),
    }
    Ok(())
}

/// The width of each part of a `mov` between a register and a vector.
fn part_bits(opcode: &mut Opcode, parts: usize) -> Result<usize> {
    let ty = opcode.take_type().filter(|ty| ty.bits() >= 16 && matches!(parts, 2 | 4));
    Ok(ty.ok_or_else(|| unknown(opcode))?.bits() as usize / parts)
}

fn pack<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    whole: &Operand<'a>,
    parts: &[Operand<'a>],
) -> Result {
    let bits = part_bits(opcode, parts.len())?;
    let (whole, parts) = (decoder.target(whole)?, sources(decoder, parts, Type::Unsigned(bits as u32))?);
    decoder.emit(Action::Run(vectorised(
        #[inline(always)]
        move |warp, _| {
            for (word, parts) in [whole.low, whole.high].into_iter().zip(parts.chunks(32 / bits)) {
                let mut packed = [0; _];
                for (index, part) in parts.iter().enumerate() {
                    let part = warp.registers.read(part.low);
                    packed = each_lane(|lane| {
                        packed[lane] | (part[lane] & u32::MAX >> (32 - bits)) << (index * bits)
                    });
                }
                warp.registers.write(word, &packed);
            }
            Ok(())
        },
    )));
    Ok(())
}

fn unpack<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    parts: &[Operand<'a>],
    whole: &Operand<'a>,
) -> Result {
    let bits = part_bits(opcode, parts.len())?;
    let whole = decoder.source(whole, U64)?;
    for (index, part) in targets(decoder, parts)?.into_iter().enumerate() {
        let word = Register { low: if index * bits < 32 { whole.low } else { whole.high }, high: ZERO };
        let shift = decoder.constant((index * bits % 32) as u64);
        decoder.emit_scalar("shr.u32", Register { high: SINK, ..part }, &[word, shift]);
    }
    Ok(())
}

fn convert_address<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    target: &Operand<'a>,
    source: &Operand<'a>,
) -> Result {
    let (from_generic, space) = (opcode.take("to"), opcode.take_space());
    if space == Space::Generic || !opcode.take("u64") {
        return Err(unknown(opcode));
    }
    let (target, sources) =
        (decoder.target(target)?, [decoder.source(source, U64)?, decoder.constant(window(space))]);
    decoder.emit_scalar(if from_generic { "sub.u64" } else { "add.u64" }, target, &sources);
    Ok(())
}
