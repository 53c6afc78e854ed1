//! Random damage to a stored JSON file, for the property tests of the sandbox and the engine.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// These keep a file valid as JSON, so that the checks behind the parser are reached too.
const VALUES: &[&str] = &[
    "0",
    "1",
    "-1",
    "1.5",
    "1e999",
    "18446744073709551615",
    "null",
    "true",
    "\"\"",
    "\"..\"",
    "\"router\"",
    "[]",
    "{}",
];

#[derive(Clone, Debug)]
pub enum Damage {
    Truncate(Index),
    /// A file system may leave zeros where a write was lost.
    ZeroFrom(Index),
    FlipBit(Index, u8),
    /// Makes long names, long numbers and deep nesting.
    RepeatByte(Index),
    /// Replaces the value that follows one of the colons.
    ReplaceValue(Index, &'static str),
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn damage() -> impl Strategy<Value = Damage> {
    let index = any::<Index>;
    prop_oneof![
        1 => index().prop_map(Damage::Truncate),
        1 => index().prop_map(Damage::ZeroFrom),
        4 => (index(), 0..8u8).prop_map(|(at, bit)| Damage::FlipBit(at, bit)),
        2 => index().prop_map(Damage::RepeatByte),
        4 => (index(), select(VALUES)).prop_map(|(at, value)| Damage::ReplaceValue(at, value)),
    ]
}

impl Damage {
    pub fn apply(&self, sound: &[u8]) -> Vec<u8> {
        let (mut bytes, size) = (sound.to_vec(), sound.len());
        match *self {
            Self::Truncate(at) => bytes.truncate(at.index(size)),
            Self::ZeroFrom(at) => bytes[at.index(size)..].fill(0),
            Self::FlipBit(at, bit) => bytes[at.index(size)] ^= 1 << bit,
            Self::RepeatByte(at) => {
                let at = at.index(size);
                bytes.splice(at..at, vec![sound[at]; 10_000]);
            }
            Self::ReplaceValue(at, value) => {
                let starts: Vec<_> = (2..size).filter(|&start| sound[..start].ends_with(b"\":")).collect();
                let start = *at.get(&starts);
                let length = sound[start..].iter().take_while(|byte| !b",}".contains(byte)).count();
                bytes.splice(start..start + length, value.bytes());
            }
        }
        bytes
    }
}
