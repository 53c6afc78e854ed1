//! Runs a launch: one block after another, and within a block one warp at a time between barriers.

use std::sync::Arc;

use super::kernel::{Kernel, Special};
use super::memory::{LaunchVariable, Memory};
use super::module::Module;
use super::registers::{ALL_LANES, LANES, each_lane};
use super::syntax::quote_line;
use super::warp::{Barrier, Warp};
use crate::address_space::AddressSpace;
use crate::error::{Error, Result, require, violation};

const BARRIERS: usize = 16;

pub struct Launch {
    pub module: Arc<Module>,
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
    pub arguments: Vec<Vec<u8>>,
}

/// Register files, which are too large to allocate for every launch.
#[derive(Default)]
pub struct Scratch(Vec<Warp>);

#[derive(Clone, Copy)]
enum State {
    Ready,
    Waiting(usize, Barrier),
    Exited,
}

/// The warps that have arrived at a barrier since the barrier last opened.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    warps: usize,
    /// How many warps must arrive. `None` means every warp that is still running.
    expected_warps: Option<usize>,
    threads: u32,
    true_predicates: u32,
}

/// The coordinates of the element with this number, with x changing fastest.
fn coordinates(number: u64, shape: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = shape.map(u64::from);
    [number % x, number / x % y, number / x / y].map(|coordinate| coordinate as u32)
}

impl Launch {
    pub fn run(
        &self,
        addresses: &AddressSpace,
        scratch: &mut Scratch,
        has_broken_tensor_cores: bool,
    ) -> Result {
        let threads = self.block.iter().product::<u32>() as usize;
        let mut memory = Memory::new(addresses, self.module.device);
        memory.has_broken_tensor_cores = has_broken_tensor_cores;
        for (index, &variable) in self.kernel.variables.iter().enumerate() {
            let bytes = if variable.bytes == 0 { self.dynamic_shared_bytes.into() } else { variable.bytes };
            let argument = self.arguments.get(index).map_or(&[][..], Vec::as_slice);
            memory.add_variable(LaunchVariable { bytes, ..variable }, threads, argument);
        }
        scratch.0.resize_with(scratch.0.len().max(threads.div_ceil(LANES)), Warp::default);
        let warps = &mut scratch.0[..threads.div_ceil(LANES)];
        for (index, warp) in warps.iter_mut().enumerate() {
            self.prepare(warp, index * LANES);
        }

        for number in 0..self.grid.into_iter().map(u64::from).product() {
            let block = coordinates(number, self.grid);
            memory.start_block();
            for warp in &mut *warps {
                warp.start(ALL_LANES >> (warp.registers.first_thread + LANES).saturating_sub(threads));
                warp.registers.active = ALL_LANES;
                for &(special, word) in &self.kernel.specials {
                    if let Special::Block(axis) = special {
                        warp.registers.write(word, &[block[axis]; LANES]);
                    }
                }
            }
            self.run_block(warps, &mut memory, number % 2 == 1)
                .map_err(|error| error.within(format!("kernel {}, block {block:?}", self.kernel.name)))?;
        }
        Ok(())
    }

    /// Fills the registers that are the same in every block.
    fn prepare(&self, warp: &mut Warp, first_thread: usize) {
        warp.registers.first_thread = first_thread;
        warp.registers.reserve(self.kernel.words);
        warp.registers.active = ALL_LANES;
        for (&value, &word) in &self.kernel.constants {
            warp.registers.write(word, &[value; LANES]);
        }
        for &(special, word) in &self.kernel.specials {
            let values = match special {
                Special::Thread(axis) => {
                    each_lane(|lane| coordinates((first_thread + lane) as u64, self.block)[axis])
                }
                Special::OfThread(value) => each_lane(|lane| value((first_thread + lane) as u32)),
                Special::BlockSize(axis) => [self.block[axis]; LANES],
                Special::GridSize(axis) => [self.grid[axis]; LANES],
                Special::DynamicSharedBytes => [self.dynamic_shared_bytes; LANES],
                Special::Block(_) => continue,
            };
            warp.registers.write(word, &values);
        }
    }

    fn run_block(&self, warps: &mut [Warp], memory: &mut Memory, last_warp_first: bool) -> Result {
        let states = &mut [State::Ready; 32][..warps.len()];
        let mut barriers = [Arrivals::default(); BARRIERS];
        let mut running = warps.len();
        while running > 0 {
            let is_ready = |state: &State| matches!(state, State::Ready);
            let next = if last_warp_first {
                states.iter().rposition(is_ready)
            } else {
                states.iter().position(is_ready)
            };
            let Some(index) = next else {
                let stuck = states.iter().position(|state| matches!(state, State::Waiting(..))).unwrap_or(0);
                return Err(
                    self.with_location(&warps[stuck], violation!(LaunchFailed, "the barrier never opens"))
                );
            };
            let warp = &mut warps[index];
            let state = warp.run(&self.kernel.code, memory).and_then(|barrier| match barrier {
                Some(barrier) => arrive(warp, barrier, &mut barriers),
                None => Ok(State::Exited),
            });
            states[index] = state.map_err(|error| self.with_location(warp, error))?;
            running -= usize::from(matches!(states[index], State::Exited));

            for (number, arrivals) in barriers.iter_mut().enumerate() {
                if arrivals.warps > 0 && arrivals.warps >= arrivals.expected_warps.unwrap_or(running) {
                    open(number, std::mem::take(arrivals), warps, states);
                }
            }
        }
        Ok(())
    }

    fn with_location(&self, warp: &Warp, error: Box<Error>) -> Box<Error> {
        let line = quote_line(&self.module.text, self.kernel.code[warp.current].position);
        error.within(format!("warp {}, {line}", warp.registers.first_thread / LANES))
    }
}

fn arrive(warp: &Warp, barrier: Barrier, barriers: &mut [Arrivals; BARRIERS]) -> Result<State> {
    let (registers, active) = (&warp.registers, warp.registers.active);
    let value = |word| registers.read(word)[active.trailing_zeros() as usize] as usize;
    let (number, threads) = (value(barrier.number), barrier.threads.map(value));
    require!(number < BARRIERS, IllegalInstruction, "there is no barrier {number}");
    require!(threads.unwrap_or(0) % LANES == 0, IllegalInstruction, "a barrier counts whole warps");
    let arrivals = &mut barriers[number];
    arrivals.warps += 1;
    arrivals.expected_warps = threads.map(|threads| threads / LANES);
    if let Some(reduction) = barrier.reduction {
        arrivals.threads += active.count_ones();
        arrivals.true_predicates += (registers.ballot(reduction.predicate) & active).count_ones();
    }
    Ok(if barrier.waits { State::Waiting(number, barrier) } else { State::Ready })
}

fn open(number: usize, arrivals: Arrivals, warps: &mut [Warp], states: &mut [State]) {
    for (warp, state) in warps.iter_mut().zip(states) {
        if let State::Waiting(awaited, barrier) = *state
            && awaited == number
        {
            *state = State::Ready;
            if let Some(reduction) = barrier.reduction {
                let result = (reduction.result)(arrivals.true_predicates, arrivals.threads);
                warp.registers.write(reduction.target.low, &[result; LANES]);
            }
        }
    }
}
