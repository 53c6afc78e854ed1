//! What the decoders of all instructions share: lists of operands, and the error for an unknown form.

use crate::error::{Error, Result, require, violation};
use crate::ptx::decoder::Decoder;
use crate::ptx::opcode::{Opcode, Type};
use crate::ptx::registers::Register;
use crate::ptx::syntax::Operand;

pub fn unknown(opcode: &Opcode) -> Box<Error> {
    violation!(InvalidPtx, "unknown instruction `{}`", opcode.text)
}

/// The elements of a vector of `len` operands. A vector of one needs no braces.
pub fn elements<'o, 'a>(operand: &'o Operand<'a>, len: usize) -> Result<&'o [Operand<'a>]> {
    let elements = match operand {
        Operand::Vector(elements) => elements,
        _ => std::slice::from_ref(operand),
    };
    require!(elements.len() == len, InvalidPtx, "expected a vector of {len}");
    Ok(elements)
}

pub fn sources<'a>(decoder: &mut Decoder<'a>, operands: &[Operand<'a>], ty: Type) -> Result<Vec<Register>> {
    operands.iter().map(|operand| decoder.source(operand, ty)).collect()
}

pub fn targets<'a>(decoder: &mut Decoder<'a>, operands: &[Operand<'a>]) -> Result<Vec<Register>> {
    operands.iter().map(|operand| decoder.target(operand)).collect()
}
