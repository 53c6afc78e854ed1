//! What containers and clusters do to a server: variables, host names and probes of `/info`.

use std::fs;
use std::net::TcpListener;
use std::process::Output;

use crate::support::*;

/// Runs a server whose model is missing, so that it ends even if it accepts its settings.
fn serve(toml: &str, variables: &[(&str, &str)]) -> Output {
    let folder = scratch();
    fs::write(folder.path().join("bulkhead.toml"), toml).unwrap();
    let mut command = bulkhead(folder.path());
    command.args(["serve", "--config=bulkhead.toml", "--model=./none"]);
    command.envs(variables.iter().copied()).output().unwrap()
}

#[test]
fn a_service_link_leaves_the_port_to_the_file() {
    // The port is taken, so the error shows which port the server chose.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    for link in ["tcp://10.0.0.7:8080", "udp://10.0.0.7:53", "tcp://[fd00::7]:8080"] {
        let variables = [
            ("BULKHEAD_PORT", link),
            ("BULKHEAD_PORT_8080_TCP", link),
            ("BULKHEAD_PORT_8080_TCP_PORT", "8080"),
            ("BULKHEAD_SERVICE_HOST", "10.0.0.7"),
            ("BULKHEAD_SERVICE_PORT", "8080"),
            ("BULKHEAD_NAME", "/web/bulkhead"),
            ("BULKHEAD_ENV_BULKHEAD_HOST", "0.0.0.0"),
        ];
        let output = serve(&format!("port = {}", address.port()), &variables);
        assert_fails(output.clone(), &format!("ignoring BULKHEAD_PORT={link}"));
        assert_fails(output, &format!("cannot listen on {address}"));
    }
    assert_fails(serve("port = 0", &[("BULKHEAD_PORT", &address.port().to_string())]), "cannot listen");
    assert_fails(serve("port = 0", &[("BULKHEAD_PORT", "http")]), "\"http\" in BULKHEAD_PORT");
}

#[test]
fn an_empty_variable_is_not_set_unless_it_is_a_key() {
    let folder = scratch();
    let help = stdout_of(bulkhead(folder.path()).args(["serve", "--help"]).output().unwrap());
    let names = help.split("[env: ").skip(1).map(|rest| rest.split(['=', ']']).next().unwrap());
    let (keys, others): (Vec<_>, Vec<_>) = names.partition(|name| name.ends_with("_KEY"));
    assert!(keys.len() == 3 && others.len() > 15, "{help}");

    let mut variables: Vec<_> = others.iter().chain(&["BULKHEAD_LOG"]).map(|&name| (name, "")).collect();
    let toml = "port = 0\ndata_dir = 'kept'\ncache_dir = 'compiled'";
    let output = serve(toml, &variables);
    assert_fails(output.clone(), "using the CPU");
    assert_fails(output, "cannot load the default model");
    assert_fails(serve(&format!("{toml}\nthreads = 0"), &variables), "line 4: `threads`");
    for (key, advice) in keys.into_iter().zip(["a key is empty", "a key is empty", "TEAM=KEY"]) {
        variables.push((key, ""));
        assert_fails(serve(toml, &variables), advice);
        variables.pop();
    }
}

#[test]
fn a_keyless_server_answers_to_the_names_that_it_is_given() {
    let get = |server: &Server, host: &str| Reply::to(server.request("GET", "/status").header("host", host));
    let server = Tiny.serve(&["--allow-host=Host.Docker.Internal", "--allow-host=my_llm:80, llm.lan.,"]);
    for host in ["host.docker.internal", "HOST.docker.internal.:8080", "my_llm:8080", "llm.lan", "localhost"]
    {
        get(&server, host).ok();
    }
    for name in ["docker.internal", "a.host.docker.internal", "host.docker.internal.example"] {
        get(&server, &format!("{name}:8080")).fails(403, &[&format!("--allow-host {name}")]);
    }
    let from_page = |origin: &str| {
        Reply::to(server.request("GET", "/status").header("host", "llm.lan").header("origin", origin))
    };
    from_page("http://llm.lan").ok();
    from_page("http://other.example").fails(403, &["--allow-origin"]);

    get(&Tiny.serve_with("allow_host = '*'", &[]), "host.docker.internal").ok();
    for wrong in ["http://llm.lan", "*.lan", ".lan", "a b"] {
        assert_fails(serve("port = 0", &[("BULKHEAD_ALLOW_HOST", wrong)]), "--allow-host takes");
    }
}

#[test]
fn info_has_every_field_that_tgi_has() {
    let info = Tiny.serve(&["--max-input-tokens=100"]).get("/info").ok();
    let fields = "model_id model_sha model_pipeline_tag max_concurrent_requests max_best_of \
        max_stop_sequences max_input_tokens max_total_tokens validation_workers max_client_batch_size \
        router version sha docker_label";
    assert_eq!(fields.split(' ').find(|&field| info.get(field).is_none()), None);
    assert!(info["validation_workers"].number() > 0);
    assert_eq!(info["max_input_length"], 100);
}
