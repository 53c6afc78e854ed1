//! Loads, stores and atomics.

#![allow(unsafe_code, reason = "device memory is reached through raw pointers")]

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use super::operands::{elements, sources, targets, unknown};
use crate::error::{Result, require};
use crate::ptx::decoder::Decoder;
use crate::ptx::float::Format;
use crate::ptx::memory::Address;
use crate::ptx::opcode::{Opcode, Space, Type};
use crate::ptx::registers::{LANES, Register, SINK, Word, each_lane, lanes_of};
use crate::ptx::scalar::Scalar;
use crate::ptx::syntax::Operand;
use crate::ptx::warp::{Action, Op, vectorised};

/// The space, the type and the number of elements of a load or a store.
fn shape(opcode: &mut Opcode) -> Result<(Space, Type, usize)> {
    opcode.drop_memory_hints();
    let len = opcode.take_any(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    let ty = opcode.take_type().filter(|ty| ty.bits() >= 8 && ty.bytes() * len <= 16);
    Ok((opcode.take_space(), ty.ok_or_else(|| unknown(opcode))?, len as usize))
}

/// The words in the order in which they lie in memory.
fn words(registers: &[Register], ty: Type) -> Vec<Word> {
    let per_register = ty.bits().div_ceil(32) as usize;
    registers
        .iter()
        .flat_map(|register| [register.low, register.high].into_iter().take(per_register))
        .collect()
}

pub fn load<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    vector: &Operand<'a>,
    address: &Operand<'a>,
) -> Result {
    let (space, ty, len) = shape(opcode)?;
    let (address, registers) = (decoder.address(address, space)?, targets(decoder, elements(vector, len)?)?);
    let words = words(&registers, ty);
    decoder.emit(Action::Run(match ty {
        Type::Signed(8) => gather(address, words, |value: i8| value as u32),
        Type::Signed(16) => gather(address, words, |value: i16| value as u32),
        _ if ty.bits() == 8 => gather(address, words, |value: u8| value.into()),
        _ if ty.bits() == 16 => gather(address, words, |value: u16| value.into()),
        _ => gather(address, words, |value: u32| value),
    }));
    for register in registers.into_iter().filter(|register| register.is_wide() && ty.bits() < 64) {
        decoder.emit_scalar(
            if ty.is_signed() { "cvt.s64.s32" } else { "cvt.u64.u32" },
            register,
            &[register],
        );
    }
    Ok(())
}

fn gather<T>(address: Address, words: Vec<Word>, extend: impl Fn(T) -> u32 + Send + Sync + 'static) -> Op {
    vectorised(
        #[inline(always)]
        move |warp, memory| {
            let pointers = memory.locate(
                &warp.registers,
                address,
                warp.registers.active,
                (words.len() * size_of::<T>()) as u64,
            )?;
            for (index, &word) in words.iter().enumerate() {
                let values = each_lane(|lane| {
                    // SAFETY: Each pointer has room for all the words, and `T` is an integer.
                    extend(unsafe { pointers[lane].cast::<T>().add(index).read_unaligned() })
                });
                warp.registers.write(word, &values);
            }
            Ok(())
        },
    )
}

pub fn store<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    address: &Operand<'a>,
    vector: &Operand<'a>,
) -> Result {
    let (space, ty, len) = shape(opcode)?;
    require!(
        !matches!(space, Space::Constant | Space::Parameter),
        InvalidPtx,
        "a kernel cannot write to this space"
    );
    let (address, words) =
        (decoder.address(address, space)?, words(&sources(decoder, elements(vector, len)?, ty)?, ty));
    decoder.emit(Action::Run(match ty.bits() {
        8 => scatter(address, words, |value| value as u8),
        16 => scatter(address, words, |value| value as u16),
        _ => scatter(address, words, |value| value),
    }));
    Ok(())
}

fn scatter<T>(address: Address, words: Vec<Word>, truncate: impl Fn(u32) -> T + Send + Sync + 'static) -> Op {
    vectorised(
        #[inline(always)]
        move |warp, memory| {
            let pointers = memory.locate(
                &warp.registers,
                address,
                warp.registers.active,
                (words.len() * size_of::<T>()) as u64,
            )?;
            for (index, &word) in words.iter().enumerate() {
                let values = warp.registers.read(word);
                for lane in 0..LANES {
                    // SAFETY: Each pointer has room for all the words.
                    unsafe { pointers[lane].cast::<T>().add(index).write_unaligned(truncate(values[lane])) };
                }
            }
            Ok(())
        },
    )
}

pub fn atomic<'a>(
    decoder: &mut Decoder<'a>,
    opcode: &mut Opcode,
    target: &Operand<'a>,
    address: &Operand<'a>,
    operands: &[Operand<'a>],
) -> Result {
    opcode.drop_memory_hints();
    opcode.take("noftz");
    let space = opcode.take_space();
    let name = opcode.take_any(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"]);
    let ty = opcode.take_with(|name| Some((name, Type::parse(name).filter(|ty| ty.bits() >= 16)?)));
    let (name, (type_name, ty)) = name.zip(ty).ok_or_else(|| unknown(opcode))?;
    require!(operands.len() == 1 + usize::from(name == "cas"), InvalidPtx, "wrong number of operands");

    let update: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync> = match name {
        "exch" => Box::new(|[_, new, ..]| new),
        "cas" => Box::new(|[old, expected, new, _]| if old == expected { new } else { old }),
        "inc" => Box::new(|[old, limit, ..]| if old >= limit { 0 } else { old + 1 }),
        "dec" => Box::new(|[old, limit, ..]| if old == 0 || old > limit { limit } else { old - 1 }),
        _ => {
            // Adding an `f32` in global memory flushes subnormal numbers.
            let flush = if ty == Type::Float(Format::F32) && space != Space::Shared { ".ftz" } else { "" };
            let scalar = Scalar::decode(&mut Opcode::new(&format!("{name}{flush}.{type_name}")));
            scalar.ok_or_else(|| unknown(opcode))?.function
        }
    };
    let (target, address, operands) =
        (decoder.target(target)?, decoder.address(address, space)?, sources(decoder, operands, ty)?);
    let (first, last, width) = (operands[0], operands[operands.len() - 1], u64::MAX >> (64 - ty.bits()));
    decoder.emit(Action::Run(Box::new(move |warp, memory| {
        let pointers = memory.locate(&warp.registers, address, warp.registers.active, ty.bytes())?;
        for lane in lanes_of(warp.registers.active) {
            let [b, c] = [first, last].map(|operand| warp.registers.read_lane(operand, lane) & width);
            macro_rules! update_as {
                ($atomic:ty) => {{
                    // SAFETY: The pointer is in bounds and aligned to the size of the type.
                    let cell = unsafe { <$atomic>::from_ptr(pointers[lane].cast()) };
                    cell.update(Relaxed, Relaxed, |old| update([old.into(), b, c, 0]) as _)
                }};
            }
            let old = match ty.bits() {
                16 => update_as!(AtomicU16).into(),
                32 => update_as!(AtomicU32).into(),
                _ => update_as!(AtomicU64),
            };
            if target.low != SINK {
                warp.registers.write_lane(target, lane, old);
            }
        }
        Ok(())
    })));
    Ok(())
}
