//! The instructions in which lanes wait for each other: barriers, shuffles, votes and reductions.

use super::operands::{sources, unknown};
use crate::error::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::opcode::{Opcode, Type, U32};
use crate::ptx::registers::{LANES, SINK, each_lane, lanes_of};
use crate::ptx::syntax::Operand;
use crate::ptx::warp::{Action, Barrier, MemberMask, Reduction};

pub fn barrier<'a>(decoder: &mut Decoder<'a>, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result {
    opcode.take("cta");
    opcode.take("aligned");
    let kind = opcode.take_any(&["sync", "arrive", "red"]);
    let (reduction, operands) = match (kind, operands) {
        (Some("sync"), [members]) if opcode.take("warp") => {
            let members = MemberMask::Mask(decoder.source(members, U32)?.low);
            decoder.emit(Action::Collective(members, Box::new(|_, _| Ok(()))));
            return Ok(());
        }
        (Some("red"), [target, operands @ .., predicate]) => {
            let result: fn(u32, u32) -> u32 =
                match (opcode.take_any(&["popc", "and", "or"]), opcode.take_type()) {
                    (Some("popc"), Some(U32)) => |trues, _| trues,
                    (Some("and"), Some(Type::Predicate)) => |trues, threads| (trues == threads).into(),
                    (Some("or"), Some(Type::Predicate)) => |trues, _| (trues > 0).into(),
                    _ => return Err(unknown(opcode)),
                };
            let (target, predicate) =
                (decoder.target(target)?, decoder.source(predicate, Type::Predicate)?.low);
            (Some(Reduction { target, predicate, result }), operands)
        }
        (Some("sync" | "arrive"), _) => (None, operands),
        _ => return Err(unknown(opcode)),
    };
    let (number, threads) = match sources(decoder, operands, U32)?[..] {
        [number] => (number.low, None),
        [number, threads] => (number.low, Some(threads.low)),
        _ => return Err(unknown(opcode)),
    };
    decoder.emit(Action::Barrier(Barrier { number, threads, waits: kind != Some("arrive"), reduction }));
    Ok(())
}

pub fn shuffle<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    target: &Operand<'a>,
    operands: &[Operand<'a>],
) -> Result {
    let mode =
        opcode.take_any(&["up", "down", "bfly", "idx"]).filter(|_| opcode.take("sync") && opcode.take("b32"));
    let (Some(mode), &[value, distance, limits, members]) = (mode, &sources(decoder, operands, U32)?[..])
    else {
        return Err(unknown(opcode));
    };
    let (target, in_range) = match *target {
        Operand::WithPredicate(value, predicate) => {
            (decoder.target(&Operand::Name(value, 0))?.low, decoder.target(&Operand::Name(predicate, 0))?.low)
        }
        _ => (decoder.target(target)?.low, SINK),
    };
    // From a lane, the operand `b` and the mask of the bits that number a segment.
    let source_of: fn(i32, i32, i32) -> i32 = match mode {
        "up" => |lane, b, _| lane - b,
        "down" => |lane, b, _| lane + b,
        "bfly" => |lane, b, _| lane ^ b,
        _ => |lane, b, segment| lane & segment | b & !segment,
    };
    let goes_up = mode == "up";
    decoder.emit(Action::Collective(
        MemberMask::Mask(members.low),
        Box::new(move |warp, _| {
            let registers = &mut warp.registers;
            let [values, distances, limits, members] =
                [value, distance, limits, members].map(|r| registers.read(r.low));
            let (mut results, mut were_in_range) = ([0; LANES], [0; LANES]);
            for lane in 0..LANES {
                let (clamp, segment) = (limits[lane] as i32 & 31, limits[lane] as i32 >> 8 & 31);
                let limit = lane as i32 & segment | clamp & !segment;
                let source = source_of(lane as i32, distances[lane] as i32 & 31, segment);
                let is_in_range = if goes_up { source >= limit } else { source <= limit };
                let source = if is_in_range { source as usize } else { lane };
                // What a lane reads from one that does not take part is undefined.
                let takes_part = (registers.active & members[lane]) >> source & 1 == 1;
                (results[lane], were_in_range[lane]) =
                    (if takes_part { values[source] } else { u32::MAX }, is_in_range.into());
            }
            registers.write(target, &results);
            registers.write(in_range, &were_in_range);
            Ok(())
        }),
    ));
    Ok(())
}

/// `vote`, `redux` and `match.any`, each of which sums up one value from every member.
pub fn reduce<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    target: &Operand<'a>,
    source: &Operand<'a>,
    members: &Operand<'a>,
) -> Result {
    let mode = opcode.take_any(&["all", "any", "uni", "ballot", "add", "min", "max", "and", "or", "xor"]);
    let ty = opcode.take_type().filter(|_| opcode.take("sync")).ok_or_else(|| unknown(opcode))?;
    let ty = if opcode.name == "vote" { Type::Predicate } else { ty };
    // The start, and a step from the result so far, a member's number, its value and the lane's own value.
    type Step = fn(i128, usize, i128, i128) -> i128;
    let (start, step): (i128, Step) = match (opcode.name, mode) {
        ("vote", Some("all")) => (1, |all, _, value, _| all & value),
        ("vote", Some("any")) | ("redux", Some("or")) => (0, |any, _, value, _| any | value),
        ("vote", Some("uni")) => (1, |same, _, value, own| same & i128::from(value == own)),
        ("vote", Some("ballot")) => (0, |mask, member, value, _| mask | value << member),
        ("match", Some("any")) => (0, |mask, member, value, own| mask | i128::from(value == own) << member),
        ("redux", Some("add")) => (0, |sum, _, value, _| sum + value),
        ("redux", Some("min")) => (i128::MAX, |least, _, value, _| least.min(value)),
        ("redux", Some("max")) => (i128::MIN, |most, _, value, _| most.max(value)),
        ("redux", Some("and")) => (-1, |all, _, value, _| all & value),
        ("redux", Some("xor")) => (0, |odd, _, value, _| odd ^ value),
        _ => return Err(unknown(opcode)),
    };
    let (target, source, members) =
        (decoder.target(target)?, decoder.source(source, ty)?, decoder.source(members, U32)?.low);
    decoder.emit(Action::Collective(
        MemberMask::Mask(members),
        Box::new(move |warp, _| {
            let registers = &mut warp.registers;
            let values = each_lane(|lane| ty.integer(registers.read_lane(source, lane)));
            let results = each_lane(|lane| {
                let members = lanes_of(registers.read(members)[lane] & registers.active);
                members.fold(start, |result, member| step(result, member, values[member], values[lane]))
                    as u32
            });
            registers.write(target.low, &results);
            Ok(())
        }),
    ));
    Ok(())
}
