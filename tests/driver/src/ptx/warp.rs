//! Runs one warp, whose lanes may branch apart and meet again.
//!
//! Lanes at the same instruction form a path. The path that is furthest behind runs first, which
//! brings the two sides of a branch together where they join. Correctness does not rely on that order:
//! a path that reaches a `.sync` instruction waits there for the lanes in the member mask.

use super::memory::Memory;
use super::pending_copies::PendingCopies;
use super::registers::{ALL_LANES, Register, Registers, Word, lanes_of};
use crate::error::{Result, require, violation};

/// What an instruction does to the active lanes.
pub type Op = Box<dyn Fn(&mut Warp, &mut Memory) -> Result + Send + Sync>;

/// Compiles `op` for the CPU's vector instructions. `op` must be marked `#[inline(always)]`.
#[allow(unsafe_code, reason = "the CPU's features are detected at run time")]
pub fn vectorised(op: impl Fn(&mut Warp, &mut Memory) -> Result + Send + Sync + 'static) -> Op {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2(op: impl Fn(&mut Warp, &mut Memory) -> Result + Send + Sync + 'static) -> Op {
            // A closure inherits the features of the function around it.
            Box::new(move |warp, memory| op(warp, memory))
        }
        // SAFETY: The CPU has both features.
        return unsafe { with_avx2(op) };
    }
    Box::new(op)
}

pub struct Instruction {
    /// The predicate, and the value that it must have in a lane.
    pub guard: Option<(Word, bool)>,
    pub action: Action,
    /// Where the instruction is in the module's text.
    pub position: usize,
}

pub enum Action {
    Run(Op),
    /// Runs once all the lanes in the member mask are at this instruction.
    Collective(MemberMask, Op),
    Barrier(Barrier),
    Branch(usize),
    Exit,
}

#[derive(Clone, Copy)]
pub enum MemberMask {
    /// All 32 lanes, none of which may have exited.
    WholeWarp,
    /// The lanes in this mask that have not exited.
    Mask(Word),
}

#[derive(Clone, Copy)]
pub struct Barrier {
    pub number: Word,
    /// How many threads take part, if not the whole block.
    pub threads: Option<Word>,
    pub waits: bool,
    pub reduction: Option<Reduction>,
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub target: Register,
    pub predicate: Word,
    /// The result, from the number of true predicates and the number of threads.
    pub result: fn(u32, u32) -> u32,
}

#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: u32,
    is_waiting: bool,
}

#[derive(Default)]
pub struct Warp {
    pub registers: Registers,
    pub copies: PendingCopies,
    /// The instruction that ran last, or that failed.
    pub current: usize,
    /// The lanes that have not exited.
    live: u32,
    paths: Vec<Path>,
}

impl Warp {
    pub fn start(&mut self, lanes: u32) {
        self.live = lanes;
        self.paths.clear();
        self.add_path(0, lanes, false);
        self.copies.clear();
    }

    /// Runs until the warp arrives at a barrier, which it returns, or until all its lanes have exited.
    pub fn run(&mut self, code: &[Instruction], memory: &mut Memory) -> Result<Option<Barrier>> {
        loop {
            let ready = self.paths.iter().enumerate().filter(|(_, path)| !path.is_waiting);
            let Some((index, _)) = ready.min_by_key(|(_, path)| path.next) else { break };
            let path = self.paths.swap_remove(index);
            if let Some(barrier) = self.run_path(path, code, memory)? {
                return Ok(Some(barrier));
            }
        }
        let Some(stuck) = self.paths.first() else { return Ok(None) };
        self.current = stuck.next;
        Err(violation!(LaunchFailed, "the lanes {:#010x} wait for lanes that never come here", stuck.lanes))
    }

    fn add_path(&mut self, next: usize, lanes: u32, is_waiting: bool) {
        match self.paths.iter_mut().find(|path| path.next == next) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { next, lanes: path.lanes | lanes, is_waiting: false },
            None => self.paths.push(Path { next, lanes, is_waiting }),
        }
    }

    /// Runs a path until it splits, waits, ends or catches up with another.
    fn run_path(&mut self, path: Path, code: &[Instruction], memory: &mut Memory) -> Result<Option<Barrier>> {
        let Path { mut next, lanes, .. } = path;
        let ready = self.paths.iter().filter(|other| !other.is_waiting);
        let other_path = ready.map(|other| other.next).min().unwrap_or(usize::MAX);
        while next < other_path {
            let Instruction { guard, action, .. } = &code[next];
            (self.current, next) = (next, next + 1);
            let active = match *guard {
                None => lanes,
                Some((predicate, true)) => lanes & self.registers.ballot(predicate),
                Some((predicate, false)) => lanes & !self.registers.ballot(predicate),
            };
            self.registers.active = active;
            match action {
                _ if active == 0 => continue,
                Action::Run(op) => {
                    op(self, memory)?;
                    continue;
                }
                Action::Collective(members, op) if self.have_all_arrived(*members)? => {
                    op(self, memory)?;
                    continue;
                }
                &Action::Branch(target) if active == lanes => {
                    next = target;
                    continue;
                }
                &Action::Barrier(barrier) if active == self.live => {
                    self.add_path(next, lanes, false);
                    return Ok(Some(barrier));
                }
                &Action::Branch(target) => self.add_path(target, active, false),
                Action::Collective(..) | Action::Barrier(_) => self.add_path(self.current, active, true),
                Action::Exit => {
                    self.live &= !active;
                    // The lanes that a path waits for may be those that have just exited.
                    self.paths.iter_mut().for_each(|path| path.is_waiting = false);
                }
            }
            self.add_path(next, lanes & !active, false);
            return Ok(None);
        }
        self.add_path(next, lanes, false);
        Ok(None)
    }

    fn have_all_arrived(&self, members: MemberMask) -> Result<bool> {
        let active = self.registers.active;
        let MemberMask::Mask(masks) = members else {
            require!(
                self.live == ALL_LANES,
                IllegalInstruction,
                "it needs a whole warp, but some lanes are gone"
            );
            return Ok(active == ALL_LANES);
        };
        let (masks, mut needed) = (self.registers.read(masks), 0);
        for lane in lanes_of(active) {
            require!(
                masks[lane] >> lane & 1 == 1,
                IllegalInstruction,
                "lane {lane} is not in its own member mask"
            );
            needed |= masks[lane];
        }
        Ok(needed & self.live & !active == 0)
    }
}
