//! SentencePiece's precompiled normalizer, which the `tokenizers` crate indexes into without any check.
//!
//! It is the size of a trie in bytes, the trie as a darts-clone double array, and replacements that each end in NUL.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

/// NFKC's longest replacement has 33 bytes. The limit bounds how far a text can grow.
const MAX_REPLACEMENT_BYTES: usize = 64;

pub(crate) fn normalizer(charsmap: &[u8]) -> Value {
    json!({"type": "Precompiled", "precompiled_charsmap": STANDARD.encode(charsmap)})
}

/// Checks every precompiled map in a normalizer of `tokenizer.json`.
pub(crate) fn check(normalizer: &Value) -> Result<(), &'static str> {
    if normalizer["type"] == "Precompiled" {
        let charsmap =
            normalizer["precompiled_charsmap"].as_str().and_then(|text| STANDARD.decode(text).ok());
        if charsmap.and_then(|charsmap| is_sound(&charsmap)) != Some(true) {
            return Err("its precompiled_charsmap is damaged");
        }
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check)
}

/// Whether every lookup stays inside the trie and ends at a replacement. `None` if the parts cannot be told apart.
fn is_sound(charsmap: &[u8]) -> Option<bool> {
    const IS_VALUE: usize = 1 << 31;
    const HAS_VALUE: usize = 1 << 8;
    const HAS_WIDE_OFFSET: usize = 1 << 9;

    let (trie_bytes, rest) = charsmap.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*trie_bytes) as usize / 4 * 4)?;
    let (units, replacements) = (trie.as_chunks().0, str::from_utf8(replacements).ok()?);
    let unit_at = |index: usize| u32::from_le_bytes(units[index]) as usize;
    let is_node_sound = |index: usize| {
        let unit = unit_at(index);
        // A byte's child is at this index XOR the byte, and the node's own value is at this index.
        let children = index ^ ((unit >> 10) << if unit & HAS_WIDE_OFFSET == 0 { 0 } else { 8 });
        (children | 0xff) < units.len()
            && (unit & HAS_VALUE == 0 || replacements.is_char_boundary(unit_at(children) & !IS_VALUE))
    };
    let mut nodes = (0..units.len()).filter(|&index| index == 0 || unit_at(index) & IS_VALUE == 0);
    Some(
        !units.is_empty()
            && nodes.all(is_node_sound)
            && replacements.split('\0').all(|replacement| replacement.len() <= MAX_REPLACEMENT_BYTES),
    )
}
