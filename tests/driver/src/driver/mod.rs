//! The rules of the driver API, in safe Rust. `exports` puts the C ABI in front of them.

mod capture;
mod copy;
mod device;
mod kernel;
mod memory;
mod pool;
mod queue;
mod state;
mod stream;
mod transfer;

pub use kernel::LaunchShape;
pub use memory::PoolProperties;
pub use state::{Driver, Handle};
