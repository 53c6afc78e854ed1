//! What stays in memory between requests: models, adapters, tokenizers and plugins' images.

use std::time::Duration;

use crate::config::Time;
use crate::device::{DeviceBytes, DeviceId};
use crate::draft::StepCost;
use crate::kv_spec::{KvSpec, PageKind};
use crate::ledger::Account;
use crate::pages::PagePools;
use crate::prefill_turns::PrefillTurns;
use crate::token_budget::TokenBudget;

/// Names a resident by its content, so that jobs that need the same thing share one copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResidentId(pub [u8; 32]);

/// A resident that a job needs, and what it costs.
#[derive(Clone, Copy, Debug)]
pub struct ResidentSpec {
    /// While the resident is in memory or any job needs it, every spec with this id must be the same.
    pub id: ResidentId,
    /// What it is.
    pub kind: ResidentKind,
    /// Its size; for a model, that of the weights.
    pub bytes: u64,
}

/// What a resident is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResidentKind {
    /// Weights that sequences run on.
    Model {
        /// Where its weights, pages and state slots are.
        device: DeviceId,
        /// Held on that device for as long as the weights.
        workspace_bytes: u64,
        /// Held on the host for as long as the weights.
        host_bytes: u64,
        /// What its sequences hold.
        kv: KvSpec,
        /// Decides how many draft tokens its steps compute.
        step_cost: StepCost,
    },
    /// Low-rank weights that some of a model's sequences add to the model's own. Every job that needs an
    /// adapter names the same model with it.
    Adapter {
        /// Where it is, which is where its model is.
        device: DeviceId,
        /// Held on the host for as long as the adapter.
        host_bytes: u64,
    },
    /// A tokenizer.
    Tokenizer,
    /// A mapped snapshot of a plugin. Mapping it again is cheap, so it is evicted early.
    Image,
}

/// When a model may be evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionPolicy {
    /// A pinned model is unloaded only on request. An adapter cannot be pinned.
    pub pinned: bool,
    /// The model is also evicted after this long unused.
    pub idle_timeout: Option<Duration>,
}

/// Whether a resident is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residency {
    /// Not in memory.
    Unloaded,
    /// Charged, and being read.
    Loading,
    /// Ready.
    Loaded,
    /// Admits no new jobs, and is unloaded when its jobs have ended.
    Draining,
}

pub(crate) struct Resident {
    pub spec: ResidentSpec,
    /// The model that an adapter belongs to.
    pub base: Option<ResidentId>,
    /// `None` while it is loading.
    pub loaded_at: Option<Time>,
    pub last_used: Time,
    /// How many jobs keep it in memory.
    pub leases: usize,
    pub is_pinned: bool,
    /// When it began to drain for the job at the head of the queue.
    pub draining_since: Option<Time>,
    pub unload_requested_at: Option<Time>,
    pub pools: PagePools,
    /// Time spent in its steps, by which the models on a device take turns.
    pub compute_time: Duration,
    pub token_budget: TokenBudget,
    pub prefill_turns: PrefillTurns,
}

impl ResidentSpec {
    pub(crate) fn is_model(&self) -> bool {
        matches!(self.kind, ResidentKind::Model { .. })
    }

    pub(crate) fn is_adapter(&self) -> bool {
        matches!(self.kind, ResidentKind::Adapter { .. })
    }

    /// A model's or an adapter's device, or the host for any other resident.
    pub fn device(&self) -> DeviceId {
        match self.kind {
            ResidentKind::Model { device, .. } | ResidentKind::Adapter { device, .. } => device,
            ResidentKind::Tokenizer | ResidentKind::Image => DeviceId::HOST,
        }
    }

    /// What a model's sequences hold. Any other resident has no pages.
    pub fn kv(&self) -> KvSpec {
        if let ResidentKind::Model { kv, .. } = self.kind { kv } else { KvSpec::default() }
    }

    /// What a model's steps cost. Any other resident has none.
    pub fn step_cost(&self) -> StepCost {
        if let ResidentKind::Model { step_cost, .. } = self.kind { step_cost } else { StepCost::default() }
    }

    pub(crate) fn page_bytes(&self, kind: PageKind) -> DeviceBytes {
        self.device().bytes(self.kv().bytes(kind))
    }

    /// All that the resident takes on each device once it is loaded.
    pub fn total_bytes(&self) -> DeviceBytes {
        self.charges().into_iter().map(|(_, bytes)| bytes).sum()
    }

    pub(crate) fn charges(&self) -> [(Account, DeviceBytes); 2] {
        let (account, workspace) = match self.kind {
            ResidentKind::Model { device, workspace_bytes, host_bytes, .. } => {
                (Account::Weights, device.bytes(workspace_bytes) + DeviceId::HOST.bytes(host_bytes))
            }
            ResidentKind::Adapter { host_bytes, .. } => (Account::Weights, DeviceId::HOST.bytes(host_bytes)),
            ResidentKind::Tokenizer => (Account::Other, DeviceBytes::default()),
            ResidentKind::Image => (Account::Plugins, DeviceBytes::default()),
        };
        [(account, self.device().bytes(self.bytes)), (Account::Other, workspace)]
    }
}

impl Resident {
    /// A resident that has just begun to load.
    pub fn new(spec: ResidentSpec, base: Option<ResidentId>, token_budget: TokenBudget, now: Time) -> Self {
        Self {
            spec,
            base,
            loaded_at: None,
            last_used: now,
            leases: 0,
            is_pinned: false,
            draining_since: None,
            unload_requested_at: None,
            pools: PagePools::default(),
            compute_time: Duration::ZERO,
            token_budget,
            prefill_turns: PrefillTurns::default(),
        }
    }

    pub fn residency(&self) -> Residency {
        match self {
            Self { loaded_at: None, .. } => Residency::Loading,
            Self { draining_since: None, unload_requested_at: None, .. } => Residency::Loaded,
            _ => Residency::Draining,
        }
    }

    /// Its part of the prefix cache.
    pub fn cached_bytes(&self) -> DeviceBytes {
        PageKind::ALL
            .into_iter()
            .map(|kind| self.spec.page_bytes(kind) * self.pools[kind].cached_pages())
            .sum()
    }

    /// Whether it is loaded and no job leases it.
    pub fn is_idle(&self) -> bool {
        self.loaded_at.is_some() && self.leases == 0
    }

    pub fn is_evictable(&self) -> bool {
        self.is_idle() && !self.is_pinned
    }

    /// Whether it will stay however long other jobs wait.
    pub fn is_permanent(&self) -> bool {
        self.is_pinned && self.unload_requested_at.is_none()
    }
}
