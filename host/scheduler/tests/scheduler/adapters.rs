//! Adapters as residents, and the cache scopes that keep sequences apart.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);

fn tuned(base: ResidentSpec, name: u8, new_tokens: usize) -> JobSpec {
    with_adapter(generation(base, &[1], new_tokens), adapter(base, name, 50))
}

#[test]
fn a_hundred_adapters_are_served_in_a_budget_for_ten() {
    let base = model(1, 400);
    let mut machine = Machine::new(Config { max_batch_size: 64, ..config(400 + 10 * 50 + 49) });
    let ids: Vec<_> = (0..200).map(|index| machine.submit(tuned(base, index % 100, 3))).collect();
    let mut most_running = 0;
    while machine.advance(600 * SECOND) {
        most_running = most_running.max(machine.scheduler.snapshot().running_sequences());
    }
    assert!(ids.iter().all(|id| machine.ended[id].0 == End::Done));
    assert_eq!(most_running, 10);
    assert_eq!(machine.loads.iter().filter(|&&id| id == base.id).count(), 1);
    let counters = machine.scheduler.snapshot().counters;
    assert_eq!((counters.adapter_loads, counters.adapter_evictions), (200, 190));
    assert_eq!(machine.scheduler.memory(DeviceId::HOST).weights, base.bytes + 10 * 50);
}

#[test]
fn a_new_model_evicts_the_least_recently_used_adapter_before_any_idle_model() {
    let (older, base, newcomer) = (model(1, 300), model(2, 300), model(3, 280));
    let mut machine = Machine::new(config(1000));
    machine.serve(generation(older, &[1], 1));
    for name in [0, 1, 2, 0] {
        machine.serve(tuned(base, name, 1));
    }
    assert_eq!(machine.scheduler.snapshot().would_evict(newcomer), []);
    machine.serve(generation(newcomer, &[1], 1));
    assert_eq!(machine.unloads, [(adapter(base, 1, 50).id, UnloadReason::Memory(Some(newcomer.id)))]);
    let snapshot = machine.scheduler.snapshot();
    let residencies = [0, 1].map(|name| snapshot.residency(adapter(base, name, 50).id));
    assert_eq!(residencies, [Residency::Loaded, Residency::Unloaded]);
}

#[test]
fn adapters_in_use_do_not_evict_each_other_beside_a_forgotten_model() {
    let (forgotten, base) = (model(1, 460), model(2, 400));
    let mut machine = Machine::new(config(1000));
    machine.serve(generation(forgotten, &[1], 1));
    for index in 0..30 {
        machine.serve(tuned(base, index % 3, 1));
    }
    assert_eq!(Vec::from_iter(machine.unloads.iter().map(|(id, _)| *id)), [forgotten.id]);
    assert_eq!(machine.scheduler.snapshot().counters.adapter_loads, 3);
}

#[test]
fn an_idle_base_outlasts_the_adapter_that_was_last_used_with_it() {
    let base = gpu_model(1, 400);
    let mut machine = Machine::new(config_with_gpus(100, &[1000]));
    let other = gpu_model(2, 500);
    machine.serve(tuned(base, 0, 1));
    machine.serve(generation(other, &[1], 1));
    machine.serve(with_adapter(generation(other, &[1], 1), adapter(other, 0, 60)));
    assert_eq!(Vec::from_iter(machine.unloads.iter().map(|(id, _)| *id)), [adapter(base, 0, 50).id]);
}

#[test]
fn adapters_go_with_their_model_even_if_they_are_still_loading() {
    let base = gpu_model(1, 400);
    let mut machine = Machine::new(config_with_gpus(100, &[1000]));
    machine.serve(tuned(base, 0, 1));
    let cancelled = machine.submit(tuned(base, 1, 1));
    machine.end(cancelled, End::Cancelled);
    machine.scheduler.unload(base.id, machine.now);
    machine.run_for(SECOND);
    let [loaded, loading] = [0, 1].map(|name| adapter(base, name, 50).id);
    let reasons = [UnloadReason::Requested, UnloadReason::Requested, UnloadReason::ModelUnloaded];
    assert_eq!(machine.unloads, Vec::from_iter([loaded, base.id, loading].into_iter().zip(reasons)));
    assert_eq!(machine.scheduler.snapshot().counters.adapter_evictions, 1);
    assert_eq!([GPU, DeviceId::HOST].map(|device| machine.scheduler.memory(device).used()), [0, 0]);
}

#[test]
fn an_adapter_that_finds_its_gpu_full_takes_the_place_of_an_idle_one() {
    let base = gpu_model(1, 400);
    let mut machine = Machine::new(config_with_gpus(100, &[1000]));
    machine.serve(tuned(base, 0, 1));
    machine.taken_bytes = GPU.bytes(520);
    let id = machine.serve(tuned(base, 1, 1));
    assert_eq!((machine.ended[&id].0, machine.gpu_failures), (End::Done, 1));
    assert_eq!(machine.unloads, [(adapter(base, 0, 50).id, UnloadReason::Memory(None))]);
}

#[test]
fn an_adapter_that_is_always_in_use_can_be_unloaded() {
    let base = model(1, 400);
    let mut machine = Machine::new(config(1000));
    machine.submit(tuned(base, 0, 100));
    machine.run_for(SECOND);
    machine.scheduler.unload(adapter(base, 0, 50).id, machine.now);
    for _ in 0..3 {
        machine.run_for(SECOND / 2);
        machine.submit(tuned(base, 0, 100));
    }
    assert_eq!(machine.unloads, [(adapter(base, 0, 50).id, UnloadReason::Requested)]);
    machine.run_until_idle();
}

#[test]
fn the_wait_for_a_load_is_told_from_the_wait_in_the_queue() {
    let base = model(1, 400);
    let mut machine = Machine::new(Config { max_batch_size: 1, ..config(1000) });
    let [first, second] = [0, 1].map(|name| machine.submit(tuned(base, name, 500)));
    machine.run_for(SECOND);
    assert_eq!([first, second].map(|id| machine.scheduler.admitted_at(id)), [Some(Time::ZERO), None]);
    machine.end(first, End::Cancelled);
    machine.run_for(SECOND);
    let admitted_at = machine.scheduler.admitted_at(second).unwrap();
    assert!(admitted_at >= SECOND);
    assert_eq!(machine.live[&second].granted_at, Some(admitted_at + LOAD_TIME));
}

#[test]
fn only_the_same_scope_shares_a_prefix_or_waits_for_it() {
    let recurrent = with_kv(model(2, 100), |kv| kv.recurrent_state_bytes = Some(10));
    for model in [model(1, 100), recurrent] {
        let ask = |scope| with_sequence(generation(model, &[7; 41], 1), |it| it.cache_scope = [scope; 32]);
        let mut machine = Machine::new(config(10_000));
        assert_eq!([0, 1, 0, 1].map(|scope| machine.serve_cached(ask(scope))), [0, 0, 40, 40]);

        // The short prompt would wait for the long one's first pages, if it could share them.
        machine.submit(with_sequence(generation(model, &[7; 2000], 1), |it| it.cache_scope = [2; 32]));
        let (steps, id) = (machine.step_count, machine.serve(ask(3)));
        assert_eq!(machine.ended[&id].1.cached_tokens, 0);
        assert!(machine.first_token_steps[&id] - steps <= 5);
    }
}
