//! Finds a checkpoint's chat templates where `transformers` and llama.cpp look for them.

use std::path::Path;

use bulkhead_checkpoint::Error;
use bulkhead_checkpoint::files::{
    self, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, SETTINGS_LIMIT_BYTES, TOKENIZER_CONFIG, TOOL_USE_TEMPLATE,
};
use bulkhead_checkpoint::gguf::Header;
use serde_json::Value;

/// A checkpoint's chat templates, as Jinja source.
#[derive(Clone, Debug)]
pub struct ChatTemplates {
    /// The only template, or the one named `default`.
    pub default: Option<String>,
    /// Takes the place of `default` in a request that has tools.
    pub tool_use: Option<String>,
}

impl ChatTemplates {
    /// Reads the templates of a folder that need not hold a model, such as an adapter's.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        Self::of_folder(folder, &files::read_optional_json(&folder.join(TOKENIZER_CONFIG))?)
    }

    /// `settings` is `tokenizer_config.json`. `chat_template.jinja` overrides all of its `chat_template`,
    /// since the file is the newer of the two. `chat_template.json` is where a multimodal checkpoint's
    /// processor kept the template, and is the last resort.
    pub(crate) fn of_folder(folder: &Path, settings: &Value) -> Result<Self, Error> {
        let setting = settings.get("chat_template").filter(|template| !template.is_null());
        let default = read_optional(&folder.join(CHAT_TEMPLATE))?;
        let processor: Value = match (&default, setting) {
            (None, None) => files::read_optional_json(&folder.join(CHAT_TEMPLATE_JSON))?,
            _ => Value::Null,
        };
        let setting = setting.or(processor.get("chat_template")).filter(|_| default.is_none());
        let tool_use = read_optional(&folder.join(TOOL_USE_TEMPLATE))?;
        Ok(Self {
            default: default.or_else(|| named(setting?, "default")),
            tool_use: tool_use.or_else(|| named(setting?, "tool_use")),
        })
    }

    pub(crate) fn of_gguf(header: &Header) -> Self {
        let source = |key: &str| header.settings[key].as_str().map(str::to_owned);
        Self {
            default: source("tokenizer.chat_template"),
            tool_use: source("tokenizer.chat_template.tool_use"),
        }
    }
}

/// The setting is one template, a list of `{"name", "template"}`, or a map from names to templates.
fn named(setting: &Value, name: &str) -> Option<String> {
    let source = match setting {
        Value::Array(entries) => &entries.iter().find(|entry| entry["name"] == name)?["template"],
        Value::String(_) if name == "default" => setting,
        _ => &setting[name],
    };
    source.as_str().map(str::to_owned)
}

fn read_optional(path: &Path) -> Result<Option<String>, Error> {
    if !path.exists() {
        return Ok(None);
    }
    let source = String::from_utf8(files::read(path, SETTINGS_LIMIT_BYTES)?);
    source.map(Some).map_err(|cause| Error::in_file(path, cause))
}
