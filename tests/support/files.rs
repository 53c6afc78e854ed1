//! Checkpoints and plugins on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use serde_json::Value;
use tempfile::TempDir;

pub const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const LARGE: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
/// KV of one token of [`SMALL`]: 30 layers, 3 heads of 64, keys and values, 16 bits each.
pub const SMALL_TOKEN_BYTES: u64 = 30 * 3 * 64 * 2 * 2;

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Downloads it the first time.
pub fn hub_folder(model: &str) -> PathBuf {
    bulkhead_models::fetch(model, None, bulkhead_models::Files::All, Arc::new(|_| {})).unwrap()
}

/// One of the checkpoints that `scripts/tiny/make.py` writes.
pub fn tiny(name: &str) -> String {
    format!("{}/tests/data/tiny/{name}", repository().display())
}

/// The tiny Llama with a context so long that no test reaches its end.
pub fn endless_llama() -> Twin {
    let twin = Twin::of(tiny("llama3").as_ref());
    twin.edit("config.json", |config| config["max_position_embeddings"] = (1 << 16).into());
    twin
}

/// A checkpoint in a folder of its own, which makes it another model to the server.
pub struct Twin(TempDir);

impl Twin {
    /// Of [`SMALL`].
    pub fn new() -> Self {
        Self::of(&hub_folder(SMALL))
    }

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

    /// Makes one file the twin's own, so that it can be changed.
    pub fn own(&self, file: &str) -> PathBuf {
        let path = self.0.path().join(file);
        if let Ok(original) = fs::read_link(&path) {
            fs::remove_file(&path).unwrap();
            fs::copy(original, &path).unwrap();
        }
        path
    }

    pub fn edit(&self, file: &str, edit: impl FnOnce(&mut Value)) {
        let path = self.own(file);
        let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut json);
        fs::write(path, json.to_string()).unwrap();
    }

    pub fn cut_weights_short(&self) {
        fs::File::options()
            .write(true)
            .open(self.own("model.safetensors"))
            .unwrap()
            .set_len(1 << 20)
            .unwrap();
    }
}

/// The example or a rogue plugin, built from source.
pub fn plugin(name: &str) -> Vec<u8> {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wasm");
        let mut cargo = Command::new(repository().join("scripts/wasm-cargo"));
        cargo
            .current_dir(repository().join("plugins"))
            .args(["build", "--quiet", "--release", "--target-dir"])
            .arg(&target);
        cargo.args(["-pdigits", "-progue-filter", "-progue-template", "-progue-router"]);
        assert!(cargo.status().unwrap().success(), "the plugins do not build");
        target.join("wasm32-unknown-unknown/release")
    });
    fs::read(FOLDER.join(name.replace('-', "_")).with_extension("wasm")).unwrap()
}
