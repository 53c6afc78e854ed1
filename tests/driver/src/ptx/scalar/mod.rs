//! The instructions whose result in a lane depends only on that lane's registers.
//!
//! Each has a plain definition, which is general and slow. `fast` has twins of the common ones.

mod compare;
mod convert;
mod fast;
mod floating;
mod integer;

use super::opcode::{Opcode, Type};
use super::registers::{Register, lanes_of};
use super::warp::Op;

type Function = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;

/// The plain definition of an instruction, on the bits of its registers.
pub struct Scalar {
    pub output: Type,
    pub inputs: Vec<Type>,
    pub function: Function,
}

impl Scalar {
    fn new(
        output: Type,
        inputs: &[Type],
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self { output, inputs: inputs.to_vec(), function: Box::new(function) }
    }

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

    /// Applies the instruction to registers, by its fast twin if `opcode` has one.
    pub fn bind(self, opcode: &str, target: Register, sources: &[Register]) -> Op {
        // The twins do not extend a result to a register that is wider than its type.
        let fits = target.is_wide() == (self.output.bits() == 64);
        let twin = fits.then(|| fast::bind(opcode, target, sources)).flatten();
        twin.unwrap_or_else(|| self.bind_plain(target, sources.to_vec()))
    }

    fn bind_plain(self, target: Register, sources: Vec<Register>) -> Op {
        Box::new(move |warp, _| {
            for lane in lanes_of(warp.registers.active) {
                let mut inputs = [0; 4];
                for (input, &source) in inputs.iter_mut().zip(&sources) {
                    *input = warp.registers.read_lane(source, lane);
                }
                warp.registers.write_lane(target, lane, self.output.integer((self.function)(inputs)) as u64);
            }
            Ok(())
        })
    }
}
