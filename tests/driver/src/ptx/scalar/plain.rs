//! The plain definition of a scalar instruction, which runs one lane at a time.

use crate::ptx::opcode::Type;
use crate::ptx::registers::{Register, lanes_of};
use crate::ptx::warp::Op;

type Function = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;

/// The plain definition of an instruction, on the bits of its registers.
pub struct Scalar {
    pub output: Type,
    pub inputs: Vec<Type>,
    pub function: Function,
}

impl Scalar {
    pub(super) fn new(
        output: Type,
        inputs: &[Type],
        function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self { output, inputs: inputs.to_vec(), function: Box::new(function) }
    }

    pub(super) fn bind_plain(self, target: Register, sources: Vec<Register>) -> Op {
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
