//! A warp's registers, laid out so that one instruction is a short loop over its lanes.

pub const LANES: usize = 32;
pub const ALL_LANES: u32 = u32::MAX;

/// One 32-bit word for each lane.
pub type Lanes = [u32; LANES];

/// The index of a word in the register file, which also holds constants and special registers.
pub type Word = u32;
pub const ZERO: Word = 0;
/// A word that is written and never read.
pub const SINK: Word = 1;

/// An operand's two words. The high word of a narrow source is [`ZERO`], and of a narrow target [`SINK`].
///
/// A predicate is 0 or 1. An instruction that reads a type narrower than 32 bits ignores the bits above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    pub low: Word,
    pub high: Word,
}

impl Register {
    pub fn is_wide(self) -> bool {
        self.high > SINK
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Aligned(Lanes);

#[derive(Default)]
pub struct Registers {
    words: Vec<Aligned>,
    /// A bit for each lane that runs the current instruction. Writes leave the other lanes alone.
    pub active: u32,
    /// The number of lane 0 among the block's threads.
    pub first_thread: usize,
}

impl Registers {
    /// Makes room for a kernel's words. They keep whatever the last kernel left in them, as on a GPU.
    pub fn reserve(&mut self, words: Word) {
        self.words.resize(self.words.len().max(words as usize), Aligned([u32::MAX; LANES]));
    }

    #[inline(always)]
    pub fn read(&self, word: Word) -> &Lanes {
        &self.words[word as usize].0
    }

    #[inline(always)]
    pub fn read_lane(&self, register: Register, lane: usize) -> u64 {
        u64::from(self.read(register.high)[lane]) << 32 | u64::from(self.read(register.low)[lane])
    }

    /// A bit for each lane in which a predicate is true.
    #[inline(always)]
    pub fn ballot(&self, predicate: Word) -> u32 {
        let values = self.read(predicate);
        (0..LANES).fold(0, |mask, lane| mask | values[lane].wrapping_neg() & 1 << lane)
    }

    #[inline(always)]
    pub fn write(&mut self, word: Word, values: &Lanes) {
        let lanes = &mut self.words[word as usize].0;
        if self.active == ALL_LANES {
            *lanes = *values;
            return;
        }
        for lane in 0..LANES {
            let chosen = if self.active & 1 << lane == 0 { 0 } else { u32::MAX };
            lanes[lane] = values[lane] & chosen | lanes[lane] & !chosen;
        }
    }

    #[inline(always)]
    pub fn write_lane(&mut self, register: Register, lane: usize, value: u64) {
        self.words[register.low as usize].0[lane] = value as u32;
        self.words[register.high as usize].0[lane] = (value >> 32) as u32;
    }
}

/// The lanes in a mask, from the lowest.
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Like `array::from_fn`, but sure to be compiled with the vector instructions of its caller.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}
