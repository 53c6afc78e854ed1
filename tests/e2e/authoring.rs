//! From nothing to a running plugin, in a folder outside the checkout.

use std::env::{join_paths, split_paths, var_os};
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::support::*;

/// A plugin author, who has an empty folder, cargo and the Wasm target.
struct Author(TempDir);

impl Author {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Creates a plugin, tests it natively and in the sandbox, and uploads it as `mine`.
    fn ships(kind: &str, server: &Server) -> Self {
        let author = Self::new();
        stdout_of(author.plugin(&["new", kind, "--kind", kind]));
        let native =
            author.run(Command::new("cargo").current_dir(author.path(kind)).args(["test", "--release"]));
        assert!(stdout_of(native).contains("1 passed"));
        assert!(stdout_of(author.test(kind)).starts_with("2 pass\n"));
        let pushed = stdout_of(author.plugin(&["push", kind, "--name=mine", "--url", &server.address]));
        assert!(pushed.starts_with(&format!("pushed {kind} mine@sha256:")), "{pushed}");
        author
    }

    fn assert_is_in_tutorial(&self, kind: &str) {
        let source = fs::read_to_string(self.path(&format!("{kind}/src/lib.rs"))).unwrap();
        let tutorial = fs::read_to_string(repository().join(format!("docs/writing-{kind}s.md"))).unwrap();
        assert!(tutorial.contains(&source), "the tutorial shows another {kind}");
    }

    fn test(&self, plugin: &str) -> Output {
        self.plugin(&["test", plugin, "--model", SMALL])
    }

    fn plugin(&self, args: &[&str]) -> Output {
        self.run(bulkhead(self.0.path()).arg("plugin").args(args))
    }

    /// Authors share a target folder, so that the SDK's dependencies compile once.
    fn run(&self, command: &mut Command) -> Output {
        let sysroot = Command::new(repository().join("scripts/wasm-cargo")).arg("--sysroot").output();
        let tools = Path::new(stdout_of(sysroot.unwrap()).trim()).join("bin");
        let path = join_paths([tools].into_iter().chain(split_paths(&var_os("PATH").unwrap()))).unwrap();
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("authors");
        command.env("PATH", path).env("CARGO_TARGET_DIR", target).output().unwrap()
    }

    fn path(&self, file: &str) -> std::path::PathBuf {
        self.0.path().join(file)
    }

    fn edit(&self, file: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert!(text.contains(from), "{file} lacks {from}");
        fs::write(self.path(file), text.replace(from, to)).unwrap();
    }
}

#[test]
fn a_push_says_when_no_server_answers() {
    // The socket keeps its port from any other process, and does not listen.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    let folder = scratch();
    fs::write(folder.path().join("old.wasm"), released_plugin("filter")).unwrap();
    let pushed = bulkhead(folder.path()).args(["plugin", "push", "old.wasm", "--url", &address]).output();
    assert_fails(pushed.unwrap(), "no server answers");
}

#[test]
fn plugins_are_managed() {
    let server = Tiny.serve(&[]);
    let command = |args: &[&str]| server.command(&[&["plugin"], args].concat());
    fs::copy(repository().join("tests/fixtures/0.1.0/filter.wasm"), server.path("old.wasm")).unwrap();
    fs::write(server.path("config.json"), "{").unwrap();
    assert_fails(command(&["push", "old.wasm", "--config=config.json"]), "config.json must hold JSON");
    assert_fails(command(&["push", "config.json"]), "not WebAssembly");
    assert_fails(command(&["push", "old.wasm", "--name=grammar"]), "built in");
    assert_fails(command(&["push", "old.wasm", "--memory=1TiB"]), "this server allows");
    assert!(!stdout_of(command(&["ls"])).contains("old"));

    fs::write(server.path("config.json"), r#"{"do": "encode"}"#).unwrap();
    assert_fails(command(&["push", "old.wasm", "--config=config.json"]), "unknown field `do`");
    fs::write(server.path("old.wasm"), rogue_filter()).unwrap();
    stdout_of(command(&[
        "push",
        "old.wasm",
        "--config=config.json",
        "--memory=2MiB",
        "--start-ms=7000",
        "--step-ms=9",
    ]));
    let stored = server.get("/plugins/old").ok();
    assert_eq!(stored["config"], json!({ "do": "encode" }));
    assert_eq!(stored["limits"], json!({ "memory": 2 * MIB, "start_ms": 7000, "step_ms": 9 }));
    let table = stdout_of(command(&["ls"])).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(table.ends_with(&format!("old filter 1 2.0 MiB {}", stored["digest"].text())), "{table}");
    assert!(table.contains("jinja template built in"), "{table}");

    stdout_of(command(&["rm", "old"]));
    assert_fails(command(&["rm", "old"]), "there is no plugin");
}

#[test]
fn a_new_crate_has_the_whole_sdk() {
    let author = Author::new();
    stdout_of(bulkhead(author.0.path()).args(["plugin", "new", "mine"]).output().unwrap());
    for folder in ["src", "wit"] {
        let (original, copy) = (repository().join("sdk"), author.path("mine/bulkhead-sdk"));
        let diff =
            Command::new("diff").arg("-r").args([original.join(folder), copy.join(folder)]).output().unwrap();
        assert!(diff.status.success(), "{}", String::from_utf8_lossy(&diff.stdout));
    }
}

mod slow {
    use super::*;

    #[test]
    fn a_new_filter_constrains_a_request() {
        let server = Small.serve(&[]);
        let author = Author::ships("filter", &server);
        let text =
            server.generate(&tgi("Once upon a time", 32).with(json!({ "filters": [{ "name": "mine" }] })));
        assert_eq!(text.replace(|char: char| char.is_ascii_digit(), "#"), "(###) ###-####");

        let source = fs::read_to_string(author.path("filter/src/lib.rs")).unwrap();
        let tutorial = fs::read_to_string(repository().join("docs/plugins.md")).unwrap();
        assert!(
            source.lines().count() <= 30 && tutorial.contains(&source),
            "the tutorial shows another filter"
        );

        // After an x, the edited filter demands a byte that the model has no token for. No test case has
        // an x there, so only the random walks can find this dead end.
        let trap = r#"if (wanted, byte) == (b'-', b'x') { return Some(Phone(b"\x04")) } let fits"#;
        author.edit("filter/src/lib.rs", "let fits", trap);
        let output = author.test("filter");
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.starts_with("2 pass\n") && report.contains("x\": it allowed no token"), "{report}");
        assert_fails(output, "met a dead end");

        author.edit("filter/src/lib.rs", "self.0.is_empty()", "todo!(\"the ending\")");
        let report = String::from_utf8(author.test("filter").stdout).unwrap();
        let failure = report.lines().find(|line| line.starts_with("failed whole numbers")).expect(&report);
        assert!(failure.contains("panicked at src/lib.rs:") && failure.contains("the ending"), "{report}");

        author.edit("filter/src/lib.rs", "todo!", "to do");
        assert_fails(author.plugin(&["build", "filter"]), "--> src/lib.rs:");
    }

    #[test]
    fn a_new_template_renders_a_chat() {
        let server = Small.serve(&[]);
        Author::ships("template", &server);
        let chat =
            json!({ "messages": [{ "role": "user", "content": "Hi" }], "template": { "name": "mine" } });
        let rendered = server.post("/apply-template", &chat).ok();
        assert_eq!(rendered["prompt"], "user: Hi\nassistant:");
        let reply = server.post("/v1/chat/completions", &chat.with(json!({ "max_tokens": 2 }))).ok();
        assert_eq!(reply["usage"]["prompt_tokens"], rendered["tokens"].list().len());
    }

    #[test]
    fn a_new_router_chooses_the_model() {
        let copy = Small.copy();
        let server = Small.serve(&[&copy.flag("copy")]);
        Author::ships("router", &server);
        stdout_of(server.command(&["model", "add", "auto", "--router=mine"]));
        for (loaded, other) in [("copy", "s"), ("s", "copy")] {
            stdout_of(server.command(&["model", "load", loaded]));
            stdout_of(server.command(&["model", "unload", other]));
            let request = json!({ "model": "auto", "prompt": "Hi", "max_tokens": 1 });
            assert_eq!(server.post("/v1/completions", &request).ok()["model"], loaded);
        }
    }

    #[test]
    fn a_new_parser_changes_a_reply() {
        let server = Tiny.serve(&[]);
        let author = Author::ships("parser", &server);
        let forced = json!([{ "name": "grammar", "params": { "choice": ["Say swordfish."] } }]);
        let request = tgi("Hi", 32).with(json!({ "filters": forced, "parser": { "name": "mine" } }));
        assert_eq!(server.generate(&request), "Say ***.");
        author.assert_is_in_tutorial("parser");
    }

    #[test]
    fn a_new_sampler_narrows_the_choice() {
        let server = Small.serve(&[]);
        let author = Author::ships("sampler", &server);
        let hot = json!({ "parameters": { "do_sample": true, "temperature": 100, "seed": 1 } });
        let request = tgi(&counting(1, 9), 3).with(hot);
        assert_ne!(server.generate(&request), " 10");
        assert_eq!(server.generate(&request.with(json!({ "sampler": { "name": "mine" } }))), " 10");
        author.assert_is_in_tutorial("sampler");
    }

    #[test]
    fn mistakes_get_a_remedy_and_lose_no_work() {
        let author = Author::new();
        stdout_of(author.plugin(&["new", "mine"]));
        fs::write(author.path("mine/src/lib.rs"), "my work").unwrap();
        assert_fails(author.plugin(&["new", "mine", "--kind=router"]), "not empty");
        assert_eq!(fs::read_to_string(author.path("mine/src/lib.rs")).unwrap(), "my work");
        assert_fails(author.plugin(&["new", "my plugin"]), "lowercase letters");
        assert!(!author.path("my plugin").exists());
        assert_fails(author.plugin(&["build"]), "bulkhead plugin new");
        assert_fails(author.plugin(&["test"]), "bulkhead plugin new");

        // Like a rustc without the Wasm target, this script names a folder that does not exist.
        let rustc = author.path("rustc");
        fs::write(&rustc, "#!/bin/sh\necho no-such-folder\n").unwrap();
        fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();
        let build = |key, value: &Path| {
            bulkhead(author.0.path()).args(["plugin", "build", "mine"]).env(key, value).output().unwrap()
        };
        assert_fails(build("RUSTC", &rustc), "rustup target add wasm32-unknown-unknown");
        assert_fails(build("PATH", &author.path("mine")), "cargo is not on PATH");
    }

    #[test]
    fn crates_of_one_name_are_not_taken_for_each_other() {
        let author = Author::new();
        let build = |dir| fs::read(stdout_of(author.plugin(&["build", dir])).trim()).unwrap();
        stdout_of(author.plugin(&["new", "a/namesake", "--kind=filter"]));
        stdout_of(author.plugin(&["new", "b/namesake", "--kind=router"]));
        let [first, other, again] = ["a/namesake", "b/namesake", "a/namesake"].map(build);
        assert!(first != other && first == again);
    }
}
