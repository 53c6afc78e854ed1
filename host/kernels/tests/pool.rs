//! The thread pool.

use std::sync::atomic::{AtomicUsize, Ordering};

use bulkhead_kernels::ThreadPool;

#[test]
fn the_pool_runs_each_task_once_for_any_number_of_callers() {
    let pool = ThreadPool::new(4).unwrap();
    std::thread::scope(|scope| {
        for is_pass in [false, true] {
            let pool = &pool;
            scope.spawn(move || {
                let _pass = is_pass.then(|| pool.keep_awake());
                for tasks in (0..40).cycle().take(2000) {
                    let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                    pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
                    assert!(runs.into_iter().all(|count| count.into_inner() == 1));
                }
            });
        }
    });
}

#[test]
fn a_stuck_thread_holds_up_only_its_own_task() {
    let (pool, done) = (ThreadPool::new(2).unwrap(), AtomicUsize::new(0));
    for stuck in [0, 50] {
        done.store(0, Ordering::SeqCst);
        pool.run(100, &|task| {
            while task == stuck && done.load(Ordering::SeqCst) < 99 {
                std::thread::yield_now();
            }
            done.fetch_add(1, Ordering::SeqCst);
        });
        assert_eq!(done.load(Ordering::SeqCst), 100);
    }
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let pool = ThreadPool::new(3).unwrap();
    let run = |bad| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| pool.run(9, &|task| assert_ne!(task, bad))))
    };
    assert!(run(7).is_err());
    assert!(run(9).is_ok());
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_worker_sleeps_and_never_wakes() {
    use std::sync::{Barrier, OnceLock};
    use std::time::Duration;
    use std::{fs, thread};

    let (pool, both, worker) = (ThreadPool::new(2).unwrap(), Barrier::new(2), OnceLock::new());
    let (caller, pass) = (thread::current().id(), pool.keep_awake());
    pool.run(2, &|_| {
        both.wait();
        if thread::current().id() != caller {
            worker.set(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
        }
    });
    drop(pass);

    let activity = || {
        let status = fs::read_to_string(worker.get().unwrap().join("status")).unwrap();
        String::from_iter(
            status.lines().filter(|line| line.starts_with("State") || line.contains("ctxt_switches")),
        )
    };
    let rests = || {
        let before = activity();
        thread::sleep(Duration::from_millis(200));
        before.contains("sleeping") && activity() == before
    };
    assert!((0..50).any(|_| rests()), "{}", activity());
}
