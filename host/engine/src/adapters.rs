//! Finds the base for an adapter that comes without one.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use crate::engine::Engine;
use crate::error::{Error, quoted};
use crate::model_options::ModelOptions;
use crate::registry::Entry;
use crate::status::Task;

impl Engine {
    /// The options for [`add_model`](Self::add_model) that put a PEFT folder or Hub id on one of the models that
    /// are served already. The adapter is downloaded if need be.
    ///
    /// The base is the first name whose source is the one that the adapter was trained on, or else the only
    /// source that generates text. The options are that name's, its plugins included, without its pin and labels.
    pub async fn options_for_adapter(&self, adapter: &str) -> Result<ModelOptions, Error> {
        let (registry, source) = (self.0.registry.clone(), adapter.to_owned());
        let trained_on =
            tokio::task::spawn_blocking(move || registry.inspector.adapter_base(&source)).await??;
        let mut bases = self.0.registry.entries();
        bases.retain(|entry| entry.options.source.is_some() && entry.options.adapter.is_none());
        let Some(base) = choose_base(&bases, trained_on.as_deref()) else {
            let base = trained_on.map_or("a model that it does not name".into(), |name| quoted(&name));
            let remedy = "add it as a model, with its base as `source`";
            return Err(Error::invalid(
                "adapter",
                format!("was trained on {base}, which no name serves; {remedy}"),
            ));
        };
        let adapter = Some(adapter.into());
        Ok(ModelOptions { adapter, pinned: false, labels: BTreeMap::new(), ..(*base.options).clone() })
    }
}

fn choose_base<'a>(bases: &'a [Arc<Entry>], trained_on: Option<&str>) -> Option<&'a Arc<Entry>> {
    let source = |entry: &'a Entry| entry.options.source.as_deref().unwrap_or_default();
    let named = trained_on.and_then(|trained_on| {
        let is_namesake = |entry| model_name(source(entry)) == model_name(trained_on);
        let exact = bases.iter().find(|entry| source(entry) == trained_on);
        exact.or_else(|| bases.iter().find(|entry| is_namesake(entry)))
    });
    named.or_else(|| {
        let task = |entry: &Entry| entry.info().and_then(|info| info.task());
        let mut generators =
            bases.iter().filter(|entry| task(entry).is_none_or(|task| task == Task::Generate));
        let sources: HashSet<_> = generators.clone().map(|entry| source(entry)).collect();
        generators.next().filter(|_| sources.len() == 1)
    })
}

/// The part of a source that a trainer and a server are likely to agree on. They often keep one model in different
/// places, and Unsloth trains on its own 4-bit copy, whose name it writes in lower case.
fn model_name(source: &str) -> String {
    let name = Path::new(source).file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches("-bnb-4bit").trim_end_matches("-unsloth").to_owned()
}
