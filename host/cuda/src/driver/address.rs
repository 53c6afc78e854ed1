//! Device pointers.

use bytemuck::{Pod, Zeroable};

/// A place in a device's memory. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Address(pub(super) u64);

impl Address {
    /// The address of an element of the array of `T` that starts here.
    pub fn at<T>(self, index: usize) -> Self {
        Self(self.0 + (index * size_of::<T>()) as u64)
    }

    /// Where an array of `T` would start if its element `index` were here. The earlier elements need not exist.
    pub fn before<T>(self, index: usize) -> Self {
        Self(self.0.wrapping_sub((index * size_of::<T>()) as u64))
    }
}
