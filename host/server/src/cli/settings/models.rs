//! The models that the flags and the file name.

use std::path::Path;

use anyhow::anyhow;
use bulkhead_engine::{Limits, ModelOptions};

use super::values::expand_home;
use super::{DEFAULT_MODEL, Settings};

impl Settings {
    /// The models of `--model` and then those of the file, in the order written. For a name that has a
    /// table, `--model` changes only the source.
    pub(super) fn models(&self, limits: &Limits) -> anyhow::Result<Vec<(String, ModelOptions)>> {
        let mut tables: Vec<_> = self.models.clone().into_iter().collect();
        tables.sort_by_key(|(name, _)| self.key_lines.offset(&["models", name]));
        for path in
            tables.iter_mut().flat_map(|(_, options)| options.source.iter_mut().chain(&mut options.adapter))
        {
            *path = expand_home(path);
        }
        let mut models: Vec<(String, ModelOptions)> = Vec::new();
        for (name, source) in self.model.iter().map(|flag| name_and_source(flag)) {
            if models.iter().any(|(other, _)| *other == name) {
                let advice = "tell them apart with NAME=SOURCE";
                return Err(self
                    .key_lines
                    .locate("model", anyhow!("the model name {name:?} is given twice; {advice}")));
            }
            let table = tables.extract_if(.., |(other, _)| *other == name).next();
            let mut options = table.map(|(_, options)| options).unwrap_or_default();
            options.source = Some(source);
            models.push((name, options));
        }
        models.extend(tables);
        if models.is_empty() {
            models.push((DEFAULT_MODEL.into(), ModelOptions::new(DEFAULT_MODEL)));
        }
        for (name, options) in &models {
            options.validate(name, limits).map_err(|error| {
                self.locate_model_error(
                    name,
                    error.field(),
                    anyhow!(error.clone()).context(format!("model {name:?}")),
                )
            })?;
        }
        Ok(models)
    }

    /// Prefixes an error with the line that sets a model's `option`, or its source if no option is given.
    pub fn locate_model_error(
        &self,
        name: &str,
        option: Option<&str>,
        error: anyhow::Error,
    ) -> anyhow::Error {
        let option = option.unwrap_or("source");
        let is_from_flag = self.model.iter().any(|flag| name_and_source(flag).0 == name);
        if is_from_flag && ["name", "source"].contains(&option) {
            return self.key_lines.locate("model", error);
        }
        self.key_lines.locate_first(&[&["models", name, option], &["models", name]], error)
    }
}

/// The name defaults to the Hub id, or a path's last component.
fn name_and_source(flag: &str) -> (String, String) {
    let flag = &expand_home(flag);
    let path = Path::new(flag);
    let name = match flag.split_once('=') {
        Some((name, source)) if !path.exists() => return (name.into(), expand_home(source)),
        _ if path.exists() || path.is_absolute() || flag.starts_with('.') => {
            let named = if path.file_name().is_some() {
                path.into()
            } else {
                path.canonicalize().unwrap_or_default()
            };
            named.file_name().map_or(flag.into(), |name| name.to_string_lossy().into_owned())
        }
        _ => flag.into(),
    };
    (name, flag.into())
}
