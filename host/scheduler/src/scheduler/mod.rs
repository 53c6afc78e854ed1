//! The scheduler's state. Each of the other files in this folder holds one part of its policy.

mod admission;
mod audit;
mod batch;
mod displacement;
mod drafts;
mod drain;
mod eviction;
mod growth;
mod jobs;
mod kv;
mod prefix;
mod queue_order;
mod residency;
mod shrink;
mod stall;
mod state_copies;
mod teams;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Duration;

use self::teams::Team;
use crate::action::Action;
use crate::config::{Config, Time};
use crate::device::{DeviceBytes, DeviceId};
use crate::job::{Job, JobId, JobStatus};
use crate::ledger::{Ledger, MemoryUsage};
use crate::resident::{EvictionPolicy, Resident, ResidentId};
use crate::sequence::Sequence;
use crate::share::TeamId;
use crate::snapshot::{Counters, LoadedModel, SequenceCounts, Snapshot};

/// The ledger, the residents, the queue and the running sequences.
pub struct Scheduler {
    config: Config,
    ledger: Ledger,
    devices: BTreeMap<DeviceId, DeviceState>,
    residents: BTreeMap<ResidentId, Resident>,
    policies: BTreeMap<ResidentId, EvictionPolicy>,
    jobs: BTreeMap<JobId, Job>,
    teams: BTreeMap<TeamId, Team>,
    /// How many turns teams have drawn.
    turns: u64,
    /// The queue, oldest first. It holds the jobs that are waiting or suspended, unless they are stalled.
    waiting: BTreeSet<(Time, JobId)>,
    /// The entries of the queue that have not been checked against `checked_limits`.
    unchecked: BTreeSet<(Time, JobId)>,
    /// The budget and the pinned models with which the rest of the queue was found to fit.
    checked_limits: (DeviceBytes, Vec<ResidentId>),
    /// In the order of admission, which within a team is also the order of their right to KV pages.
    admitted: Vec<JobId>,
    actions: Vec<Action>,
    /// When the queue must be scheduled again. An event that may let a job in makes this zero.
    reschedule_at: Option<Time>,
    /// Whether a job is to displace sequences that must first end a step.
    reschedules_after_step: bool,
    next_job_id: u64,
    /// Counts the pages that were released, which orders the prefix cache across models.
    released_pages: u64,
    counters: Counters,
}

/// What the scheduler remembers about a device between its steps.
#[derive(Default)]
struct DeviceState {
    /// Like `min_vruntime` in Linux's CFS. After a step, a model's `compute_time` becomes this plus the
    /// step's time, so a model that was idle for long cannot then monopolize the device.
    min_compute_time: Duration,
    /// How many times its length the running step counts for, given the weights of its model's teams.
    step_time_factor: f64,
    /// A smaller budget, which takes effect when the running step has ended.
    next_budget_bytes: Option<u64>,
    /// Whether a sequence waits for the memory that short jobs hold. No more of them start meanwhile.
    waits_for_short_jobs: bool,
}

impl Scheduler {
    /// A scheduler with nothing loaded.
    pub fn new(config: Config) -> Self {
        Self {
            ledger: Ledger::new(&config),
            devices: config.devices.keys().map(|&id| (id, DeviceState::default())).collect(),
            config,
            residents: BTreeMap::new(),
            policies: BTreeMap::new(),
            jobs: BTreeMap::new(),
            teams: BTreeMap::new(),
            turns: 0,
            waiting: BTreeSet::new(),
            unchecked: BTreeSet::new(),
            checked_limits: Default::default(),
            admitted: Vec::new(),
            actions: Vec::new(),
            reschedule_at: None,
            reschedules_after_step: false,
            next_job_id: 0,
            released_pages: 0,
            counters: Counters::default(),
        }
    }

    /// What to do now. Call it after every event and after [`schedule`](Self::schedule), and by
    /// [`deadline`](Self::deadline) at the latest.
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        // A further round follows only when something was freed, so there are few.
        while self.reschedule_at.take_if(|at| *at <= now).is_some() {
            self.grow_reservations(now);
            if !self.shrink_budgets(now) {
                break;
            }
            self.refuse_what_never_fits(now);
            let ControlFlow::Continue(head) = self.admit_waiting_jobs(now) else { continue };
            if !self.waiting.is_empty() && self.suspend_stalled_jobs(now) {
                continue;
            }
            self.drain_for(head, now);
            self.break_deadlock();
            self.unload_expired(now);
        }
        std::mem::take(&mut self.actions)
    }

    /// When [`poll`](Self::poll) has something to do even if no event comes.
    pub fn deadline(&self) -> Option<Time> {
        self.reschedule_at
    }

    /// The ledger of one device.
    pub fn memory(&self, device: DeviceId) -> MemoryUsage {
        self.ledger.memory(device)
    }

    /// A copy of what is loaded and what runs.
    pub fn snapshot(&self) -> Snapshot {
        let mut models: Vec<_> = self.models().collect();
        models.sort_by_key(|model| (model.leases > 0, model.last_used));
        let describe = |model: &Resident| LoadedModel {
            spec: model.spec,
            residency: model.residency(),
            is_pinned: model.is_permanent(),
            is_busy: model.leases > 0,
        };
        let mut sequences = BTreeMap::<_, SequenceCounts>::new();
        for job in self.jobs.values().filter(|job| job.sequence.is_some() && !job.is_finished) {
            let Some(model) = job.model() else { continue };
            let counts = sequences.entry(model).or_default();
            match job.status {
                JobStatus::Admitted if job.is_granted => counts.running += 1,
                _ => counts.waiting += 1,
            }
        }
        let idle_adapters = self.adapters().filter(|adapter| adapter.is_evictable());
        let idle_adapter_bytes = idle_adapters.map(|adapter| adapter.spec.total_bytes()).sum();
        Snapshot {
            memory: self.devices.keys().map(|&id| (id, self.memory(id))).collect(),
            counters: self.counters,
            suspended_jobs: self.suspended_jobs().count(),
            models: models.into_iter().map(describe).collect(),
            adapters: self.adapters().map(|adapter| (adapter.spec.id, adapter.residency())).collect(),
            sequences,
            spare_bytes: self.spare_bytes() + idle_adapter_bytes,
            idle_adapter_bytes,
            reclaimable_bytes: self.reclaimable_bytes(),
            max_loaded_models: self.config.max_loaded_models,
        }
    }

    /// Whether no other job with a sequence is admitted on this job's device.
    pub fn is_alone_on_its_device(&self, id: JobId) -> bool {
        let Some(device) = self.jobs.get(&id).and_then(Job::device) else { return false };
        let mut others = self.admitted.iter().filter(|&&other| other != id).map(|other| &self.jobs[other]);
        !others.any(|job| job.sequence.is_some() && job.device() == Some(device))
    }

    /// Whether jobs wait although nothing runs, loads or is due, which should never last.
    pub fn is_stuck(&self) -> bool {
        !self.waiting.is_empty()
            && self.jobs.values().all(|job| job.status != JobStatus::Admitted && !job.is_stalled)
            && self.reschedule_at.is_none()
            && self.residents.values().all(|resident| resident.loaded_at.is_some())
    }

    fn reschedule_by(&mut self, at: Time) {
        self.reschedule_at = Some(self.reschedule_at.map_or(at, |earlier| earlier.min(at)));
    }

    fn reschedule(&mut self) {
        self.reschedule_by(Time::ZERO);
    }

    fn models(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().filter(|resident| resident.spec.is_model())
    }

    fn adapters(&self) -> impl Iterator<Item = &Resident> {
        self.residents.values().filter(|resident| resident.spec.is_adapter())
    }

    fn suspended_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(|job| job.status == JobStatus::Suspended)
    }

    fn device_mut(&mut self, id: DeviceId) -> &mut DeviceState {
        self.devices.get_mut(&id).expect("only configured devices are named")
    }

    fn resident_mut(&mut self, id: ResidentId) -> &mut Resident {
        self.residents.get_mut(&id).expect("a leased resident stays in memory")
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays until it is finished")
    }

    fn sequence(&self, id: JobId) -> &Sequence {
        self.jobs[&id].sequence.as_ref().expect("only a job with a sequence has tokens")
    }

    fn sequence_mut(&mut self, id: JobId) -> &mut Sequence {
        self.job_mut(id).sequence.as_mut().expect("only a job with a sequence has tokens")
    }
}
