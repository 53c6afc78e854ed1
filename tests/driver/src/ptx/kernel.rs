//! A decoded kernel: its instructions, and the registers and variables that a launch must set up.

use std::collections::HashMap;

use super::memory::LaunchVariable;
use super::registers::Word;
use super::warp::Instruction;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub parameter_bytes: Vec<usize>,
    pub static_shared_bytes: u64,
    /// The limit from `.maxntid`.
    pub max_threads: Option<u64>,
    /// The shape from `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    pub(super) code: Vec<Instruction>,
    /// The size of a thread's register file.
    pub(super) words: Word,
    pub(super) constants: HashMap<u32, Word>,
    pub(super) specials: Vec<(Special, Word)>,
    /// The parameters, in order, and then the shared and local variables.
    pub(super) variables: Vec<LaunchVariable>,
}

/// A special register. A `usize` is the axis: 0 for x, 1 for y and 2 for z.
#[derive(Clone, Copy)]
pub enum Special {
    Thread(usize),
    Block(usize),
    BlockSize(usize),
    GridSize(usize),
    DynamicSharedBytes,
    /// A function of the thread's number in its block.
    OfThread(fn(u32) -> u32),
}

impl Special {
    pub fn parse(name: &str) -> Option<Self> {
        let (name, axis) = name.split_once('.').unwrap_or((name, ""));
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
        Some(match name {
            "%tid" => Self::Thread(axis?),
            "%ctaid" => Self::Block(axis?),
            "%ntid" => Self::BlockSize(axis?),
            "%nctaid" => Self::GridSize(axis?),
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            "WARP_SZ" => Self::OfThread(|_| 32),
            "%laneid" => Self::OfThread(|thread| thread % 32),
            "%warpid" => Self::OfThread(|thread| thread / 32),
            "%lanemask_eq" => Self::OfThread(|thread| 1 << (thread % 32)),
            "%lanemask_ge" => Self::OfThread(|thread| !0 << (thread % 32)),
            "%lanemask_gt" => Self::OfThread(|thread| !1 << (thread % 32)),
            "%lanemask_lt" => Self::OfThread(|thread| !(!0 << (thread % 32))),
            "%lanemask_le" => Self::OfThread(|thread| !(!1 << (thread % 32))),
            _ => return None,
        })
    }
}
