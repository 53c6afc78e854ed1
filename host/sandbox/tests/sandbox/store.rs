//! Uploads: versions, configs, restarts and what a killed server leaves.

use std::fs;

use bulkhead_sandbox::{Config, Plugin, PluginLimits, Sandbox};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::*;
use crate::model::config;
use crate::{assert_error, trials};

trials![
    versions_last_until_deleted_and_other_servers_see_them,
    what_cannot_be_stored_is_refused,
    the_first_format_is_read_and_debris_is_ignored,
];

fn server(data: &TempDir) -> Sandbox {
    Sandbox::new(Config { data_dir: Some(data.path().into()), ..config() }).unwrap()
}

async fn upload(sandbox: &Sandbox, name: &str, builtin: &str) -> Result<Plugin, bulkhead_sandbox::Error> {
    sandbox.upload(name, &builtin_file(builtin), PluginLimits::default()).await
}

fn code_files(data: &TempDir) -> usize {
    fs::read_dir(data.path().join("plugins/code")).unwrap().count()
}

async fn versions_last_until_deleted_and_other_servers_see_them() {
    let data = TempDir::new().unwrap();
    let (one, other) = (server(&data), server(&data));
    let old = upload(&one, "team.mine", "length").await.unwrap();
    upload(&one, "twin", "prefix").await.unwrap();
    one.configure("team.mine", "\u{feff}{ }\n").await.unwrap();
    let new = upload(&one, "team.mine", "prefix").await.unwrap();
    let pinned = |plugin: &Plugin| format!("team.mine@{}", plugin.digest());

    let seen = other.resolve("team.mine").unwrap();
    assert_eq!((seen.digest(), seen.config_json()), (builtin("prefix").digest(), "{ }"));
    assert_eq!(seen.versions(), [old.digest(), new.digest()]);
    assert_eq!(other.resolve(&pinned(&old)).unwrap().digest(), old.digest());
    assert_eq!(other.list().unwrap().iter().filter(|plugin| !plugin.is_builtin()).count(), 2);

    assert_error!(one.remove(&pinned(&new)).await, Invalid, "current version");
    one.remove(&pinned(&old)).await.unwrap();
    assert_error!(other.resolve(&pinned(&old)), Unknown, "no version");
    one.remove("team.mine").await.unwrap();
    assert_error!(other.resolve("team.mine"), Unknown, "no plugin `team.mine`");
    assert_eq!(code_files(&data), 1);

    // With an empty cache, the child must read the deleted file.
    let cache = TempDir::new().unwrap();
    let cold = Sandbox::new(Config { cache_dir: cache.path().into(), ..config() }).unwrap();
    start(&cold, &old, json!({"min_tokens": 1})).await.unwrap();
}

async fn what_cannot_be_stored_is_refused() {
    let data = TempDir::new().unwrap();
    let sandbox = server(&data);
    for name in ["", "../up", ".lock", "a/b", "a@b", "é", &"a".repeat(65)] {
        assert_error!(upload(&sandbox, name, "length").await, Invalid, "name");
    }
    assert_error!(upload(&sandbox, "grammar", "length").await, Invalid, "built in");
    assert_error!(sandbox.remove("grammar").await, Invalid, "built in");
    assert_error!(sandbox.resolve("mine@sha256:../x"), Invalid, "hex digits");
    assert_error!(sandbox.configure("mine", "{}").await, Unknown, "mine");
    assert_error!(sandbox.remove("mine").await, Unknown, "mine");
    let greedy = PluginLimits { step_ms: Some(251), ..PluginLimits::default() };
    assert_error!(
        sandbox.upload("mine", &builtin_file("length"), greedy).await,
        Invalid,
        "`step_ms` is 251",
        "250"
    );

    let kept = upload(&sandbox, "mine", "length").await.unwrap();
    assert_error!(upload(&sandbox, "mine", "split").await, Invalid, "is a filter");
    assert_error!(
        sandbox.upload("mine", file_of(b"junk").path(), PluginLimits::default()).await,
        Invalid,
        "mine"
    );
    assert_error!(sandbox.configure("mine", "{").await, Invalid, "must be JSON");
    assert_error!(sandbox.configure("mine", &"1".repeat((1 << 20) + 1)).await, TooLarge, "config");
    assert_eq!(sandbox.resolve("mine").unwrap().versions(), [kept.digest()]);
}

async fn the_first_format_is_read_and_debris_is_ignored() {
    let (data, digest) = (TempDir::new().unwrap(), builtin("length").digest().to_owned());
    let folder = data.path().join("plugins");
    fs::create_dir_all(folder.join("code")).unwrap();
    fs::copy(builtin_file("length"), folder.join(format!("code/{}.wasm", &digest[7..]))).unwrap();
    let version = json!({"digest": digest, "limits": {"step_ms": 7, "start_ms": 99_999}});
    let record =
        json!({"format": 1, "kind": "filter", "config_json": "{}", "versions": [version], "later": true});
    fs::write(folder.join("kept.json"), record.to_string()).unwrap();
    fs::write(folder.join("newer.json"), r#"{"format": 2}"#).unwrap();
    fs::write(folder.join("code/.tmpKilled"), "half").unwrap();

    let sandbox = server(&data);
    let limits = PluginLimits { memory_bytes: Some(64 << 20), start_ms: Some(1000), step_ms: Some(7) };
    assert_eq!(
        sandbox.list().unwrap().last().map(|plugin| (plugin.name(), plugin.limits())),
        Some(("kept", limits))
    );
    assert_error!(sandbox.resolve("newer"), Internal, "format 2", "upgrade");
    sandbox.remove("newer").await.unwrap();
    assert_eq!(code_files(&data), 1);
}
