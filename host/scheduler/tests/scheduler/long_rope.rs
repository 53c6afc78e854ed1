//! Models that rotate a long sequence differently from a short one. The machine checks each chunk's rotation.

use bulkhead_scheduler::*;

use crate::machine::*;

fn long_rope() -> ResidentSpec {
    with_kv(model(1, 400), |kv| kv.short_rope_tokens = Some(30))
}

#[test]
fn a_sequence_is_computed_again_once_when_it_becomes_long() {
    // The last token of a reply is never computed.
    for (new_tokens, computed_tokens) in [(11, 30), (12, 30 + 31), (20, 30 + 39)] {
        let mut machine = Machine::new(config(1000));
        machine.serve(generation(long_rope(), &[1; 20], new_tokens));
        assert_eq!(machine.computed_tokens, computed_tokens);
        assert_eq!(machine.scheduler.snapshot().counters.preemptions, 0);
    }
}

#[test]
fn short_and_long_sequences_share_pages_only_among_themselves() {
    let mut machine = Machine::new(config(1000));
    let cached =
        [30, 31, 25, 40].map(|tokens| machine.serve_cached(generation(long_rope(), &vec![1; tokens], 1)));
    assert_eq!(cached, [0, 0, 24, 28]);
}

#[test]
fn the_next_turn_finds_the_pages_of_a_reply_that_became_long() {
    let mut machine = Machine::new(config(1000));
    let first = machine.serve(generation(long_rope(), &[1; 20], 21));
    let history = machine.ended[&first].1.tokens.clone();
    assert_eq!(machine.serve_cached(generation(long_rope(), &history, 1)), 40);
}
