//! The policy, on a virtual clock.

use super::*;

fn enqueue(state: &mut State, used: Duration) -> oneshot::Receiver<End> {
    let (done, ended) = oneshot::channel();
    let (work, meter) = (Box::pin(async {}), Arc::new(Meter::new(0)));
    state.ready.push(Call { work, used, limit: Duration::MAX, meter, done });
    ended
}

/// How many epochs of CPU four endless calls get in ten seconds on one worker.
fn epochs_given_to_loops(contended: bool) -> u32 {
    let start = Instant::now();
    let (mut state, mut now, mut epochs) = (State::new(2, start), start, 0);
    let _callers: Vec<_> = (0..4).map(|_| enqueue(&mut state, QUICK * 2)).collect();
    while now < start + Duration::from_secs(10) {
        match state.take_next(contended, now) {
            Ok(call) => {
                (now, epochs) = (now + EPOCH, epochs + 1);
                state.settle(true, EPOCH, contended, now);
                state.ready.push(Call { used: call.used + EPOCH, ..call });
            }
            Err(pause) => now += pause.expect("a throttled call has a time to resume"),
        }
    }
    epochs
}

#[test]
fn slow_calls_share_a_sixth_of_a_thread_only_under_contention() {
    assert_eq!(epochs_given_to_loops(false), 10_000);
    assert!((1_660..1_700).contains(&epochs_given_to_loops(true)));
}

#[test]
fn a_new_call_passes_slow_ones_which_leave_it_a_thread() {
    let now = Instant::now();
    let mut state = State::new(2, now);
    let _slow = [enqueue(&mut state, QUICK * 3), enqueue(&mut state, QUICK * 2)];
    assert_eq!(state.take_next(false, now).unwrap().used, QUICK * 2);
    assert!(state.take_next(false, now).is_err());
    let _quick = enqueue(&mut state, Duration::ZERO);
    assert_eq!(state.take_next(true, now).unwrap().used, Duration::ZERO);
}

#[test]
fn an_abandoned_call_is_collected_while_throttled() {
    let now = Instant::now();
    let mut state = State { slow_resume: now + Duration::from_secs(1), ..State::new(2, now) };
    let caller = enqueue(&mut state, QUICK * 2);
    assert!(state.take_next(true, now).is_err());
    drop(caller);
    assert!(state.take_next(true, now).is_ok());
}
