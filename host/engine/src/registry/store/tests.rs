use std::fs::{self, File};
use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::damage::{damage, seeded};
use crate::request::PluginCall;

/// A data folder with the models `sound` and `victim`.
struct Fixture {
    store: Store,
    victim: PathBuf,
    _folder: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let store = Store::open(folder.path(), std::iter::empty()).unwrap();
        let options = json!({
            "source": "a/b", "context_tokens": 2, "idle_timeout": "5m", "dtype": "f16", "device": "cuda:1",
            "labels": { "tier": "free" }, "filters": [{ "name": "length", "params": { "max_tokens": 9 } }],
        });
        let options = serde_json::from_value(options).unwrap();
        for (rank, name) in [(0, "sound"), (1, "victim")] {
            let json = serde_json::to_vec(&Record::new(name, &options, None, rank)).unwrap();
            fs::write(store.folder.path(&file(name, RECORD)), json).unwrap();
        }
        Self { victim: store.folder.path(&file("victim", RECORD)), store, _folder: folder }
    }

    fn names(&self) -> Vec<String> {
        self.store.contents().unwrap().records.into_iter().map(|record| record.name).collect()
    }

    /// Checks that the victim's file gives a usable record, or else is skipped with an error that names it.
    fn read_victim(&self) -> Result<(), String> {
        match read(&self.store.folder, &file("victim", RECORD)).unwrap() {
            Found::Nothing => panic!("the file is there"),
            Found::Record(record) => {
                record.options.validate(&record.name, &Limits::default()).unwrap();
                assert!(self.names().contains(&"sound".into()));
                Ok(())
            }
            Found::Damage(error) => {
                let message = error.to_string();
                assert!(message.contains(self.victim.to_str().unwrap()) && message.len() < 1000, "{message}");
                assert_eq!(self.names(), ["sound"]);
                Err(message)
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_damaged_record_is_named_and_the_others_stay(damage in damage()) {
        let fixture = Fixture::new();
        fs::write(&fixture.victim, damage.apply(&fs::read(&fixture.victim).unwrap())).unwrap();
        _ = fixture.read_victim();
    }
}

#[test]
fn what_cannot_be_a_record_is_skipped() {
    let fixture = Fixture::new();
    fixture.read_victim().unwrap();
    File::create(&fixture.victim).unwrap().set_len(1 << 36).unwrap();
    assert!(fixture.read_victim().unwrap_err().contains("more than 16777216 bytes"));
    fs::remove_file(&fixture.victim).unwrap();
    std::os::unix::fs::symlink(&fixture.victim, &fixture.victim).unwrap();
    fixture.read_victim().unwrap_err();
    fs::remove_file(&fixture.victim).unwrap();
    fs::create_dir(&fixture.victim).unwrap();
    fixture.read_victim().unwrap_err();
}

#[test]
fn a_copy_of_a_record_neither_hides_nor_outlives_it() {
    let fixture = Fixture::new();
    for copy in ["0.json", "victim copy.json"] {
        fs::copy(&fixture.victim, fixture.store.folder.path(copy)).unwrap();
    }
    let (writer, options) = (fixture.store.writer().unwrap(), ModelOptions::new("c/d"));
    write(&writer, &Record::new("victim", &options, None, 1)).unwrap();
    assert_eq!(fixture.names(), ["sound", "victim"]);
    assert_eq!(fixture.store.contents().unwrap().records[1].options, options);
    remove(&writer, "victim", false).unwrap();
    assert_eq!(fixture.names(), ["sound"]);
}

#[test]
fn a_record_that_is_written_can_be_read() {
    let fixture = Fixture::new();
    let write_nested = |name: &str, depth: usize, width: usize| {
        let params = (1..depth).fold(json!(vec![0; width]), |inner, _| json!([inner]));
        let options =
            ModelOptions { template: Some(PluginCall::new("jinja", params)), ..ModelOptions::new("a/b") };
        write(&fixture.store.writer().unwrap(), &Record::new(name, &options, None, 2))
    };
    write_nested("wide", 120, 100_000).unwrap();
    assert_eq!(write_nested("deep", 126, 1).unwrap_err().field(), Some("options"));
    assert_eq!(fixture.names(), ["sound", "victim", "wide"]);
}
