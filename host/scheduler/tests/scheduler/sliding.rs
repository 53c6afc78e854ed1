//! Models whose sliding layers give back the pages that have left their window.

use bulkhead_scheduler::*;

use crate::machine::*;

const SLIDING: SlidingSpec = SlidingSpec { page_bytes: 40, window_tokens: 9, chunk_tokens: PREFILL_TOKENS };
/// Two pages for the window, and five for a chunk that starts inside a page.
const MOST_SLIDING_BYTES: u64 = 7 * SLIDING.page_bytes;

fn sliding() -> ResidentSpec {
    with_kv(model(1, 400), |kv| kv.sliding = Some(SLIDING))
}

fn ask(system: &[Token], question: Token) -> JobSpec {
    generation(sliding(), &[system, &[question; 100]].concat(), 1)
}

#[test]
fn a_long_sequence_needs_only_its_window_and_a_chunk() {
    let needed_bytes = 400 + 250 * PAGE_BYTES + MOST_SLIDING_BYTES;
    let request = generation(sliding(), &[1; 900], 100);
    let mut machine = Machine::new(config(needed_bytes));
    machine.serve_cached(request.clone());
    assert_eq!(machine.computed_tokens, 999);

    let mut machine = Machine::new(config(needed_bytes - 1));
    let id = machine.serve(request);
    let refusal = Refusal::Memory { device: DeviceId::HOST, needed_bytes, pinned_bytes: 0 };
    assert_eq!(machine.ended[&id].0, End::Refused(refusal));
}

#[test]
fn a_decoding_sequence_makes_room_for_the_next_prompt() {
    // The second fits only once the first holds three sliding pages and not seven.
    let mut machine = Machine::new(config(400 + 30 * PAGE_BYTES + 11 * SLIDING.page_bytes));
    let [first, second] = [1, 2].map(|token| machine.submit(generation(sliding(), &[token; 40], 20)));
    while machine.live[&second].granted_at.is_none() {
        assert!(machine.advance(Time::MAX));
    }
    assert_eq!(machine.live[&first].tokens.len(), 41);
    machine.run_until_idle();
    assert_eq!(machine.scheduler.snapshot().counters.preemptions, 0);
}

#[test]
fn with_memory_to_spare_every_boundary_is_a_hit() {
    let mut machine = Machine::new(config(100_000));
    machine.serve(generation(sliding(), &[1; 200], 1));
    assert_eq!(machine.serve_cached(ask(&[1; 50], 2)), 48);
}

#[test]
fn the_windows_that_a_next_turn_needs_outlast_the_others() {
    for keeps_reply in [true, false] {
        let mut machine = Machine::new(config(2000));
        let first = machine.serve(generation(sliding(), &[5; 102], 203));
        // This passes three times as many sliding pages through the cache as it can hold.
        machine.serve(generation(sliding(), &[6; 300], 1));
        let history = machine.ended[&first].1.tokens[..if keeps_reply { 305 } else { 101 }].to_vec();
        assert_eq!(machine.serve_cached(ask(&history, 7)), if keeps_reply { 304 } else { 100 });
    }
}

#[test]
fn a_boundary_whose_window_is_gone_is_computed_again_and_then_kept() {
    let mut machine = Machine::new(config(1400));
    let cached = [2, 3, 4, 5].map(|question| machine.serve_cached(ask(&[1; 60], question)));
    assert_eq!(cached, [0, 0, 60, 60]);
}

#[test]
fn prompts_that_arrive_together_share_their_prefill() {
    let mut machine = Machine::new(config(3500));
    let ids = [2, 3, 4].map(|question| machine.submit(ask(&[1; 200], question)));
    machine.run_until_idle();
    assert_eq!(ids.map(|id| machine.ended[&id].1.cached_tokens), [0, 200, 200]);
}
