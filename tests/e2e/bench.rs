//! `bulkhead bench`. These check what is counted, and never how long it takes.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use crate::support::*;

fn bench(args: &[&str]) -> Output {
    bulkhead(scratch().path()).arg("bench").args(args).output().unwrap()
}

#[track_caller]
fn figures(output: Output) -> Value {
    let figures: Value = serde_json::from_str(&stdout_of(output)).unwrap();
    assert!(figures.as_object().unwrap().values().all(|figure| figure.as_f64() >= Some(0.0)), "{figures}");
    figures
}

fn names(figures: &Value) -> Vec<&str> {
    figures.as_object().unwrap().keys().map(String::as_str).collect()
}

/// Runs `bench serve` on a server that answers every request with `body`, a byte at a time.
fn serve_canned(content_type: &'static str, body: &'static str) -> Output {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("--url={}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().map(Result::unwrap) {
            let mut request = BufReader::new(&socket);
            let headers = request.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let length =
                headers.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<usize>().ok()).sum();
            request.read_exact(&mut vec![0; length]).unwrap();
            socket.set_nodelay(true).unwrap();
            let reply =
                format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: {content_type}\r\n\r\n{body}");
            _ = reply.bytes().try_for_each(|byte| socket.write_all(&[byte]));
        }
    });
    bench(&["serve", &url, "--json", "--model=m", "--clients=1", "--requests=2"])
}

#[test]
fn serve_reads_other_servers_streams() {
    let stream = |body| serve_canned("text/event-stream; charset=utf-8", body);
    let packed = stream(concat!(
        ": ping\r\n\r\n",
        "data:{\"choices\": [{\"text\": \"é b c\"}], \"usage\": {\"completion_tokens\": 0}}\r\n\r\n",
        "data:{\"choices\": [{\"text\": \" d e f\"}], \"usage\": {\"completion_tokens\": 6}}\r\n\r\n",
        "data:{\"choices\": [{\"text\": \"\", \"finish_reason\": \"length\"}], \"usage\": null}\r\n\r\n",
    ));
    assert_eq!(figures(packed)["mean_output_tokens"], 6.0);

    let uncounted = stream(concat!(
        "data: {\"choices\": [{\"delta\": {\"role\": \"assistant\", \"content\": \"\"}}]}\n\n",
        "data: {\"choices\": [{\"delta\": {\"reasoning_content\": \"a\"}}]}\n\n",
        "data: {\"choices\": [{\"delta\": {\"content\": \"b\"}}]}\n\ndata: [DONE]\n\n",
    ));
    assert!(String::from_utf8_lossy(&uncounted.stderr).contains("reports no usage"));
    assert_eq!(figures(uncounted)["mean_output_tokens"], 2.0);

    assert_fails(
        stream("data: {\"choices\": [{\"text\": \"a\"}]}\n\n"),
        "neither a finish reason nor [DONE]",
    );
    assert_fails(stream("data: {\"error\": {\"message\": \"\\u001b[2J\"}}\n\n"), r#"failed: "\u{1b}[2J""#);
    assert_fails(stream("data: [DONE]\n\n"), "no reply had any text");
    assert_fails(serve_canned("text/html", "<p>Welcome"), "not a stream of events: <p>Welcome");
}

mod slow {
    use super::*;

    #[test]
    fn swap_needs_two_models() {
        let swap =
            |flags: &[&str]| bench(&[&["swap", "--json", "--rounds=1", "--model", SMALL], flags].concat());
        assert_eq!(names(&figures(swap(&["--other", Small.copy().path()]))), ["swap_seconds"]);
        assert_fails(swap(&[]), "nothing swapped");
    }

    #[test]
    fn engine_gives_each_speed_with_its_limit() {
        let engine = |flags: &[&str]| bench(&[&["engine", "--model", SMALL], flags].concat());
        let plain = figures(engine(&["--json"]));
        let works = ["prefill_512", "decode_batch_1", "decode_batch_8", "decode_batch_32"];
        assert_eq!(names(&plain)[..4], works);
        assert_eq!(names(&plain)[4..8], works.map(|work| format!("{work}_limit")));
        assert_eq!(names(&plain)[8..], ["read_gb_per_second", "float_gflops", "int8_gops"]);

        let table = stdout_of(engine(&["--context=64", "--quantize=q8"]));
        let works: Vec<_> =
            table.lines().filter(|row| row.contains("% of ")).flat_map(|row| row.split(' ').next()).collect();
        assert_eq!(works, ["prefill_64", "decode_at_64"]);
        assert_fails(engine(&["--context=100000"]), "context");
    }

    #[test]
    fn serve_counts_what_the_server_counts() {
        let server = Small.serve(&["--api-key=user", "--admin-key=admin"]);
        let url = format!("--url=http://{}/v1/", server.address);
        let serve = |flags: &[&str]| {
            let load = [
                "serve",
                &url,
                "--json",
                "--clients=2",
                "--requests=3",
                "--prompt-tokens=48",
                "--output-tokens=5",
            ];
            bench(&[&load, flags].concat())
        };
        let tokens =
            || Reply::to(server.request("GET", "/status").bearer_auth("admin")).ok()["tokens"].take();
        let endless = r#"--extra-body={"logit_bias": {"2": -100}}"#;

        let plain = figures(serve(&["--key=user", endless]));
        assert_eq!([&plain["requests"], &plain["mean_output_tokens"]], [3.0, 5.0]);
        let prompt_tokens = plain["mean_prompt_tokens"].as_f64().unwrap();
        assert!((46.0..=50.0).contains(&prompt_tokens), "{plain}");
        assert!(plain["first_token_p50_ms"].as_f64() <= plain["first_token_p99_ms"].as_f64());
        assert!(plain["between_tokens_p50_ms"].as_f64() > Some(0.0));
        // The server's counts include the warm-up request, and no prompt came from the prefix cache.
        assert_eq!(tokens()["generated"], 4 + 3 * 5);
        assert!(tokens()["prefilled"].number() >= 4 * 46);

        let chat = figures(serve(&["--key=user", endless, "--chat"]));
        assert_eq!(chat["mean_output_tokens"], 5.0);
        assert!(chat["mean_prompt_tokens"].as_f64() > Some(prompt_tokens));

        assert_fails(serve(&[]), "give --key");
        assert_fails(serve(&["--key=user", "--model=absent"]), "404 Not Found");
        assert_fails(serve(&["--key=user", r#"--extra-body={"top_p": 7}"#]), "top_p");
        assert_fails(serve(&[r#"--extra-body={"n": 4}"#]), "--clients");
        assert_fails(serve(&["--extra-body=[]"]), "not a JSON object");
    }

    /// A soak that runs in `folder` and shares the compiled plugins of the other tests.
    fn soak(folder: &Path, flags: &[&str], server_flags: &[&str]) -> Command {
        let mut command = bulkhead(folder);
        command.args(["bench", "soak", "--json"]).args(flags).arg("--").args(server_flags);
        command.arg("--cache-dir").arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        command
    }

    #[track_caller]
    fn assert_covers_everything(report: &Value) {
        let all = |key: &str| report[key].as_object().unwrap().values();
        assert!(all("clients").all(|counts| counts["passed"].number() > 0), "{report}");
        assert!(all("clients").all(|counts| counts["first_fault"].is_null()), "{report}");
        let evictions = [&report["evictions"], &report["adapter_evictions"]];
        let mut counts = all("plugin_instances").chain(all("team_requests")).chain(evictions);
        assert!(counts.all(|count| count.number() > 0), "{report}");
        assert_eq!(["clients", "plugin_instances", "team_requests"].map(|key| all(key).count()), [15, 5, 3]);
    }

    #[test]
    fn a_healthy_server_passes_the_soak() {
        let (folder, copy) = (scratch(), Small.copy());
        let flags =
            ["--duration=1s", "--timeout=10m", "--memory=500MiB", "--model", SMALL, "--model", copy.path()];
        let report: Value =
            serde_json::from_str(&stdout_of(soak(folder.path(), &flags, &[]).output().unwrap())).unwrap();
        assert_eq!(report["passed"], true);
        assert_covers_everything(&report);
        assert!(report["peak_resident_bytes"].number() > 256 * MIB, "{report}");
        assert!(fs::read_to_string(folder.path().join("soak.svg")).unwrap().contains("Budget: 500 MiB"));
    }

    #[test]
    fn a_soak_ends_after_its_requests_and_compares_resident_memory() {
        let (folder, llama, qwen) = (scratch(), tiny("llama3"), tiny("qwen3"));
        // The models are evicted only if the server gets this file as well as the soak's own tables.
        fs::write(folder.path().join("mine.toml"), "max_loaded_models = 1").unwrap();
        let flags = ["--requests=300", "--baseline=100", "--clients=2", "--model", &llama, "--model", &qwen];
        let output = soak(folder.path(), &flags, &["--config", "mine.toml"]).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        let report: Value = serde_json::from_slice(&output.stdout).expect(&log);
        assert_covers_everything(&report);
        let growth = |key: &str| report["growth"][key].number();
        assert_eq!([growth("baseline_requests"), report["requests"].number()], [100, 300]);
        // After so few requests the server is still warming up, so either verdict may be the right one.
        let is_flat = growth("final_resident_bytes") <= growth("baseline_resident_bytes") + 16 * MIB;
        assert_eq!(output.status.success(), is_flat, "{log}");
    }

    #[test]
    fn a_soak_fails_if_nothing_was_evicted_or_time_ran_out() {
        let (folder, llama) = (scratch(), tiny("llama3"));
        let flags = ["--requests=1000000", "--duration=1ms", "--model", &llama];
        let output = soak(folder.path(), &flags, &[]).output().unwrap();
        assert_fails(output.clone(), "no model was evicted");
        assert_fails(output.clone(), "no adapter was evicted");
        assert_fails(output, " of 1000000 requests");
    }

    #[test]
    fn refusals_and_hangs_fail_the_soak() {
        let folder = scratch();
        let run = |flags: &[&str], server_flags| {
            soak(folder.path(), &[flags, &["--model", SMALL]].concat(), server_flags).output().unwrap()
        };
        let refused = run(&["--duration=1s", "--timeout=10m"], &["--max-input-tokens=190"]);
        assert_eq!(serde_json::from_slice::<Value>(&refused.stdout).unwrap()["passed"], false);
        assert_fails(refused, "long_prompt: the server answered 400");
        assert_fails(run(&["--duration=1s", "--timeout=1ms"], &[]), "plain: a request hung");
        assert_fails(run(&["--memory=100MiB"], &[]), "the server did not start");
        assert_fails(run(&["--plot=absent/soak.svg"], &[]), "cannot write the --plot");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_server_that_dies_fails_the_soak() {
        let folder = scratch();
        let log = folder.path().join("log");
        let mut soak = soak(folder.path(), &["--model", &tiny("llama3")], &[])
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let log = || fs::read_to_string(&log).unwrap();
        wait_for("the clients to start", || {
            assert!(soak.try_wait().unwrap().is_none(), "{}", log());
            log().contains(" resident, ")
        });
        let [server] = Process(soak.id()).children()[..] else { panic!("the soak has one child") };
        server.signal("KILL");
        assert_eq!(soak.wait().unwrap().code(), Some(1));
        assert!(log().contains("the server stopped answering"), "{}", log());
    }
}
