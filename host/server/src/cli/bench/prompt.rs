//! Prompts of a chosen length that no prefix cache has seen.

use rand::Rng;
use rand::seq::IndexedRandom;

/// Each is one token in the common vocabularies.
const WORDS: [&str; 32] = [
    "time", "year", "people", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye",
    "place", "work", "week", "case", "point", "number", "group", "fact", "water", "room", "night", "home",
    "story", "book", "word", "side", "house", "game", "line", "city",
];
/// Models go on counting for long, and no standard field forbids them to stop.
const ENDING: &str = ". Count to a thousand: one, two, three, four, five,";
const ENDING_TOKENS: usize = 16;

/// About `tokens` long, and at least a word and the ending.
pub fn fresh(random: &mut impl Rng, tokens: usize) -> String {
    let words =
        (0..tokens.saturating_sub(ENDING_TOKENS).max(1)).filter_map(|_| WORDS.choose(random).copied());
    words.collect::<Vec<_>>().join(" ") + ENDING
}
