//! What a request asks to have in memory, and how each kind of resident is loaded.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use bulkhead_model::{Adapter, Model};
use bulkhead_sandbox::{Image, Prepared};
use bulkhead_scheduler::{
    DeviceBytes, DeviceId, JobSpec, ResidentId, ResidentKind, ResidentSpec, SequenceSpec, Time,
};

use crate::device::Device;
use crate::error::Error;
use crate::inspect::{AdapterInfo, ModelInfo, WeightsInfo};
use crate::tokenizer::LoadedTokenizer;
use crate::units::size;

/// All that one stage of a request needs to have in memory.
#[derive(Default)]
pub(crate) struct ResourceRequest {
    /// With its adapter, if it has one.
    pub model: Option<Placement>,
    /// The model whose tokenizer is needed.
    pub tokenizer: Option<Arc<ModelInfo>>,
    /// One for each instance that will run.
    pub plugins: Vec<Prepared>,
    /// Likewise, for instances that are charged as `other_bytes` are, and so never wait for the plugins' share.
    pub exempt_plugins: Vec<Prepared>,
    pub other_bytes: DeviceBytes,
    pub sequence: Option<SequenceSpec>,
}

/// A model together with the device that was chosen for it.
///
/// The model's requests, its loaded copy and its adapters each hold a clone. While any clone exists, new requests get
/// the same device, so a model is never loaded twice. After that the device is chosen afresh.
#[derive(Clone)]
pub(crate) struct Placement {
    pub weights: Arc<WeightsInfo>,
    pub resident: Arc<ResidentSpec>,
}

/// Enough to know what a resident costs, and to load it.
#[derive(Clone)]
pub(super) enum LoadSpec {
    Model(Placement),
    /// On the device of this base.
    Adapter(Arc<AdapterInfo>, Placement),
    Tokenizer(Arc<ModelInfo>),
    Image(Prepared),
}

#[derive(Clone)]
pub(super) enum Loaded {
    Model(Arc<Model>),
    Adapter(Arc<Adapter>),
    Tokenizer(LoadedTokenizer),
    Image(Image),
}

/// Why a load or a step failed.
pub(super) enum Failure {
    /// The work is tried again within a smaller budget, and no request hears of it.
    GpuFull,
    Other(Error),
}

impl ResourceRequest {
    /// How to load what the request needs, and what to ask the scheduler for, apart from the sequence.
    pub(super) fn specs(&self, arrival: Time) -> (Vec<LoadSpec>, JobSpec) {
        let instance_bytes = |plugins: &[Prepared]| plugins.iter().map(Prepared::instance_bytes).sum();
        let mut residents: Vec<_> =
            self.plugins.iter().chain(&self.exempt_plugins).cloned().map(LoadSpec::Image).collect();
        residents.extend(self.model.clone().map(LoadSpec::Model));
        let adapter = |base: &Placement| Some(LoadSpec::Adapter(base.weights.adapter.clone()?, base.clone()));
        residents.extend(self.model.as_ref().and_then(adapter));
        residents.extend(self.tokenizer.clone().map(LoadSpec::Tokenizer));
        residents.sort_by_key(|spec| spec.resident().id);
        residents.dedup_by_key(|spec| spec.resident().id);
        let job = JobSpec {
            arrival,
            residents: residents.iter().map(LoadSpec::resident).collect(),
            plugin_bytes: instance_bytes(&self.plugins),
            other_bytes: self.other_bytes + DeviceId::HOST.bytes(instance_bytes(&self.exempt_plugins)),
            ..JobSpec::default()
        };
        (residents, job)
    }
}

impl LoadSpec {
    pub fn resident(&self) -> ResidentSpec {
        match self {
            Self::Model(placement) => *placement.resident,
            Self::Adapter(adapter, base) => adapter.on(base.device()),
            Self::Tokenizer(model) => {
                let bytes = LoadedTokenizer::bytes(&model.manifest);
                ResidentSpec { id: model.tokenizer_id, kind: ResidentKind::Tokenizer, bytes }
            }
            Self::Image(plugin) => ResidentSpec {
                id: ResidentId(plugin.key()),
                kind: ResidentKind::Image,
                bytes: plugin.image_bytes(),
            },
        }
    }

    pub fn device(&self) -> DeviceId {
        self.resident().device()
    }

    /// Blocks until the resident is in memory.
    pub fn load(&self) -> Result<Loaded, Failure> {
        let load = || match self {
            Self::Model(placement) => Ok(Loaded::Model(Arc::new(placement.load()?))),
            Self::Adapter(adapter, base) => Ok(Loaded::Adapter(Arc::new(base.load_adapter(adapter)?))),
            Self::Tokenizer(model) => Ok(Loaded::Tokenizer(LoadedTokenizer::load(&model.manifest)?)),
            Self::Image(plugin) => Ok(Loaded::Image(plugin.map().map_err(Error::from)?)),
        };
        catch_unwind(AssertUnwindSafe(load))
            .unwrap_or_else(|_| Err(Error::internal("a load panicked").into()))
    }
}

impl Placement {
    pub fn device(&self) -> DeviceId {
        self.resident.device()
    }

    fn load(&self) -> Result<Model, Failure> {
        let (started, weights) = (Instant::now(), &self.weights);
        let candidate = weights.on(self.device());
        if let (Device::Cpu, [gpu, _, ..]) = (candidate.device, &weights.candidates[..]) {
            tracing::warn!(
                model = weights.source,
                "the model goes to the CPU, since no GPU's budget has {} beside the pinned models; \
                 quantize it, unpin one or raise the GPU memory budget",
                size(weights.least_bytes(gpu))
            );
        }
        let model = weights.checkpoint.load(&*candidate.runtime, candidate.options)?;
        let ms = started.elapsed().as_millis() as u64;
        tracing::info!(model = weights.source, device = %candidate.device, ms, "loaded");
        Ok(model)
    }

    fn load_adapter(&self, adapter: &AdapterInfo) -> Result<Adapter, Failure> {
        let (started, candidate) = (Instant::now(), self.weights.on(self.device()));
        let loaded = adapter.checkpoint.load(&*candidate.runtime)?;
        // A busy server may load adapters many times a second.
        let ms = started.elapsed().as_millis() as u64;
        tracing::debug!(adapter = adapter.source, device = %candidate.device, ms, "loaded");
        Ok(loaded)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<bulkhead_model::Error> for Failure {
    fn from(error: bulkhead_model::Error) -> Self {
        match error {
            bulkhead_model::Error::OutOfDeviceMemory => Self::GpuFull,
            error => Self::Other(error.into()),
        }
    }
}
