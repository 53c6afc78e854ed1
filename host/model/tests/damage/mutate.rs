//! Ways to damage a file.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

/// JSON texts that are at the edge of some range, or of an unexpected type.
#[rustfmt::skip]
const VALUES: &[&str] = &[
    "0", "1", "2", "3", "7", "32", "64", "-1", "1024", "1025", "1048576", "2147483648", "4294967295", "4294967296",
    "9223372036854775807", "18446744073709551615", "1000000000000000019884624838656", "0.5", "1e-50", "1e39",
    "Infinity", "-Infinity", "NaN", "null", "true", "false", "\"\"", "\"é\"", "\"../x\"", "[]", "[0]", "[[]]",
    "[4294967295, 4294967295]", "{}", "{\"a\": {}}",
];

/// Lengths and counts, as a binary header would hold them.
const NUMBERS: &[u64] = &[
    0,
    1,
    9,
    255,
    1024,
    1 << 14,
    1 << 20,
    (4 << 20) - 1,
    1 << 24,
    1 << 31,
    u32::MAX as u64,
    1 << 63,
    u64::MAX,
];

/// Cuts the file short, or overwrites or removes bytes, at one of `offsets`.
pub fn random_bytes(original: &[u8], offsets: &[usize], random: &mut StdRng) -> Vec<u8> {
    let (before, after) = original.split_at(*offsets.choose(random).unwrap());
    let number = NUMBERS.choose(random).unwrap().to_le_bytes();
    let overwrite = |new: &[u8]| [before, new, after.get(new.len()..).unwrap_or_default()].concat();
    match random.random_range(0..8) {
        0 => before.to_vec(),
        1 => [before, &after[1..]].concat(),
        2 => overwrite(&[random.random()]),
        3 => overwrite(&[random.random_range(0..13)]),
        4 | 5 => overwrite(&number[..4]),
        _ => overwrite(&number),
    }
}

/// Replaces one or two values, or damages the text. `extra_keys` are the paths of values that the file
/// may lack, but that the parser reads.
pub fn random_json(original: &[u8], extra_keys: &[&str], random: &mut StdRng) -> Vec<u8> {
    if random.random_ratio(1, 8) {
        return random_bytes(original, &Vec::from_iter(0..original.len()), random);
    }
    let mut document: Value = serde_json::from_slice(original).unwrap();
    let mut replacements = Vec::new();
    for index in 0..random.random_range(1..=2) {
        let target = match extra_keys.choose(random).filter(|_| random.random_ratio(1, 3)) {
            Some(path) => entry(&mut document, path),
            None => descend(&mut document, random),
        };
        // A `Value` cannot hold all of the replacements, so they go into the text.
        let marker = format!("marker {index}");
        *target = marker.as_str().into();
        replacements.push((format!("{marker:?}"), random_value(random)));
    }
    let replace = |text: String, (marker, value): (String, String)| text.replace(&marker, &value);
    replacements.into_iter().fold(document.to_string(), replace).into_bytes()
}

/// Sets each value in turn to zero, to a huge number and to an empty object. Chance alone would miss most of the
/// pairs of a setting and a value that break a parser.
pub fn each_json_value(original: &[u8], extra_keys: &[&str]) -> impl Iterator<Item = Vec<u8>> + use<> {
    let document: Value = serde_json::from_slice(original).unwrap();
    let mut paths = Vec::from_iter(extra_keys.iter().map(|path| path.to_string()));
    collect_paths(&document, "", &mut paths);
    paths.sort();
    paths.dedup();
    let cases = paths
        .into_iter()
        .flat_map(|path| [json!(0), json!(u32::MAX), json!({})].map(|new| (path.clone(), new)));
    cases.map(move |(path, new)| {
        let mut damaged = document.clone();
        *entry(&mut damaged, &path) = new;
        damaged.to_string().into_bytes()
    })
}

/// Of an array, or of a table such as a vocabulary, only the first two entries are taken.
fn collect_paths(parent: &Value, prefix: &str, paths: &mut Vec<String>) {
    let children: Vec<(String, &Value)> = match parent {
        Value::Array(array) => {
            array.iter().zip(0..2).map(|(child, index)| (index.to_string(), child)).collect()
        }
        Value::Object(object) => {
            let is_table = !prefix.is_empty() && object.len() > 16;
            object
                .iter()
                .map(|(key, child)| (key.clone(), child))
                .take(if is_table { 2 } else { object.len() })
                .collect()
        }
        _ => Vec::new(),
    };
    for (key, child) in children {
        collect_paths(child, &format!("{prefix}{key}/"), paths);
        paths.push(format!("{prefix}{key}"));
    }
}

/// The value at a path such as `rope_scaling/factor`, which is created if it is missing.
fn entry<'a>(document: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('/').fold(document, |parent, key| match key.parse::<usize>() {
        Ok(index) if parent.is_array() => &mut parent[index],
        _ => {
            if !parent.is_object() {
                *parent = json!({});
            }
            &mut parent[key]
        }
    })
}

fn random_value(random: &mut StdRng) -> String {
    match random.random_range(0..40) {
        0 => "[".repeat(20_000) + &"]".repeat(20_000),
        1 => format!("{:?}", "long ".repeat(1000)),
        _ => VALUES.choose(random).unwrap().to_string(),
    }
}

/// Picks a child at each level, so that a long vocabulary is chosen no more often than a single setting.
fn descend<'a>(parent: &'a mut Value, random: &mut StdRng) -> &'a mut Value {
    let len = parent.as_object().map(|object| object.len()).or(parent.as_array().map(Vec::len)).unwrap_or(0);
    if len == 0 {
        return parent;
    }
    let index = random.random_range(0..len);
    let child = match parent {
        Value::Object(object) => object.values_mut().nth(index).unwrap(),
        array => &mut array[index],
    };
    if random.random_ratio(1, 5) { child } else { descend(child, random) }
}
