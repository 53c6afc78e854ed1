//! What the names of GGUF files say: which are models, and which are the parts of one model.
//!
//! `llama-gguf-split` names the parts `PREFIX-00001-of-00003.gguf` and so on.

use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::files::WEIGHT_FILES;

/// A name may claim any number of parts, and each would be looked for.
const MAX_PARTS: usize = 512;

/// How many names an error lists.
const MAX_LISTED: usize = 40;

/// As many links as Linux follows.
const MAX_LINKS: usize = 40;

/// How the names of drafts for speculative decoding start. A whole model may have such a word later in its name.
const DRAFT_PREFIXES: [&str; 4] = ["mtp-", "dflash-", "eagle3-", "dspark-"];

/// One part of a split model, as its name describes it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// What comes before the numbers.
    pub prefix: &'a str,
    /// Counts from one.
    pub number: usize,
    /// How many parts there are.
    pub count: usize,
}

impl<'a> Part<'a> {
    /// Reads a file's name, which may start with folders.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (prefix, number) = rest.rsplit_once('-')?;
        let five_digits = |text: &str| {
            (text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
        };
        let part = Self { prefix, number: five_digits(number)?, count: five_digits(count)? };
        (part.count <= MAX_PARTS && (1..=part.count).contains(&part.number)).then_some(part)
    }

    /// The names of all the parts, in order.
    pub fn all_names(self) -> impl Iterator<Item = String> {
        (1..=self.count).map(move |number| format!("{}-{number:05}-of-{:05}.gguf", self.prefix, self.count))
    }
}

/// The paths of all the parts, in order, if `path` is named like a part or links to such a name. The parts are
/// looked for beside that name and not beside its target, because the Hub cache links each name to a blob.
pub fn part_paths(path: &Path) -> Option<Vec<PathBuf>> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).find_map(|path| {
        let part = Part::parse(path.file_name()?.to_str()?)?;
        Some(part.all_names().map(|name| path.with_file_name(name)).collect())
    })
}

/// The language models among these files, sorted. A split model is listed once, under its first part's name.
pub fn models<'a>(files: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let first_part = |file: &String| Part::parse(file).and_then(|part| part.all_names().next());
    let models = files.into_iter().filter(|file| is_model(file));
    let mut models = Vec::from_iter(models.map(|file| first_part(file).unwrap_or_else(|| file.clone())));
    models.sort();
    models.dedup();
    models
}

/// Image encoders, drafts and importance matrices are GGUF files too, and macOS leaves `._` files that look like them.
fn is_model(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file).to_ascii_lowercase();
    // A model that was made with an importance matrix may say so, but then it names its quantization too.
    let is_quantization = |word: &str| {
        word.trim_start_matches('i').strip_prefix('q').is_some_and(|bits| bits.starts_with(char::is_numeric))
    };
    let is_matrix = name.contains("imatrix") && !name.split(['-', '.', '_']).any(is_quantization);
    let is_draft = DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    file.ends_with(".gguf") && !name.starts_with('.') && !name.contains("mmproj") && !is_matrix && !is_draft
}

/// The GGUF model that a folder stands for, which is its only one. Other weights in the folder come first.
pub fn only_model(folder: &Path) -> Result<Option<PathBuf>, Error> {
    if WEIGHT_FILES.iter().any(|file| folder.join(file).exists()) {
        return Ok(None);
    }
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    match &models(&Vec::from_iter(names.filter(|name| is_model(name))))[..] {
        [] => Ok(None),
        [model] => Ok(Some(folder.join(model))),
        several => Err(Error::in_file(
            folder,
            format!("it holds several GGUF models, so give the path of one: {}", list(several)),
        )),
    }
}

/// Names for an error message.
pub fn list(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED) {
        Some((listed, rest)) if !rest.is_empty() => format!("{} and {} more", listed.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
