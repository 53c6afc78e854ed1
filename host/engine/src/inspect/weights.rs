//! A checkpoint's weights: which devices they may go to, and what they would cost there.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_model::{Checkpoint, Footprint, LoadOptions, PAGE_TOKENS, Runtime, StateSlotSize};
use bulkhead_scheduler::{DeviceId, KvSpec, ResidentId, ResidentSpec, SlidingSpec, StepCost, TeamId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::adapter::AdapterInfo;
use super::fingerprint::digest;
use crate::device::Device;
use crate::team::Team;

/// A model that names no device goes to the CPU rather than to a GPU that cannot hold a sequence this long.
const LEAST_GPU_TOKENS: usize = 1024;

/// Reading the weights takes a CPU about as long as multiplying them by 8 rows. Its workspace has 32 rows of logits.
const CPU_STEP: StepCost = StepCost { fixed_rows: 8, draft_setup_rows: 0, max_rows: 32 };
/// A GPU has far more arithmetic for its bandwidth, but a step with drafts cannot replay a recorded graph.
const GPU_STEP: StepCost = StepCost { fixed_rows: 64, draft_setup_rows: 24, max_rows: 64 };
/// In a mixture of experts, each row reads experts of its own, so rows cost this many times as much.
const EXPERTS_ROW_FACTOR: usize = 4;

pub(crate) struct WeightsInfo {
    pub source: String,
    /// The same for names with the same files, dtype, quantization and candidates, so they share one copy.
    pub id: ResidentId,
    pub checkpoint: Checkpoint,
    /// What this name adds to the shared copy.
    pub adapter: Option<Arc<AdapterInfo>>,
    /// The GPUs that it may go to, and last the CPU, unless its options name a GPU.
    pub candidates: Vec<Candidate>,
    pub(super) pooling_places: Mutex<HashMap<TeamId, Arc<Semaphore>>>,
}

/// A device that could hold the weights.
pub(crate) struct Candidate {
    pub device: Device,
    pub runtime: Arc<dyn Runtime>,
    pub options: LoadOptions,
    pub resident: ResidentSpec,
    pub footprint: Footprint,
}

/// Describes a model's pages to the scheduler, for a device whose steps hold at most `chunk_tokens` of a prompt.
pub(super) fn kv_spec(checkpoint: &Checkpoint, footprint: &Footprint, chunk_tokens: usize) -> KvSpec {
    KvSpec {
        page_bytes: footprint.page_bytes,
        sliding: footprint.sliding.map(|sliding| SlidingSpec {
            page_bytes: sliding.page_bytes,
            window_tokens: sliding.window_tokens,
            chunk_tokens,
        }),
        recurrent_state_bytes: match footprint.state_slot {
            Some(StateSlotSize::Recurrent { bytes }) => Some(bytes),
            _ => None,
        },
        short_rope_tokens: checkpoint.short_rope_tokens(),
        whole_input_tokens: if checkpoint.only_encodes() { chunk_tokens } else { 0 },
    }
}

/// Tells the scheduler how many draft rows pay for themselves on a device.
pub(super) fn step_cost(
    checkpoint: &Checkpoint,
    footprint: &Footprint,
    runtime: &dyn Runtime,
    device: Device,
) -> StepCost {
    if !checkpoint.is_batch_invariant_on(runtime) {
        return StepCost::default();
    }
    let mut cost = if device == Device::Cpu { CPU_STEP } else { GPU_STEP };
    // Recurrent state is copied for each draft, and a rejection has tokens computed again.
    if let Some(StateSlotSize::Recurrent { .. }) = footprint.state_slot {
        cost.draft_setup_rows += cost.fixed_rows / 2;
    }
    if checkpoint.has_experts() {
        cost.fixed_rows /= EXPERTS_ROW_FACTOR;
        cost.draft_setup_rows /= EXPERTS_ROW_FACTOR;
    }
    cost
}

impl WeightsInfo {
    pub fn gpu_count(&self) -> usize {
        self.candidates.iter().filter(|candidate| candidate.device != Device::Cpu).count()
    }

    /// What a sequence of this length holds on a candidate's device: its pages, its recurrent state and a row
    /// of logits, or else the state slot of a model that only encodes.
    pub fn sequence_bytes(&self, candidate: &Candidate, tokens: usize) -> u64 {
        if self.checkpoint.only_encodes() {
            return candidate.footprint.state_slot_bytes(tokens).unwrap_or(0);
        }
        let kv = candidate.resident.kv();
        kv.peak_bytes(tokens, PAGE_TOKENS)
            .saturating_add(kv.recurrent_state_bytes.unwrap_or(0))
            .saturating_add((self.checkpoint.logits_len() * size_of::<f32>()) as u64)
    }

    /// The least memory with which a candidate's device is worth choosing.
    pub fn least_bytes(&self, candidate: &Candidate) -> u64 {
        let tokens = self.checkpoint.context_tokens().min(LEAST_GPU_TOKENS);
        let device = candidate.resident.device();
        candidate.resident.total_bytes()[device]
            .saturating_add(self.adapter.as_ref().map_or(0, |adapter| adapter.on(device).bytes))
            .saturating_add(self.sequence_bytes(candidate, tokens))
    }

    /// Sequences share cached pages only if this is the same for them.
    pub fn cache_scope(&self, team: Option<&Team>, salt: Option<&str>) -> [u8; 32] {
        digest(&[], (team.map(|team| &team.name), salt, self.adapter.as_ref().map(|adapter| adapter.id)))
    }

    /// Has a permit for each place in the batch, which a text to embed or to rerank holds while it is a sequence. A
    /// request may have thousands of texts, and they must not all stand in the scheduler's queue. Each team has
    /// permits of its own, so that it is the scheduler that chooses between teams.
    pub fn pooling_places(&self, team: TeamId) -> Arc<Semaphore> {
        let mut by_team = self.pooling_places.lock();
        by_team.retain(|_, places| Arc::strong_count(places) > 1);
        let places = || Arc::new(Semaphore::new(self.candidates[0].options.step_sequences));
        by_team.entry(team).or_insert_with(places).clone()
    }

    pub fn on(&self, device: DeviceId) -> &Candidate {
        let candidate = self.candidates.iter().find(|candidate| candidate.resident.device() == device);
        candidate.expect("a model is placed on one of its candidates")
    }
}
