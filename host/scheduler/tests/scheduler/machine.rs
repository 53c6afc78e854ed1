//! Carries out a scheduler's decisions on pretend memory, and checks each of them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bulkhead_scheduler::*;

pub const PAGE_TOKENS: usize = 4;
pub const PAGE_BYTES: u64 = 4;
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
        reserved_bytes: 0,
        plugin_budget_bytes: budget_bytes / 4,
        max_batch_size: 8,
        max_loaded_models: usize::MAX,
        swap_wait: Duration::from_secs(2),
        drain_limit: Duration::from_secs(30),
        page_tokens: PAGE_TOKENS,
        target_step_time: TARGET_STEP_TIME,
    }
}

pub fn need(name: u8, kind: Kind, bytes: u64) -> Need {
    Need { key: Key([name; 32]), kind, bytes }
}

pub fn model(name: u8, bytes: u64) -> Need {
    model_on(DeviceId::HOST, name, bytes)
}

pub fn gpu_model(name: u8, bytes: u64) -> Need {
    model_on(GPU, name, bytes)
}

pub fn model_on(device: DeviceId, name: u8, bytes: u64) -> Need {
    let host_bytes = if device == DeviceId::HOST { 0 } else { STAGING_BYTES };
    let kind = Kind::Model { device, workspace_bytes: WORKSPACE_BYTES, host_bytes, page_bytes: PAGE_BYTES };
    need(name, kind, bytes - WORKSPACE_BYTES)
}

pub fn generation(model: Need, prompt: &[Token], new_tokens: usize) -> JobSpec {
    let sequence = SequenceSpec {
        prompt: prompt.to_vec(),
        max_tokens: prompt.len() + new_tokens,
        ..SequenceSpec::default()
    };
    JobSpec { needs: vec![model], sequence: Some(sequence), ..JobSpec::default() }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Done,
    Cancelled,
    LoadFailed,
    Refused(Refusal),
}

/// How a request's plugins behave.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    /// Before each feed.
    pub delay: Duration,
    /// Tokens that it appends without waiting for the model.
    pub forced_tokens: usize,
    /// Whether it wants logits for every position.
    pub scores: bool,
}

pub struct Request {
    pub spec: JobSpec,
    pub granted_at: Option<Time>,
    pub cached_tokens: usize,
    habits: Habits,
    tokens: Vec<Token>,
    fed: usize,
    next_logits: usize,
    wakes_at: Option<Time>,
}

impl Request {
    pub fn is_slow(&self) -> bool {
        !self.habits.delay.is_zero()
    }
}

pub struct Machine {
    pub scheduler: Scheduler,
    pub now: Time,
    pub live: BTreeMap<JobId, Request>,
    pub ended: BTreeMap<JobId, (End, Request)>,
    pub loads: Vec<Key>,
    pub unloads: Vec<(Key, Reason)>,
    /// Evictions of models that requests still wanted.
    pub swaps: usize,
    pub fail_next_load: bool,
    /// What another process wants of each GPU. It gets whatever of that is free.
    pub taken_bytes: Bytes,
    /// What each token adds to a step.
    pub token_time: Duration,
    /// The tokens of the latest step.
    pub step_tokens: usize,
    /// The most devices that were in a step at once.
    pub most_steps_at_once: usize,
    pub gpu_failures: usize,
    needs: BTreeMap<Key, Need>,
    config: Config,
    loading: BTreeMap<Key, Time>,
    /// Each slot of a page holds a hash of the tokens up to its own, as real KV depends on them.
    loaded: BTreeMap<Key, BTreeMap<u32, [u64; PAGE_TOKENS]>>,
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
            taken_bytes: Bytes::default(),
            token_time: TOKEN_TIME,
            step_tokens: 0,
            most_steps_at_once: 0,
            gpu_failures: 0,
            needs: BTreeMap::new(),
            config,
            loading: BTreeMap::new(),
            loaded: BTreeMap::new(),
            steps: BTreeMap::new(),
        }
    }

    pub fn submit(&mut self, spec: JobSpec) -> JobId {
        self.submit_with(spec, Habits::default())
    }

    pub fn serve(&mut self, spec: JobSpec) -> JobId {
        let id = self.submit(spec);
        self.run_until_idle();
        id
    }

    pub fn submit_with(&mut self, mut spec: JobSpec, habits: Habits) -> JobId {
        spec.arrival = self.now;
        self.needs.extend(spec.needs.iter().map(|&need| (need.key, need)));
        let id = self.scheduler.submit(spec.clone());
        let tokens = spec.sequence.as_ref().map(|sequence| sequence.prompt.clone()).unwrap_or_default();
        let fed = tokens.len();
        let next_logits = if habits.scores { 0 } else { fed.saturating_sub(1) };
        let request = Request {
            spec,
            granted_at: None,
            cached_tokens: 0,
            habits,
            tokens,
            fed,
            next_logits,
            wakes_at: None,
        };
        self.live.insert(id, request);
        self.settle();
        id
    }

    pub fn end(&mut self, id: JobId, end: End) {
        let request = self.live.remove(&id).unwrap();
        self.ended.insert(id, (end, request));
        self.scheduler.finish(id, self.now);
    }

    pub fn free_the_gpus(&mut self) {
        self.taken_bytes = Bytes::default();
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
                step.chunks.iter().for_each(|chunk| self.deliver(chunk));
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
            actions.into_iter().for_each(|action| self.apply(action));
        }
        for device in self.devices() {
            let memory = self.scheduler.memory(device);
            assert!(self.page_bytes(device) <= memory.kv + memory.prefix_cache, "a page is not charged");
            assert!(memory.used() <= self.config.budget()[device]);
        }
        assert!(!self.scheduler.is_stuck());
    }

    pub fn devices(&self) -> Vec<DeviceId> {
        self.config.devices.keys().copied().collect()
    }

    fn page_bytes(&self, device: DeviceId) -> u64 {
        let here = self.loaded.iter().filter(|(key, _)| self.needs[key].device() == device);
        here.map(|(_, pages)| pages.len() as u64 * PAGE_BYTES).sum()
    }

    /// What is really allocated there.
    fn allocated_bytes(&self, device: DeviceId) -> u64 {
        let models = self.loaded.keys().map(|key| self.needs[key]).filter(|need| need.device() == device);
        models.map(|model| model.bytes + WORKSPACE_BYTES).sum::<u64>() + self.page_bytes(device)
    }

    /// If a resident has just allocated more than its GPU had, what it does have.
    fn overflow(&mut self, key: Key) -> Option<u64> {
        let device = self.needs[&key].device();
        let available_bytes = self.config.budget()[device].saturating_sub(self.taken_bytes[device]);
        let overflows = device != DeviceId::HOST && self.allocated_bytes(device) > available_bytes;
        self.gpu_failures += usize::from(overflows);
        overflows.then_some(available_bytes)
    }

    fn apply(&mut self, action: Action) {
        let mut running = self.steps.values().map(|(step, ..)| step);
        match action {
            Action::Load { key, .. } => {
                assert!(!self.loaded.contains_key(&key), "loaded twice");
                assert!(self.loading.insert(key, self.now + LOAD_TIME).is_none(), "loading twice");
                self.loads.push(key);
            }
            Action::Unload(key, reason) => {
                assert!(running.all(|step| step.model != key), "unloaded during its step");
                self.loaded.remove(&key).expect("only what is loaded is unloaded");
                let wants = |request: &Request| request.spec.needs.iter().any(|need| need.key == key);
                let made_way = matches!(reason, Reason::Memory(Some(_)) | Reason::ModelLimit(_));
                self.swaps += usize::from(made_way && self.live.values().any(wants));
                self.unloads.push((key, reason));
            }
            Action::FreePage(key, page) => {
                let in_use = |step: &Step| step.chunks.iter().any(|chunk| chunk.block_table.contains(&page));
                assert!(!running.any(|step| step.model == key && in_use(step)), "freed during its step");
                self.loaded.get_mut(&key).unwrap().remove(&page);
            }
            Action::Grant(id) => {
                let Some(request) = self.live.get_mut(&id) else { return };
                assert!(request.spec.needs.iter().all(|need| self.loaded.contains_key(&need.key)));
                assert_eq!(request.granted_at.replace(self.now), None, "granted twice");
                request.wakes_at = Some(self.now + request.habits.delay);
            }
            Action::Refuse(id, refusal) => self.end(id, End::Refused(refusal)),
        }
    }

    fn finish_load(&mut self, key: Key) {
        self.loading.remove(&key);
        if std::mem::take(&mut self.fail_next_load) {
            for id in self.scheduler.handle_load_failed(key, self.now) {
                self.end(id, End::LoadFailed);
            }
            return;
        }
        self.loaded.insert(key, BTreeMap::new());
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
        if request.spec.sequence.as_ref().is_none_or(|spec| request.tokens.len() >= spec.max_tokens) {
            return self.end(id, End::Done);
        }
        self.scheduler.feed(id, &request.tokens[request.fed..], request.next_logits);
        request.fed = request.tokens.len();
    }

    fn start_step(&mut self, device: DeviceId) {
        if self.steps.contains_key(&device) {
            return;
        }
        let step = self.scheduler.plan(device);
        self.settle();
        let Some(step) = step else { return };
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let prefill_tokens = self.config.devices[&device].prefill_tokens.end();
        assert!((1..=self.config.max_batch_size + prefill_tokens).contains(&tokens));
        assert_eq!(self.needs[&step.model].device(), device, "a model ran on another device");

        let pages = self.loaded.get_mut(&step.model).expect("only a loaded model runs");
        for chunk in &step.chunks {
            let Request { tokens, spec, .. } = &self.live[&chunk.job];
            let (known, spec) =
                (&tokens[..chunk.position + chunk.tokens.len()], spec.sequence.as_ref().unwrap());
            assert_eq!(chunk.input, tokens[..spec.input_tokens]);
            assert_eq!(known[chunk.position..], chunk.tokens);
            let mut hash = DefaultHasher::new();
            spec.is_private.then_some(chunk.job).hash(&mut hash);
            for (position, token) in known.iter().enumerate() {
                token.hash(&mut hash);
                let page = pages.entry(chunk.block_table[position / PAGE_TOKENS]).or_default();
                if position >= chunk.position {
                    page[position % PAGE_TOKENS] = hash.finish();
                }
                assert_eq!(page[position % PAGE_TOKENS], hash.finish(), "read another sequence's KV");
            }
        }
        let elapsed = STEP_TIME + self.token_time * tokens as u32;
        self.steps.insert(device, (step, self.now + elapsed, elapsed));
        self.step_tokens = tokens;
        self.most_steps_at_once = self.most_steps_at_once.max(self.steps.len());
    }

    fn deliver(&mut self, chunk: &Chunk) {
        let Some(request) = self.live.get_mut(&chunk.job) else { return };
        let end = chunk.position + chunk.tokens.len();
        if chunk.logits > 0 {
            assert_eq!(end - chunk.logits, request.next_logits, "logits were skipped or repeated");
            request.next_logits = end;
        }
        if chunk.next.is_none() {
            assert_eq!(request.next_logits, request.tokens.len(), "the last logits are missing");
            request.cached_tokens = chunk.cached_tokens;
            let count = 1 + request.habits.forced_tokens;
            request.tokens.extend((end..end + count).map(|position| position as Token % 3));
            if !request.habits.scores {
                request.next_logits = request.tokens.len() - 1;
            }
            request.wakes_at = Some(self.now + request.habits.delay);
        }
    }
}
