//! Models with recurrent layers, whose prefix cache needs copies of their state.

use bulkhead_scheduler::*;

use crate::machine::*;

const STATE_BYTES: u64 = 200;

fn recurrent() -> ResidentSpec {
    with_kv(model(1, 400), |kv| kv.recurrent_state_bytes = Some(STATE_BYTES))
}

fn ask(history: &[Token], question: Token) -> JobSpec {
    generation(recurrent(), &[history, &[question; 10]].concat(), 1)
}

#[test]
fn the_next_turn_hits_although_the_end_of_the_prompt_has_changed() {
    for (prompt_tokens, cached_tokens) in [(40, 36), (41, 40), (43, 40)] {
        let mut machine = Machine::new(config(10_000));
        machine.serve(generation(recurrent(), &vec![5; prompt_tokens], 100));
        assert_eq!(machine.serve_cached(ask(&vec![5; prompt_tokens - 1], 6)), cached_tokens);
    }
}

#[test]
fn a_long_reply_keeps_one_copy_near_its_end() {
    let mut machine = Machine::new(config(10_000));
    let first = machine.serve(generation(recurrent(), &[5; 42], 450));
    assert_eq!(machine.allocated_pages(recurrent(), PageKind::State), 2);
    let memory = machine.scheduler.memory(DeviceId::HOST);
    assert_eq!((memory.kv, memory.prefix_cache), (0, 122 * PAGE_BYTES + 2 * STATE_BYTES));
    let history = machine.ended[&first].1.tokens.clone();
    assert_eq!(machine.serve_cached(ask(&history, 6)), 480);
}

#[test]
fn a_long_prompt_keeps_one_copy_however_many_it_made() {
    let mut machine = Machine::new(config(10_000));
    machine.serve(generation(recurrent(), &[5; 1202], 1));
    assert_eq!(machine.saved_states, [512, 1024, 1200]);
    assert_eq!(machine.allocated_pages(recurrent(), PageKind::State), 1);
}

#[test]
fn a_copy_is_saved_where_a_prompt_leaves_the_cached_pages() {
    let mut machine = Machine::new(config(10_000));
    let cached = [2, 3, 4, 5].map(|question| machine.serve_cached(ask(&[1; 62], question)));
    assert_eq!(cached, [0, 0, 60, 60]);
}

#[test]
fn prompts_that_arrive_together_share_their_prefill() {
    for (questions, cached_tokens) in [([2, 3, 4, 5], 200), ([2; 4], 208)] {
        let mut machine = Machine::new(config(10_000));
        let ids = questions.map(|question| machine.submit(ask(&[1; 200], question)));
        machine.run_until_idle();
        let cached = ids.map(|id| machine.ended[&id].1.cached_tokens);
        assert_eq!(cached, [0, cached_tokens, cached_tokens, cached_tokens]);
        assert_eq!(machine.computed_tokens, 4 * 210 - 3 * cached_tokens);
    }
}

#[test]
fn no_model_is_evicted_and_nothing_waits_for_a_copy() {
    let mut machine = Machine::new(config(400 + 300 + STATE_BYTES + 100));
    machine.serve(generation(model(2, 300), &[1], 1));
    machine.serve_cached(generation(recurrent(), &[5; 50], 50));
    assert_eq!((machine.saved_states, machine.unloads), (vec![], vec![]));
}

#[test]
fn a_copy_of_the_reply_does_not_push_out_that_of_the_prompt() {
    let mut machine = Machine::new(config(400 + 2 * STATE_BYTES + 150));
    machine.serve(generation(recurrent(), &[5; 42], 100));
    assert_eq!(machine.serve_cached(ask(&[5; 41], 6)), 40);
}

#[test]
fn with_room_for_one_state_a_sequence_takes_the_copy_as_its_slot() {
    let mut machine = Machine::new(config(400 + 2 * STATE_BYTES + 50));
    machine.serve(generation(recurrent(), &[5; 42], 1));
    assert_eq!(machine.serve_cached(generation(recurrent(), &[5; 200], 1)), 40);
    assert_eq!(machine.restored_states, 0);
}

#[test]
fn a_suspended_sequence_goes_on_from_its_latest_copy() {
    let mut machine = Machine::new(Config { max_batch_size: 1, ..config(10_000) });
    let id = machine.submit(generation(recurrent(), &[5; 42], 300));
    while machine.live[&id].tokens.len() < 250 {
        machine.advance(Time::MAX);
    }
    machine.scheduler.set_stalled(id, true);
    let other = machine.submit(generation(recurrent(), &[6], 1));
    while machine.live.contains_key(&other) {
        machine.advance(Time::MAX);
    }
    machine.scheduler.set_stalled(id, false);
    machine.settle();
    machine.run_until_idle();
    assert_eq!((machine.ended[&id].0, machine.scheduler.snapshot().counters.preemptions), (End::Done, 1));
    assert_eq!(machine.computed_tokens, 341 + (249 - 240) + 1);
}

#[test]
fn a_step_that_found_the_gpu_full_starts_again_from_a_copy() {
    let model = with_kv(gpu_model(1, 400), |kv| kv.recurrent_state_bytes = Some(20));
    let mut machine = Machine::new(config_with_gpus(1000, &[10_000]));
    machine.serve(generation(model, &[6; 400], 1));
    let id = machine.submit(generation(model, &[5; 42], 300));
    while machine.live[&id].tokens.len() < 250 {
        machine.advance(Time::MAX);
    }
    // The earlier request's cached pages make up for what is taken.
    machine.taken_bytes = GPU.bytes(10_000 - 900);
    machine.run_until_idle();
    assert_eq!((machine.ended[&id].0, machine.spoiled_steps), (End::Done, 1));
    assert_eq!(machine.computed_tokens, 400 + 341 + (250 - 240));
}

#[test]
fn nothing_that_a_failed_step_wrote_is_shared() {
    let mut machine = Machine::new(config(10_000));
    machine.fail_next_step = true;
    let failed = machine.serve(generation(recurrent(), &[5; 14], 1));
    assert_eq!((machine.ended[&failed].0, &machine.saved_states[..]), (End::StepFailed, &[12][..]));
    assert_eq!(machine.scheduler.memory(DeviceId::HOST).used(), 400);
    assert_eq!(machine.serve_cached(generation(recurrent(), &[5; 14], 1)), 0);
}
