//! The nice value of the compiler process, as Linux reports it in `/proc`.

use std::fs;
use std::path::Path;

use bulkhead_sandbox::{Code, Config, Init, Kind, Limits, Plugin, Sandbox, digest_of_stream};
use tempfile::TempDir;

use crate::common::file_of;
use crate::{costly, trials};

trials! { quick: [a_background_compile_is_niced_until_a_request_waits_for_it] }

struct Process {
    pid: u32,
    niceness: i32,
    threads: u32,
}

fn read_stat(folder: &Path) -> Option<Process> {
    let stat = fs::read_to_string(folder.join("stat")).ok()?;
    let (pid, _) = stat.split_once(' ')?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    Some(Process {
        pid: pid.parse().ok()?,
        niceness: fields[16].parse().ok()?,
        threads: fields[17].parse().ok()?,
    })
}

/// Waits for a compiler that writes to this cache. It sets its nice value before it starts a thread.
async fn compiler_of(cache: &TempDir, other_than_pid: Option<u32>) -> Process {
    let cache_name = cache.path().file_name().unwrap().to_str().unwrap();
    let uses_cache = |folder: &Path| {
        fs::read_to_string(folder.join("cmdline")).is_ok_and(|line| line.contains(cache_name))
    };
    loop {
        let folders = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let mut compilers =
            folders.filter(|folder| uses_cache(folder)).filter_map(|folder| read_stat(&folder));
        if let Some(compiler) =
            compilers.find(|process| process.threads > 1 && Some(process.pid) != other_than_pid)
        {
            return compiler;
        }
        tokio::task::yield_now().await;
    }
}

async fn a_background_compile_is_niced_until_a_request_waits_for_it() {
    let server = read_stat(Path::new("/proc/self")).unwrap();
    let (cache, wasm) = (TempDir::new().unwrap(), costly::module());
    let sandbox = Sandbox::new(Config { cache_dir: cache.path().into(), limits: Limits::default() }).unwrap();
    let code = Code::from_file(&digest_of_stream(&wasm[..]).unwrap(), file_of(&wasm).into_file());
    let plugin = Plugin::new("costly", Kind::Router, code.into(), "{}", Limits::default());

    let niced = tokio::select! {
        compiler = compiler_of(&cache, None) => compiler,
        () = sandbox.prepare_in_background(&plugin, Init::Router) => panic!("no compiler was seen"),
    };
    assert_eq!(niced.niceness, (server.niceness + 10).min(19));

    let restarted = tokio::select! {
        compiler = compiler_of(&cache, Some(niced.pid)) => compiler,
        _ = sandbox.prepare(&plugin, Init::Router) => panic!("the request waited for the niced compiler"),
    };
    assert_eq!(restarted.niceness, server.niceness);
    assert!(read_stat(&Path::new("/proc").join(niced.pid.to_string())).is_none());
}
