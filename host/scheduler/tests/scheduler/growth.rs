//! Requests with no output limit, whose reservations grow with them.

use std::time::Duration;

use bulkhead_scheduler::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_high_ceiling_pushes_out_no_model() {
    let models = [model(1, 400), model(2, 400)];
    let serve = |request: fn(ResidentSpec, &[Token], usize) -> JobSpec| {
        let mut machine = Machine::new(config(1000));
        for _ in 0..5 {
            // Each could fill the budget beside its model alone, but the model ends it early.
            let ids = models.map(|model| machine.submit(request(model, &[1], 500)));
            machine.run_for(SECOND);
            ids.into_iter().for_each(|id| machine.end(id, End::Done));
        }
        let granted = machine.ended.values().filter(|(_, request)| request.granted_at.is_some());
        (granted.count(), machine.loads.len())
    };
    assert_eq!(serve(open_ended), (10, 2));
    assert_eq!(serve(generation), (5, 1));
}

#[test]
fn output_is_charged_as_it_is_generated() {
    let mut machine = Machine::new(config(10_000));
    let idle_bytes = {
        machine.serve(generation(model(1, 400), &[1], 1));
        machine.scheduler.memory(DeviceId::HOST).other
    };
    machine.submit(with_sequence(open_ended(model(1, 400), &[1], 500), |spec| spec.output_token_bytes = 10));
    let reserved_tokens =
        |machine: &Machine| (machine.scheduler.memory(DeviceId::HOST).other - idle_bytes) as usize / 10;
    assert_eq!(reserved_tokens(&machine), HEADROOM_TOKENS);
    machine.run_for(100 * (STEP_TIME + TOKEN_TIME));
    assert!((101..=100 + HEADROOM_TOKENS).contains(&reserved_tokens(&machine)));
}

#[test]
fn a_reply_that_outgrows_its_share_has_a_busy_model_drained() {
    let (a, b) = (model(1, 400), model(2, 400));
    let mut machine = Machine::new(config(1000));
    let long = machine.submit(open_ended(a, &[1], 500));
    while machine.live.contains_key(&long) {
        if machine.live.len() < 3 {
            machine.submit(generation(b, &[2], 10));
        }
        assert!(machine.advance(60 * SECOND), "the long reply has starved");
    }
    assert_eq!(machine.ended[&long].0, End::Done);
    assert_eq!(machine.unloads[0].0, b.id);
}

#[test]
fn of_two_replies_that_each_outgrow_the_budget_one_is_truncated() {
    let mut machine = Machine::new(config(1000));
    // Each fits alone, but not beside the plugin of the other.
    let ids = [1, 2].map(|first| {
        machine.submit(JobSpec { plugin_bytes: 100, ..open_ended(model(1, 400), &[first], 480) })
    });
    machine.run_until_idle();
    assert_eq!(ids.map(|id| machine.ended[&id].0), [End::Done, End::Truncated]);
}
