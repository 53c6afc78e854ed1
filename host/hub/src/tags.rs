//! Which of a repository's GGUF models a tag such as `Q4_K_M` means.

use bulkhead_checkpoint::gguf::names::Part;

/// What no tag means, in order of preference. llama.cpp and Ollama both start with the first.
const DEFAULT_TAGS: [&str; 3] = ["Q4_K_M", "Q4_0", "Q8_0"];

/// How well a tag fits a model's name, from best to worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The name ends with the tag.
    Exact,
    /// The name ends with `UD-` and the tag, which is Unsloth's variant of that quantization.
    Variant,
    /// The tag is in the middle of the name, or it names a folder.
    Elsewhere,
}

/// The best of `models` for a tag. Without a tag, any model is better than none.
pub(crate) fn choose<'a>(models: &'a [String], tag: Option<&str>) -> Option<&'a String> {
    match tag {
        Some(tag) => best(models, tag).map(|(_, model)| model),
        None => DEFAULT_TAGS.iter().find_map(|tag| choose(models, Some(tag))).or(models.first()),
    }
}

/// Like [`choose`], for when the repository may have more models than these. It takes only a model that no
/// other quantization could beat.
pub(crate) fn choose_exact<'a>(models: &'a [String], tag: Option<&str>) -> Option<&'a String> {
    best(models, tag.unwrap_or(DEFAULT_TAGS[0])).filter(|(fit, _)| *fit == Fit::Exact).map(|(_, model)| model)
}

/// Of two names that fit equally well, the shorter one is the plainer model, or the one that is not split.
fn best<'a>(models: &'a [String], tag: &str) -> Option<(Fit, &'a String)> {
    let fitting = models.iter().filter_map(|model| Some((fit(model, tag)?, model.len(), model)));
    fitting.min().map(|(fit, _, model)| (fit, model))
}

/// The tag must be whole words of the name, so that `F16` does not fit `BF16`, nor `Q6_K` fit `Q6_K_L`.
fn fit(model: &str, tag: &str) -> Option<Fit> {
    let stem = Part::parse(model).map_or(model.trim_end_matches(".gguf"), |part| part.prefix);
    let (stem, tag) = (stem.to_ascii_lowercase(), tag.to_ascii_lowercase());
    let fits = stem.match_indices(&tag).filter_map(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + tag.len()..]);
        match after.chars().next() {
            _ if before.ends_with(char::is_alphanumeric) => None,
            None if before.rsplit(['-', '.', '_', '/']).nth(1) == Some("ud") => Some(Fit::Variant),
            None => Some(Fit::Exact),
            Some('-' | '.' | '/') => Some(Fit::Elsewhere),
            Some(_) => None,
        }
    });
    fits.min()
}
