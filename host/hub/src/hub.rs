//! Which Hub to ask and which cache to fill.

use std::path::{Path, PathBuf};
use std::time::Duration;

/// A Hub, and the cache of what came from it.
#[derive(Clone)]
pub struct Hub {
    /// Its URL.
    pub endpoint: String,
    /// The folder that holds the `models--*` folders.
    pub cache: PathBuf,
    /// For private and gated models.
    pub token: Option<String>,
    /// Whether to make do with the cache.
    pub offline: bool,
    /// How long to wait to hear about a file.
    pub etag_timeout: Duration,
    /// How long to wait for the next bytes of a file.
    pub download_timeout: Duration,
    /// Gets the path of `config.json` before any weights are downloaded, so that a model which cannot run
    /// is refused before its gigabytes. The default accepts every model.
    pub check_config: fn(&Path) -> Result<(), bulkhead_checkpoint::Error>,
}

impl Hub {
    /// What the `HF_*` variables say, with the defaults of `huggingface_hub`.
    pub fn from_env() -> Hub {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let flag = |name| {
            text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let seconds = |name| {
            Duration::from_secs(text(name).and_then(|value| value.parse::<u32>().ok()).unwrap_or(10).into())
        };
        let path = |name| text(name).map(PathBuf::from);
        // `~/.cache` on every system, as `huggingface_hub` has it.
        let caches =
            path("XDG_CACHE_HOME").unwrap_or_else(|| dirs::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token =
            if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { text("HF_TOKEN").or_else(saved_token) };
        Hub {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: flag("HF_HUB_OFFLINE"),
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
            check_config: |_| Ok(()),
        }
    }
}
