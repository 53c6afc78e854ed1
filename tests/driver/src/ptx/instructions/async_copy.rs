//! `cp.async`, whose copies land as late as the PTX manual allows.

#![allow(unsafe_code, reason = "device memory is reached through raw pointers")]

use super::operands::unknown;
use crate::address_space::POISON;
use crate::error::{Result, require};
use crate::ptx::decoder::Decoder;
use crate::ptx::memory::{Address, Memory};
use crate::ptx::opcode::{Opcode, Space, Type, U32};
use crate::ptx::pending_copies::copy_bytes;
use crate::ptx::registers::{LANES, Word, each_lane, lanes_of};
use crate::ptx::syntax::{Literal, Operand};
use crate::ptx::warp::{Action, Op, Warp, vectorised};

/// How much of the source is read. Zeros take the place of the rest.
#[derive(Clone, Copy)]
enum SourceSize {
    Bytes(Word),
    IgnoreIf(Word),
}

pub fn decode<'a>(decoder: &mut Decoder<'a>, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Result {
    if !opcode.take("async") {
        return Err(unknown(opcode));
    }
    let op: Op = match (opcode.take_any(&["commit_group", "wait_group", "wait_all", "ca", "cg"]), operands) {
        (Some("commit_group"), []) => Box::new(|warp, _| {
            warp.copies.commit(warp.registers.active);
            Ok(())
        }),
        (Some("wait_group"), &[Operand::Literal(Literal::Integer(max_pending_groups))]) => vectorised(
            #[inline(always)]
            move |warp, _| {
                warp.copies.wait(warp.registers.active, max_pending_groups as u32);
                Ok(())
            },
        ),
        (Some("wait_all"), []) => Box::new(|warp, _| {
            warp.copies.commit(warp.registers.active);
            warp.copies.wait(warp.registers.active, 0);
            Ok(())
        }),
        (
            Some(cache @ ("ca" | "cg")),
            [target, source, Operand::Literal(Literal::Integer(bytes)), rest @ ..],
        ) => {
            let bytes = *bytes as usize;
            require!(
                bytes == 16 || cache == "ca" && matches!(bytes, 4 | 8),
                InvalidPtx,
                "it cannot copy {bytes} bytes"
            );
            let has_policy = opcode.take("L2::cache_hint");
            opcode.drop_memory_hints();
            if (opcode.take_space(), opcode.take_space()) != (Space::Shared, Space::Global) {
                return Err(unknown(opcode));
            }
            let size = match rest.first().filter(|_| rest.len() > usize::from(has_policy)) {
                Some(skip) if decoder.is_predicate(skip) => {
                    SourceSize::IgnoreIf(decoder.source(skip, Type::Predicate)?.low)
                }
                Some(size) => SourceSize::Bytes(decoder.source(size, U32)?.low),
                None => SourceSize::Bytes(decoder.constant(bytes as u64).low),
            };
            let (target, source) =
                (decoder.address(target, Space::Shared)?, decoder.address(source, Space::Global)?);
            vectorised(
                #[inline(always)]
                move |warp, memory| begin(warp, memory, target, source, bytes, size),
            )
        }
        _ => return Err(unknown(opcode)),
    };
    decoder.emit(Action::Run(op));
    Ok(())
}

#[inline(always)]
fn begin(
    warp: &mut Warp,
    memory: &mut Memory,
    target: Address,
    source: Address,
    bytes: usize,
    size: SourceSize,
) -> Result {
    let lanes = warp.registers.active;
    let sizes = match size {
        SourceSize::Bytes(word) => *warp.registers.read(word),
        SourceSize::IgnoreIf(word) => {
            each_lane(|lane| (1 - (warp.registers.read(word)[lane] & 1)) * bytes as u32)
        }
    };
    let lanes_reading =
        |size: u32| (0..LANES).fold(0, |mask, lane| mask | u32::from(sizes[lane] == size) << lane);
    let whole = lanes & lanes_reading(bytes as u32);
    let partial = lanes & !whole & !lanes_reading(0);

    let mut data = [[0; 16]; LANES];
    let sources = memory.locate(&warp.registers, source, whole, bytes as u64)?;
    for lane in lanes_of(whole) {
        // SAFETY: The source was just checked, and at most 16 bytes are copied.
        unsafe { copy_bytes(sources[lane], data[lane].as_mut_ptr(), bytes) };
    }
    for lane in lanes_of(partial) {
        let (size, address) = (sizes[lane] as usize, source.per_lane(&warp.registers)[lane]);
        require!(size < bytes, IllegalInstruction, "lane {lane} reads {size} bytes in a copy of {bytes}");
        let pointer = memory.locate_one(
            Space::Global,
            address,
            size as u64,
            bytes as u64,
            warp.registers.first_thread + lane,
        )?;
        // SAFETY: The source was just checked, and fewer than 16 bytes are copied.
        unsafe { copy_bytes(pointer, data[lane].as_mut_ptr(), size) };
    }
    let targets = memory.locate(&warp.registers, target, lanes, bytes as u64)?;
    for pointer in targets {
        // SAFETY: The target was just checked.
        unsafe { copy_bytes([POISON; 16].as_ptr(), pointer, bytes) };
    }
    // SAFETY: The targets were just checked, and shared memory outlives the block.
    unsafe { warp.copies.push(lanes, bytes, targets, data) };
    Ok(())
}
