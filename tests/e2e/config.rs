//! The configuration file, and what overrides it.

use std::fs;
use std::process::Output;

use stand_in_driver::{Device, StandIn};

use crate::support::*;

/// Runs a server that is expected to fail as it starts.
fn serve(toml: impl AsRef<[u8]>, variables: &[(&str, &str)], flags: &[&str]) -> Output {
    let folder = scratch();
    fs::write(folder.path().join("bulkhead.toml"), toml).unwrap();
    let mut command = bulkhead(folder.path());
    command.args(["serve", "--port=0", "--config=bulkhead.toml"]).args(flags);
    command.env_remove("BULKHEAD_DATA_DIR").env("XDG_DATA_HOME", folder.path());
    command.envs(variables.iter().copied()).output().unwrap()
}

fn startup_error(toml: impl AsRef<[u8]>, flags: &[&str]) -> String {
    let output = serve(toml, &[], flags);
    assert_eq!(output.status.code(), Some(1));
    let stderr = String::from_utf8(output.stderr).unwrap();
    stderr[stderr.find("error: ").unwrap()..].into()
}

/// The repository's `bulkhead.toml` with every key set.
fn example() -> String {
    let text = fs::read_to_string(repository().join("bulkhead.toml")).unwrap();
    let uncomment = |line: &str| match line.strip_prefix('#') {
        Some(setting) if !setting.starts_with(' ') => format!("{setting}\n"),
        _ => format!("{line}\n"),
    };
    text.lines().map(uncomment).collect()
}

#[test]
fn the_example_shows_every_key() {
    let example: toml::Table = example().parse().unwrap();
    let models = example["models"].as_table().unwrap().values();
    let options = models.flat_map(|model| model.as_table().unwrap().clone()).collect();
    let limits = example["limits"].as_table().unwrap();
    let team = example["teams"]["search"].as_table().unwrap();
    for (header, shown) in
        [("", &example), ("[limits]", limits), ("[models.m]", &options), ("[teams.t]", team)]
    {
        let refusal = startup_error(format!("{header}\nnonsense = 1"), &[]);
        let known = refusal.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2);
        let mut known: Vec<_> = known.filter(|&key| key != "max_input_length").collect();
        let mut shown: Vec<_> = shown.keys().collect();
        known.sort();
        shown.sort();
        assert_eq!(shown, known);
    }
}

#[test]
fn the_settings_for_kubernetes_serve() {
    let toml = fs::read_to_string(repository().join("deploy/kubernetes/bulkhead.toml")).unwrap();
    assert_eq!(Tiny.serve_with(&toml, &[]).status()["memory"]["budget"], 5632 * MIB);
}

#[test]
fn a_fault_is_reported_with_its_line() {
    let too_long = format!("[models.m]\ncontext_tokens = 9000\nsource = {:?}", tiny("llama3"));
    for (toml, line, part) in [
        ("port = 1\n\nmemroy = 1", 3, "unknown field `memroy`"),
        ("port = 1\nmemory = 8GiB", 2, "quoted"),
        ("port = 1\nport = 2", 2, "duplicate key"),
        ("\nport = 70000", 2, "(in `port`)"),
        ("\nmemory = '8 gigs'", 2, "\"8 gigs\" is not a size"),
        ("[limits]\nstall = 'soon'", 2, "\"soon\" is not a duration"),
        ("[limits]\nmemory = 1", 2, "unknown field `memory`"),
        ("[models.m]\nsource = 'a/b'\ndtype = 'int3'", 3, "(in `models.m.dtype`)"),
        ("\ndevice = 'tpu'", 2, "must be auto, cpu, cuda or cuda:N"),
        // These parse, and are refused later by the server or the engine.
        ("\nhost = '0.0.0.0'", 2, "--admin-key"),
        ("\nallow_origin = 'app.example'", 2, "http://app.example"),
        ("\ndata_dir = 'bulkhead.toml/data'", 2, "cannot create `data_dir`"),
        ("\nmemory = 8", 2, "`memory` is 8 B"),
        ("\ndevice = 'cuda:99'", 2, "cuda"),
        ("device = 'cpu'\ngpu_memory = '1G'", 2, "no GPU is in use"),
        ("\nthreads = 0", 2, "`threads` must be from 1"),
        ("\nmax_input_length = 0", 2, "`max_input_tokens` must be from 1"),
        ("\nmodel = ['a/b', 'a/b']", 2, "given twice"),
        ("[limits]\nintake = '1MiB'", 2, "`intake` must be more than"),
        ("[limits]\nintake = '900TB'", 2, "leaves nothing of the budget"),
        ("\nmax_total_tokens = 1", 2, "`max_total_tokens` must be from 2"),
        ("[limits]\nwaiting_requests = 0", 2, "`waiting_requests` must be from 1"),
        ("[limits]\nbody = 1\nstall = 0", 3, "`stall` must be more than 0"),
        ("\nlimits.json_depth = 129", 2, "from 1 to 128, not 129"),
        ("[models.a]\nsource = 'a/b'\n[models.b]\npinned = true", 3, "`source` is missing"),
        (
            "[models.m]\nsource = 'a/b'\nidle_timeout = '5m'\npinned = true",
            3,
            "`idle_timeout` does not apply",
        ),
        ("\nmodels.load = { source = 'a/b' }", 2, "reserved"),
        ("[models.m]\n\nsource = './nowhere'", 3, "cannot load the default model"),
        ("[teams.a]\n\nweight = 0", 3, "team \"a\": `weight` must be from 1"),
        ("[teams.a]\nmax_requests = 0", 2, "`max_requests` must be more than 0"),
        ("[teams.a]\ntokens_per_minute = '200k'", 2, "(in `teams.a.tokens_per_minute`)"),
        ("[teams.a]\nkey = 'k'", 2, "unknown field `key`"),
        ("[teams.a]\nkeys = ['']", 2, "a key is empty"),
        ("\n[teams.'a.b']", 2, "a dot"),
        ("[teams.a]\nkeys = 'k'\n[teams.b]\nkeys = 'k'", 4, "two roles or teams"),
        (&too_long, 2, "a context of 400"),
    ] {
        let message = startup_error(toml, &[]);
        let prefix = format!("error: bulkhead.toml, line {line}: ");
        assert!(message.starts_with(&prefix) && message.contains(part), "{toml:?}: {message}");
    }
}

#[test]
fn no_fault_shows_a_key() {
    for toml in [
        "admin_key = 31337",
        "admin_key = x31337",
        "api_key = '31337",
        "api_key = ['a', 31337]",
        "teams = '31337'",
        "teams.a = '31337'",
        "teams.a.keys = [31337]",
        "plugin_key = 31337",
        "plugin_key = '31337'",
        "api_key = '31337'\nadmin_key = '31337'",
    ] {
        let message = startup_error(toml, &[]);
        assert!(message.contains(", line ") && !message.contains("31337"), "{message}");
    }
}

#[test]
fn files_are_read_as_editors_save_them() {
    assert!(startup_error("\u{feff}# Notes\r\n\r\nthreads = 0\r\n", &[]).contains("line 3: `threads`"));
    assert!(startup_error(b"\n# caf\xe9", &[]).contains("line 2: this is not UTF-8"));
}

#[test]
fn a_tilde_is_the_home_folder() {
    let home = scratch();
    let toml = "data_dir = '~/kept'\n[models.m]\nsource = '~/nowhere'";
    let output = serve(toml, &[("HOME", home.path().to_str().unwrap())], &[]);
    assert_fails(output, home.path().join("nowhere").to_str().unwrap());
    assert!(home.path().join("kept/models").is_dir());
    let toml = format!("[models.m]\nsource = '{}'\nadapter = '~/absent'", tiny("llama3"));
    let output = serve(toml, &[("HOME", home.path().to_str().unwrap())], &[]);
    assert_fails(output, home.path().join("absent").to_str().unwrap());
}

mod slow {
    use super::*;

    #[test]
    fn the_example_serves_with_every_key_set() {
        let stand_in = StandIn::new(&[Device::with_memory(24 << 30)]);
        // The stand-in driver would take minutes over a real model, so `small` stays on the CPU.
        let toml = example().replace("device = \"auto\"", "device = \"cpu\"");
        let flags = [&format!("--model={}", tiny("llama3")), "--device=cuda"];
        let server = Server::with_driver(stand_in.env(), &toml, &flags);
        let call = |method, path, body: Value| {
            let request = server.request(method, path).bearer_auth("replace-this-admin-key");
            Reply::to(request.body(body.to_string())).ok()
        };
        let status = call("GET", "/status", json!({}));
        assert_eq!(status["memory"]["budget"], 8 * 1024 * MIB);
        assert_eq!(status["gpu_memory"]["budget"], 20 * 1024 * MIB);
        assert_eq!(status["models"].each("name"), json!(["llama3", "small", "brief", "legal-eu", "auto"]));
        assert_eq!(
            call("POST", "/generate", tgi("Hi", 1).with(json!({ "model": "auto" })))["model"],
            "small"
        );
        assert_eq!(stand_in.violations(), [""; 0]);
    }

    #[test]
    fn flags_override_variables_which_override_the_file() {
        let (file, variable) =
            (format!("memory = '101 MiB'\nmodel = {SMALL:?}"), [("BULKHEAD_MEMORY", "102mib")]);
        assert_fails(serve(&file, &[], &[]), "the budget is 101.0 MiB");
        assert_fails(serve(&file, &variable, &[]), "the budget is 102.0 MiB");
        assert_fails(serve(&file, &variable, &["--memory=103Mi"]), "the budget is 103.0 MiB");
        // An error in a flag does not cite the line of the file that the flag overrides.
        assert!(
            startup_error("max_batch_size = 8", &["--max-batch-size=0"])
                .starts_with("error: `max_batch_size` must")
        );
    }
}
