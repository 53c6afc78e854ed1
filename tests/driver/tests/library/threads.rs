//! How the threads of a block branch, wait for each other and exchange data.

use crate::support::Fixture;

/// Runs a block in which each thread starts with its number in its word of the data, and leaves its
/// result in `%r0`.
#[track_caller]
fn check(threads: u32, body: &str, expected: impl Fn(u32) -> u32) {
    let data: Vec<u32> = (0..threads).collect();
    let results = Fixture::new().run(&format!("{body} st.global.u32 [%own], %r0;"), threads, &data);
    assert_eq!(results, (0..threads).map(expected).collect::<Vec<_>>(), "{body}");
}

#[test]
fn lanes_leave_a_loop_at_different_times() {
    let body = "mov.u32 %r0, 0; mov.u32 %r1, 0;
        again: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra again;";
    check(45, body, |t| t * (t + 1) / 2);
}

#[test]
fn a_shuffle_waits_for_a_branch_that_is_laid_out_after_it() {
    let body = "mov.u32 %r1, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra late;
        join: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra end;
        late: add.u32 %r1, %r1, 100; bra join;
        end:";
    check(32, body, |t| if t < 16 { t + 16 } else { t - 16 + 100 });
}

#[test]
fn shuffles_keep_within_their_segments() {
    check(32, "shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;", |t| if t % 8 < 3 { t } else { t - 3 });
    check(32, "shfl.sync.down.b32 %r1|%p0, %t, 3, 0x181f, -1; selp.u32 %r0, %r1, 99, %p0;", |t| {
        if t % 8 < 5 { t + 3 } else { 99 }
    });
    check(32, "shfl.sync.idx.b32 %r0, %t, 10, 0x181f, -1;", |t| t / 8 * 8 + 2);
}

#[test]
fn votes_count_only_the_lanes_that_exist() {
    check(
        40,
        "setp.ge.u32 %p0, %t, 4; vote.sync.ballot.b32 %r0, %p0, -1;",
        |t| if t < 32 { !15 } else { 255 },
    );
    check(40, "setp.lt.u32 %p0, %t, 4; vote.sync.all.pred %p1, !%p0, -1; selp.u32 %r0, 1, 0, %p1;", |t| {
        t / 32
    });
    check(40, "redux.sync.max.u32 %r0, %t, -1;", |t| if t < 32 { 31 } else { 39 });
    check(70, "setp.ge.u32 %p0, %t, 4; bar.red.popc.u32 %r0, 0, %p0;", |_| 66);
}

#[test]
fn a_missing_barrier_reads_poison() {
    let exchange = |barrier| {
        format!(
            "mov.u32 %r1, dynamic; mad.lo.u32 %r2, %t, 4, %r1; st.shared.u32 [%r2], %t; {barrier}
            xor.b32 %r2, %t, 32; mad.lo.u32 %r2, %r2, 4, %r1; ld.shared.u32 %r0, [%r2];"
        )
    };
    check(64, &exchange("bar.sync 0;"), |t| t ^ 32);
    check(64, &exchange(""), |t| if t < 32 { u32::MAX } else { t - 32 });
}

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    check(
        96,
        "setp.ge.u32 %p0, %t, 40; @%p0 ret; bar.sync 0; mov.u32 %r0, 0;",
        |t| if t < 40 { 0 } else { t },
    );
}

#[test]
fn every_other_block_runs_its_last_warp_first() {
    let fixture = Fixture::new();
    let function =
        fixture.load("mad.wide.u32 %d0, %ctaid.x, 4, %data; shr.u32 %r0, %t, 5; st.u32 [%d0], %r0;");
    let data = fixture.upload(&[9; 2]);
    assert_eq!(fixture.launch(function, [2, 96, 0], data), 0);
    assert_eq!(fixture.download(data, 2), [2, 0]);
}

#[test]
fn each_thread_has_its_own_local_memory() {
    check(64, ".local .u32 a[2]; st.local.u32 [a+4], %t; bar.sync 0; ld.u32 %r0, [a+4];", |t| t);
}

#[test]
fn an_async_copy_lands_at_the_wait_that_covers_it() {
    let copy = |size, then| {
        format!(
            "mov.u32 %r1, dynamic; mad.lo.u32 %r1, %t, 4, %r1; st.shared.u32 [%r1], 7; st.u32 [%own], 0x11223344;
            cp.async.ca.shared.global [%r1], [%own], 4{size}; {then} ld.shared.u32 %r0, [%r1];"
        )
    };
    let whole = 0x1122_3344;
    check(32, &copy("", "cp.async.wait_group 0;"), |_| u32::MAX);
    check(32, &copy("", "cp.async.commit_group; cp.async.wait_group 1;"), |_| u32::MAX);
    check(32, &copy("", "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;"), |_| whole);
    let half_commit = "setp.lt.u32 %p0, %t, 9; @%p0 cp.async.commit_group; cp.async.wait_group 0;";
    check(32, &copy("", half_commit), |t| if t < 9 { whole } else { u32::MAX });
    check(5, &copy(", %t", "cp.async.wait_all;"), |t| [0, 0x44, 0x3344, 0x22_3344, whole][t as usize]);
    check(
        1,
        "cp.async.cg.shared.global [dynamic], [0], 16, 0; cp.async.wait_all; ld.shared.u32 %r0, [dynamic+12];",
        |_| 0,
    );
}
