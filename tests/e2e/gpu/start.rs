//! Which devices a server takes, and what it says when it cannot have them.

use std::process::Command;

use super::*;

fn device_names(server: &Server) -> Value {
    server.status()["devices"].each("name")
}

#[cfg(target_os = "linux")]
#[test]
fn the_binary_links_no_cuda_library() {
    let libraries = stdout_of(Command::new("ldd").arg(env!("CARGO_BIN_EXE_bulkhead")).output().unwrap());
    assert!(libraries.contains("libc.so"), "{libraries}");
    assert!(!libraries.contains("libcu") && !libraries.contains("libnv"), "{libraries}");
}

#[test]
fn without_a_driver_auto_takes_the_cpu_and_cuda_says_what_is_missing() {
    // The dynamic loader stops at an empty library, so these files hide any real driver.
    let folder = scratch();
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    let env = vec![("LD_LIBRARY_PATH", folder.path().into())];
    let mut serve = bulkhead(folder.path());
    serve.envs(env.clone()).args(["serve", "--port=0", "--device=cuda", "--model", &tiny("llama3")]);
    assert_fails(serve.output().unwrap(), "driver is missing");

    let server = Server::with_driver(env, "", &["--model", &tiny("llama3")]);
    let log = server.log();
    assert!(
        log.lines().any(|line| line.contains("using the CPU") && line.contains("driver is missing")),
        "{log}"
    );
    assert_eq!(
        (device_names(&server), &server.status()["models"][0]["device"]),
        (json!(["cpu"]), &json!("cpu"))
    );
}

#[test]
fn a_model_can_name_only_the_servers_own_gpu() {
    let fixture = GpuFixture::new(2, &["--device=cpu"]);
    let on = |device| fixture.server.put("/models/m", &json!({ "source": tiny("qwen2"), "device": device }));
    on("cuda:1").fails(422, &["runs on cpu", "--device cuda:1"]);
    on("tpu").fails(422, &["`device` must be auto, cpu, cuda or cuda:N"]);
    assert_eq!(fixture.server.status().get("gpu_memory"), None);
    assert_eq!(fixture.gpu.counts().allocations, 0);
}

mod slow {
    use super::*;

    #[test]
    fn auto_takes_every_gpu_that_passes_and_says_why_not_the_others() {
        let too_old = Device { compute_capability: (7, 0), ..Device::default() };
        let fixture = GpuFixture::on(&[Device::default(), too_old, Device::with_memory(2 << 30)], &[]);
        assert_eq!(device_names(&fixture.server), json!(["cpu", "cuda:0", "cuda:2"]));
        let log = fixture.server.log();
        assert!(
            ["using cuda:0", "not using cuda:1: ", "using cuda:2"].iter().all(|part| log.contains(part)),
            "{log}"
        );
        assert_eq!(fixture.ledger("budget"), fixture.idle_free_bytes / 10 * 9);
    }

    #[test]
    fn named_gpus_get_a_budget_each() {
        let fixture = GpuFixture::new(3, &["--device=cuda:0,cuda:2", "--gpu-memory=1GiB", "--backend=cpu"]);
        let status = fixture.server.status();
        assert_eq!(status["devices"].each("name"), json!(["cpu", "cuda:0", "cuda:2"]));
        assert_eq!(status["devices"].each("memory").each("budget").list()[1..], [1024 * MIB, 1024 * MIB]);
        assert_eq!(status["devices"][0]["memory"], status["memory"]);
        assert_eq!(status["gpu_memory"]["budget"], 2048 * MIB);
        assert_eq!(fixture.stand_in.gpu(1).counts().allocations, 0);
        let elsewhere = json!({ "source": tiny("qwen2"), "device": "cuda:1" });
        fixture.server.put("/models/m", &elsewhere).fails(422, &["runs on cuda:0,cuda:2", "--device cuda:1"]);

        fixture.add("m", &tiny("qwen2"));
        fixture.complete(&tiny_completion("m", 10, 4, 3));
        let ps = stdout_of(fixture.server.command(&["ps"]));
        assert!(ps.contains("\ncuda:0  ") && ps.contains("\ncuda:2  "), "{ps}");
        assert!(ps.lines().any(|row| row.starts_with("m ") && row.ends_with(" cuda:2")), "{ps}");
        let metrics = fixture.server.request("GET", "/metrics").send().unwrap().text().unwrap();
        for series in [
            format!("bulkhead_memory_budget_bytes{{device=\"gpu\"}} {}\n", 2048 * MIB),
            format!("bulkhead_device_memory_budget_bytes{{device=\"cuda:2\"}} {}\n", 1024 * MIB),
            format!(
                "bulkhead_device_memory_bytes{{device=\"cuda:2\",kind=\"weights\"}} {}\n",
                fixture.ledger("weights")
            ),
            "bulkhead_device_steps_total{device=\"cuda:2\"} 3\n".into(),
        ] {
            assert!(metrics.contains(&series), "{series} is not in {metrics}");
        }
    }

    #[test]
    fn a_wrong_list_of_devices_is_named() {
        let stand_in = StandIn::new(&[Device::default()]);
        for (flags, part) in [
            (["--device=cuda:0,cuda:0", "--backend=auto"], "lists cuda:0 twice"),
            (["--device=cuda:0,cpu", "--backend=auto"], "may list only GPUs"),
            (["--device=cuda:0,", "--backend=auto"], "must be auto, cpu, cuda or cuda:N"),
            (["--device=simulated", "--backend=auto"], "must be auto, cpu, cuda or cuda:N"),
            (["--device=cuda:7", "--backend=auto"], "names cuda:7, which cannot be used"),
            (["--device=cuda:0,1", "--backend=auto"], "several GPUs are written cuda:0,cuda:1"),
            (["--device=cuda", "--gpu-memory=5GiB"], "but cuda:0 has 4.0 GiB"),
        ] {
            let folder = scratch();
            let mut serve = bulkhead_with_driver(folder.path(), &stand_in.env());
            assert_fails(serve.args(["serve", "--port=0"]).args(flags).output().unwrap(), part);
        }
        assert_eq!(stand_in.violations(), [""; 0]);
    }

    #[test]
    fn doctor_checks_each_gpu() {
        let (stand_in, folder) = (StandIn::new(&[Device::default(); 2]), scratch());
        let report =
            stdout_of(bulkhead_with_driver(folder.path(), &stand_in.env()).arg("doctor").output().unwrap());
        for gpu in ["cuda:0", "cuda:1"] {
            let lines: Vec<_> = report.lines().filter(|line| line.starts_with(gpu)).collect();
            assert!(lines[1].ends_with("free of 4.0 GiB") && lines.len() > 2, "{report}");
            assert!(lines[2..].iter().all(|line| line.ends_with("passed, and is used")), "{report}");
        }
        assert_eq!(stand_in.violations(), [""; 0]);
    }

    #[test]
    fn kernels_can_be_skipped_by_name_and_a_misspelt_one_stops_the_start() {
        let (stand_in, folder) = (StandIn::new(&[Device::default()]), scratch());
        let skipping = |names: &str| [stand_in.env(), vec![("BULKHEAD_SKIP_KERNELS", names.into())]].concat();
        let mut serve = bulkhead_with_driver(folder.path(), &skipping("atention"));
        assert_fails(
            serve.args(["serve", "--port=0", "--model", &tiny("llama3")]).output().unwrap(),
            "\"atention\"",
        );

        let request = tiny_completion("m", 10, 40, 8).with(json!({ "temperature": 1, "seed": 3 }));
        let [fast, plain] = ["", "Attention, product,sampling"].map(|names| {
            let server = Server::with_driver(
                skipping(names),
                &format!("[models.m]\nsource = '{}'", tiny("llama3")),
                &[],
            );
            let before = stand_in.gpu(0).counts();
            let text = server.post("/v1/completions", &request).ok()["choices"][0]["text"].take();
            (
                text,
                (stand_in.gpu(0).counts() - before).bytes_to_host,
                server.log().matches("kernel is not used").count(),
            )
        });
        assert!(
            fast.0 == plain.0 && fast.1 < plain.1 && (fast.2, plain.2) == (0, 3),
            "{fast:?} and {plain:?}"
        );
        assert_eq!(stand_in.violations(), [""; 0]);
    }

    #[test]
    fn bench_engine_runs_on_the_gpu() {
        let (stand_in, folder) = (StandIn::new(&[Device::default()]), scratch());
        let mut bench = bulkhead_with_driver(folder.path(), &stand_in.env());
        bench.args([
            "bench",
            "engine",
            "--json",
            "--context=64",
            "--device=cuda",
            "--model",
            &tiny("llama3"),
        ]);
        let figures: Value = serde_json::from_str(&stdout_of(bench.output().unwrap())).unwrap();
        assert!(
            ["prefill_64", "decode_at_64"].iter().all(|work| figures[work].as_f64() > Some(0.0)),
            "{figures}"
        );
        assert!(stand_in.gpu(0).counts().graph_launches > 0);
        assert_eq!(stand_in.violations(), [""; 0]);
    }
}
