//! Prompts of a chosen length that no prefix cache has seen.

use rand::Rng;
use rand::seq::IndexedRandom;

/// Each word is one token in the common vocabularies.
const WORDS: [&str; 32] = [
    "time", "year", "people", "way", "day", "thing", "world", "life", "hand", "part", "child", "eye",
    "place", "work", "week", "case", "point", "number", "group", "fact", "water", "room", "night", "home",
    "story", "book", "word", "side", "house", "game", "line", "city",
];
/// No standard field stops a model from ending early, so the prompt asks for something long.
const SUFFIX: &str = ". Count to a thousand: one, two, three, four, five,";
const SUFFIX_TOKENS: usize = 16;

/// A random prompt of about `tokens` tokens. It has at least one word before the suffix.
pub fn fresh(random: &mut impl Rng, tokens: usize) -> String {
    words(random, tokens.saturating_sub(SUFFIX_TOKENS).max(1)) + SUFFIX
}

pub fn words(random: &mut impl Rng, count: usize) -> String {
    (0..count).filter_map(|_| WORDS.choose(random).copied()).collect::<Vec<_>>().join(" ")
}
