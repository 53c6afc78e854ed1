//! Carries out a scheduler's decisions on simulated memory, and checks each of them.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bulkhead_scheduler::*;

pub const PAGE_TOKENS: usize = 4;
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
    let kind =
        ResidentKind::Model { device, workspace_bytes: WORKSPACE_BYTES, host_bytes, page_bytes: PAGE_BYTES };
    resident(name, kind, bytes - WORKSPACE_BYTES)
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
    tokens: Vec<Token>,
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

/// A model's KV. Real KV depends on the tokens up to its own, so here it is a hash of those.
#[derive(Default)]
struct Kv {
    pages: BTreeMap<u32, [u64; PAGE_TOKENS]>,
    state_slots: BTreeMap<u32, StateSlot>,
}

/// Like the state of a recurrent layer, it stands for exactly the tokens that have been computed.
struct StateSlot {
    job: JobId,
    tokens: usize,
    bytes: u64,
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
            taken_bytes: DeviceBytes::default(),
            token_time: TOKEN_TIME,
            step_tokens: 0,
            most_steps_at_once: 0,
            gpu_failures: 0,
            refilled_state_slots: 0,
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
            if let Some(available_bytes) = self.overflow(step.model) {
                self.scheduler.retry_step(&step, available_bytes, self.now);
            } else {
                step.chunks.iter().for_each(|chunk| self.deliver(step.model, chunk));
                self.scheduler.complete(&step, Some(elapsed), self.now);
            }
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

    fn kv_bytes(&self, device: DeviceId) -> u64 {
        let here = self.loaded.iter().filter(|(key, _)| self.residents[key].device() == device);
        let slot_bytes = |kv: &Kv| kv.state_slots.values().map(|slot| slot.bytes).sum::<u64>();
        here.map(|(_, kv)| kv.pages.len() as u64 * PAGE_BYTES + slot_bytes(kv)).sum()
    }

    /// What is really allocated there.
    fn allocated_bytes(&self, device: DeviceId) -> u64 {
        let models = self.loaded.keys().map(|key| self.residents[key]).filter(|spec| spec.device() == device);
        models.map(|model| model.bytes + WORKSPACE_BYTES).sum::<u64>() + self.kv_bytes(device)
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
                assert!(running.all(|step| step.model != key), "unloaded during its step");
                self.loaded.remove(&key).expect("only what is loaded is unloaded");
                let wants = |request: &Request| request.spec.residents.iter().any(|spec| spec.id == key);
                let made_way = matches!(reason, UnloadReason::Memory(Some(_)) | UnloadReason::ModelLimit(_));
                self.swaps += usize::from(made_way && self.live.values().any(wants));
                self.unloads.push((key, reason));
            }
            Action::FreePage(key, page) => {
                let in_use = |step: &Step| step.chunks.iter().any(|chunk| chunk.block_table.contains(&page));
                assert!(!running.any(|step| step.model == key && in_use(step)), "freed during its step");
                self.loaded.get_mut(&key).unwrap().pages.remove(&page);
            }
            Action::FreeStateSlot(key, slot) => {
                let in_use = |step: &Step| step.chunks.iter().any(|chunk| chunk.state_slot == Some(slot));
                assert!(!running.any(|step| step.model == key && in_use(step)), "freed during its step");
                self.loaded.get_mut(&key).unwrap().state_slots.remove(&slot);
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
        self.loaded.insert(key, Kv::default());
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
        if request.spec.sequence.as_ref().is_none_or(|spec| request.tokens.len() >= spec.max_tokens) {
            return self.end(id, End::Done);
        }
        if request.is_truncated {
            return self.end(id, End::Truncated);
        }
        self.scheduler.append_tokens(id, &request.tokens[request.appended..], request.next_logits);
        request.appended = request.tokens.len();
    }

    fn start_step(&mut self, device: DeviceId) {
        if self.steps.contains_key(&device) {
            return;
        }
        let step = self.scheduler.schedule(device);
        self.settle();
        let Some(step) = step else { return };
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let prefill_tokens = self.config.devices[&device].prefill_tokens.end();
        assert!((1..=self.config.max_batch_size + prefill_tokens).contains(&tokens));
        assert_eq!(self.residents[&step.model].device(), device, "a model ran on another device");

        step.chunks.iter().for_each(|chunk| self.compute(step.model, chunk));
        let elapsed = STEP_TIME + self.token_time * tokens as u32;
        self.steps.insert(device, (step, self.now + elapsed, elapsed));
        self.step_tokens = tokens;
        self.most_steps_at_once = self.most_steps_at_once.max(self.steps.len());
    }

    /// Writes a chunk's KV, and checks that all the KV it reads is its own.
    fn compute(&mut self, model: ResidentId, chunk: &Chunk) {
        let kv = self.loaded.get_mut(&model).expect("only a loaded model runs");
        let Request { tokens, spec, has_filled_state_slot, .. } = self.live.get_mut(&chunk.job).unwrap();
        let (known, spec) = (&tokens[..chunk.position + chunk.tokens.len()], spec.sequence.as_ref().unwrap());
        assert_eq!(chunk.encoder_input, tokens[..spec.encoder_tokens]);
        assert_eq!(known[chunk.position..], chunk.tokens);

        assert_eq!(chunk.state_slot.is_some(), spec.state_slot_bytes.is_some());
        if let Some((id, bytes)) = chunk.state_slot.zip(spec.state_slot_bytes) {
            let slot = kv.state_slots.entry(id).or_insert_with(|| {
                self.refilled_state_slots += usize::from(std::mem::replace(has_filled_state_slot, true));
                StateSlot { job: chunk.job, tokens: 0, bytes }
            });
            assert_eq!((slot.job, slot.tokens), (chunk.job, chunk.position), "read the wrong state");
        }

        let mut hash = DefaultHasher::new();
        chunk.state_slot.map(|_| chunk.job).hash(&mut hash);
        for (position, token) in known.iter().enumerate() {
            token.hash(&mut hash);
            let Some(index) = position.checked_sub(spec.encoder_tokens) else { continue };
            let page = kv.pages.entry(chunk.block_table[index / PAGE_TOKENS]).or_default();
            if position >= chunk.position {
                page[index % PAGE_TOKENS] = hash.finish();
            }
            assert_eq!(page[index % PAGE_TOKENS], hash.finish(), "read another sequence's KV");
        }
    }

    fn deliver(&mut self, model: ResidentId, chunk: &Chunk) {
        let Some(request) = self.live.get_mut(&chunk.job) else { return };
        let end = chunk.position + chunk.tokens.len();
        if let Some(slot) = chunk.state_slot {
            self.loaded.get_mut(&model).unwrap().state_slots.get_mut(&slot).unwrap().tokens = end;
        }
        if chunk.logits > 0 {
            assert_eq!(end - chunk.logits, request.next_logits, "logits were skipped or repeated");
            request.next_logits = end;
        }
        if chunk.is_last {
            assert_eq!(request.next_logits, request.tokens.len(), "the last logits are missing");
            request.cached_tokens = chunk.cached_tokens;
            let count = 1 + request.behaviour.forced_tokens;
            request.tokens.extend((end..end + count).map(|position| position as Token % 3));
            if !request.behaviour.wants_all_logits {
                request.next_logits = request.tokens.len() - 1;
            }
            request.wakes_at = Some(self.now + request.behaviour.delay);
        }
    }
}
