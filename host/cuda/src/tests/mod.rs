//! The kernels against the host's arithmetic. They run on the stand-in driver, or with `BULKHEAD_TEST_GPU`
//! set on the machine's first GPU. Attention, the recurrent kernels and the row kernels are tested through whole models.

mod experts;
mod product;
mod ptx;
mod sampling;

use std::sync::LazyLock;

use stand_in_driver::{Device, StandIn};

use crate::gpu::Gpu;

static GPU: LazyLock<Gpu> = LazyLock::new(|| {
    if std::env::var_os("BULKHEAD_TEST_GPU").is_none() {
        // An H100 has room for every tile.
        StandIn::in_process(&[Device { shared_bytes: 227 << 10, ..Device::default() }]);
    }
    Gpu::open(0, 1).unwrap()
});

#[test]
fn an_array_may_be_longer_than_the_pinned_buffer() {
    let numbers = Vec::from_iter(0..crate::gpu::LOAD_STAGING_BYTES as u32 / 2 + 9);
    let buffer = GPU.array(&numbers).unwrap();
    assert!(GPU.urgent_stream().download::<u32>(buffer.address(), numbers.len()).unwrap() == numbers);
}

#[test]
fn a_recording_that_is_abandoned_leaves_the_stream_working() {
    let buffer = GPU.array(&[7u32]).unwrap();
    GPU.pass_stream().begin_capture().unwrap();
    assert_eq!(GPU.pass_stream().download::<u32>(buffer.address(), 1).unwrap(), [7]);
}
