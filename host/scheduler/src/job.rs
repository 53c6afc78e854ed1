//! What one request holds, or waits for.

use crate::config::{Config, Time};
use crate::device::{DeviceBytes, DeviceId};
use crate::ledger::Account;
use crate::resident::{ResidentId, ResidentSpec};
use crate::sequence::{Sequence, SequenceSpec};
use crate::share::{Share, TeamId};

/// Names a job. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(crate) u64);

/// What a job asks for.
#[derive(Clone, Debug, Default)]
pub struct JobSpec {
    /// When its request arrived, which is its place among its team's jobs in the queue.
    pub arrival: Time,
    /// Its team. The weight of a team's latest job holds for all of its jobs.
    pub share: Share,
    /// What must be loaded while it runs: at most one model, at most one adapter of that model, and no id twice.
    pub residents: Vec<ResidentSpec>,
    /// The memory limits of its plugin instances, together.
    pub plugin_bytes: u64,
    /// Its other buffers.
    pub other_bytes: DeviceBytes,
    /// What it runs on its model, if anything.
    pub sequence: Option<SequenceSpec>,
}

pub(crate) struct Job {
    pub status: JobStatus,
    pub team: TeamId,
    pub queued_at: Time,
    /// When it last stopped waiting. Coming back from a suspension does not count.
    pub admitted_at: Option<Time>,
    pub residents: Vec<ResidentSpec>,
    /// The tokenizer that it leased earlier in its request, and keeps while it waits for more.
    pub kept_tokenizer: Option<ResidentId>,
    pub plugin_bytes: u64,
    pub other_bytes: DeviceBytes,
    pub sequence: Option<Sequence>,
    pub is_granted: bool,
    /// How many drains have run out of time on it.
    pub outlasted_drains: u32,
    /// The most tokens that its sequence had computed when it gave way to another team.
    pub displaced_at_tokens: usize,
    /// Whether its reply cannot be delivered. If it is suspended, it stays out of the queue meanwhile.
    pub is_stalled: bool,
    /// Whether a running step reads and writes its KV.
    pub is_in_step: bool,
    /// Whether it was finished during that step, and is to be released after it.
    pub is_finished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobStatus {
    /// Holds nothing but perhaps its `kept_tokenizer`.
    Waiting,
    /// Holds all that it asked for.
    Admitted,
    /// Has given up its model, its adapter and its KV, and waits to get them back. It holds the rest,
    /// because its plugins' state and its output cannot be recomputed.
    Suspended,
}

impl Job {
    pub fn new(spec: JobSpec, config: &Config) -> Self {
        let model = spec.residents.iter().find(|resident| resident.is_model());
        let sequence =
            spec.sequence.map(|spec| Sequence::new(spec, model.expect("a sequence has a model"), config));
        Self {
            status: JobStatus::Waiting,
            team: spec.share.team,
            queued_at: spec.arrival,
            admitted_at: None,
            residents: spec.residents,
            kept_tokenizer: None,
            plugin_bytes: spec.plugin_bytes,
            other_bytes: spec.other_bytes,
            sequence,
            is_granted: false,
            outlasted_drains: 0,
            displaced_at_tokens: 0,
            is_stalled: false,
            is_in_step: false,
            is_finished: false,
        }
    }

    pub fn model(&self) -> Option<ResidentId> {
        self.residents.iter().find(|resident| resident.is_model()).map(|model| model.id)
    }

    /// Where its model is.
    pub fn device(&self) -> Option<DeviceId> {
        self.residents.iter().find(|resident| resident.is_model()).map(ResidentSpec::device)
    }

    /// The device whose share it counts towards.
    pub fn device_or_host(&self) -> DeviceId {
        self.device().unwrap_or(DeviceId::HOST)
    }

    pub fn adapter(&self) -> Option<ResidentId> {
        self.residents.iter().find(|resident| resident.is_adapter()).map(|adapter| adapter.id)
    }

    /// A job that has not been granted has nothing to keep.
    pub fn status_when_suspended(&self) -> JobStatus {
        if self.is_granted { JobStatus::Suspended } else { JobStatus::Waiting }
    }

    pub fn needs(&self, id: ResidentId) -> bool {
        self.residents.iter().any(|resident| resident.id == id)
    }

    /// A short job runs a plugin and no model, such as to render a prompt. The plugin's time limit
    /// ends it soon, whatever else runs.
    pub fn is_short(&self) -> bool {
        self.model().is_none() && self.plugin_bytes > 0
    }

    pub fn holds_kv(&self) -> bool {
        self.sequence.as_ref().is_some_and(Sequence::holds_kv)
    }

    pub fn needs_to_grow(&self) -> bool {
        self.sequence.as_ref().is_some_and(Sequence::needs_to_grow)
    }

    /// The memory of its own that it holds from its admission to its end.
    pub fn charges(&self) -> [(Account, DeviceBytes); 2] {
        let output = self.sequence.as_ref().map(|sequence| sequence.output_bytes(sequence.reserved_tokens));
        [
            (Account::Plugins, DeviceId::HOST.bytes(self.plugin_bytes)),
            (Account::Other, self.other_bytes + output.unwrap_or_default()),
        ]
    }

    pub fn own_bytes(&self) -> DeviceBytes {
        self.charges().into_iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn growth_bytes(&self) -> DeviceBytes {
        self.sequence.as_ref().map(Sequence::growth_bytes).unwrap_or_default()
    }

    /// The residents that it leases with a status.
    pub fn leases(&self, status: JobStatus) -> impl Iterator<Item = &ResidentSpec> {
        self.residents.iter().filter(move |resident| match status {
            JobStatus::Waiting => self.kept_tokenizer == Some(resident.id),
            JobStatus::Admitted => true,
            JobStatus::Suspended => !resident.is_model() && !resident.is_adapter(),
        })
    }

    /// The residents that it needs and does not lease with a status.
    pub fn unleased(&self, status: JobStatus) -> impl Iterator<Item = &ResidentSpec> {
        self.residents
            .iter()
            .filter(move |resident| self.leases(status).all(|leased| leased.id != resident.id))
    }
}
