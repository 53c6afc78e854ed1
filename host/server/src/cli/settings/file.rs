//! Reads the configuration file.

use std::path::Path;

use anyhow::{Context, anyhow};
use toml::de::DeTable;

use super::Settings;
use super::key_lines::KeyLines;
use crate::type_errors::{Syntax, reword};

impl Settings {
    /// Takes each setting that no flag or variable gave from a file.
    pub fn fill_from_file(mut self, path: &Path) -> anyhow::Result<Self> {
        let mut file = read(path)?;
        macro_rules! fill {
            ($is_unset:ident: $($field:ident)*) => { $(
                if self.$field.$is_unset() {
                    self.$field = file.$field;
                } else {
                    file.key_lines.remove(stringify!($field));
                }
            )* };
        }
        fill!(is_none: host port data_dir cache_dir memory plugin_memory device gpu_memory backend quantize);
        fill!(is_none: threads max_input_tokens max_total_tokens max_batch_size max_loaded_models);
        fill!(is_none: speculation swap_wait shutdown_wait admin_key insecure);
        fill!(is_empty: model api_key plugin_key allow_origin allow_host);
        let Self { models, teams, limits, key_lines, .. } = file;
        Ok(Self { models, teams, limits, key_lines, ..self })
    }
}

fn read(path: &Path) -> anyhow::Result<Settings> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut key_lines = KeyLines::new(path, bytes.clone());
    let text = str::from_utf8(&bytes).map_err(|error| {
        anyhow!("this is not UTF-8; save the file in that encoding")
            .context(key_lines.line(error.valid_up_to()))
    })?;
    // toml's own report would quote the line, which may hold a secret key.
    let start = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let table = DeTable::parse(text).map_err(|error| {
        let offset = start(&error);
        anyhow!("{}{}", error.message(), likely_cause(text, offset)).context(key_lines.line(offset))
    })?;
    key_lines.add_table(table.get_ref(), &[]);
    let settings = serde_path_to_error::deserialize(toml::Deserializer::from(table)).map_err(|error| {
        let key = error.path().to_string();
        let problem = match error.inner().message() {
            // toml passes a date or a time to serde as a table with this one key.
            message if [message, &key].iter().any(|text| text.contains("$__toml_private_datetime")) => {
                anyhow!(
                    "no key takes a date or a time of day; write a duration as \"90s\" (in `{}`)",
                    key.split(".$").next().unwrap_or_default()
                )
            }
            message if message.starts_with("unknown field") => anyhow!("{message}"),
            // serde's own message would quote the value, which in these places is probably a key.
            _ if key == "admin_key" => anyhow!("`{key}` must be text in quotes"),
            _ if key.split('.').next() == Some("teams") && error.path().iter().count() <= 2 => {
                anyhow!("a team is a table, written as [teams.NAME] with `keys = [...]` under it")
            }
            message => anyhow!("{} (in `{key}`)", reword(message, Syntax::Toml)),
        };
        problem.context(key_lines.line(start(error.inner())))
    })?;
    Ok(Settings { key_lines, ..settings })
}

/// Names what pasting from a web page or a word processor has left on the line of a syntax error, since
/// such characters are hard to see.
fn likely_cause(text: &str, offset: usize) -> &'static str {
    let line_start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    if line.contains('\r') {
        "; save the file with LF or CRLF line endings"
    } else if line.starts_with("```") {
        "; remove the Markdown fence"
    } else if line.contains(|char: char| (char.is_whitespace() && !char.is_ascii()) || char == '\u{200b}') {
        "; the line has a no-break or other special space, so type it again"
    } else if line.contains(['“', '”', '‘', '’']) {
        "; replace the curly quotes with straight ones"
    } else {
        ""
    }
}
