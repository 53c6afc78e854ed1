//! What the scheduler asks its caller to do.

use std::fmt::{self, Display};

use crate::device::DeviceId;
use crate::job::JobId;
use crate::kv_spec::PageKind;
use crate::resident::ResidentId;

/// Something that the caller must do before it acts on anything later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start loading, then call [`handle_loaded`](crate::Scheduler::handle_loaded) or
    /// [`handle_load_failed`](crate::Scheduler::handle_load_failed).
    Load {
        /// What to load.
        resident: ResidentId,
        /// The job that needs it.
        job: JobId,
    },
    /// Free a resident. A model's cached pages go with it, and its loaded adapters have gone just before.
    Unload(ResidentId, UnloadReason),
    /// Free one KV page or state slot of a model.
    FreePage(ResidentId, PageKind, u32),
    /// The job's memory is charged and its residents are loaded, so it may begin.
    Grant(JobId),
    /// The job's open-ended sequence cannot get any more memory, so its next token must be its last.
    Truncate(JobId),
    /// The job can never run. It must still be finished.
    Refuse(JobId, Refusal),
}

/// Why a resident was unloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnloadReason {
    /// Its memory was needed, perhaps to load this model.
    Memory(Option<ResidentId>),
    /// Loading this model would have exceeded `max_loaded_models`.
    ModelLimit(ResidentId),
    /// Its GPU's budget shrank.
    BudgetShrank,
    /// It is an adapter, and its model is gone.
    ModelUnloaded,
    /// It was unused for its idle timeout.
    TimedOut,
    /// [`Scheduler::unload`](crate::Scheduler::unload) asked for it, or for the model of this adapter.
    Requested,
}

/// Why a job can never run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It would not fit even with everything else evicted.
    Memory {
        /// Where it does not fit.
        device: DeviceId,
        /// What it needs, with its reserved KV and the intake budget.
        needed_bytes: u64,
        /// What other, pinned models hold.
        pinned_bytes: u64,
    },
    /// As many models are pinned as `max_loaded_models` allows.
    ModelLimit,
}

impl Display for UnloadReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory(_) => "memory",
            Self::ModelLimit(_) => "model_limit",
            Self::BudgetShrank => "gpu_memory_taken",
            Self::ModelUnloaded => "model_unloaded",
            Self::TimedOut => "idle",
            Self::Requested => "requested",
        })
    }
}
