//! What stays in memory between requests.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::time::Duration;

use crate::ledger::Account;
use crate::pages::Pool;
use crate::token_budget::TokenBudget;
use crate::{Action, Bytes, DeviceId, JobId, Scheduler, Time};

/// Names a resident by its content, so that jobs with equal keys share one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 32]);

/// A resident that a job needs, and what it costs.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// Which one. While it is resident or any job needs it, every need with this key must be the same.
    pub key: Key,
    /// What it is.
    pub kind: Kind,
    /// Its size; for a model, that of the weights.
    pub bytes: u64,
}

/// What a resident is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Weights that sequences run on.
    Model {
        /// Where its weights and pages are.
        device: DeviceId,
        /// Held on that device for as long as the weights.
        workspace_bytes: u64,
        /// Held on the host for as long as the weights.
        host_bytes: u64,
        /// One KV page.
        page_bytes: u64,
    },
    /// A tokenizer.
    Tokenizer,
    /// A mapped plugin snapshot. It is cheap to get back, so it goes early.
    Image,
}

/// When a model may leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Only when it is told to.
    pub pinned: bool,
    /// Also after this long unused.
    pub idle_timeout: Option<Duration>,
}

/// Why a resident left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Its room was wanted, perhaps to load this model.
    Memory(Option<Key>),
    /// Its place among `max_loaded_models` was wanted for this model.
    ModelLimit(Key),
    /// Its GPU's budget shrank.
    BudgetShrank,
    /// It was unused for its idle timeout.
    TimedOut,
    /// [`Scheduler::unload`] asked for it.
    Requested,
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory(_) => "memory",
            Self::ModelLimit(_) => "model_limit",
            Self::BudgetShrank => "gpu_memory_taken",
            Self::TimedOut => "idle",
            Self::Requested => "requested",
        })
    }
}

/// Where a resident stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    /// Not in memory.
    Unloaded,
    /// Charged and on its way.
    Loading,
    /// Ready.
    Loaded,
    /// Admits nothing new, and goes when its jobs have ended.
    Draining,
}

pub(crate) struct Resident {
    pub need: Need,
    /// `None` while it is loading.
    pub loaded_at: Option<Time>,
    pub last_used: Time,
    pub leases: usize,
    pub pinned: bool,
    /// Since when it has been draining for the oldest waiter.
    pub draining_since: Option<Time>,
    /// When it was told to unload.
    pub closed_at: Option<Time>,
    pub pool: Pool,
    /// Time spent in its steps, for sharing the compute fairly.
    pub compute: Duration,
    pub token_budget: TokenBudget,
}

impl Need {
    pub(crate) fn is_model(&self) -> bool {
        matches!(self.kind, Kind::Model { .. })
    }

    /// Where most of it is.
    pub fn device(&self) -> DeviceId {
        if let Kind::Model { device, .. } = self.kind { device } else { DeviceId::HOST }
    }

    pub(crate) fn page_bytes(&self) -> Bytes {
        self.device().bytes(if let Kind::Model { page_bytes, .. } = self.kind { page_bytes } else { 0 })
    }

    /// All that it takes on each device once it is loaded.
    pub fn total_bytes(&self) -> Bytes {
        self.charges().into_iter().map(|(_, bytes)| bytes).sum()
    }

    pub(crate) fn charges(&self) -> [(Account, Bytes); 2] {
        let (account, workspace) = match self.kind {
            Kind::Model { device, workspace_bytes, host_bytes, .. } => {
                (Account::Weights, device.bytes(workspace_bytes) + DeviceId::HOST.bytes(host_bytes))
            }
            Kind::Tokenizer => (Account::Other, Bytes::default()),
            Kind::Image => (Account::Plugins, Bytes::default()),
        };
        [(account, self.device().bytes(self.bytes)), (Account::Other, workspace)]
    }
}

impl Resident {
    /// Loaded, and used by no job.
    pub fn is_unused(&self) -> bool {
        self.loaded_at.is_some() && self.leases == 0
    }

    pub fn is_evictable(&self) -> bool {
        self.is_unused() && !self.pinned
    }
}

impl Scheduler {
    /// An [`Action::Load`] has succeeded.
    pub fn handle_loaded(&mut self, key: Key, now: Time) {
        let Some(resident) = self.residents.get_mut(&key) else { return };
        resident.loaded_at = Some(now);
        resident.last_used = now;
        for id in self.admitted.clone() {
            self.grant_if_loaded(id);
        }
        self.review_soon();
    }

    /// An [`Action::Load`] has failed. Returns the jobs that fail with it, which must still be finished.
    pub fn handle_load_failed(&mut self, key: Key, now: Time) -> Vec<JobId> {
        let failed: Vec<_> = self.jobs.iter().filter(|(_, job)| job.needs(key)).map(|(&id, _)| id).collect();
        failed.iter().for_each(|&id| self.suspend(id, now));
        self.forget(key);
        failed
    }

    /// Unloads a resident, pinned or not, once the jobs that came before now have ended.
    pub fn unload(&mut self, key: Key, now: Time) {
        if let Some(resident) = self.residents.get_mut(&key) {
            resident.closed_at.get_or_insert(now);
            self.review_soon();
        }
    }

    /// Replaces all policies. A new pin takes hold when a job next leases the model, because only
    /// admission can tell that the running sequences will still have room to finish.
    pub fn set_policies(&mut self, policies: BTreeMap<Key, Policy>) {
        for (key, resident) in &mut self.residents {
            resident.pinned &= policies.get(key).is_some_and(|policy| policy.pinned);
        }
        self.policies = policies;
        self.review_soon();
    }

    /// Where a resident stands.
    pub fn residency(&self, key: Key) -> Residency {
        match self.residents.get(&key) {
            None => Residency::Unloaded,
            Some(Resident { loaded_at: None, .. }) => Residency::Loading,
            Some(Resident { draining_since: None, closed_at: None, .. }) => Residency::Loaded,
            Some(_) => Residency::Draining,
        }
    }

    pub(crate) fn is_loaded(&self, key: Key) -> bool {
        self.residents.get(&key).is_some_and(|resident| resident.loaded_at.is_some())
    }

    pub(crate) fn policy(&self, key: Key) -> Policy {
        self.policies.get(&key).copied().unwrap_or_default()
    }

    /// The residents that waiting jobs need.
    pub(crate) fn wanted(&self) -> BTreeSet<Key> {
        self.waiting.iter().flat_map(|(_, id)| &self.jobs[id].needs).map(|need| need.key).collect()
    }

    pub(crate) fn begin_load(&mut self, need: Need, job: JobId, now: Time) {
        need.charges().into_iter().for_each(|(account, bytes)| self.ledger.charge(account, bytes));
        let resident = Resident {
            need,
            loaded_at: None,
            last_used: now,
            leases: 0,
            pinned: false,
            draining_since: None,
            closed_at: None,
            pool: Pool::default(),
            compute: Duration::ZERO,
            token_budget: TokenBudget::new(self.config.devices[&need.device()].prefill_tokens.clone()),
        };
        self.residents.insert(need.key, resident);
        self.actions.push(Action::Load { key: need.key, job });
    }

    pub(crate) fn lease(&mut self, key: Key, now: Time) {
        let pinned = self.policy(key).pinned;
        let resident = self.resident_mut(key);
        resident.leases += 1;
        resident.last_used = now;
        resident.pinned = pinned;
    }

    /// Unloads what was told to go and what has been idle too long.
    pub(crate) fn expire(&mut self, now: Time) {
        let wanted = self.wanted();
        let unused = self.residents.values().filter(|resident| resident.is_unused());
        for (key, closed, last_used) in
            unused.map(|r| (r.need.key, r.closed_at.is_some(), r.last_used)).collect::<Vec<_>>()
        {
            let timeout = self.policy(key).idle_timeout.filter(|_| !wanted.contains(&key));
            match timeout.map(|timeout| last_used.saturating_add(timeout)) {
                _ if closed => self.evict(key, Reason::Requested),
                Some(at) if at <= now => self.evict(key, Reason::TimedOut),
                Some(at) => self.review_by(at),
                None => {}
            }
        }
    }

    pub(crate) fn evict(&mut self, key: Key, reason: Reason) {
        self.forget(key);
        self.actions.push(Action::Unload(key, reason));
    }

    pub(crate) fn forget(&mut self, key: Key) {
        let Some(resident) = self.residents.remove(&key) else { return };
        resident.need.charges().into_iter().for_each(|(account, bytes)| self.ledger.credit(account, bytes));
        self.ledger.credit(Account::PrefixCache, resident.need.page_bytes() * resident.pool.cached_pages());
        self.review_soon();
    }

    pub(crate) fn resident_mut(&mut self, key: Key) -> &mut Resident {
        self.residents.get_mut(&key).expect("a leased resident stays")
    }
}
