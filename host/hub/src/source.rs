//! The ways to spell a model on the Hub.

use crate::cache::is_relative_path;

/// Ollama's names for the Hub's models start with one of these, and so does an address from a browser.
const HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];

/// A repository, and which of its models is meant.
pub(crate) struct Source<'a> {
    pub id: &'a str,
    pub selector: Selector<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Selector<'a> {
    /// `ID`: the repository's safetensors or PyTorch weights, or else its default GGUF model.
    Whole,
    /// `ID:FILE.gguf`.
    File(&'a str),
    /// `ID:Q4_K_M`, or `None` for `ID:latest`.
    Tag(Option<&'a str>),
}

impl<'a> Source<'a> {
    pub(crate) fn parse(source: &'a str) -> Option<Self> {
        let address = source.strip_prefix("https://").unwrap_or(source);
        let path = HOSTS.iter().find_map(|host| address.strip_prefix(host));
        let source = path.map_or(source, |path| path.trim_end_matches('/'));
        let (id, selector) = match source.split_once(':') {
            None => (source, Selector::Whole),
            Some((id, file)) if file.ends_with(".gguf") && is_relative_path(file) => {
                (id, Selector::File(file))
            }
            Some((id, tag)) if tag.eq_ignore_ascii_case("latest") => (id, Selector::Tag(None)),
            Some((id, tag)) if is_name(tag) => (id, Selector::Tag(Some(tag))),
            Some(_) => return None,
        };
        is_repository_id(id).then_some(Self { id, selector })
    }
}

fn is_repository_id(id: &str) -> bool {
    // The cache writes the slash as `--`, so an id with `--` could collide with another.
    id.split('/').count() <= 2 && id.split('/').all(is_name) && !id.contains("--") && !id.ends_with(".gguf")
}

fn is_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && !name.starts_with('.')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
