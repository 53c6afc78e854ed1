//! Compiles a plugin's crate with the user's own cargo.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;

use super::files::read_text;

const TARGET: &str = "wasm32-unknown-unknown";

pub struct Built {
    /// The package's name.
    pub name: String,
    pub wasm: PathBuf,
}

/// The part of cargo's `compiler-artifact` message that is needed here.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
    fresh: bool,
}

/// Cargo's progress and the compiler's errors go to standard error as they come.
pub fn run(dir: &Path) -> anyhow::Result<Built> {
    let shown = dir.display();
    let manifest = dir.join("Cargo.toml").canonicalize().map_err(|_| {
        anyhow!(
            "{shown} has no Cargo.toml; give a plugin's folder, or start one with `bulkhead plugin new DIR`"
        )
    })?;
    let name = package_name(&manifest)?;
    check_target(dir)?;

    let (wasm, was_fresh) = compile(dir, &manifest, &name)?;
    // In a shared target folder, cargo may mistake the build of another crate with the same name for a fresh
    // build of this crate. A stamp beside the output records which crate it came from.
    let (stamp, origin) = (wasm.with_extension("origin"), manifest.as_os_str().as_encoded_bytes());
    if was_fresh && !fs::read(&stamp).is_ok_and(|stamped| stamped == origin) {
        cargo(dir, &name, &["clean", "--quiet", "--package", &name])?;
        compile(dir, &manifest, &name)?;
    }
    fs::write(&stamp, origin).with_context(|| format!("cannot write {}", stamp.display()))?;
    Ok(Built { name, wasm })
}

/// Returns the `.wasm` file, and whether cargo found it up to date.
fn compile(dir: &Path, manifest: &Path, name: &str) -> anyhow::Result<(PathBuf, bool)> {
    let messages = cargo(dir, name, &["build", "--lib", "--message-format=json-render-diagnostics"])?;
    (messages.split(|&byte| byte == b'\n'))
        .filter_map(|line| serde_json::from_slice::<Artifact>(line).ok())
        .filter(|artifact| artifact.manifest_path.canonicalize().is_ok_and(|path| path == manifest))
        .flat_map(|artifact| artifact.filenames.into_iter().map(move |file| (file, artifact.fresh)))
        .find(|(file, _)| file.extension().is_some_and(|extension| extension == "wasm"))
        .with_context(|| format!("`{name}` built no .wasm file; set `crate-type = [\"cdylib\"]` under [lib]"))
}

/// Runs in the crate's folder, so that its toolchain file and cargo settings apply.
fn cargo(dir: &Path, name: &str, args: &[&str]) -> anyhow::Result<Vec<u8>> {
    let output = Command::new("cargo")
        .current_dir(dir)
        .args(args)
        .args(["--release", "--target", TARGET])
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => anyhow!("cargo is not on PATH; install Rust from https://rustup.rs"),
            _ => anyhow!("cannot run cargo: {error}"),
        })?;
    ensure!(output.status.success(), "`{name}` did not build; cargo says why above");
    Ok(output.stdout)
}

fn package_name(manifest: &Path) -> anyhow::Result<String> {
    let shown = manifest.display();
    let table: toml::Table = read_text(manifest)?.parse().with_context(|| format!("cannot read {shown}"))?;
    let name = table.get("package").and_then(|package| package.get("name")?.as_str());
    Ok(name.with_context(|| format!("{shown} names no package; give the folder of one plugin"))?.into())
}

/// Checks that the Wasm target is installed. Without this check, a missing target shows as a page of errors
/// about `core`.
fn check_target(dir: &Path) -> anyhow::Result<()> {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    let asked =
        Command::new(rustc).current_dir(dir).args(["--print=target-libdir", "--target", TARGET]).output();
    // If rustc fails, leave it to cargo to report why.
    let Some(answer) = asked.ok().filter(|answer| answer.status.success()) else { return Ok(()) };
    ensure!(
        Path::new(String::from_utf8_lossy(&answer.stdout).trim()).is_dir(),
        "Rust's {TARGET} target is missing; run `rustup target add {TARGET}`, or without rustup install \
         it from where your Rust came (conda-forge calls it rust-std-{TARGET})"
    );
    Ok(())
}
