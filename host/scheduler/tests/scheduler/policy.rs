//! One rule of the policy in each test.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);

fn prompt(token: Token, count: usize) -> Vec<Token> {
    vec![token; count]
}

fn granted_at(machine: &Machine, id: JobId) -> Time {
    machine.ended[&id].1.granted_at.unwrap()
}

#[test]
fn the_least_recently_used_model_goes() {
    let [a, b, c] = [1, 2, 3].map(|name| model(name, 400));
    let mut machine = Machine::new(config(1000));
    for model in [a, b, a] {
        machine.serve(generation(model, &[1], 2));
    }
    assert_eq!(machine.scheduler.snapshot().would_evict(c), [b.id]);
    machine.serve(generation(c, &[1], 2));
    assert_eq!(machine.loads, [a.id, b.id, c.id]);
    assert_eq!(machine.unloads, [(b.id, UnloadReason::Memory(Some(c.id)))]);
}

#[test]
fn the_limit_on_models_is_given_as_the_reason() {
    let (a, b) = (model(1, 100), model(2, 100));
    let mut machine = Machine::new(Config { max_loaded_models: 1, ..config(1000) });
    for model in [a, b, a] {
        machine.submit(generation(model, &[1], 2));
        machine.run_for(LOAD_TIME);
    }
    machine.run_until_idle();
    assert_eq!(machine.unloads[0], (a.id, UnloadReason::ModelLimit(b.id)));
}

#[test]
fn kv_usage_counts_what_could_be_freed_as_available() {
    let mut machine = Machine::new(config(1000));
    machine.serve(generation(model(1, 400), &prompt(1, 40), 1));
    assert_eq!(machine.scheduler.snapshot().kv_usage(DeviceId::HOST), 0.0);
    machine.submit(generation(model(2, 200), &prompt(1, 200), 1));
    machine.run_for(LOAD_TIME + STEP_TIME);
    assert_eq!(machine.scheduler.snapshot().kv_usage(DeviceId::HOST), 200.0 / 800.0);
}

#[test]
fn cached_pages_go_before_images_and_images_before_models() {
    let (a, b, image) = (model(1, 400), model(2, 400), resident(9, ResidentKind::Image, 100));
    let mut machine = Machine::new(config(1000));
    machine.serve(JobSpec { residents: vec![image], ..JobSpec::default() });
    machine.serve(generation(a, &prompt(1, 80), 1));
    machine.serve(generation(b, &prompt(2, 90), 1));
    assert_eq!(machine.unloads, []);
    machine.serve(generation(b, &prompt(3, 190), 1));
    assert_eq!(machine.unloads, [(image.id, UnloadReason::Memory(None))]);
}

#[test]
fn alternating_requests_are_served_model_by_model() {
    let models = [model(1, 600), model(2, 600)];
    let mut machine = Machine::new(Config { max_batch_size: 2, ..config(1000) });
    for index in 0..20 {
        machine.submit(generation(models[index % 2], &[1], 100));
    }
    machine.run_until_idle();
    assert_eq!(machine.loads.len(), 2);
}

#[test]
fn a_busy_model_serves_for_swap_wait_and_then_drains() {
    let (busy, other) = (model(1, 600), model(2, 600));
    let mut machine = Machine::new(config(1000));
    machine.submit(generation(busy, &[1], 300));
    machine.run_for(SECOND);
    let waiter = machine.submit(generation(other, &[1], 1));
    machine.run_for(SECOND);
    let early = machine.submit(generation(busy, &[2], 1));
    machine.run_for(SECOND + STEP_TIME);
    assert_eq!(machine.scheduler.residency(busy.id), Residency::Draining);
    let late = machine.submit(generation(busy, &[3], 1));
    machine.run_until_idle();
    assert_eq!(granted_at(&machine, early), 2 * SECOND);
    assert!(granted_at(&machine, waiter) < granted_at(&machine, late));
    assert_eq!(machine.scheduler.snapshot().counters.preemptions, 0);
}

#[test]
fn a_drain_is_called_off_when_its_waiter_leaves() {
    let (busy, other) = (model(1, 600), model(2, 600));
    let mut machine = Machine::new(config(1000));
    machine.submit(generation(busy, &[1], 390));
    let waiter = machine.submit(generation(other, &[1], 1));
    machine.run_for(3 * SECOND);
    assert_eq!(machine.scheduler.residency(busy.id), Residency::Draining);
    machine.end(waiter, End::Cancelled);
    machine.run_until_idle();
    assert_eq!(machine.scheduler.residency(busy.id), Residency::Loaded);
}

#[test]
fn a_long_drain_suspends_what_is_left_and_resumes_it() {
    let (busy, other) = (model(1, 600), model(2, 600));
    let mut machine = Machine::new(config(1000));
    let spec = JobSpec { plugin_bytes: 50, ..generation(busy, &[1], 100) };
    let slow = machine.submit_with(spec, Behaviour { delay: SECOND, ..Behaviour::default() });
    let waiter = machine.submit(generation(other, &[1], 1));
    machine.run_until_idle();
    assert_eq!(granted_at(&machine, waiter), 2 * LOAD_TIME + 32 * SECOND);
    assert_eq!(machine.ended[&slow].0, End::Done);
    assert_eq!(machine.loads, [busy.id, other.id, busy.id]);
}

#[test]
fn a_pinned_model_shuts_out_what_cannot_fit_beside_it() {
    let (pinned, other) = (model(1, 600), model(2, 600));
    let mut machine = Machine::new(config(1000));
    machine.scheduler.set_policy(pinned.id, EvictionPolicy { pinned: true, idle_timeout: None });
    machine.serve(generation(pinned, &[1], 1));
    let refused = machine.submit(generation(other, &[1], 1));
    let refusal =
        Refusal::Memory { device: DeviceId::HOST, needed_bytes: 600 + PAGE_BYTES, pinned_bytes: 600 };
    assert_eq!(machine.ended[&refused].0, End::Refused(refusal));
    assert_eq!(machine.unloads, []);
}

#[test]
fn an_idle_timeout_counts_from_the_last_use() {
    let a = model(1, 600);
    let mut machine = Machine::new(config(1000));
    let policy = EvictionPolicy { pinned: false, idle_timeout: Some(5 * SECOND) };
    machine.scheduler.set_policy(a.id, policy);
    for _ in 0..3 {
        machine.serve(generation(a, &[1], 1));
        machine.run_for(4 * SECOND);
    }
    assert_eq!(machine.unloads, []);
    machine.run_for(SECOND);
    assert_eq!(machine.unloads, [(a.id, UnloadReason::TimedOut)]);
}

#[test]
fn prompts_that_arrive_together_share_their_prefill() {
    let mut machine = Machine::new(config(10_000));
    let ids = [1, 2, 3, 4].map(|question| {
        machine.submit(generation(model(1, 600), &[prompt(0, 200), vec![question]].concat(), 1))
    });
    machine.run_until_idle();
    assert_eq!(machine.scheduler.snapshot().counters.prefilled_tokens, 204);
    assert_eq!(machine.scheduler.snapshot().counters.cached_tokens, 600);
    assert_eq!(ids.map(|id| machine.ended[&id].1.cached_tokens), [0, 200, 200, 200]);
}

#[test]
fn a_short_prompt_passes_a_long_one() {
    let mut machine = Machine::new(config(10_000));
    let long = machine.submit(generation(model(1, 600), &prompt(0, 2000), 1));
    machine.run_for(SECOND);
    let short = machine.submit(generation(model(1, 600), &prompt(1, 10), 1));
    machine.run_for(2 * (STEP_TIME + 16 * TOKEN_TIME));
    assert!(machine.ended.contains_key(&short) && machine.live.contains_key(&long));
}

#[test]
fn models_share_the_compute_by_time() {
    let mut machine = Machine::new(config(100_000));
    machine.submit(generation(model(1, 600), &prompt(0, 20_000), 1));
    machine.run_for(10 * SECOND);
    let before = machine.scheduler.snapshot().counters.prefilled_tokens;
    machine.submit(generation(model(2, 600), &[1], 5000));
    machine.run_for(10 * SECOND);
    let beside = machine.scheduler.snapshot().counters.prefilled_tokens - before;
    assert!((0.45..0.6).contains(&(beside as f64 / before as f64)), "{beside} after {before}");
}

#[test]
fn a_hungry_plugin_runs_alone_and_holds_up_no_plain_request() {
    let with_plugins = |plugin_bytes| JobSpec { plugin_bytes, ..generation(model(1, 100), &[1], 100) };
    let mut machine = Machine::new(config(2000));
    let [modest, hungry, later, plain] = [100, 900, 100, 0].map(|bytes| machine.submit(with_plugins(bytes)));
    machine.run_until_idle();
    let [modest, hungry, later, plain] = [modest, hungry, later, plain].map(|id| granted_at(&machine, id));
    assert!(modest == plain && plain < hungry && hungry < later);
}

#[test]
fn a_prompt_is_rendered_while_replies_hold_all_the_memory() {
    let mut machine = Machine::new(config(1000));
    for _ in 0..2 {
        machine.submit(JobSpec { plugin_bytes: 250, ..generation(model(1, 100), &[1], 640) });
    }
    machine.run_for(SECOND);
    let renders = [(); 2].map(|()| machine.submit(JobSpec { plugin_bytes: 100, ..JobSpec::default() }));
    assert_eq!(renders.map(|id| machine.live[&id].granted_at), [Some(SECOND), None]);
    machine.run_until_idle();
    assert_eq!(granted_at(&machine, renders[1]), SECOND);
}
