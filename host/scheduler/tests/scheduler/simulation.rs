//! Random traffic with faults, then without. The machine audits after every event.
//!
//! `SEEDS=5000..6000` runs other seeds.

use std::time::Duration;

use bulkhead_scheduler::*;
use rand::prelude::*;

use crate::machine::*;

const CLIENTS: usize = 8;
const MAX_PROMPT_TOKENS: usize = 60;
const MAX_NEW_TOKENS: usize = 24;
const STORM: Duration = Duration::from_secs(30);
const CALM: Duration = Duration::from_secs(60);

#[test]
fn the_ledger_balances_and_nobody_starves() {
    simulate(&std::env::var("SEEDS").unwrap_or("0..20".into()), 1);
}

#[test]
fn the_same_holds_with_teams_and_adapters() {
    simulate(&std::env::var("SEEDS").unwrap_or("0..20".into()), 3);
}

mod slow {
    #[test]
    fn the_same_holds_for_many_more_seeds() {
        // Truncation is rare enough that only this many seeds are sure to reach it.
        assert!(super::simulate("20..160", 1) > 0, "no open-ended sequence outgrew its budget");
    }

    #[test]
    fn the_same_holds_for_more_seeds_with_teams() {
        super::simulate("20..60", 3);
    }
}

/// With several teams, requests also use adapters. Returns how many replies were truncated.
fn simulate(seeds: &str, teams: u8) -> usize {
    let (from, to) = seeds.split_once("..").unwrap();
    let (mut preemptions, mut swaps, mut gpu_failures, mut steps_at_once) = (0, 0, 0, 0);
    let (mut refilled_state_slots, mut truncations) = (0, 0);
    let (mut restored_states, mut spoiled_steps, mut sliding_hits, mut rope_changes) = (0, 0, 0, 0);
    let (mut accepted_drafts, mut rejected_drafts, mut rolled_back_states) = (0, 0, 0);
    let (mut adapters_evicted, mut adapters_orphaned) = (0, 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        println!("seed {seed}");
        let mut world = World::new(seed, teams);
        world.storm();
        world.calm();
        preemptions += world.machine.scheduler.snapshot().counters.preemptions;
        refilled_state_slots += world.machine.refilled_state_slots;
        truncations += world.machine.ended.values().filter(|(end, _)| *end == End::Truncated).count();
        restored_states += world.machine.restored_states;
        spoiled_steps += world.machine.spoiled_steps;
        for (_, request) in world.machine.ended.values() {
            let Some(sequence) = &request.spec.sequence else { continue };
            let (kv, lengths) =
                (request.spec.residents[0].kv(), sequence.prompt.len()..request.tokens.len() - 1);
            sliding_hits +=
                usize::from(kv.sliding.is_some_and(|it| request.cached_tokens > it.window_tokens));
            rope_changes += usize::from(kv.short_rope_tokens.is_some_and(|short| lengths.contains(&short)));
        }
        accepted_drafts += world.machine.accepted_drafts;
        rejected_drafts += world.machine.rejected_drafts;
        rolled_back_states += world.machine.rolled_back_states;
        let orphaned =
            world.machine.unloads.iter().filter(|(_, why)| *why == UnloadReason::ModelUnloaded).count();
        adapters_evicted += world.machine.scheduler.snapshot().counters.adapter_evictions as usize - orphaned;
        adapters_orphaned += orphaned;
        swaps += world.machine.swaps;
        gpu_failures += world.machine.gpu_failures;
        steps_at_once = steps_at_once.max(world.machine.most_steps_at_once);
    }
    assert!(preemptions > 0 && swaps > 0 && gpu_failures > 0, "the budgets were not tight");
    assert!(refilled_state_slots > 0, "no sequence lost its state slot");
    assert!(restored_states > 0 && sliding_hits > 0, "only plain models used the prefix cache");
    assert!(spoiled_steps > 0, "no recurrent state was spoiled");
    assert!(rope_changes > 0, "no sequence outgrew the short rotation");
    assert!(accepted_drafts > 0 && rejected_drafts > 0, "drafts were all right or all wrong");
    assert!(rolled_back_states > 0, "no recurrent state was rolled back");
    assert!(steps_at_once > 1, "devices never ran at the same time");
    assert!(teams == 1 || (adapters_evicted > 0 && adapters_orphaned > 0), "adapters were never unloaded");
    truncations
}

/// Some models get several of these at once, although no real family has them all.
fn vary_layers(kv: &mut KvSpec, rng: &mut StdRng) {
    if rng.random_bool(0.15) {
        kv.whole_input_tokens = rng.random_range(PREFILL_TOKENS..MAX_PROMPT_TOKENS);
        return;
    }
    kv.sliding = rng.random_bool(0.35).then(|| SlidingSpec {
        page_bytes: rng.random_range(1..10),
        window_tokens: rng.random_range(1..30),
        chunk_tokens: rng.random_range(PREFILL_TOKENS..2 * PREFILL_TOKENS),
    });
    kv.recurrent_state_bytes = rng.random_bool(0.35).then(|| rng.random_range(5..80));
    kv.short_rope_tokens = rng.random_bool(0.2).then(|| rng.random_range(1..MAX_PROMPT_TOKENS));
}

struct World {
    rng: StdRng,
    config: Config,
    models: Vec<ResidentSpec>,
    teams: Vec<Share>,
    machine: Machine,
}

impl World {
    fn new(seed: u64, teams: u8) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let budget_bytes = rng.random_range(500..1400);
        let gpus = seed as usize % 4;
        let gpu_budgets: Vec<_> = (0..gpus).map(|_| rng.random_range(400..1200)).collect();
        let config = Config {
            intake_bytes: 20,
            max_batch_size: rng.random_range(1..=8),
            max_loaded_models: rng.random_range(1..=4),
            swap_wait: Duration::from_millis(*[0, 200, 2000].choose(&mut rng).unwrap()),
            drain_limit: Duration::from_millis(*[150, 30_000].choose(&mut rng).unwrap()),
            ..config_with_gpus(budget_bytes, &gpu_budgets)
        };
        let models = (0..rng.random_range(1..=4 + gpus as u8)).map(|name| {
            let on_gpu = gpus > 0 && rng.random_bool(0.7);
            let device = if on_gpu { DeviceId::gpu(rng.random_range(0..gpus)) } else { DeviceId::HOST };
            with_kv(model_on(device, name, rng.random_range(100..400)), |kv| vary_layers(kv, &mut rng))
        });
        let models = models.collect();
        let teams = (0..teams).map(|name| team(name, 1)).collect();
        Self { rng, machine: Machine::new(config.clone()), config, models, teams }
    }

    fn storm(&mut self) {
        while self.machine.now < STORM {
            let key = self.models.choose(&mut self.rng).unwrap().id;
            match self.rng.random_range(0..100) {
                0..45 if self.machine.live.len() < 3 * CLIENTS => {
                    let delay = Duration::from_millis(*[0, 0, 5, 250].choose(&mut self.rng).unwrap());
                    self.submit(delay);
                }
                // A closed connection or a failed plugin.
                45..55 => {
                    if let Some(&id) = self.machine.live.keys().choose(&mut self.rng) {
                        self.machine.end(id, End::Cancelled);
                    }
                }
                55..57 => self.machine.fail_next_load = true,
                57..60 => self.machine.scheduler.unload(key, self.machine.now),
                60..63 => {
                    let pinned = self.rng.random_bool(0.4);
                    let idle_timeout = Some(Duration::from_millis(100)).filter(|_| !pinned);
                    self.clear_policies();
                    self.machine.scheduler.set_policy(key, EvictionPolicy { pinned, idle_timeout });
                }
                63..66 => {
                    let gpus = self.config.devices.iter().filter(|&(&id, _)| id != DeviceId::HOST);
                    let taken = gpus.map(|(&id, gpu)| (id, self.rng.random_range(0..=gpu.budget_bytes)));
                    self.machine.taken_bytes = taken.collect();
                }
                66..69 => self.machine.free_the_gpus(),
                // A client stops reading, or reads again.
                69..77 => {
                    let is_running =
                        |request: &Request| request.spec.sequence.is_some() && request.granted_at.is_some();
                    let running = self.machine.live.iter().filter(|(_, request)| is_running(request));
                    if let Some((&id, _)) = running.choose(&mut self.rng) {
                        self.machine.scheduler.set_stalled(id, self.rng.random_bool(0.5));
                    }
                }
                77..79 => self.machine.fail_next_step = true,
                // The configuration is reloaded.
                79..84 if self.teams.len() > 1 => {
                    self.teams.choose_mut(&mut self.rng).unwrap().weight = self.rng.random_range(1..=4);
                }
                84..86 if self.teams.len() > 1 => {
                    let model = *self.models.choose(&mut self.rng).unwrap();
                    self.machine.scheduler.unload(adapter(model, 0, 0).id, self.machine.now);
                }
                _ => {}
            }
            self.machine.settle();
            self.machine.run_for(Duration::from_millis(self.rng.random_range(0..120)));
        }
        (self.machine.fail_next_load, self.machine.fail_next_step) = (false, false);
        let slow = self.machine.live.iter().filter(|(_, request)| request.is_slow());
        for id in slow.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.machine.end(id, End::Cancelled);
        }
        self.machine.live.keys().for_each(|&id| self.machine.scheduler.set_stalled(id, false));
        self.clear_policies();
        self.machine.taken_bytes = DeviceBytes::default();
        // A shrinking may still be waiting for its step to end.
        self.machine.run_for(LOAD_TIME);
        self.machine.free_the_gpus();
    }

    fn clear_policies(&mut self) {
        self.models
            .iter()
            .for_each(|model| self.machine.scheduler.set_policy(model.id, EvictionPolicy::default()));
    }

    /// Clients keep the queue full, so a request that can be passed over for ever will be.
    fn calm(&mut self) {
        let first_calm = self.submit(Duration::ZERO);
        let mut oldest = None;
        while self.machine.now < STORM + CALM {
            if self.machine.live.len() < CLIENTS {
                self.submit(Duration::ZERO);
            }
            self.machine.advance(self.machine.now + Duration::from_millis(20));
            let waiter = self.machine.live.iter().find(|(_, request)| request.granted_at.is_none());
            match (waiter.map(|(&id, _)| id), oldest) {
                (Some(id), Some((same, deadline))) if id == same => {
                    assert!(self.machine.now <= deadline, "{id:?} waited past its bound");
                }
                (id, _) => oldest = id.map(|id| (id, self.machine.now + self.bound())),
            }
        }
        self.machine.run_until_idle();

        for (id, (end, request)) in self.machine.ended.range(first_calm..) {
            let fits = self.fits_alone(&request.spec);
            let is_open_ended = request.spec.sequence.as_ref().is_some_and(|sequence| sequence.is_open_ended);
            if is_open_ended {
                // Its last token needs no page, so one that does not quite fit may be done all the same.
                assert!(*end == End::Done || !fits || request.was_deadlocked, "{id:?} ended as {end:?}");
            } else {
                assert_eq!(*end == End::Done, fits, "{id:?} ended as {end:?}");
            }
        }
        for key in self.machine.loads.clone() {
            self.machine.scheduler.unload(key, self.machine.now);
        }
        self.machine.settle();
        let used =
            self.machine.devices().into_iter().map(|id| (id, self.machine.scheduler.memory(id).used()));
        assert_eq!(used.collect::<DeviceBytes>(), DeviceId::HOST.bytes(self.config.intake_bytes));
    }

    fn fits_alone(&self, spec: &JobSpec) -> bool {
        let mut needed_bytes = DeviceBytes::default();
        if let Some(sequence) = &spec.sequence {
            let (model, paged_tokens) = (spec.residents[0], sequence.max_tokens - sequence.encoder_tokens);
            let slot_bytes = model.kv().recurrent_state_bytes.or(sequence.state_slot_bytes).unwrap_or(0);
            needed_bytes +=
                model.device().bytes(model.kv().peak_bytes(paged_tokens, PAGE_TOKENS) + slot_bytes);
            needed_bytes += DeviceId::HOST.bytes(sequence.output_token_bytes)
                * (sequence.max_tokens - sequence.prompt.len());
        }
        let available =
            self.machine.scheduler.available_bytes(JobSpec { sequence: None, ..spec.clone() }, |_| true);
        available
            .is_ok_and(|bytes| self.machine.devices().into_iter().all(|id| needed_bytes[id] <= bytes[id]))
    }

    /// For the oldest waiter: a victim's load and turn, all the requests that exist run one after
    /// another, and its own load. Suspended requests may pay for a load after each `drain_limit` of that.
    /// Each team may have such a turn before it.
    fn bound(&self) -> Duration {
        let prefill = STEP_TIME * MAX_PROMPT_TOKENS.div_ceil(PREFILL_TOKENS) as u32;
        let request = prefill
            + STEP_TIME * MAX_NEW_TOKENS as u32
            + TOKEN_TIME * (MAX_PROMPT_TOKENS + MAX_NEW_TOKENS) as u32;
        let work = request * self.machine.live.len().max(CLIENTS) as u32;
        let reloads = work.div_duration_f64(self.config.drain_limit) as u32;
        ((2 + reloads) * LOAD_TIME + self.config.swap_wait + work) * self.teams.len() as u32
    }

    fn submit(&mut self, delay: Duration) -> JobId {
        let rng = &mut self.rng;
        // The first model is the busy one, which the others must get past.
        let index = if rng.random_bool(0.6) { 0 } else { rng.random_range(0..self.models.len()) };
        // Few distinct prompts, so that prefixes are shared.
        let (topic, fork) = (rng.random_range(0..3), rng.random_range(0..MAX_PROMPT_TOKENS));
        let length = rng.random_range(1..=MAX_PROMPT_TOKENS);
        let mut prompt: Vec<Token> =
            (0..length).map(|at| if at < fork { topic } else { rng.random_range(0..2) }).collect();
        // The next turn of a chat starts with a recent prompt and its reply.
        if let Some((_, earlier)) = self.machine.ended.values().rev().take(4).choose(rng)
            && rng.random_bool(0.3)
        {
            std::iter::zip(&mut prompt, &earlier.tokens).for_each(|(token, earlier)| *token = *earlier);
        }

        let mut spec = generation(self.models[index], &prompt, rng.random_range(1..=MAX_NEW_TOKENS));
        spec.other_bytes =
            DeviceId::HOST.bytes(1) + self.models[index].device().bytes(rng.random_range(1..8));
        let is_plain = self.models[index].kv() == KvSpec { page_bytes: PAGE_BYTES, ..KvSpec::default() };
        match rng.random_range(0..10) {
            0 => spec.sequence = None,
            1 | 2 => spec = JobSpec::default(),
            _ if self.models[index].kv().whole_input_tokens > 0 => {
                spec.sequence = encoding(self.models[index], &prompt).sequence;
            }
            // A model with an encoder, whose state slot grows with its input.
            3 if is_plain => {
                spec = with_sequence(spec, |sequence| {
                    (sequence.encoder_tokens, sequence.state_slot_bytes) = (length - 1, Some(length as u64));
                })
            }
            // An unbatched model, whose state slots are all alike.
            4 if is_plain => spec = with_sequence(spec, |sequence| sequence.state_slot_bytes = Some(20)),
            _ => {}
        }
        if let Some(sequence) = &mut spec.sequence {
            sequence.is_open_ended = rng.random_bool(0.4);
            sequence.output_token_bytes = rng.random_range(0..2);
        }
        let tokenizer = resident(10 + index as u8 / 2, ResidentKind::Tokenizer, 30);
        spec.residents.push(tokenizer);
        if rng.random_bool(0.3) {
            spec.residents.push(resident(rng.random_range(20..23), ResidentKind::Image, 15));
            spec.plugin_bytes = *[10, 40, 40, 300].choose(rng).unwrap();
        }
        // An unbatched model's slot cannot be rolled back, so the engine proposes no drafts for it.
        let is_unbatched = |it: &SequenceSpec| it.state_slot_bytes.is_some() && it.encoder_tokens == 0;
        let may_draft = !spec.sequence.as_ref().is_some_and(is_unbatched);
        let forced_tokens = *[0, 0, 0, 6].choose(rng).unwrap();
        // A chat first loads its tokenizer, then runs a template, and then tokenizes.
        let tokenizing = JobSpec { residents: vec![tokenizer], ..JobSpec::default() };
        let rendering = JobSpec {
            residents: vec![tokenizer, resident(23, ResidentKind::Image, 15)],
            plugin_bytes: 10,
            ..JobSpec::default()
        };
        let is_chat = spec.sequence.is_some() && rng.random_bool(0.3);
        let mut stages =
            if is_chat { vec![tokenizing.clone(), rendering, tokenizing, spec] } else { vec![spec] };
        let wants_all_logits = rng.random_bool(0.2) && self.models[index].kv().whole_input_tokens == 0;
        let drafts = Drafts {
            tokens: if may_draft { *[0, 0, 2, 9].choose(rng).unwrap() } else { 0 },
            chance: rng.random_range(0.6..1.0),
            wrong_every: rng.random_range(0..12),
        };
        if self.teams.len() > 1 {
            // The first team floods.
            let share = if rng.random_bool(0.5) { self.teams[0] } else { *self.teams.choose(rng).unwrap() };
            if let Some(spec) = stages.pop_if(|spec| spec.sequence.is_some() && rng.random_bool(0.3)) {
                stages.push(with_adapter(spec, adapter(self.models[index], rng.random_range(0..4), 40)));
            }
            stages = stages.into_iter().map(|stage| for_team(stage, share)).collect();
        }
        self.machine.submit_stages(stages, Behaviour { delay, forced_tokens, wants_all_logits, drafts })
    }
}
