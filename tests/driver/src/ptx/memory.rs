//! Turns the addresses that a kernel uses into host pointers, and checks every access.

use std::collections::HashMap;
use std::sync::Arc;

use super::opcode::Space;
use super::registers::{ALL_LANES, LANES, Register, Registers, each_lane, lanes_of};
use crate::address_space::{AddressSpace, Allocation, POISON, RANGE_BITS};
use crate::error::{Result, require, violation};

/// Each shared, local or parameter variable has a mebibyte of addresses, so that an overrun faults.
const VARIABLE_BITS: u32 = 20;
/// The spaces of the variables that belong to a launch.
const WINDOWS: [Space; 3] = [Space::Shared, Space::Local, Space::Parameter];

/// Where a space starts among generic addresses: above host addresses and below device addresses.
pub fn window(space: Space) -> u64 {
    WINDOWS.iter().position(|&other| other == space).map_or(0, |index| (index as u64 + 1) << 49)
}

pub fn space_of(generic: u64) -> Space {
    WINDOWS.into_iter().find(|&space| window(space) >> 32 == generic >> 32).unwrap_or(Space::Global)
}

/// A shared, local or parameter variable, which exists only during a launch.
#[derive(Clone, Copy)]
pub struct LaunchVariable {
    pub space: Space,
    pub address: u64,
    /// Zero stands for dynamic shared memory, whose size the launch chooses.
    pub bytes: u64,
}

impl LaunchVariable {
    /// The variable gets no more alignment than it asks for.
    pub fn new(index: usize, space: Space, alignment: u64, bytes: u64) -> Self {
        Self { space, address: ((index as u64 + 1) << VARIABLE_BITS) + alignment, bytes }
    }
}

/// An instruction's `[base + offset]`.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: i64,
}

impl Address {
    #[inline(always)]
    pub fn per_lane(self, registers: &Registers) -> [u64; LANES] {
        let (low, high) = (registers.read(self.base.low), registers.read(self.base.high));
        let address_mask = if WINDOWS.contains(&self.space) { u32::MAX.into() } else { u64::MAX };
        each_lane(|lane| {
            (u64::from(high[lane]) << 32 | u64::from(low[lane])).wrapping_add_signed(self.offset)
                & address_mask
        })
    }
}

/// Addresses that are backed by one run of host memory.
#[derive(Clone, Copy, Default)]
struct Region {
    start: u64,
    bytes: u64,
    host: *mut u8,
    /// Each thread has a copy of a local variable, this far from the next.
    thread_stride: u64,
}

impl Region {
    #[inline(always)]
    fn contains(&self, address: u64, bytes: u64) -> bool {
        (bytes <= self.bytes) & (address.wrapping_sub(self.start) <= self.bytes.wrapping_sub(bytes))
    }

    #[inline(always)]
    fn pointer(&self, address: u64) -> *mut u8 {
        self.host.wrapping_add(address.wrapping_sub(self.start) as usize)
    }
}

struct Storage {
    variable: LaunchVariable,
    /// The elements are wide so that atomics are aligned.
    contents: Vec<u64>,
}

/// The memory that a launch can reach. Its host pointers stay valid until this value is dropped.
pub struct Memory<'a> {
    addresses: &'a AddressSpace,
    device: usize,
    variables: Vec<Storage>,
    /// Keeps the allocations alive even if another thread frees them while the kernel runs.
    allocations: HashMap<u64, Arc<Allocation>>,
    recent: [Region; 64],
    /// Inactive lanes point here, so that loads and stores need no branch for them.
    dummy: [u64; 2],
    pub has_broken_tensor_cores: bool,
}

impl<'a> Memory<'a> {
    pub fn new(addresses: &'a AddressSpace, device: usize) -> Self {
        Self {
            addresses,
            device,
            variables: Vec::new(),
            allocations: HashMap::new(),
            recent: [Region::default(); 64],
            dummy: [0; 2],
            has_broken_tensor_cores: false,
        }
    }

    /// Variables must be added in the order of the indices given to [`LaunchVariable::new`].
    pub fn add_variable(&mut self, variable: LaunchVariable, threads: usize, initial: &[u8]) {
        let copies = if variable.space == Space::Local { threads } else { 1 };
        let mut contents = vec![0; (variable.bytes as usize * copies).div_ceil(8)];
        for (word, bytes) in contents.iter_mut().zip(initial.chunks(8)) {
            *word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        }
        self.variables.push(Storage { variable, contents });
    }

    pub fn start_block(&mut self) {
        for storage in self.variables.iter_mut().filter(|storage| storage.variable.space != Space::Parameter)
        {
            storage.contents.fill(u64::from_ne_bytes([POISON; 8]));
        }
    }

    fn region(&mut self, space: Space, address: u64, bytes: u64) -> Result<Region> {
        let (space, origin) = match space {
            Space::Generic => (space_of(address), window(space_of(address))),
            _ => (space, 0),
        };
        if !WINDOWS.contains(&space) {
            let recent = &mut self.recent[(address >> RANGE_BITS) as usize % 64];
            if !recent.contains(address, bytes) {
                let allocation = self.addresses.access(self.device, address, bytes)?;
                let start = allocation.address;
                *recent = Region {
                    start,
                    bytes: allocation.bytes(),
                    host: allocation.host(start),
                    thread_stride: 0,
                };
                self.allocations.insert(start, allocation);
            }
            return Ok(*recent);
        }
        let index = (((address - origin) >> VARIABLE_BITS) as usize).wrapping_sub(1);
        let storage = self.variables.get_mut(index).filter(|storage| storage.variable.space == space);
        let Some(Storage { variable, contents }) = storage else {
            return Err(violation!(
                IllegalAddress,
                "{address:#x} is out of bounds of every {space:?} variable"
            ));
        };
        let region = Region {
            start: origin + variable.address,
            bytes: variable.bytes,
            host: contents.as_mut_ptr().cast(),
            thread_stride: if space == Space::Local { variable.bytes } else { 0 },
        };
        require!(
            region.contains(address, bytes),
            IllegalAddress,
            "{bytes} bytes at offset {} are out of bounds of a {space:?} variable of {} bytes",
            address.wrapping_sub(region.start) as i64,
            region.bytes
        );
        Ok(region)
    }

    /// The host pointer for one thread's access.
    pub fn locate_one(
        &mut self,
        space: Space,
        address: u64,
        bytes: u64,
        alignment: u64,
        thread: usize,
    ) -> Result<*mut u8> {
        require!(
            address & (alignment - 1) == 0,
            MisalignedAddress,
            "thread {thread}: the address {address:#x} is not aligned to {alignment} bytes"
        );
        let region =
            self.region(space, address, bytes).map_err(|error| error.within(format!("thread {thread}")))?;
        Ok(region.pointer(address + region.thread_stride * thread as u64))
    }

    /// A host pointer to `bytes` bytes for every lane. The size is a power of two, and at most 16.
    #[inline(always)]
    pub fn locate(
        &mut self,
        registers: &Registers,
        address: Address,
        lanes: u32,
        bytes: u64,
    ) -> Result<[*mut u8; LANES]> {
        let addresses = address.per_lane(registers);
        let dummy: *mut u8 = self.dummy.as_mut_ptr().cast();
        // The lanes nearly always stay within one region, and can then be checked all at once.
        if let Some(&first) = addresses.get(lanes.trailing_zeros() as usize)
            && let Ok(region) = self.region(address.space, first, bytes)
            && region.thread_stride == 0
        {
            let is_active = |lane: usize| lanes & 1 << lane != 0;
            let mut faults = 0;
            for (lane, &address) in addresses.iter().enumerate() {
                let offset = address.wrapping_sub(region.start);
                // The top bit of one term or the other is set if the offset is out of bounds.
                let outside = (offset | (region.bytes - bytes).wrapping_sub(offset)) >> 63;
                faults |= if is_active(lane) { outside | address & (bytes - 1) } else { 0 };
            }
            let pointer = |lane: usize| region.pointer(addresses[lane]);
            match (faults, lanes) {
                (0, ALL_LANES) => return Ok(each_lane(pointer)),
                (0, _) => return Ok(each_lane(|lane| if is_active(lane) { pointer(lane) } else { dummy })),
                _ => {}
            }
        }
        let mut pointers = [dummy; LANES];
        for lane in lanes_of(lanes) {
            pointers[lane] =
                self.locate_one(address.space, addresses[lane], bytes, bytes, registers.first_thread + lane)?;
        }
        Ok(pointers)
    }
}
