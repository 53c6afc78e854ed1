//! Two ledgers, and a GPU that another process shares.

use std::collections::BTreeMap;
use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);

fn with_gpu(host: u64, gpu: u64) -> Machine {
    Machine::new(Config { budget: Bytes { host, gpu }, ..config(host) })
}

fn ends(machine: &Machine) -> Vec<End> {
    machine.ended.values().map(|(end, _)| *end).collect()
}

#[test]
fn a_model_is_evicted_only_for_its_own_place() {
    let (on_host, a, b) = (model(1, 600), gpu_model(2, 600), gpu_model(3, 600));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(on_host, &[1; 40], 2));
    machine.serve(generation(a, &[1], 2));
    assert_eq!(machine.scheduler.would_evict(b), [a.key]);
    machine.serve(generation(b, &[1], 2));
    assert_eq!(machine.unloads, [(a.key, Reason::Memory(Some(b.key)))]);
    let [host, gpu] = [Place::Host, Place::Gpu].map(|place| machine.scheduler.memory(place));
    assert_eq!((host.used(), gpu.used()), (600 + STAGING_BYTES + 10 * PAGE_BYTES, 600));
}

#[test]
fn a_swap_on_the_gpu_drains_no_model_on_the_host() {
    let (on_host, a, b) = (model(1, 400), gpu_model(2, 600), gpu_model(3, 600));
    let mut machine = with_gpu(1000, 1000);
    machine.submit(generation(on_host, &[1], 500));
    machine.submit(generation(a, &[1], 300));
    machine.submit(generation(b, &[1], 1));
    machine.run_for(3 * SECOND);
    let states = [on_host, a].map(|model| machine.scheduler.residency(model.key));
    assert_eq!(states, [Residency::Loaded, Residency::Draining]);
}

#[test]
fn a_refusal_names_the_place() {
    let mut machine = with_gpu(10_000, 500);
    machine.submit(generation(gpu_model(1, 600), &[1], 1));
    let refusal = Refusal::Memory { place: Place::Gpu, needed_bytes: 600 + PAGE_BYTES, pinned_bytes: 0 };
    assert_eq!(ends(&machine), [End::Refused(refusal)]);
}

#[test]
fn an_idle_model_makes_way_for_a_step_that_ran_out() {
    let (idle, busy) = (gpu_model(1, 400), gpu_model(2, 400));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(idle, &[1], 1));
    machine.submit(generation(busy, &[1], 150));
    machine.run_for(SECOND);
    machine.taken_gpu_bytes = 200;
    machine.run_until_idle();
    assert_eq!(ends(&machine), [End::Done; 2]);
    assert_eq!(machine.unloads, [(idle.key, Reason::Squeezed)]);
    assert_eq!((machine.gpu_failures, machine.scheduler.counters().preemptions), (1, 0));
}

#[test]
fn sequences_take_turns_in_what_is_left() {
    let mut machine = with_gpu(1000, 1000);
    for first in 0..4 {
        machine.submit(generation(gpu_model(1, 400), &[first; 20], 100));
    }
    machine.run_for(SECOND);
    machine.taken_gpu_bytes = 400;
    machine.run_until_idle();
    assert_eq!(ends(&machine), [End::Done; 4]);
    assert!(machine.scheduler.counters().preemptions > 0);
    assert_eq!(machine.loads.len(), 1);
}

#[test]
fn only_what_no_longer_fits_alone_is_refused() {
    let mut machine = with_gpu(1000, 1000);
    for new_tokens in [400, 100] {
        machine.submit(generation(gpu_model(1, 400), &[1], new_tokens));
    }
    machine.run_for(SECOND);
    machine.taken_gpu_bytes = 460;
    machine.run_until_idle();
    assert!(matches!(
        ends(&machine)[..],
        [End::Refused(Refusal::Memory { place: Place::Gpu, .. }), End::Done]
    ));
}

#[test]
fn a_load_that_ran_out_evicts_and_is_tried_again() {
    let (a, b) = (gpu_model(1, 400), gpu_model(2, 400));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(a, &[1], 1));
    machine.taken_gpu_bytes = 300;
    machine.serve(generation(b, &[1], 1));
    assert_eq!(ends(&machine), [End::Done; 2]);
    assert_eq!(machine.loads, [a.key, b.key, b.key]);
    assert_eq!(machine.scheduler.residency(a.key), Residency::Unloaded);
}

#[test]
fn a_pinned_model_stays_and_serves_again_when_the_budget_grows() {
    let pinned = gpu_model(1, 600);
    let mut machine = with_gpu(1000, 1000);
    machine
        .scheduler
        .set_policies(BTreeMap::from([(pinned.key, Policy { pinned: true, idle_timeout: None })]));
    machine.serve(generation(pinned, &[1], 1));
    machine.taken_gpu_bytes = 400;
    machine.serve(generation(pinned, &[1], 1));
    machine.free_the_gpu();
    machine.serve(generation(pinned, &[1], 1));
    assert!(matches!(ends(&machine)[..], [End::Done, End::Refused(_), End::Done]));
    assert_eq!(machine.unloads, []);
}
