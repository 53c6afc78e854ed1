use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::damage::seeded;

fn version(code: u8) -> Version {
    Version { digest: format!("sha256:{code:064x}"), limits: PluginLimits::default(), config: None }
}

/// A version's code and config, with the digest standing for each.
fn contents(record: &Record, version: &Version) -> (String, String) {
    let config = version.config.clone().unwrap_or_else(|| config_digest(&record.config_json).unwrap());
    (version.digest.clone(), config)
}

proptest! {
    #![proptest_config(seeded(100))]

    /// The plain twin is a stack of codes and configs, and a map from each code to its last config.
    #[test]
    fn a_record_is_a_bounded_stack_that_keeps_every_pin(
        actions in prop::collection::vec((0..20, 0..6u8, 0..3u8), 0..120),
    ) {
        let expected = |code, config: u8| (version(code).digest, config_digest(&config.to_string()).unwrap());
        let mut record = Record::new(Kind::Filter, version(0), "0");
        let (mut stack, mut pins) = (vec![(0, 0)], HashMap::from([(0, 0)]));
        for (action, code, config) in actions {
            match action {
                0 => {
                    let is_old = pins.contains_key(&code) && stack[stack.len() - 1].0 != code;
                    prop_assert_eq!(record.remove("p", &version(code).digest).is_ok(), is_old);
                    if is_old {
                        stack.retain(|&(other, _)| other != code);
                        pins.remove(&code);
                    }
                }
                1..4 if stack.len() > 1 => {
                    stack.pop();
                    let (code, config) = stack[stack.len() - 1];
                    record.switch_to(version(code), &config.to_string(), Step::Back).unwrap();
                }
                _ => {
                    stack.push((code, config));
                    record.switch_to(version(code), &config.to_string(), Step::Forward).unwrap();
                }
            }
            stack.dedup();
            stack.drain(..stack.len().saturating_sub(MAX_HISTORY + 1));
            pins.extend(stack.last().copied());

            record = Record::parse(&serde_json::to_vec(&record).unwrap()).unwrap();
            let steps = record.history().iter().chain([record.current()]);
            prop_assert!(steps.map(|it| contents(&record, it)).eq(stack.iter().map(|it| expected(it.0, it.1))));
            prop_assert_eq!(record.versions.len(), pins.len());
            for (&code, &config) in &pins {
                let pinned = record.pinned("p", &version(code).digest).unwrap();
                prop_assert_eq!(contents(&record, pinned), expected(code, config));
            }
        }
    }
}

#[test]
fn the_first_release_can_read_a_record() {
    /// These are the types of that release.
    #[derive(Deserialize)]
    struct Released {
        format: u32,
        kind: Kind,
        config_json: String,
        versions: Vec<ReleasedVersion>,
    }
    #[derive(Deserialize)]
    struct ReleasedVersion {
        digest: String,
        limits: PluginLimits,
    }

    let mut record = Record::new(Kind::Filter, version(1), "1");
    record.switch_to(version(2), "2", Step::Forward).unwrap();
    record.switch_to(version(1), "1", Step::Back).unwrap();
    record.pending = Some(version(3));
    let released: Released = serde_json::from_slice(&serde_json::to_vec(&record).unwrap()).unwrap();
    assert_eq!((released.format, released.kind, &*released.config_json), (1, Kind::Filter, "1"));
    let versions: Vec<_> = released.versions.into_iter().map(|it| (it.digest, it.limits)).collect();
    assert_eq!(versions, [2, 1].map(|code| (version(code).digest, PluginLimits::default())));
}
