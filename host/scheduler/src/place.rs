//! The two places that memory can be in, and amounts that have a part in each.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Index, Mul};

/// Where memory is. Each place has a budget of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Main memory.
    Host,
    /// The GPU's memory.
    Gpu,
}

impl Place {
    /// The GPU comes first, because evicting from it may free some of the host's memory too.
    pub(crate) const BOTH: [Self; 2] = [Self::Gpu, Self::Host];

    /// So many bytes here, and none in the other place.
    pub fn bytes(self, bytes: u64) -> Bytes {
        Bytes::each(|place| if place == self { bytes } else { 0 })
    }
}

/// An amount in each place. Sums saturate, since callers' requests go into them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes {
    /// In main memory.
    pub host: u64,
    /// In the GPU's memory.
    pub gpu: u64,
}

impl Bytes {
    pub(crate) fn each(amount: impl Fn(Place) -> u64) -> Self {
        Self { host: amount(Place::Host), gpu: amount(Place::Gpu) }
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self::each(|place| self[place].max(other[place]))
    }

    /// A place in which this is more than `room`.
    pub(crate) fn exceeds(self, room: Self) -> Option<Place> {
        Place::BOTH.into_iter().find(|&place| self[place] > room[place])
    }

    pub(crate) fn fits(self, room: Self) -> bool {
        self.exceeds(room).is_none()
    }
}

impl Index<Place> for Bytes {
    type Output = u64;

    fn index(&self, place: Place) -> &u64 {
        match place {
            Place::Host => &self.host,
            Place::Gpu => &self.gpu,
        }
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::each(|place| self[place].saturating_add(other[place]))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<usize> for Bytes {
    type Output = Self;

    fn mul(self, count: usize) -> Self {
        Self::each(|place| self[place].saturating_mul(count as u64))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}
