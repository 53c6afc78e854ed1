use std::fs::{self, File};

use bulkhead_sandbox::digest_of_stream;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::damage::{damage, seeded};

/// A folder with the plugins `sound` and `victim`. The store never parses code, so any bytes will do.
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join(CODE)).unwrap();
    for name in ["sound", "victim"] {
        let digest = digest_of_stream(name.as_bytes()).unwrap();
        fs::write(folder.path().join(code_file(&digest)), name).unwrap();
        let versions = json!([{ "digest": digest, "limits": { "memory_bytes": 4096, "step_ms": 7 } }]);
        let record =
            json!({ "format": 1, "kind": "filter", "config_json": "{\"a\":[1]}", "versions": versions });
        fs::write(folder.path().join(record_file(name)), record.to_string()).unwrap();
    }
    folder
}

/// Starts on the folder. Checks that the victim is usable, or else gives an error that names its record.
fn read_victim(folder: &TempDir) -> Result<(), String> {
    let store = Store::open(Some(folder.path().into()), Limits::default()).unwrap();
    assert_eq!(store.list().unwrap()[0].plugin.name(), "sound");
    assert_eq!(store.folder.list(CODE).unwrap().len(), 2, "code was deleted");
    match store.get("victim", None) {
        Ok(victim) => {
            let Registered { plugin, .. } = victim.unwrap();
            serde_json::from_str::<Value>(plugin.config_json()).unwrap();
            Limits::default().check(plugin.limits()).unwrap();
            Ok(())
        }
        Err(error) => {
            let message = error.to_string();
            assert!(message.contains("/victim.json") && message.len() < 1000, "{message}");
            assert_eq!(store.list().unwrap().len(), 1);
            Err(message)
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_damaged_record_is_named_and_the_others_stay(damage in damage()) {
        let folder = folder();
        let victim = folder.path().join("victim.json");
        fs::write(&victim, damage.apply(&fs::read(&victim).unwrap())).unwrap();
        _ = read_victim(&folder);
    }
}

#[test]
fn a_huge_record_is_not_read_and_can_be_deleted() {
    let folder = folder();
    read_victim(&folder).unwrap();
    File::create(folder.path().join("victim.json")).unwrap().set_len(1 << 36).unwrap();
    assert!(read_victim(&folder).unwrap_err().contains("more than 16777216 bytes"));

    let store = Store::open(Some(folder.path().into()), Limits::default()).unwrap();
    store.remove("victim", None).unwrap().unwrap();
    assert_eq!(store.folder.list(CODE).unwrap().len(), 1);
}
