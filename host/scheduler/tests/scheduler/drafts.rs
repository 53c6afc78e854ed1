//! Draft tokens. The machine checks that no chunk ever reads what a rejected one has left behind.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const STATE_BYTES: u64 = 20;

fn drafting(chance: f32, wrong_every: usize) -> Behaviour {
    Behaviour { drafts: Drafts { tokens: 7, chance, wrong_every }, ..Behaviour::default() }
}

fn recurrent() -> ResidentSpec {
    with_kv(model(1, 400), |kv| kv.recurrent_state_bytes = Some(STATE_BYTES))
}

/// Serves requests side by side.
fn run(config: Config, requests: impl IntoIterator<Item = (JobSpec, Behaviour)>) -> Machine {
    let mut machine = Machine::new(config);
    for (spec, behaviour) in requests {
        machine.submit_with(spec, behaviour);
    }
    machine.run_until_idle();
    assert!(machine.ended.values().all(|(end, _)| *end == End::Done));
    machine
}

#[test]
fn right_drafts_save_steps_from_the_first_token_and_nothing_is_computed_twice() {
    let machine = run(config(10_000), [(generation(model(1, 400), &[5; 3], 80), drafting(0.99, 0))]);
    assert_eq!((machine.step_count, machine.accepted_drafts, machine.computed_tokens), (10, 70, 82));
}

#[test]
fn drafts_shrink_as_the_batch_grows_and_as_their_chance_falls() {
    let drafted = |sequences: Token, chance| {
        let request = |topic| (generation(model(1, 400), &[topic], 2 + 7), drafting(chance, 1));
        let machine = run(config(10_000), (0..sequences).map(request));
        machine.rejected_drafts / sequences as usize
    };
    assert!(drafted(1, 0.8) > drafted(4, 0.8) && drafted(4, 0.8) > drafted(8, 0.8));
    assert!(drafted(1, 0.8) > drafted(1, 0.3) && drafted(1, 0.3) > 0);
    assert_eq!((drafted(8, 0.3), drafted(1, 0.05)), (0, 0));
}

#[test]
fn the_prefix_cache_gets_the_same_pages_whatever_was_drafted() {
    let sliding = SlidingSpec { page_bytes: 2, window_tokens: 6, chunk_tokens: PREFILL_TOKENS };
    for model in [model(1, 400), with_kv(model(1, 400), |kv| kv.sliding = Some(sliding)), recurrent()] {
        let cached = |behaviour| {
            let mut machine = run(config(10_000), [(generation(model, &[5; 10], 203), behaviour)]);
            let history = machine.ended.values().next().unwrap().1.tokens.clone();
            (
                machine.allocated_pages(model, PageKind::Full),
                machine.serve_cached(generation(model, &history, 1)),
            )
        };
        for wrong_every in [0, 1, 5, 11] {
            assert_eq!(cached(drafting(0.99, wrong_every)), cached(Behaviour::default()));
        }
    }
}

#[test]
fn recurrent_state_is_rolled_back_and_drafts_still_save_steps() {
    let machine = run(config(10_000), [(generation(recurrent(), &[5; 200], 200), drafting(0.99, 23))]);
    assert!(machine.rolled_back_states >= 5 && machine.accepted_drafts > 130);
    assert!(machine.step_count < 200 / PREFILL_TOKENS + 70, "{} steps", machine.step_count);
}

#[test]
fn no_model_is_evicted_for_a_draft() {
    // Beside the idle model there is room for the sequence's state and pages, and no more.
    let mut machine = run(config(300 + 400 + STATE_BYTES + 10 * PAGE_BYTES), []);
    machine.serve(generation(model(2, 300), &[1], 1));
    machine.submit_with(generation(recurrent(), &[5; 10], 30), drafting(0.99, 0));
    machine.run_until_idle();
    assert_eq!((machine.accepted_drafts, machine.unloads), (0, vec![]));
}

#[test]
fn a_draft_that_waits_to_be_verified_gives_up_its_pages_before_anyone_is_preempted() {
    let slow = Behaviour { delay: Duration::from_secs(5), ..drafting(0.99, 1) };
    let mut machine = Machine::new(config(400 + 5 * PAGE_BYTES));
    let other = machine.submit_with(
        generation(model(1, 400), &[6], 16),
        Behaviour { delay: Duration::from_secs(1), ..Behaviour::default() },
    );
    machine.submit_with(generation(model(1, 400), &[5], 12), slow);
    machine.run_for(Duration::from_millis(5500));
    assert_eq!((machine.rejected_drafts, machine.scheduler.memory(DeviceId::HOST).kv), (7, 4 * PAGE_BYTES));
    while machine.live.contains_key(&other) {
        machine.advance(Time::MAX);
    }
    assert_eq!(machine.scheduler.snapshot().counters.preemptions, 0);
}

#[test]
fn a_draft_stays_within_the_reservation_and_the_short_rotation() {
    let long_rope = with_kv(model(1, 400), |kv| kv.short_rope_tokens = Some(20));
    let machine = run(config(10_000), [(open_ended(long_rope, &[5; 3], 60), drafting(0.99, 0))]);
    assert!(machine.accepted_drafts > 30 && machine.step_count >= 60 / HEADROOM_TOKENS);
    assert_eq!(machine.computed_tokens, 20 + 62);
}
