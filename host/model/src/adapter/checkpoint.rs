//! An adapter on disk: checked against its base first, then sized, and only then loaded.

use std::iter;
use std::path::Path;
use std::sync::Arc;

use bulkhead_checkpoint::files::{self, ADAPTER_CONFIG, CONFIG, FileStamp, WEIGHT_FILES};
use bulkhead_checkpoint::{Catalog, Reader, Settings, Tensors};
use serde_json::Value;

use crate::adapter::config::{AdapterConfig, MERGE_REMEDY, Scaling};
use crate::adapter::copies::SavedCopy;
use crate::adapter::reader::{AdapterReader, UpdateSource};
use crate::adapter::tensors::{AdaptedModule, AdapterTensors};
use crate::adapter::{Adapter, AdapterFootprint, Target, Update};
use crate::checkpoint::{Checkpoint, check_unchanged};
use crate::error::Error;
use crate::runtime::Runtime;

/// A PEFT folder whose settings and tensors are known to make a LoRA adapter for one base.
#[derive(Debug)]
pub struct AdapterCheckpoint {
    /// `adapter_config.json`, as it was when it was checked.
    settings: FileStamp,
    tensors: Tensors,
    updates: Arc<[Update]>,
    /// One for each update.
    sources: Vec<UpdateSource>,
    copies: Vec<SavedCopy>,
    /// What the copies are compared with.
    base_tensors: Arc<Tensors>,
}

/// The base that a PEFT folder says it was trained on, which may be a Hub id or a path on the trainer's machine.
pub fn adapter_base_name(folder: &Path) -> Result<Option<String>, Error> {
    let path = folder.join(ADAPTER_CONFIG);
    let name = Settings { json: &files::read_json(&path)? }.get::<String>("base_model_name_or_path");
    Ok(name.map_err(|cause| Error::in_file(&path, cause))?.filter(|name| !name.is_empty()))
}

/// Says what to do if a folder that was given as a model holds only an adapter.
pub(crate) fn refuse_as_model(folder: &Path) -> Result<(), Error> {
    let has = |name: &str| folder.join(name).exists();
    if !has(ADAPTER_CONFIG) || (has(CONFIG) && WEIGHT_FILES.into_iter().any(has)) {
        return Ok(());
    }
    let base = adapter_base_name(folder)?.map_or(String::new(), |name| format!(", {name:.200},"));
    let cause = format!(
        "this is a LoRA adapter, not a whole model; give its base model{base} as `source`, and this folder as `adapter`"
    );
    Err(Error::in_file(folder, cause))
}

impl AdapterCheckpoint {
    /// Checks the settings, and every tensor's name, type and shape. It reads no weights.
    pub fn open(folder: &Path, base: &Checkpoint) -> Result<Self, Error> {
        if base.spec.unbatched.is_some() {
            return Err(Error::Input(format!("this family of models cannot have adapters; {MERGE_REMEDY}")));
        }
        if folder.is_file() {
            return Err(Error::in_file(
                folder,
                format!("an adapter is a folder with an {ADAPTER_CONFIG}, not a file"),
            ));
        }
        let settings = FileStamp::of(&folder.join(ADAPTER_CONFIG))?;
        let json: Value = files::read_json(&settings.path)?;
        let in_settings = |cause| Error::in_file(&settings.path, cause);
        let config = AdapterConfig::new(&json).map_err(in_settings)?;

        let catalog = Catalog::of_adapter(folder)?;
        let in_weights = |cause| Error::in_file(&catalog.index_path, cause);
        let AdapterTensors { modules, copies } =
            AdapterTensors::sort(&catalog, base, config.trains_biases().map_err(in_settings)?)
                .map_err(in_weights)?;
        let names = Vec::from_iter(modules.iter().map(|module| module.name.as_str()));
        check_untied(&config, &modules, base)
            .and_then(|()| config.check_targeted(&names))
            .map_err(in_settings)?;
        let scalings = config.scalings(&names).map_err(in_settings)?;
        let (updates, sources) = list_updates(modules, scalings).map_err(in_weights)?;

        let factors = sources.iter().flat_map(|source| [&source.a, &source.b]);
        let wanted = factors.chain(copies.iter().map(|copy| &copy.saved));
        let tensors = Tensors::find(catalog, &[], wanted, None).map_err(|error| match error.into() {
            Error::Checkpoint { file, cause } => Error::in_file(
                &file,
                format!("{cause}; check {ADAPTER_CONFIG}, and that the adapter was trained on this base"),
            ),
            other => other,
        })?;
        Ok(Self {
            settings,
            tensors,
            updates: updates.into(),
            sources,
            copies,
            base_tensors: Arc::clone(&base.tensors),
        })
    }

    /// The file of settings and the file of weights, which together decide what the adapter does.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.stamps().map(|stamp| stamp.path.as_path())
    }

    /// Whether the files are still those that [`AdapterCheckpoint::open`] checked. It reads none of them.
    pub fn is_unchanged(&self) -> bool {
        check_unchanged(self.stamps()).is_ok()
    }

    /// The memory that [`AdapterCheckpoint::load`] and the loaded adapter will take. It fails if the runtime cannot
    /// run this adapter.
    pub fn footprint(&self, runtime: &dyn Runtime) -> Result<AdapterFootprint, Error> {
        let mut footprint = runtime.adapter_footprint(&self.updates)?;
        let checks_bytes =
            self.copies.iter().map(|copy| copy.scratch_bytes(&self.tensors, &self.base_tensors));
        let reading_bytes = checks_bytes.fold(AdapterReader::scratch_bytes(&self.updates), u64::max);
        *if runtime.is_on_host() { &mut footprint.device_bytes } else { &mut footprint.host_bytes } +=
            reading_bytes;
        Ok(footprint)
    }

    /// Reads the weights onto the runtime's device. The base need not be loaded.
    pub fn load(&self, runtime: &dyn Runtime) -> Result<Adapter, Error> {
        runtime.adapter_footprint(&self.updates)?;
        check_unchanged(self.stamps())?;
        for copy in &self.copies {
            check_unchanged(&self.base_tensors.files)?;
            copy.check(&self.tensors, &self.base_tensors)?;
        }
        let reader = Reader::open(&self.tensors, &[], 1)?;
        let weights = runtime.load_adapter(&AdapterReader {
            updates: &self.updates,
            sources: &self.sources,
            reader,
        })?;
        // If the file was written to during the load, the weights may be a mix of two adapters.
        check_unchanged(self.stamps())?;
        Ok(Adapter { updates: Arc::clone(&self.updates), weights })
    }

    fn stamps(&self) -> impl Iterator<Item = &FileStamp> {
        iter::once(&self.settings).chain(&self.tensors.files)
    }
}

/// With `ensure_weight_tying`, PEFT gives one of two tied modules an update that it derives from the other's.
fn check_untied(
    config: &AdapterConfig<'_>,
    modules: &[AdaptedModule],
    base: &Checkpoint,
) -> Result<(), String> {
    let tied = [Target::Embedding, Target::Linear(base.spec.architecture.embedding)];
    let is_tied =
        base.spec.architecture.output_layer().is_some_and(|output| tied[1] == Target::Linear(output.matrix));
    if is_tied
        && config.ties_updates()?
        && modules.iter().any(|module| tied.contains(&module.placements[0].target))
    {
        return Err(format!(
            "ensure_weight_tying is not supported with an adapted embedding; {MERGE_REMEDY}"
        ));
    }
    Ok(())
}

/// Gives the updates in the order that back ends rely on.
fn list_updates(
    modules: Vec<AdaptedModule>,
    scalings: Vec<Scaling>,
) -> Result<(Vec<Update>, Vec<UpdateSource>), String> {
    let mut all = Vec::new();
    for (module, Scaling { rank, scale }) in modules.into_iter().zip(scalings) {
        for placement in module.placements {
            let (target, inputs, outputs) = (placement.target, placement.inputs, placement.outputs.clone());
            let source = UpdateSource::new(module.tensors.clone(), rank, placement);
            all.push((Update { target, rank, inputs, outputs, scale }, source));
        }
    }
    all.sort_by_key(|(update, _)| (update.target, update.outputs.start));
    for ((first, one), (second, other)) in all.iter().zip(&all[1..]) {
        if first.target == second.target && first.outputs.end > second.outputs.start {
            let [one, other] = [one, other].map(|source| &source.a.parts[0].name);
            return Err(format!("the tensors {one} and {other} adapt the same outputs"));
        }
    }
    Ok(all.into_iter().unzip())
}
