//! Names for devices, and amounts of memory that have a part on each device.

use std::fmt::{self, Debug};
use std::iter::Sum;
use std::ops::{Add, AddAssign, Index, Mul};

/// The most GPUs that one scheduler manages.
pub const MAX_GPUS: usize = 16;

/// The host or one GPU. Each has its own budget, and runs its own steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(u8);

impl DeviceId {
    /// The CPU and main memory.
    pub const HOST: Self = Self(0);

    /// The GPU at this index among those in use, which must be below [`MAX_GPUS`].
    pub const fn gpu(index: usize) -> Self {
        assert!(index < MAX_GPUS, "there are too many GPUs");
        Self(index as u8 + 1)
    }

    /// So many bytes on this device, and none on any other.
    pub fn bytes(self, bytes: u64) -> DeviceBytes {
        let mut amounts = DeviceBytes::default();
        amounts.0[usize::from(self.0)] = bytes;
        amounts
    }

    /// The host comes last, because evicting a model from a GPU frees some of the host's memory too.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..=MAX_GPUS as u8).rev().map(Self)
    }
}

/// An amount on each device. Sums saturate, since callers' requests go into them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct DeviceBytes([u64; 1 + MAX_GPUS]);

impl DeviceBytes {
    pub(crate) fn each(amount: impl Fn(DeviceId) -> u64) -> Self {
        Self(std::array::from_fn(|index| amount(DeviceId(index as u8))))
    }

    /// Applies `change` to the amount on each device.
    pub fn map(self, change: impl FnMut(u64) -> u64) -> Self {
        Self(self.0.map(change))
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self::each(|device| self[device].max(other[device]))
    }

    /// A device on which this is more than `available`.
    pub(crate) fn first_device_exceeding(self, available: Self) -> Option<DeviceId> {
        DeviceId::all().find(|&device| self[device] > available[device])
    }

    /// Whether this is at most `available` on every device.
    pub fn fits(self, available: Self) -> bool {
        self.first_device_exceeding(available).is_none()
    }
}

impl Debug for DeviceBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amounts = DeviceId::all().map(|device| (device, self[device]));
        f.debug_map().entries(amounts.filter(|&(_, bytes)| bytes > 0)).finish()
    }
}

impl Index<DeviceId> for DeviceBytes {
    type Output = u64;

    fn index(&self, device: DeviceId) -> &u64 {
        &self.0[usize::from(device.0)]
    }
}

impl FromIterator<(DeviceId, u64)> for DeviceBytes {
    fn from_iter<I: IntoIterator<Item = (DeviceId, u64)>>(amounts: I) -> Self {
        let mut total = Self::default();
        for (device, bytes) in amounts {
            total.0[usize::from(device.0)] = total[device].saturating_add(bytes);
        }
        total
    }
}

impl Add for DeviceBytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::each(|device| self[device].saturating_add(other[device]))
    }
}

impl AddAssign for DeviceBytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<usize> for DeviceBytes {
    type Output = Self;

    fn mul(self, count: usize) -> Self {
        Self::each(|device| self[device].saturating_mul(count as u64))
    }
}

impl Sum for DeviceBytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}
