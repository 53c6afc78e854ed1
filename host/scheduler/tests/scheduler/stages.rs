//! Requests that render and tokenize before they generate, and the short jobs among those stages.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);

fn tokenizer(name: u8, bytes: u64) -> ResidentSpec {
    resident(name, ResidentKind::Tokenizer, bytes)
}

fn render(plugin_bytes: u64) -> JobSpec {
    JobSpec { plugin_bytes, ..JobSpec::default() }
}

fn chat(model: ResidentSpec, tokenizer: ResidentSpec, new_tokens: usize) -> Vec<JobSpec> {
    let mut stages =
        vec![JobSpec::default(), render(50), JobSpec::default(), generation(model, &[1], new_tokens)];
    stages.iter_mut().for_each(|stage| stage.residents.push(tokenizer));
    stages
}

fn taking(delay: Duration) -> Behaviour {
    Behaviour { delay, ..Behaviour::default() }
}

#[test]
fn a_request_keeps_its_tokenizer_while_it_waits_for_its_model() {
    let (busy, other, kept) = (model(1, 600), model(2, 600), tokenizer(9, 100));
    let mut machine = Machine::new(config(1000));
    // Together these want more pages than there is memory for, so they take all that can be evicted.
    for first in 0..3 {
        machine.submit(generation(busy, &[first], 200));
    }
    let id = machine.submit_stages(chat(other, kept, 1), Behaviour::default());
    machine.run_until_idle();
    assert_eq!(machine.ended[&id].0, End::Done);
    assert!(machine.scheduler.snapshot().counters.preemptions > 0);
    assert_eq!(machine.loads, [busy.id, kept.id, other.id]);
}

#[test]
fn waiting_requests_give_up_their_tokenizers_rather_than_deadlock() {
    let mut machine = Machine::new(config(1000));
    let ids = [1, 2, 3].map(|name| {
        machine.submit_stages(chat(model(name, 600), tokenizer(10 + name, 250), 1), taking(SECOND))
    });
    machine.run_until_idle();
    assert_eq!(ids.map(|id| machine.ended[&id].0), [End::Done; 3]);
}

#[test]
fn a_stage_that_only_gives_memory_back_does_not_queue() {
    let (kept, pinned) = (tokenizer(9, 200), model(1, 900));
    let mut machine = Machine::new(config(1000));
    let id = machine.submit_stages(chat(pinned, kept, 1)[1..3].to_vec(), taking(SECOND));
    let rendered_at = {
        machine.run_for(LOAD_TIME);
        machine.now + SECOND
    };
    machine.submit(generation(pinned, &[1], 1));
    machine.run_until_idle();
    assert_eq!(machine.ended[&id].1.granted_at, Some(rendered_at));
}

#[test]
fn a_second_render_waits_for_the_first_rather_than_evict_a_model() {
    let mut machine = Machine::new(config(1000));
    for name in [1, 2] {
        machine.serve(generation(model(name, 400), &[1], 1));
    }
    let started_at = machine.now;
    let ids = [(); 2].map(|()| machine.submit_with(render(120), taking(STEP_TIME)));
    machine.run_until_idle();
    assert_eq!(machine.unloads, []);
    assert_eq!(
        ids.map(|id| machine.ended[&id].1.granted_at),
        [Some(started_at), Some(started_at + STEP_TIME)]
    );
}

#[test]
fn a_load_and_a_prompt_wait_for_renders_rather_than_evict_a_model() {
    let (idle, used) = (model(1, 400), model(2, 400));
    let mut machine = Machine::new(config(1000));
    machine.serve(generation(idle, &[1], 1));
    for prompt_tokens in [1, 160] {
        let hold = if prompt_tokens == 1 { 240 } else { 150 };
        machine.submit_with(render(hold), taking(10 * STEP_TIME));
        let id = machine.submit(generation(used, &vec![1; prompt_tokens], 1));
        // The renders never stop coming, and must not keep the request out.
        while machine.live.contains_key(&id) {
            if machine.live.len() < 3 {
                machine.submit_with(render(30), taking(STEP_TIME));
            }
            assert!(machine.advance(60 * SECOND), "the request has starved");
        }
        machine.run_until_idle();
    }
    assert_eq!(machine.unloads, []);
}

#[test]
fn a_growing_reply_waits_for_a_render_rather_than_evict_a_model() {
    let mut machine = Machine::new(config(1000));
    machine.serve(generation(model(1, 400), &[1], 1));
    // Its first reservation takes 60 bytes, and its whole reply 150.
    let reply = with_sequence(open_ended(model(2, 400), &[1], 15), |spec| spec.output_token_bytes = 10);
    let id = machine.submit(reply);
    machine.submit_with(render(120), taking(SECOND));
    machine.run_until_idle();
    assert_eq!((machine.ended[&id].0, machine.unloads), (End::Done, vec![]));
}
