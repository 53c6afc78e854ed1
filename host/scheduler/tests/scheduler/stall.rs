//! Sequences whose replies nobody reads.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// Runs a request up to its first token, which then stays unread for an hour.
fn stall(machine: &mut Machine, spec: JobSpec) -> JobId {
    let id = machine.submit_with(spec, Behaviour { delay: HOUR, ..Behaviour::default() });
    machine.run_for(HOUR + 10 * SECOND);
    machine.scheduler.set_stalled(id, true);
    machine.settle();
    id
}

#[track_caller]
fn assert_is_served(machine: &mut Machine, spec: JobSpec) {
    let id = machine.submit(spec);
    machine.run_for(10 * SECOND);
    assert_eq!(machine.ended.get(&id).map(|(end, _)| *end), Some(End::Done));
}

#[test]
fn it_gives_up_its_place_in_the_batch_and_resumes_when_it_is_read() {
    let mut machine = Machine::new(Config { max_batch_size: 1, ..config(1000) });
    let unread = stall(&mut machine, generation(model(1, 100), &[1], 2));
    assert_eq!(machine.scheduler.snapshot().suspended_jobs, 0, "nothing is waiting yet");
    assert_is_served(&mut machine, generation(model(1, 100), &[2], 1));
    assert_eq!(machine.scheduler.snapshot().suspended_jobs, 1);

    machine.scheduler.set_stalled(unread, false);
    machine.settle();
    machine.run_for(3 * HOUR);
    assert_eq!(machine.ended[&unread].0, End::Done);
}

#[test]
fn it_gives_up_its_pages_to_a_newer_sequence() {
    let mut machine = Machine::new(config(1000));
    stall(&mut machine, generation(model(1, 400), &[1; 400], 2));
    assert_is_served(&mut machine, generation(model(1, 400), &[2], 400));
}

#[test]
fn a_job_that_waits_for_its_plugin_memory_holds_up_nobody() {
    let with_plugin = |first| JobSpec { plugin_bytes: 200, ..generation(model(1, 100), &[first], 2) };
    let mut machine = Machine::new(config(1000));
    stall(&mut machine, with_plugin(1));
    let waiter = machine.submit(with_plugin(2));
    assert_is_served(&mut machine, generation(model(1, 100), &[3], 1));
    assert_eq!(machine.live[&waiter].granted_at, None);
}

#[test]
fn it_does_not_hold_up_the_requests_behind_an_unload() {
    let mut machine = Machine::new(config(1000));
    stall(&mut machine, generation(model(1, 100), &[1], 2));
    machine.scheduler.unload(model(1, 100).id, machine.now);
    machine.run_for(SECOND);
    assert_is_served(&mut machine, generation(model(1, 100), &[2], 1));
}
