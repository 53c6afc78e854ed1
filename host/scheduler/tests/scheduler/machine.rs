//! Carries out a scheduler's decisions on simulated memory, and checks each of them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bulkhead_scheduler::*;

pub use crate::kv::PAGE_TOKENS;
use crate::kv::{self, Kv};

pub const PAGE_BYTES: u64 = 4;
pub const HEADROOM_TOKENS: usize = 6;
/// What a model on a GPU holds on the host.
pub const STAGING_BYTES: u64 = 3;
const WORKSPACE_BYTES: u64 = 10;
pub const LOAD_TIME: Duration = Duration::from_millis(300);
pub const TOKEN_TIME: Duration = Duration::from_millis(1);
pub const STEP_TIME: Duration = Duration::from_millis(10);

pub const GPU: DeviceId = DeviceId::gpu(0);
pub const PREFILL_TOKENS: usize = 16;
pub const MAX_GPU_PREFILL_TOKENS: usize = 256;
pub const TARGET_STEP_TIME: Duration = Duration::from_millis(50);
pub const STEP_COST: StepCost = StepCost { fixed_rows: 10, draft_setup_rows: 0, max_rows: 16 };

pub fn config(budget_bytes: u64) -> Config {
    config_with_gpus(budget_bytes, &[])
}

pub fn config_with_gpus(budget_bytes: u64, gpu_budgets: &[u64]) -> Config {
    let device = |budget_bytes, most| DeviceConfig { budget_bytes, prefill_tokens: PREFILL_TOKENS..=most };
    let gpus = gpu_budgets.iter().enumerate();
    let gpus = gpus.map(|(index, &bytes)| (DeviceId::gpu(index), device(bytes, MAX_GPU_PREFILL_TOKENS)));
    Config {
        devices: gpus.chain([(DeviceId::HOST, device(budget_bytes, PREFILL_TOKENS))]).collect(),
        intake_bytes: 0,
        plugin_budget_bytes: budget_bytes / 4,
        max_batch_size: 8,
        max_loaded_models: usize::MAX,
        swap_wait: Duration::from_secs(2),
        drain_limit: Duration::from_secs(30),
        page_tokens: PAGE_TOKENS,
        headroom_tokens: HEADROOM_TOKENS,
        target_step_time: TARGET_STEP_TIME,
    }
}

pub fn resident(name: u8, kind: ResidentKind, bytes: u64) -> ResidentSpec {
    ResidentSpec { id: ResidentId([name; 32]), kind, bytes }
}

pub fn model(name: u8, bytes: u64) -> ResidentSpec {
    model_on(DeviceId::HOST, name, bytes)
}

pub fn gpu_model(name: u8, bytes: u64) -> ResidentSpec {
    model_on(GPU, name, bytes)
}

pub fn model_on(device: DeviceId, name: u8, bytes: u64) -> ResidentSpec {
    let host_bytes = if device == DeviceId::HOST { 0 } else { STAGING_BYTES };
    let kv = KvSpec { page_bytes: PAGE_BYTES, ..KvSpec::default() };
    let kind = ResidentKind::Model {
        device,
        workspace_bytes: WORKSPACE_BYTES,
        host_bytes,
        kv,
        step_cost: STEP_COST,
    };
    resident(name, kind, bytes - WORKSPACE_BYTES)
}

/// A model's adapter, which has a name apart from those of other models' adapters.
pub fn adapter(model: ResidentSpec, name: u8, bytes: u64) -> ResidentSpec {
    let (mut id, device) = (model.id, model.device());
    id.0[..2].copy_from_slice(&[!model.id.0[0], name]);
    let host_bytes = u64::from(device != DeviceId::HOST);
    ResidentSpec { id, kind: ResidentKind::Adapter { device, host_bytes }, bytes }
}

/// Gives a job an adapter and, as the engine does, a cache scope that depends on it.
pub fn with_adapter(mut spec: JobSpec, adapter: ResidentSpec) -> JobSpec {
    spec.residents.push(adapter);
    spec.sequence
        .iter_mut()
        .for_each(|sequence| sequence.cache_scope[1..3].copy_from_slice(&adapter.id.0[..2]));
    spec
}

pub fn team(name: u8, weight: u32) -> Share {
    Share { team: TeamId(name.into()), weight }
}

/// Gives a job a team and, as the engine does, a cache scope that depends on it.
pub fn for_team(mut spec: JobSpec, share: Share) -> JobSpec {
    spec.sequence.iter_mut().for_each(|sequence| sequence.cache_scope[0] = share.team.0 as u8);
    JobSpec { share, ..spec }
}

pub fn with_kv(mut model: ResidentSpec, change: impl FnOnce(&mut KvSpec)) -> ResidentSpec {
    let ResidentKind::Model { kv, .. } = &mut model.kind else { panic!("only a model has KV") };
    change(kv);
    model
}

pub fn generation(model: ResidentSpec, prompt: &[Token], new_tokens: usize) -> JobSpec {
    let sequence = SequenceSpec {
        prompt: prompt.to_vec(),
        max_tokens: prompt.len() + new_tokens,
        ..SequenceSpec::default()
    };
    JobSpec { residents: vec![model], sequence: Some(sequence), ..JobSpec::default() }
}

/// A request with no output limit of its own. The context ends it after `new_tokens`.
pub fn open_ended(model: ResidentSpec, prompt: &[Token], new_tokens: usize) -> JobSpec {
    with_sequence(generation(model, prompt, new_tokens), |sequence| sequence.is_open_ended = true)
}

/// A text for a model that only encodes. Its state slot takes a byte for each token.
pub fn encoding(model: ResidentSpec, input: &[Token]) -> JobSpec {
    with_sequence(generation(model, input, 0), |sequence| {
        (sequence.encoder_tokens, sequence.state_slot_bytes) = (input.len(), Some(input.len() as u64));
    })
}

pub fn with_sequence(mut spec: JobSpec, change: impl FnOnce(&mut SequenceSpec)) -> JobSpec {
    change(spec.sequence.as_mut().unwrap());
    spec
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Done,
    Truncated,
    Cancelled,
    LoadFailed,
    StepFailed,
    Refused(Refusal),
}

/// How a request's plugins behave.
#[derive(Clone, Copy, Default)]
pub struct Behaviour {
    /// Before each token, and for each stage that has no sequence.
    pub delay: Duration,
    /// Tokens that it appends without waiting for the model.
    pub forced_tokens: usize,
    /// Whether it wants logits for every position.
    pub wants_all_logits: bool,
    pub drafts: Drafts,
}

/// What a request proposes before each step.
#[derive(Clone, Copy, Default)]
pub struct Drafts {
    pub tokens: usize,
    /// What it claims for each token, given those before it.
    pub chance: f32,
    /// The guess is wrong at each multiple of this position. With 0 it is always right.
    pub wrong_every: usize,
}

/// What every model generates at a position.
fn token_at(position: usize) -> Token {
    position as Token % 3
}

pub struct Request {
    /// Of its current stage.
    pub spec: JobSpec,
    later_stages: VecDeque<JobSpec>,
    is_truncated: bool,
    /// Whether it was truncated or refused while another job was suspended too.
    pub was_deadlocked: bool,
    pub granted_at: Option<Time>,
    pub cached_tokens: usize,
    behaviour: Behaviour,
    pub tokens: Vec<Token>,
    appended: usize,
    next_logits: usize,
    wakes_at: Option<Time>,
    has_filled_state_slot: bool,
}

impl Request {
    fn new(mut stages: VecDeque<JobSpec>, behaviour: Behaviour) -> Self {
        let spec = stages.pop_front().unwrap();
        let tokens = spec.sequence.as_ref().map(|sequence| sequence.prompt.clone()).unwrap_or_default();
        let encoder_tokens = spec.sequence.as_ref().map_or(0, |sequence| sequence.encoder_tokens);
        Self {
            spec,
            later_stages: stages,
            is_truncated: false,
            was_deadlocked: false,
            granted_at: None,
            cached_tokens: 0,
            behaviour,
            appended: tokens.len(),
            next_logits: if behaviour.wants_all_logits {
                encoder_tokens
            } else {
                tokens.len().saturating_sub(1)
            },
            tokens,
            wakes_at: None,
            has_filled_state_slot: false,
        }
    }

    pub fn is_slow(&self) -> bool {
        !self.behaviour.delay.is_zero()
    }
}

pub struct Machine {
    pub scheduler: Scheduler,
    pub now: Time,
    pub live: BTreeMap<JobId, Request>,
    pub ended: BTreeMap<JobId, (End, Request)>,
    pub loads: Vec<ResidentId>,
    pub unloads: Vec<(ResidentId, UnloadReason)>,
    /// Evictions of models that requests still wanted.
    pub swaps: usize,
    pub fail_next_load: bool,
    pub fail_next_step: bool,
    /// What another process wants of each GPU. It gets whatever of that is free.
    pub taken_bytes: DeviceBytes,
    /// What each token adds to a step.
    pub token_time: Duration,
    /// The tokens of the latest step.
    pub step_tokens: usize,
    /// The most devices that were in a step at once.
    pub most_steps_at_once: usize,
    pub gpu_failures: usize,
    /// State slots that were filled again, because their sequences had been preempted.
    pub refilled_state_slots: usize,
    /// The position of each copy of recurrent state that a step was to write.
    pub saved_states: Vec<usize>,
    /// Chunks that started from such a copy.
    pub restored_states: usize,
    /// Steps of recurrent models that found their GPU full.
    pub spoiled_steps: usize,
    /// All the tokens that have gone through a model.
    pub computed_tokens: usize,
    /// The same for each team.
    pub team_tokens: BTreeMap<TeamId, usize>,
    pub step_count: usize,
    /// What `step_count` was when each request got its first token.
    pub first_token_steps: BTreeMap<JobId, usize>,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    /// Chunks of recurrent models whose drafts were not all accepted.
    pub rolled_back_states: usize,
    residents: BTreeMap<ResidentId, ResidentSpec>,
    config: Config,
    loading: BTreeMap<ResidentId, Time>,
    loaded: BTreeMap<ResidentId, Kv>,
    /// Each device's running step, with its end and its length.
    steps: BTreeMap<DeviceId, (Step, Time, Duration)>,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        Self {
            scheduler: Scheduler::new(config.clone()),
            now: Time::ZERO,
            live: BTreeMap::new(),
            ended: BTreeMap::new(),
            loads: Vec::new(),
            unloads: Vec::new(),
            swaps: 0,
            fail_next_load: false,
            fail_next_step: false,
            taken_bytes: DeviceBytes::default(),
            token_time: TOKEN_TIME,
            step_tokens: 0,
            most_steps_at_once: 0,
            gpu_failures: 0,
            refilled_state_slots: 0,
            saved_states: Vec::new(),
            restored_states: 0,
            spoiled_steps: 0,
            computed_tokens: 0,
            team_tokens: BTreeMap::new(),
            step_count: 0,
            first_token_steps: BTreeMap::new(),
            accepted_drafts: 0,
            rejected_drafts: 0,
            rolled_back_states: 0,
            residents: BTreeMap::new(),
            config,
            loading: BTreeMap::new(),
            loaded: BTreeMap::new(),
            steps: BTreeMap::new(),
        }
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        self.submit_with(spec, Behaviour::default())
    }

    pub fn serve(&mut self, spec: JobSpec) -> JobId {
        let id = self.submit(spec);
        self.run_until_idle();
        id
    }

    /// Serves a request, and returns how many of its prompt's tokens the prefix cache supplied.
    pub fn serve_cached(&mut self, spec: JobSpec) -> usize {
        let id = self.serve(spec);
        assert_eq!(self.ended[&id].0, End::Done);
        self.ended[&id].1.cached_tokens
    }

    pub fn submit_with(&mut self, spec: JobSpec, behaviour: Behaviour) -> JobId {
        self.submit_stages(vec![spec], behaviour)
    }

    /// One request, which asks for each of `stages` when it is done with the one before.
    pub fn submit_stages(&mut self, mut stages: Vec<JobSpec>, behaviour: Behaviour) -> JobId {
        for stage in &mut stages {
            stage.arrival = self.now;
            self.residents.extend(stage.residents.iter().map(|&spec| (spec.id, spec)));
        }
        let id = self.scheduler.submit(stages[0].clone());
        self.live.insert(id, Request::new(stages.into(), behaviour));
        self.settle();
        id
    }

    pub fn end(&mut self, id: JobId, end: End) {
        let request = self.live.remove(&id).unwrap();
        self.ended.insert(id, (end, request));
        self.scheduler.finish(id, self.now);
    }

    pub fn free_the_gpus(&mut self) {
        self.taken_bytes = DeviceBytes::default();
        for (&id, device) in &self.config.devices {
            self.scheduler.grow_budget(id, device.budget_bytes);
        }
        self.settle();
    }

    /// Handles the next event if it comes by `limit`, and otherwise moves the clock there.
    pub fn advance(&mut self, limit: Time) -> bool {
        self.devices().into_iter().for_each(|device| self.start_step(device));
        let times = self.live.values().filter_map(|request| request.wakes_at);
        let times = times.chain(self.loading.values().copied()).chain(self.scheduler.deadline());
        let next = times.chain(self.steps.values().map(|(_, end, _)| *end)).min().filter(|&at| at <= limit);
        self.now = next.unwrap_or(limit).max(self.now);

        let ended = self.steps.extract_if(.., |_, (_, end, _)| *end <= self.now).next();
        if let Some((_, (step, _, elapsed))) = ended {
            self.finish_step(&step, elapsed);
        } else if let Some((&key, _)) = self.loading.iter().find(|(_, at)| **at <= self.now) {
            self.finish_load(key);
        }
        let awake = self.live.iter().filter(|(_, request)| request.wakes_at.is_some_and(|at| at <= self.now));
        for id in awake.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.wake(id);
            self.settle();
        }
        self.settle();
        next.is_some()
    }

    pub fn run_for(&mut self, time: Duration) {
        let limit = self.now + time;
        while self.advance(limit) {}
    }

    pub fn run_until_idle(&mut self) {
        let limit = self.now + Duration::from_secs(3600);
        while !self.live.is_empty() || !self.steps.is_empty() || !self.loading.is_empty() {
            assert!(self.advance(limit), "stuck with {:?}", self.live.keys());
        }
    }

    /// Carries out what the scheduler has decided, and audits.
    pub fn settle(&mut self) {
        loop {
            let actions = self.scheduler.poll(self.now);
            self.scheduler.audit();
            if actions.is_empty() {
                break;
            }
            // A job that was truncated has been admitted again by now.
            let truncated = actions.iter().filter(|action| matches!(action, Action::Truncate(_))).count();
            let suspended_jobs = self.scheduler.snapshot().suspended_jobs + truncated;
            actions.into_iter().for_each(|action| self.apply(action, suspended_jobs));
        }
        for device in self.devices() {
            let memory = self.scheduler.memory(device);
            assert!(
                self.kv_bytes(device) <= memory.kv + memory.prefix_cache,
                "a page or a state slot is not charged"
            );
            assert!(memory.used() <= self.config.budget()[device]);
        }
        assert!(!self.scheduler.is_stuck());
    }

    pub fn devices(&self) -> Vec<DeviceId> {
        self.config.devices.keys().copied().collect()
    }

    pub fn request(&self, id: JobId) -> &Request {
        self.live.get(&id).unwrap_or_else(|| &self.ended[&id].1)
    }

    fn kv_bytes(&self, device: DeviceId) -> u64 {
        let here = self.loaded.iter().filter(|(key, _)| self.residents[key].device() == device);
        here.map(|(_, kv)| kv.bytes()).sum()
    }

    /// How many pages of a kind a model has really allocated.
    pub fn allocated_pages(&self, model: ResidentSpec, kind: PageKind) -> usize {
        self.loaded[&model.id].count(kind)
    }

    /// What is really allocated there.
    fn allocated_bytes(&self, device: DeviceId) -> u64 {
        self.loaded.keys().map(|key| self.residents[key].total_bytes()[device]).sum::<u64>()
            + self.kv_bytes(device)
    }

    /// If a resident has just allocated more than its GPU had, what it does have.
    fn overflow(&mut self, key: ResidentId) -> Option<u64> {
        let device = self.residents[&key].device();
        let available_bytes = self.config.budget()[device].saturating_sub(self.taken_bytes[device]);
        let overflows = device != DeviceId::HOST && self.allocated_bytes(device) > available_bytes;
        self.gpu_failures += usize::from(overflows);
        overflows.then_some(available_bytes)
    }

    fn apply(&mut self, action: Action, suspended_jobs: usize) {
        let mut running = self.steps.values().map(|(step, ..)| step);
        match action {
            Action::Load { resident: key, .. } => {
                assert!(!self.loaded.contains_key(&key), "loaded twice");
                assert!(self.loading.insert(key, self.now + LOAD_TIME).is_none(), "loading twice");
                self.loads.push(key);
            }
            Action::Unload(key, reason) => {
                let needs_it =
                    |chunk: &Chunk| self.request(chunk.job).spec.residents.iter().any(|it| it.id == key);
                assert!(!running.any(|step| step.chunks.iter().any(needs_it)), "unloaded during its step");
                self.loaded.remove(&key).expect("only what is loaded is unloaded");
                let wants = |request: &Request| request.spec.residents.iter().any(|spec| spec.id == key);
                let made_way = matches!(reason, UnloadReason::Memory(Some(_)) | UnloadReason::ModelLimit(_));
                self.swaps += usize::from(made_way && self.live.values().any(wants));
                self.unloads.push((key, reason));
            }
            Action::FreePage(key, kind, page) => {
                let in_use = |step: &Step| step.chunks.iter().any(|chunk| kv::uses(chunk, kind, page));
                assert!(!running.any(|step| step.model == key && in_use(step)), "freed during its step");
                self.loaded.get_mut(&key).unwrap().free(kind, page);
            }
            Action::Grant(id) => {
                let Some(request) = self.live.get_mut(&id) else { return };
                assert!(request.spec.residents.iter().all(|spec| self.loaded.contains_key(&spec.id)));
                assert_eq!(request.granted_at.replace(self.now), None, "granted twice");
                request.wakes_at = Some(self.now + request.behaviour.delay);
            }
            Action::Truncate(id) => {
                let request = self.live.get_mut(&id).unwrap();
                assert!(request.spec.sequence.as_ref().unwrap().is_open_ended, "a limit was overridden");
                (request.is_truncated, request.was_deadlocked) = (true, suspended_jobs > 1);
            }
            Action::Refuse(id, refusal) => {
                self.live.get_mut(&id).unwrap().was_deadlocked = suspended_jobs > 1;
                self.end(id, End::Refused(refusal));
            }
        }
    }

    fn finish_load(&mut self, key: ResidentId) {
        self.loading.remove(&key);
        if std::mem::take(&mut self.fail_next_load) {
            for id in self.scheduler.handle_load_failed(key, self.now) {
                self.end(id, End::LoadFailed);
            }
            return;
        }
        self.loaded.insert(key, Kv::new(self.residents[&key].kv()));
        if let Some(available_bytes) = self.overflow(key) {
            self.loaded.remove(&key);
            self.scheduler.retry_load(key, available_bytes, self.now);
        } else {
            self.scheduler.handle_loaded(key, self.now);
        }
    }

    fn wake(&mut self, id: JobId) {
        let Some(request) = self.live.get_mut(&id) else { return };
        request.wakes_at = None;
        if !request.later_stages.is_empty() {
            *request = Request::new(std::mem::take(&mut request.later_stages), request.behaviour);
            return self.scheduler.resubmit(id, request.spec.clone(), self.now);
        }
        // A sequence that is pooled has all its tokens from the start, and ends once it has run.
        let has_run = |spec: &SequenceSpec| request.tokens.len() > spec.prompt.len();
        if request
            .spec
            .sequence
            .as_ref()
            .is_none_or(|spec| has_run(spec) && request.tokens.len() >= spec.max_tokens)
        {
            if request.spec.sequence.is_some() {
                self.scheduler.accept_draft(id, &request.tokens[request.appended..]);
            }
            return self.end(id, End::Done);
        }
        if request.is_truncated {
            return self.end(id, End::Truncated);
        }
        self.scheduler.append_tokens(id, &request.tokens[request.appended..], request.next_logits);
        request.appended = request.tokens.len();

        let Drafts { tokens, chance, wrong_every } = request.behaviour.drafts;
        let guess = |(position, nth): (usize, i32)| DraftToken {
            token: token_at(position + usize::from(position.is_multiple_of(wrong_every))),
            chance: chance.powi(nth),
        };
        self.scheduler.propose_draft(id, (request.appended..).zip(1..).take(tokens).map(guess).collect());
    }

    fn start_step(&mut self, device: DeviceId) {
        if self.steps.contains_key(&device) {
            return;
        }
        let step = self.scheduler.schedule(device);
        self.settle();
        let Some(step) = step else { return };
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let whole_tokens = self.residents[&step.model].kv().whole_input_tokens;
        let prefill_tokens = whole_tokens.max(*self.config.devices[&device].prefill_tokens.end());
        let is_cut = |chunk: &Chunk| chunk.tokens.len() < chunk.encoder_input.len();
        assert!(step.chunks.iter().all(|chunk| chunk.encoder_input.len() > whole_tokens || !is_cut(chunk)));
        assert!((1..=self.config.max_batch_size + prefill_tokens).contains(&tokens));
        assert_eq!(self.residents[&step.model].device(), device, "a model ran on another device");

        step.chunks.iter().for_each(|chunk| self.compute(step.model, chunk));
        let elapsed = STEP_TIME + self.token_time * tokens as u32;
        self.steps.insert(device, (step, self.now + elapsed, elapsed));
        self.step_tokens = tokens;
        self.computed_tokens += tokens;
        self.step_count += 1;
        self.most_steps_at_once = self.most_steps_at_once.max(self.steps.len());
    }

    fn compute(&mut self, model: ResidentId, chunk: &Chunk) {
        let request = self.live.get_mut(&chunk.job).unwrap();
        let is_loaded = |spec: &ResidentSpec| self.loaded.contains_key(&spec.id);
        assert!(request.spec.residents.iter().all(is_loaded), "a chunk ran without its model or its adapter");
        *self.team_tokens.entry(request.spec.share.team).or_default() += chunk.tokens.len();
        let kv = self.loaded.get_mut(&model).unwrap();
        let sequence = request.spec.sequence.as_ref().unwrap();
        assert!(chunk.draft_tokens == 0 || chunk.end() < sequence.max_tokens, "a draft passes the limit");
        kv.compute(chunk, &request.tokens[..request.appended], sequence);
        if chunk.state_slot.is_some() && chunk.position == 0 {
            self.refilled_state_slots +=
                usize::from(std::mem::replace(&mut request.has_filled_state_slot, true));
        }
        self.saved_states.extend(chunk.save_state_to.map(|_| chunk.end()));
        self.restored_states += usize::from(chunk.restore_state_from.is_some() && chunk.draft_tokens == 0);
    }

    fn finish_step(&mut self, step: &Step, elapsed: Duration) {
        let overflow = self.overflow(step.model);
        if overflow.is_none() && !std::mem::take(&mut self.fail_next_step) {
            step.chunks.iter().for_each(|chunk| self.deliver(chunk));
            return self.scheduler.complete(step, Some(elapsed), self.now);
        }
        step.chunks.iter().for_each(|chunk| self.loaded.get_mut(&step.model).unwrap().spoil(chunk));
        if let Some(available_bytes) = overflow {
            self.spoiled_steps +=
                usize::from(self.residents[&step.model].kv().recurrent_state_bytes.is_some());
            return self.scheduler.retry_step(step, available_bytes, self.now);
        }
        self.scheduler.complete(step, None, self.now);
        for chunk in &step.chunks {
            if self.live.contains_key(&chunk.job) {
                self.end(chunk.job, End::StepFailed);
            }
        }
    }

    fn deliver(&mut self, chunk: &Chunk) {
        let Some(request) = self.live.get_mut(&chunk.job) else { return };
        let end = chunk.end() - chunk.draft_tokens;
        if chunk.logits > 0 {
            assert_eq!(chunk.end() - chunk.logits, request.next_logits, "logits were skipped or repeated");
            request.next_logits = end;
        }
        if chunk.is_last {
            assert_eq!(request.next_logits, request.tokens.len(), "the last logits are missing");
            request.cached_tokens = chunk.cached_tokens;
            self.first_token_steps.entry(chunk.job).or_insert(self.step_count);
            let draft = chunk.tokens[end - chunk.position..].iter().zip(end..);
            let accepted = draft.take_while(|&(&token, position)| token == token_at(position)).count();
            self.accepted_drafts += accepted;
            self.rejected_drafts += chunk.draft_tokens - accepted;
            self.rolled_back_states +=
                usize::from(accepted < chunk.draft_tokens && chunk.restore_state_from.is_some());
            request.next_logits += accepted;
            request.tokens.extend((end..=end + accepted + request.behaviour.forced_tokens).map(token_at));
            if !request.behaviour.wants_all_logits {
                request.next_logits = request.tokens.len() - 1;
            }
            request.wakes_at = Some(self.now + request.behaviour.delay);
        }
    }
}
