//! Checkpoints and plugins on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

pub const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const LARGE: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// The model's folder in the Hub cache. The first call downloads the model.
pub fn hub_folder(model: &str) -> PathBuf {
    bulkhead_hub::Hub::from_env().fetch(model, None, bulkhead_hub::Files::All, &|_| {}).unwrap()
}

/// One of the checkpoints that `scripts/tiny/make.py` writes.
pub fn tiny(name: &str) -> String {
    format!("{}/tests/data/tiny/{name}", repository().display())
}

/// The tiny Llama with a context of 65,536 tokens.
pub fn long_context_llama() -> ModelCopy {
    let copy = ModelCopy::of(tiny("llama3").as_ref());
    copy.edit("config.json", |config| config["max_position_embeddings"] = (1 << 16).into());
    copy
}

/// A new folder of links to a checkpoint's files. The server takes it for another model.
pub struct ModelCopy(TempDir);

impl ModelCopy {
    pub fn of(original: &Path) -> Self {
        let folder = scratch();
        for file in fs::read_dir(original).unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn flag(&self, name: &str) -> String {
        format!("--model={name}={}", self.path())
    }

    /// Replaces the link to `file` by a real copy, so that a test can change it.
    pub fn make_writable(&self, file: &str) -> PathBuf {
        let path = self.0.path().join(file);
        if let Ok(original) = fs::read_link(&path) {
            fs::remove_file(&path).unwrap();
            fs::copy(original, &path).unwrap();
        }
        path
    }

    pub fn edit(&self, file: &str, edit: impl FnOnce(&mut Value)) {
        let path = self.make_writable(file);
        let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut json);
        fs::write(path, json.to_string()).unwrap();
    }

    pub fn truncate_weights(&self) {
        let file = fs::File::options().write(true).open(self.make_writable("model.safetensors")).unwrap();
        file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    }
}

/// The build of `tests/plugins/rogue-filter` that is committed for `bulkhead bench soak`.
pub fn rogue_filter() -> Vec<u8> {
    fs::read(repository().join("host/server/src/cli/bench/soak/rogue-filter.wasm")).unwrap()
}

/// A plugin that `bulkhead plugin new` wrote in release 0.1.0. The filter allows only phone numbers.
pub fn released_plugin(kind: &str) -> Vec<u8> {
    fs::read(repository().join(format!("tests/fixtures/0.1.0/{kind}.wasm"))).unwrap()
}

/// Builds a plugin from source. That needs the Wasm toolchain, so only `slow` tests call this.
pub fn build_plugin(name: &str) -> Vec<u8> {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wasm");
        let mut cargo = Command::new(repository().join("scripts/wasm-cargo"));
        cargo
            .current_dir(repository().join("plugins"))
            .args(["build", "--quiet", "--release", "--target-dir"])
            .arg(&target);
        cargo.args(["-pby-price", "-pdigits", "-ppreamble", "-predact"]);
        cargo.args(
            ["filter", "template", "rewriter", "router", "parser", "sampler"]
                .map(|kind| format!("-progue-{kind}")),
        );
        assert!(cargo.status().unwrap().success(), "the plugins do not build");
        target.join("wasm32-unknown-unknown/release")
    });
    fs::read(FOLDER.join(name.replace('-', "_")).with_extension("wasm")).unwrap()
}
