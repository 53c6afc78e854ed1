//! When work runs: lazy streams, pauses and graphs.

use std::thread;

use stand_in_driver::Counts;

use crate::support::*;

const INCREMENT: &str = "red.global.add.u32 [%data], 1;";
const THREAD_LOCAL: u32 = 1;

/// A word of pinned memory.
struct Pinned(*mut u32);

impl Pinned {
    fn new() -> Self {
        Self(call!(cuMemHostAlloc(_, 4u64, 0)) as *mut u32)
    }

    fn replace(&self, value: u32) -> u32 {
        // SAFETY: The word is never freed, and streams touch it only during this thread's calls.
        unsafe { self.0.replace(value) }
    }
}

#[test]
fn pinned_memory_is_read_and_written_only_at_the_sync() {
    let fixture = Fixture::new();
    let (source, target, data) = (Pinned::new(), Pinned::new(), fixture.upload(&[0]));
    source.replace(1);
    call!(cuMemcpyHtoDAsync_v2(data, source.0, 4u64, fixture.stream));
    call!(cuMemcpyDtoHAsync_v2(target.0, data, 4u64, fixture.stream));
    source.replace(2);
    assert_eq!(target.replace(0), u32::MAX);
    assert_eq!((fixture.synchronize(), target.replace(0)), (0, 2));
}

#[test]
fn a_paused_stream_holds_up_no_other() {
    let fixture = Fixture::new();
    let data = fixture.upload(&[0]);
    assert_eq!(fixture.launch(fixture.load(INCREMENT), [1, 1, 0], data), 0);
    fixture.gpu.pause_at("te");
    thread::scope(|scope| {
        scope.spawn(|| {
            let other = fixture.fork();
            other.gpu.wait_until_paused();
            let seen = other.download(data, 1);
            other.gpu.resume();
            assert_eq!(seen, [0]);
        });
        assert_eq!(fixture.download(data, 1), [1]);
    });
}

#[test]
fn a_graph_replays_its_copies_and_kernels() {
    let fixture = Fixture::new();
    let (pinned, data, function) = (Pinned::new(), fixture.upload(&[0]), fixture.load(INCREMENT));
    let before = fixture.gpu.counts();
    call!(cuStreamBeginCapture_v2(fixture.stream, THREAD_LOCAL));
    call!(cuMemcpyHtoDAsync_v2(data, pinned.0, 4u64, fixture.stream));
    assert_eq!(fixture.launch(function, [2, 3, 0], data), 0);
    call!(cuMemcpyDtoHAsync_v2(pinned.0, data, 4u64, fixture.stream));
    let mut graph = 0u64;
    call!(cuStreamEndCapture(fixture.stream, &raw mut graph));
    let executable = call!(cuGraphInstantiateWithFlags(_, graph, 0u64));
    call!(cuGraphDestroy(graph));

    pinned.replace(100);
    call!(cuGraphLaunch(executable, fixture.stream));
    call!(cuGraphLaunch(executable, fixture.stream));
    assert_eq!((fixture.synchronize(), pinned.replace(0)), (0, 112));
    let copies = Counts {
        copies_to_host: 2,
        bytes_to_host: 8,
        copies_to_device: 2,
        bytes_to_device: 8,
        ..Counts::default()
    };
    assert_eq!(fixture.gpu.counts() - before, Counts { graph_launches: 2, ..copies });
    call!(cuGraphExecDestroy(executable));
    fixture.assert_violation(
        status!(cuGraphLaunch(executable, fixture.stream)),
        INVALID_HANDLE,
        "not a live",
    );
}

#[test]
fn only_the_capturing_thread_may_not_allocate_or_wait() {
    let fixture = Fixture::new();
    let other = fixture.fork();
    let end_capture = || status!(cuStreamEndCapture(fixture.stream, &mut 0u64));
    let forbidden: [&dyn Fn() -> u32; 4] = [
        &|| status!(cuMemAlloc_v2(&mut 0u64, 4u64)),
        &|| fixture.synchronize(),
        &|| other.synchronize(),
        &|| status!(cuCtxSynchronize()),
    ];
    for attempt in forbidden {
        call!(cuStreamBeginCapture_v2(fixture.stream, THREAD_LOCAL));
        fixture.assert_violation(attempt(), CAPTURE_UNSUPPORTED, "during graph capture");
        assert_eq!(end_capture(), CAPTURE_INVALIDATED);
    }

    call!(cuStreamBeginCapture_v2(fixture.stream, THREAD_LOCAL));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(fixture.fork().run(INCREMENT, 5, &[0]), [5]));
    });
    assert_eq!(end_capture(), 0);
}
