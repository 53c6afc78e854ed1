//! A ledger for each device, and GPUs that another process shares.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);
const OTHER_GPU: DeviceId = DeviceId::gpu(1);

fn with_gpu(host: u64, gpu: u64) -> Machine {
    Machine::new(config_with_gpus(host, &[gpu]))
}

fn ends(machine: &Machine) -> Vec<End> {
    machine.ended.values().map(|(end, _)| *end).collect()
}

#[test]
fn a_model_is_evicted_only_for_its_own_device() {
    let (on_host, a, b) = (model(1, 600), gpu_model(2, 600), gpu_model(3, 600));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(on_host, &[1; 40], 2));
    machine.serve(generation(a, &[1], 2));
    assert_eq!(machine.scheduler.snapshot().would_evict(b), [a.id]);
    machine.serve(generation(b, &[1], 2));
    assert_eq!(machine.unloads, [(a.id, UnloadReason::Memory(Some(b.id)))]);
    let [host, gpu] = [DeviceId::HOST, GPU].map(|device| machine.scheduler.memory(device));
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
    let states = [on_host, a].map(|model| machine.scheduler.residency(model.id));
    assert_eq!(states, [Residency::Loaded, Residency::Draining]);
}

#[test]
fn a_refusal_names_the_device() {
    let mut machine = with_gpu(10_000, 500);
    machine.submit(generation(gpu_model(1, 600), &[1], 1));
    let refusal = Refusal::Memory { device: GPU, needed_bytes: 600 + PAGE_BYTES, pinned_bytes: 0 };
    assert_eq!(ends(&machine), [End::Refused(refusal)]);
}

#[test]
fn an_idle_model_makes_way_for_a_step_that_ran_out() {
    let (idle, busy) = (gpu_model(1, 400), gpu_model(2, 400));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(idle, &[1], 1));
    machine.submit(generation(busy, &[1], 150));
    machine.run_for(SECOND);
    machine.taken_bytes = GPU.bytes(200);
    machine.run_until_idle();
    assert_eq!(ends(&machine), [End::Done; 2]);
    assert_eq!(machine.unloads, [(idle.id, UnloadReason::BudgetShrank)]);
    assert_eq!((machine.gpu_failures, machine.scheduler.snapshot().counters.preemptions), (1, 0));
}

#[test]
fn sequences_take_turns_in_what_is_left() {
    let mut machine = with_gpu(1000, 1000);
    for first in 0..4 {
        machine.submit(generation(gpu_model(1, 400), &[first; 20], 100));
    }
    machine.run_for(SECOND);
    machine.taken_bytes = GPU.bytes(400);
    machine.run_until_idle();
    assert_eq!(ends(&machine), [End::Done; 4]);
    assert!(machine.scheduler.snapshot().counters.preemptions > 0);
    assert_eq!(machine.loads.len(), 1);
}

#[test]
fn only_what_no_longer_fits_alone_is_refused() {
    let mut machine = with_gpu(1000, 1000);
    for new_tokens in [400, 100] {
        machine.submit(generation(gpu_model(1, 400), &[1], new_tokens));
    }
    machine.run_for(SECOND);
    machine.taken_bytes = GPU.bytes(460);
    machine.run_until_idle();
    assert!(matches!(ends(&machine)[..], [End::Refused(Refusal::Memory { device: GPU, .. }), End::Done]));
}

#[test]
fn a_load_that_ran_out_evicts_and_is_tried_again() {
    let (a, b) = (gpu_model(1, 400), gpu_model(2, 400));
    let mut machine = with_gpu(1000, 1000);
    machine.serve(generation(a, &[1], 1));
    machine.taken_bytes = GPU.bytes(300);
    machine.serve(generation(b, &[1], 1));
    assert_eq!(ends(&machine), [End::Done; 2]);
    assert_eq!(machine.loads, [a.id, b.id, b.id]);
    assert_eq!(machine.scheduler.residency(a.id), Residency::Unloaded);
}

#[test]
fn a_pinned_model_stays_and_serves_again_when_the_budget_grows() {
    let pinned = gpu_model(1, 600);
    let mut machine = with_gpu(1000, 1000);
    machine.scheduler.set_policy(pinned.id, EvictionPolicy { pinned: true, idle_timeout: None });
    machine.serve(generation(pinned, &[1], 1));
    machine.taken_bytes = GPU.bytes(400);
    machine.serve(generation(pinned, &[1], 1));
    machine.free_the_gpus();
    machine.serve(generation(pinned, &[1], 1));
    assert!(matches!(ends(&machine)[..], [End::Done, End::Refused(_), End::Done]));
    assert_eq!(machine.unloads, []);
}

#[test]
fn devices_run_their_steps_at_the_same_time() {
    let time_on = |devices: &[DeviceId]| {
        let mut machine = Machine::new(config_with_gpus(1000, &[1000, 1000]));
        for (name, &device) in (0..).zip(devices) {
            machine.submit(generation(model_on(device, name, 400), &[1], 100));
        }
        machine.run_until_idle();
        machine.now
    };
    assert_eq!(time_on(&[DeviceId::HOST, GPU, OTHER_GPU]), time_on(&[GPU]));
    assert!(time_on(&[GPU, GPU]) > time_on(&[GPU]));
}

#[test]
fn a_gpu_that_runs_out_takes_nothing_from_another() {
    let mut machine = Machine::new(config_with_gpus(1000, &[1000, 1000]));
    let (short, other) = (gpu_model(1, 400), model_on(OTHER_GPU, 2, 400));
    for model in [short, other] {
        machine.submit(generation(model, &[1], 400));
    }
    machine.run_for(SECOND);
    machine.taken_bytes = GPU.bytes(460);
    machine.run_until_idle();
    assert!(matches!(ends(&machine)[..], [End::Refused(Refusal::Memory { device: GPU, .. }), End::Done]));
    assert_eq!(machine.scheduler.memory(OTHER_GPU).budget, 1000);
    assert_eq!(machine.loads, [short.id, other.id]);
}

#[test]
fn a_sequence_is_alone_until_another_comes_to_its_device() {
    let mut machine = Machine::new(config_with_gpus(1000, &[1000, 1000]));
    let first = machine.submit(generation(gpu_model(1, 400), &[1], 100));
    machine.submit(generation(model_on(OTHER_GPU, 2, 400), &[1], 100));
    assert!(machine.scheduler.is_alone_on_its_device(first));
    machine.submit(generation(gpu_model(3, 400), &[1], 100));
    assert!(!machine.scheduler.is_alone_on_its_device(first));
}

/// Where a new model of this size would go.
fn chosen(machine: &Machine, bytes: u64, placed: &[ResidentSpec]) -> DeviceId {
    let candidates = [GPU, OTHER_GPU].map(|device| model_on(device, 9, bytes));
    machine.scheduler.snapshot().choose_device(&candidates, placed, 0).unwrap().device()
}

#[test]
fn a_model_goes_where_it_evicts_least() {
    let mut machine = Machine::new(config_with_gpus(1000, &[1000, 1000]));
    let (large, small) = (gpu_model(1, 700), model_on(OTHER_GPU, 2, 500));
    assert_eq!(chosen(&machine, 600, &[]), GPU);
    assert_eq!(chosen(&machine, 600, &[large]), OTHER_GPU);
    machine.serve(generation(large, &[1], 1));
    machine.serve(generation(small, &[1], 1));
    assert_eq!([200, 400, 600].map(|bytes| chosen(&machine, bytes, &[large, small])), [OTHER_GPU; 3]);

    // An idle model is cheaper to evict than a busy one, whatever their sizes.
    machine.submit(generation(small, &[1], 100));
    assert_eq!([400, 600].map(|bytes| chosen(&machine, bytes, &[large, small])), [OTHER_GPU, GPU]);
}

#[test]
fn a_model_avoids_a_gpu_where_pins_leave_too_little() {
    let mut machine = Machine::new(config_with_gpus(1000, &[1000, 1000]));
    let pinned = gpu_model(1, 500);
    let policy = EvictionPolicy { pinned: true, idle_timeout: None };
    machine.scheduler.set_policy(pinned.id, policy);
    machine.serve(generation(pinned, &[1], 1));
    machine.submit(generation(model_on(OTHER_GPU, 2, 900), &[1], 50));
    assert_eq!(chosen(&machine, 600, &[]), OTHER_GPU);
}

#[test]
fn the_token_budget_follows_the_measured_step_time() {
    let mut machine = with_gpu(1000, 1_000_000);
    machine.submit(generation(gpu_model(1, 400), &[1; 20_000], 1));
    let mut tokens_at = |token_time| {
        machine.token_time = token_time;
        machine.run_for(SECOND);
        machine.step_tokens
    };
    assert_eq!(tokens_at(TOKEN_TIME / 100), MAX_GPU_PREFILL_TOKENS);
    assert_eq!(STEP_TIME + TOKEN_TIME * tokens_at(TOKEN_TIME) as u32, TARGET_STEP_TIME);
    assert_eq!(tokens_at(TOKEN_TIME * 5), PREFILL_TOKENS);
}

#[test]
fn a_long_prompt_delays_a_running_stream_by_no_more_than_the_target() {
    let mut machine = with_gpu(1000, 1_000_000);
    let stream = machine.submit(generation(gpu_model(1, 400), &[2], 100));
    let prompt = machine.submit(generation(gpu_model(1, 400), &[1; 20_000], 1));
    machine.run_for(LOAD_TIME + 100 * TARGET_STEP_TIME);
    assert!(machine.ended.contains_key(&stream) && machine.live.contains_key(&prompt));
}
