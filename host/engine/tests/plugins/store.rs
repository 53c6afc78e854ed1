//! Uploads: versions, configs, restarts and what a killed server leaves.

use std::fs;

use bulkhead_engine::{Engine, Error, PluginChange, PluginInfo, PluginLimits};
use serde_json::json;
use tempfile::TempDir;

use crate::common::{built, builtin_file, file_of};
use crate::fixtures::{ENGINE, config, run, test_of};
use crate::{assert_error, trials};

trials! {
    quick: [
        versions_last_until_deleted_and_other_servers_see_them,
        what_cannot_be_stored_is_refused,
        the_first_format_is_read_and_debris_is_ignored,
        a_damaged_config_is_named_and_spares_the_current_version,
    ],
    slow: [
        code_that_needs_a_config_is_stored_before_it_and_is_no_step_back,
    ],
}

fn server(data: &TempDir) -> Engine {
    let mut config = config();
    config.data_dir = Some(data.path().into());
    Engine::new(config).unwrap()
}

async fn upload(engine: &Engine, name: &str, builtin: &str) -> Result<PluginInfo, Error> {
    engine.add_plugin(name, &builtin_file(builtin), PluginLimits::default()).await
}

fn code_files(data: &TempDir) -> usize {
    fs::read_dir(data.path().join("plugins/code")).unwrap().count()
}

async fn versions_last_until_deleted_and_other_servers_see_them() {
    let data = TempDir::new().unwrap();
    let (one, other) = (server(&data), server(&data));
    let old = upload(&one, "team.mine", "length").await.unwrap();
    upload(&one, "twin", "prefix").await.unwrap();
    one.configure_plugin("team.mine", &json!({"a": 1})).await.unwrap();
    let new = upload(&one, "team.mine", "prefix").await.unwrap();
    let pinned = |plugin: &PluginInfo| format!("team.mine@{}", plugin.digest);

    let seen = other.plugin("team.mine").unwrap();
    assert_eq!((seen.digest, seen.config), (other.plugin("prefix").unwrap().digest, json!({"a": 1})));
    assert_eq!(seen.versions, [&*old.digest, &new.digest]);
    assert_eq!(other.plugin(&pinned(&old)).unwrap().digest, old.digest);
    assert_eq!(other.plugins().unwrap().iter().filter(|plugin| !plugin.builtin).count(), 2);

    assert_error!(one.remove_plugin(&pinned(&new)).await, Invalid, "current version");
    one.remove_plugin(&pinned(&old)).await.unwrap();
    assert_error!(other.plugin(&pinned(&old)), NotFound, "no version");
    one.remove_plugin("team.mine").await.unwrap();
    assert_error!(other.plugin("team.mine"), NotFound, "no plugin `team.mine`");
    assert_eq!(code_files(&data), 1);
}

async fn what_cannot_be_stored_is_refused() {
    let data = TempDir::new().unwrap();
    let engine = server(&data);
    for name in ["", "../up", ".lock", "a/b", "a@b", "é", &"a".repeat(65)] {
        assert_error!(upload(&engine, name, "length").await, Invalid, "name");
    }
    assert_error!(upload(&engine, "grammar", "length").await, Invalid, "built in");
    assert_error!(engine.remove_plugin("grammar").await, Invalid, "built in");
    assert_error!(engine.plugin("mine@sha256:../x"), Invalid, "hex digits");
    assert_error!(engine.configure_plugin("mine", &json!({})).await, NotFound, "mine");
    assert_error!(engine.remove_plugin("mine").await, NotFound, "mine");
    let mut greedy = PluginLimits::default();
    greedy.step_ms = Some(251);
    assert_error!(
        engine.add_plugin("mine", &builtin_file("length"), greedy).await,
        Invalid,
        "`step_ms` is 251",
        "250"
    );

    let kept = upload(&engine, "mine", "length").await.unwrap();
    assert_error!(upload(&engine, "mine", "split").await, Invalid, "is a filter");
    assert_error!(
        engine.add_plugin("mine", file_of(b"junk").path(), PluginLimits::default()).await,
        Invalid,
        "mine"
    );
    assert_error!(
        engine.configure_plugin("mine", &json!("1".repeat((1 << 20) - 1))).await,
        TooLarge,
        "config"
    );
    assert_eq!(engine.plugin("mine").unwrap().versions, [kept.digest]);
}

async fn the_first_format_is_read_and_debris_is_ignored() {
    let data = TempDir::new().unwrap();
    let digest = Engine::new(config()).unwrap().plugin("length").unwrap().digest;
    let folder = data.path().join("plugins");
    fs::create_dir_all(folder.join("code")).unwrap();
    fs::copy(builtin_file("length"), folder.join(format!("code/{}.wasm", &digest[7..]))).unwrap();
    let version = json!({"digest": digest, "limits": {"step_ms": 7, "start_ms": 99_999}});
    let record =
        json!({"format": 1, "kind": "filter", "config_json": "{}", "versions": [version], "later": true});
    fs::write(folder.join("kept.json"), record.to_string()).unwrap();
    fs::write(folder.join("newer.json"), r#"{"format": 2}"#).unwrap();
    fs::write(folder.join("code/.tmpKilled"), "half").unwrap();

    let engine = server(&data);
    let last = engine.plugins().unwrap().pop().unwrap();
    assert_eq!(last.name, "kept");
    assert_eq!(json!(last.limits), json!({"memory": 64 << 20, "start_ms": 1000, "step_ms": 7}));
    assert_error!(engine.plugin("newer"), Internal, "format 2", "upgrade");
    engine.remove_plugin("newer").await.unwrap();
    assert_eq!(code_files(&data), 1);
}

async fn a_damaged_config_is_named_and_spares_the_current_version() {
    let data = TempDir::new().unwrap();
    let engine = server(&data);
    let old = upload(&engine, "mine", "length").await.unwrap();
    let (file, config) = (builtin_file("prefix"), json!({"a": 1}));
    let change = PluginChange::Upload { file: &file, limits: PluginLimits::default(), config: Some(&config) };
    engine.change_plugin("mine", change, None).await.unwrap();
    let kept = fs::read_dir(data.path().join("plugins/configs")).unwrap().next().unwrap().unwrap().path();
    fs::write(&kept, "[]").unwrap();

    assert_error!(engine.plugin(&format!("mine@{}", old.digest)), Internal, kept.to_str().unwrap());
    assert_error!(engine.change_plugin("mine", PluginChange::RollBack, None).await, Internal, "damaged");
    assert_eq!(engine.plugin("mine").unwrap().config, config);
}

async fn code_that_needs_a_config_is_stored_before_it_and_is_no_step_back() {
    // A trial downloads nothing, so this fetches the default model's tokenizer.
    run(test_of("length", "")).await.unwrap();
    ENGINE.add_plugin("marks", &built("watermark"), PluginLimits::default()).await.unwrap();
    assert_error!(ENGINE.configure_plugin("marks", &json!({"key": 1})).await, Invalid, "`strength`");
    ENGINE.configure_plugin("marks", &json!({"key": 1, "strength": 2})).await.unwrap();
    assert_error!(
        ENGINE.change_plugin("marks", PluginChange::RollBack, None).await,
        Conflict,
        "no earlier version"
    );
}
