//! The instructions whose result in a lane depends only on that lane's registers.
//!
//! Each has a plain definition, which is general and slow. `fast` has vectorised versions of the
//! common instructions.

mod compare;
mod convert;
mod fast;
mod floating;
mod integer;
mod plain;

pub use plain::Scalar;

use super::opcode::{Opcode, Type};
use super::registers::Register;
use super::warp::Op;

impl Scalar {
    pub fn decode(opcode: &mut Opcode) -> Option<Self> {
        let ty = opcode.take_type()?;
        match (opcode.name, ty) {
            ("mov", _) => Some(Self::new(ty, &[ty], |[a, ..]| a)),
            ("selp", _) => {
                Some(Self::new(ty, &[ty, ty, Type::Predicate], |[a, b, c, _]| if c & 1 == 1 { a } else { b }))
            }
            ("cvt", _) => convert::decode(opcode, ty),
            ("setp" | "set" | "slct", _) => compare::decode(opcode, ty),
            (_, Type::Float(format)) => floating::decode(opcode, format),
            (_, Type::Pair(format)) => {
                let Self { inputs, function, .. } = floating::decode(opcode, format)?;
                Some(Self::new(ty, &vec![ty; inputs.len()], move |pairs| {
                    function(pairs) & 0xffff | function(pairs.map(|pair| pair >> 16)) << 16
                }))
            }
            _ => integer::decode(opcode, ty),
        }
    }

    /// Applies the instruction to registers, through the fast path if `opcode` has one.
    pub fn bind(self, opcode: &str, target: Register, sources: &[Register]) -> Op {
        // The fast paths do not extend a result to a register that is wider than its type.
        let fits = target.is_wide() == (self.output.bits() == 64);
        let fast_path = fits.then(|| fast::bind(opcode, target, sources)).flatten();
        fast_path.unwrap_or_else(|| self.bind_plain(target, sources.to_vec()))
    }
}
