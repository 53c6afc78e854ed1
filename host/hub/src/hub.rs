//! The settings for downloads, and the environment variables that they come from.

use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_TIMEOUT_SECONDS: u32 = 10;

/// A Hub or a mirror, and the local cache of its files.
#[derive(Clone)]
pub struct Hub {
    /// The Hub's URL.
    pub endpoint: String,
    /// The folder that holds the `models--*` folders.
    pub cache: PathBuf,
    /// The access token for private and gated models.
    pub token: Option<String>,
    /// Whether to use only the cache.
    pub offline: bool,
    /// Whether a snapshot links to its blobs. Otherwise the snapshot holds the files themselves.
    pub symlinks: bool,
    /// How long to wait for a file's metadata.
    pub etag_timeout: Duration,
    /// How long to wait for the next bytes of a file.
    pub download_timeout: Duration,
    /// Waits between two attempts at a request. The default is [`std::thread::sleep`].
    pub sleep: fn(Duration),
    /// Gets the path of `config.json` before any weights are downloaded, so that a model which cannot run
    /// is refused early. The default accepts every model.
    pub check_config: fn(&Path) -> Result<(), bulkhead_checkpoint::Error>,
}

impl Hub {
    /// Reads the same environment variables as `huggingface_hub`, with the same defaults.
    pub fn from_env() -> Hub {
        Hub::from_variables(&|name| std::env::var(name).ok(), &dirs::home_dir().unwrap_or_default())
    }

    fn from_variables(variable: &dyn Fn(&str) -> Option<String>, user_home: &Path) -> Hub {
        // Where a variable has an older name too, the first name that is set wins.
        let text =
            |names: &[&str]| names.iter().filter_map(|name| variable(name)).find(|value| !value.is_empty());
        let flag = |names: &[&str]| {
            text(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let timeout = |name| {
            let seconds = text(&[name]).and_then(|value| value.trim().parse().ok()).filter(|&s| s > 0);
            Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
        };
        let path = |names: &[&str]| text(names).map(|value| expand_path(&value, variable, user_home));

        // `huggingface_hub` uses `~/.cache` on every system, macOS included.
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"));
        let token_path = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        let clean = |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned());
        let token = || {
            let given = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean);
            let saved = std::iter::once_with(|| std::fs::read_to_string(token_path).ok().and_then(clean));
            given.into_iter().chain(saved.flatten()).find(|token| !token.is_empty())
        };
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".to_owned());
        Hub {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            token: if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) { None } else { token() },
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            symlinks: !flag(&["HF_HUB_DISABLE_SYMLINKS"]),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            sleep: std::thread::sleep,
            check_config: |_| Ok(()),
        }
    }
}

/// Expands a leading `~`, `$NAME` and `${NAME}`, which no shell has expanded if the value comes from a
/// Dockerfile, a unit file or a manifest. As in Python, a name that is not set stays as it is written.
fn expand_path(path: &str, variable: &dyn Fn(&str) -> Option<String>, user_home: &Path) -> PathBuf {
    let (mut expanded, path) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (user_home.as_os_str().to_owned(), rest),
        _ => (Default::default(), path),
    };
    let mut parts = path.split('$');
    expanded.push(parts.next().unwrap_or_default());
    for part in parts {
        let (name, rest) =
            part.strip_prefix('{').and_then(|part| part.split_once('}')).unwrap_or_else(|| {
                part.split_at(
                    part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len()),
                )
            });
        expanded.push(variable(name).map_or_else(|| format!("${part}"), |value| value + rest));
    }
    expanded.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(user_home: &Path, variables: &[(&str, &str)]) -> Hub {
        let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
        Hub::from_variables(&variable, user_home)
    }

    #[test]
    fn paths_are_expanded_as_python_expands_them() {
        for (name, value, cache) in [
            ("HF_HOME", "", "/home/me/.cache/huggingface/hub"),
            ("HF_HOME", "~", "/home/me/hub"),
            ("HF_HOME", "~/hf", "/home/me/hf/hub"),
            ("HF_HOME", "/a/~/b", "/a/~/b/hub"),
            ("HF_HOME", "$DISK/hf", "/mnt/hf/hub"),
            ("HF_HOME", "${DISK}2/$UNSET/${UNSET}/$/${DISK", "/mnt2/$UNSET/${UNSET}/$/${DISK/hub"),
            ("XDG_CACHE_HOME", "~/c", "/home/me/c/huggingface/hub"),
            ("HF_HUB_CACHE", "~/models", "/home/me/models"),
            ("HUGGINGFACE_HUB_CACHE", "$DISK", "/mnt"),
        ] {
            assert_eq!(
                hub(Path::new("/home/me"), &[(name, value), ("DISK", "/mnt")]).cache,
                Path::new(cache)
            );
        }
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_from_a_file() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "saved\r\n").unwrap();
        for (variables, token) in [
            (&[][..], None),
            (&[("HF_HOME", "~")], Some("saved")),
            (&[("HF_TOKEN_PATH", "~/token"), ("HF_TOKEN", " ")], Some("saved")),
            (&[("HF_HOME", "~"), ("HUGGING_FACE_HUB_TOKEN", "old\n")], Some("old")),
            (&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "new")], Some("new")),
            (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None),
        ] {
            assert_eq!(hub(home.path(), variables).token.as_deref(), token, "{variables:?}");
        }
    }

    #[test]
    fn flags_and_timeouts_are_read_as_huggingface_hub_reads_them() {
        let home = tempfile::tempdir().unwrap();
        let hub = |variables| hub(home.path(), variables);
        assert!(hub(&[("TRANSFORMERS_OFFLINE", "True")]).offline);
        assert!(hub(&[("HF_HUB_OFFLINE", ""), ("TRANSFORMERS_OFFLINE", "1")]).offline);
        assert!(!hub(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).offline);
        assert!(!hub(&[("HF_HUB_DISABLE_SYMLINKS", "on")]).symlinks);
        let timeouts = hub(&[("HF_HUB_ETAG_TIMEOUT", "0"), ("HF_HUB_DOWNLOAD_TIMEOUT", " 60")]);
        assert_eq!([timeouts.etag_timeout, timeouts.download_timeout], [10, 60].map(Duration::from_secs));
    }
}
