//! The bounds that fair shares promise. Teams flood, and the machine counts steps, slots and tokens.

use std::ops::Range;
use std::time::Duration;

use bulkhead_scheduler::*;
use rand::prelude::*;

use crate::machine::*;

const SECOND: Duration = Duration::from_secs(1);
const TOKENIZER: ResidentSpec =
    ResidentSpec { id: ResidentId([9; 32]), kind: ResidentKind::Tokenizer, bytes: 30 };

/// A prompt that shares no page with another's.
fn prompt(rng: &mut StdRng, lengths: Range<usize>) -> Vec<Token> {
    (0..rng.random_range(lengths)).map(|_| rng.random()).collect()
}

/// The stages of a chat: it loads its tokenizer, renders, tokenizes and generates.
fn chat(reply: JobSpec, share: Share) -> Vec<JobSpec> {
    let render = JobSpec { plugin_bytes: 60, ..JobSpec::default() };
    let mut stages = [JobSpec::default(), render, JobSpec::default(), reply];
    stages.iter_mut().for_each(|stage| stage.residents.push(TOKENIZER));
    stages.map(|stage| for_team(stage, share)).into()
}

fn run_steps(machine: &mut Machine, steps: usize) {
    let end = machine.step_count + steps;
    while machine.step_count < end {
        assert!(machine.advance(machine.now + 60 * SECOND), "nothing runs");
    }
}

fn count_live(machine: &Machine, share: Share, is_counted: impl Fn(&Request) -> bool) -> usize {
    machine
        .live
        .values()
        .filter(|request| request.spec.share.team == share.team && is_counted(request))
        .count()
}

/// Runs a step, after giving each team enough of `request` to keep some waiting.
fn flood_for_a_step(machine: &mut Machine, teams: &[Share], mut request: impl FnMut() -> JobSpec) {
    for &share in teams {
        while count_live(machine, share, |request| request.granted_at.is_none()) < 4 {
            machine.submit(for_team(request(), share));
        }
    }
    run_steps(machine, 1);
}

#[track_caller]
fn assert_ratio(amounts: [usize; 2], teams: [Share; 2], tolerance: f64) {
    let part = amounts[0] as f64 / (amounts[0] + amounts[1]) as f64;
    let due = f64::from(teams[0].weight) / f64::from(teams[0].weight + teams[1].weight);
    assert!((part - due).abs() <= tolerance, "{amounts:?} for {teams:?}");
}

/// What a flood uses up.
#[derive(Clone, Copy, Debug)]
enum Flood {
    BatchSlots,
    TheOnlySlot,
    PromptTokens,
    MemoryForPrompts,
    MemoryForReplies,
    MemoryForOneSequence,
    MemoryForAdapters,
    PluginMemory,
    ShortJobs,
    Encoder,
}

impl Flood {
    fn config(self) -> Config {
        let (budget_bytes, max_batch_size) = match self {
            Self::TheOnlySlot => (100_000, 1),
            Self::BatchSlots | Self::PromptTokens | Self::Encoder => (100_000, 8),
            _ => (1500, 32),
        };
        Config { max_batch_size, ..config(budget_bytes) }
    }

    fn model(self) -> ResidentSpec {
        with_kv(model(1, 400), |kv| kv.whole_input_tokens = if let Self::Encoder = self { 60 } else { 0 })
    }

    fn request(self, share: Share, rng: &mut StdRng) -> Vec<JobSpec> {
        let (model, name) = (self.model(), rng.random_range(0..40));
        let mut reply = match self {
            Self::BatchSlots | Self::TheOnlySlot => generation(model, &prompt(rng, 1..9), 400),
            Self::PromptTokens => generation(model, &prompt(rng, 300..900), 20),
            Self::MemoryForPrompts => generation(model, &prompt(rng, 100..350), 200),
            Self::MemoryForReplies => open_ended(model, &prompt(rng, 20..40), 600),
            Self::MemoryForOneSequence => generation(model, &prompt(rng, 1020..1030), 30),
            Self::MemoryForAdapters => with_adapter(generation(model, &[1], 90), adapter(model, name, 170)),
            Self::PluginMemory => {
                JobSpec { plugin_bytes: 125, ..generation(model, &prompt(rng, 190..225), 100) }
            }
            Self::ShortJobs => return chat(generation(model, &prompt(rng, 30..60), 400), share),
            Self::Encoder => encoding(model, &prompt(rng, 40..60)),
        };
        reply.residents.push(TOKENIZER);
        vec![for_team(reply, share)]
    }

    /// The most steps that any of a series of short chats waits for its first token, up to a limit. The flood
    /// is team 0, and keeps so many `requests` open.
    fn steps_to_first_token(self, quiet_team: u8, requests: usize, chats: usize, seed: u64) -> usize {
        let (mut rng, mut machine) = (StdRng::seed_from_u64(seed), Machine::new(self.config()));
        let flood = team(0, [1, 1000, 3][seed as usize % 3]);
        let quiet = if quiet_team == 0 { flood } else { team(quiet_team, 1) };
        let short = |rng: &mut StdRng| match self {
            Self::Encoder => chat(encoding(self.model(), &prompt(rng, 8..17)), quiet),
            // Its prompt is within the budget of one step beside decoding sequences.
            _ => chat(generation(self.model(), &prompt(rng, 4..9), 4), quiet),
        };
        machine.submit_stages(short(&mut rng), Behaviour::default());
        machine.run_until_idle();

        let flood_until = |machine: &mut Machine, rng: &mut StdRng, is_done: &dyn Fn(&Machine) -> bool| {
            while !is_done(machine) {
                for _ in machine.live.len()..requests {
                    let delay = if let Self::ShortJobs = self { STEP_TIME } else { Duration::ZERO };
                    machine
                        .submit_stages(self.request(flood, rng), Behaviour { delay, ..Behaviour::default() });
                }
                assert!(machine.advance(machine.now + 60 * SECOND));
            }
        };
        let waits = (0..chats).map(|_| {
            let arrival = machine.step_count + rng.random_range(10..30);
            flood_until(&mut machine, &mut rng, &|machine| machine.step_count >= arrival);
            let id = machine.submit_stages(short(&mut rng), Behaviour::default());
            flood_until(&mut machine, &mut rng, &|machine| {
                machine.ended.contains_key(&id) || machine.step_count > arrival + 20
            });
            machine.first_token_steps.get(&id).unwrap_or(&machine.step_count) - arrival
        });
        waits.max().unwrap()
    }
}

#[test]
fn a_short_chat_gets_its_first_token_within_ten_steps_of_any_flood() {
    use Flood::*;
    let memory = [MemoryForPrompts, MemoryForReplies, MemoryForOneSequence, MemoryForAdapters, PluginMemory];
    for flood in [BatchSlots, TheOnlySlot, PromptTokens, ShortJobs, Encoder].into_iter().chain(memory) {
        let steps: Vec<_> = (0..5).map(|seed| flood.steps_to_first_token(1, 48, 12, seed)).collect();
        assert!(steps.iter().all(|&steps| steps <= 10), "{flood:?}: {steps:?}");
        let is_felt = |seed| flood.steps_to_first_token(0, 48, 2, seed) > 10;
        assert!((0..3).any(is_felt), "{flood:?} does not even hold up its own team");
    }
}

#[test]
fn the_length_of_the_queue_makes_no_difference() {
    assert!(Flood::MemoryForPrompts.steps_to_first_token(1, 1000, 1, 0) <= 10);
}

#[test]
fn batch_slots_follow_the_weights_to_within_one() {
    for seed in 0..12 {
        let mut rng = StdRng::seed_from_u64(seed);
        let teams = [0, 1].map(|name| team(name, rng.random_range(1..=5)));
        let mut machine = Machine::new(Config { max_batch_size: 12, ..config(1_000_000) });
        let mut request = || generation(model(1, 100), &[1], rng.random_range(5..200));
        (0..20).for_each(|_| flood_for_a_step(&mut machine, &teams[..1], &mut request));
        assert_eq!(machine.step_tokens, 12, "a team alone has the whole batch");
        (0..20).for_each(|_| flood_for_a_step(&mut machine, &teams, &mut request));
        let preemptions = machine.scheduler.snapshot().counters.preemptions;
        for _ in 0..200 {
            flood_for_a_step(&mut machine, &teams, &mut request);
            let is_admitted = |&(&id, request): &(&JobId, &Request)| {
                request.spec.share == teams[1] && machine.scheduler.admitted_at(id).is_some()
            };
            let slots = machine.live.iter().filter(is_admitted).count();
            assert_ratio([12 - slots, slots], teams, 1.0 / 12.0 + 1e-9);
        }
        assert_eq!(machine.scheduler.snapshot().counters.preemptions, preemptions, "the teams took turns");
    }
}

#[test]
fn memory_follows_the_weights_and_costs_little_recomputation() {
    for weights in [[1, 1], [3, 1], [1, 2]] {
        let teams = [team(0, weights[0]), team(1, weights[1])];
        // The replies outgrow the memory, so sequences are preempted even if all are one team's.
        let run = |teams: &[Share]| {
            let mut rng = StdRng::seed_from_u64(0);
            let mut machine = Machine::new(Config { max_batch_size: 1000, ..config(900) });
            let mut request =
                || open_ended(model(1, 100), &prompt(&mut rng, 30..40), rng.random_range(10..40));
            (0..800).for_each(|_| flood_for_a_step(&mut machine, teams, &mut request));
            machine
        };
        let (shared, alone) = (run(&teams), run(&teams[..1]));
        let done = |share| shared.ended.values().filter(|(_, request)| request.spec.share == share).count();
        assert_ratio(teams.map(done), teams, 0.1);
        assert!(shared.ended.len() * 10 >= alone.ended.len() * 9, "the teams thrash");
    }
}

#[test]
fn a_growing_sequence_preempts_the_team_that_holds_most() {
    let mut machine = Machine::new(config(500));
    for first in 0..7 {
        machine.submit(for_team(generation(model(1, 100), &[first], 120), team(0, 1)));
    }
    machine.run_for(LOAD_TIME + 5 * STEP_TIME);
    let newest = machine.submit(for_team(generation(model(1, 100), &[1], 100), team(1, 1)));
    run_steps(&mut machine, 102);
    assert!(machine.scheduler.snapshot().counters.preemptions > 0);
    assert!(machine.ended.contains_key(&newest));
}

#[test]
fn prompt_tokens_follow_the_weights_to_within_two_steps() {
    for seed in 0..12 {
        let mut rng = StdRng::seed_from_u64(seed);
        let teams = [0, 1].map(|name| team(name, rng.random_range(1..=9)));
        let mut machine = Machine::new(config(1_000_000));
        let mut submit = |machine: &mut Machine, share| {
            machine.submit(for_team(generation(model(1, 100), &prompt(&mut rng, 2500..3000), 1), share));
        };
        // The second team is idle at first, which earns it nothing. Nor do the first team's many prompts.
        machine.submit_with(
            for_team(generation(model(1, 100), &[1], 1), teams[1]),
            Behaviour { delay: 3600 * SECOND, ..Behaviour::default() },
        );
        (0..3).for_each(|_| submit(&mut machine, teams[0]));
        run_steps(&mut machine, 50);
        submit(&mut machine, teams[1]);
        machine.team_tokens.clear();
        for steps in 1..=100 {
            run_steps(&mut machine, 1);
            assert_eq!(machine.step_tokens, PREFILL_TOKENS, "the budget was not used up");
            let tokens = teams.map(|share| machine.team_tokens.get(&share.team).copied().unwrap_or(0));
            assert_ratio(tokens, teams, 2.0 / f64::from(steps));
        }
    }
}

#[test]
fn a_team_gains_no_compute_by_using_more_models() {
    for teams in [[team(0, 1), team(1, 1)], [team(0, 1), team(1, 3)]] {
        let mut machine = Machine::new(config(100_000));
        for (name, share) in [(1, teams[0]), (2, teams[0]), (3, teams[0]), (4, teams[1])] {
            machine.submit(for_team(generation(model(name, 100), &[1], 1000), share));
        }
        run_steps(&mut machine, 400);
        assert_ratio(teams.map(|share| machine.team_tokens[&share.team]), teams, 0.02);
    }
}

#[test]
fn a_new_weight_holds_for_the_jobs_that_are_already_there() {
    let mut machine = Machine::new(config(100_000));
    let request = |share| for_team(generation(model(1, 100), &[1], 1000), share);
    for name in [0, 1].repeat(8) {
        machine.submit(request(team(name, 1)));
    }
    run_steps(&mut machine, 5);
    machine.submit(request(team(1, 3)));
    run_steps(&mut machine, 5);
    machine.team_tokens.clear();
    run_steps(&mut machine, 1);
    assert_eq!(Vec::from_iter(machine.team_tokens.into_values()), [2, 6]);
}

#[test]
fn a_swap_does_not_wait_for_another_teams_backlog() {
    let (busy, other) = (model(1, 600), model(2, 600));
    let mut machine = Machine::new(config(1000));
    for _ in 0..300 {
        machine.submit(for_team(generation(busy, &[1], 20), team(0, 1)));
    }
    let id = machine.submit(for_team(generation(other, &[1], 1), team(1, 1)));
    machine.run_until_idle();
    // The load and turn of the busy model, the batch that is running then, and its own load.
    assert!(machine.ended[&id].1.granted_at.unwrap() < 2 * LOAD_TIME + 2 * SECOND + SECOND / 2);
    assert_eq!(machine.loads, [busy.id, other.id, busy.id]);
}

#[test]
fn plugin_memory_cannot_be_taken_back_but_goes_to_the_team_with_least() {
    let request = |plugin_bytes, new_tokens, share| {
        for_team(JobSpec { plugin_bytes, ..generation(model(1, 100), &[1], new_tokens) }, share)
    };
    let mut machine = Machine::new(config(4000));
    for index in 1..=40 {
        machine.submit(request(250, 20 * index, team(0, 1)));
    }
    run_steps(&mut machine, 1);
    let id = machine.submit(request(500, 1, team(1, 1)));
    run_steps(&mut machine, 60);
    // It needs what two replies hold, and the first two to end have 20 and 40 tokens.
    assert!((40..45).contains(&machine.first_token_steps[&id]));
}

#[test]
fn a_long_request_ends_although_short_ones_keep_displacing_it() {
    let mut machine = Machine::new(Config { max_batch_size: 1, ..config(1000) });
    let long = machine.submit(for_team(generation(model(1, 100), &[1; 100], 50), team(0, 1)));
    while machine.live.contains_key(&long) {
        flood_for_a_step(&mut machine, &[team(1, 1000), team(2, 1000)], || {
            generation(model(1, 100), &[2], 2)
        });
        assert!(machine.step_count < 1000, "the long request has starved");
    }
    assert!(machine.scheduler.snapshot().counters.preemptions > 10);
}

#[test]
fn a_job_does_not_starve_because_later_jobs_of_its_team_overtake_it() {
    let with_plugins = |plugin_bytes| JobSpec { plugin_bytes, ..generation(model(1, 100), &[1], 10) };
    let (patient, rival) = (team(0, 1), team(1, 1000));
    let mut machine = Machine::new(config(4000));
    flood_for_a_step(&mut machine, &[rival], || with_plugins(600));
    let id = machine.submit(for_team(with_plugins(600), patient));
    for step in 0..40 {
        if step % 5 == 0 {
            machine.submit(for_team(with_plugins(0), patient));
        }
        flood_for_a_step(&mut machine, &[rival], || with_plugins(600));
    }
    assert!(machine.ended.contains_key(&id));
}
