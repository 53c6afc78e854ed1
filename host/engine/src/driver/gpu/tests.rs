//! The candle back end on a simulated device, whose memory the tests take away as another process would.

use futures::future::join_all;

use crate::{
    Backend, Config, Device, Engine, Error, ErrorKind, EvictionReason, MemoryStatus, ModelOptions, Request,
};

const LIMIT_BYTES: u64 = 1 << 30;

struct Rig {
    engine: Engine,
    _cache: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let tiny = |name: &str| {
            (
                name.into(),
                ModelOptions::new(format!("{}/../../tests/data/tiny/{name}", env!("CARGO_MANIFEST_DIR"))),
            )
        };
        let cache = tempfile::tempdir().unwrap();
        let config = Config {
            models: ["llama3", "qwen2", "t5"].map(tiny).into(),
            device: Device::Simulated,
            backend: Backend::Candle,
            gpu_memory_bytes: Some(LIMIT_BYTES),
            cache_dir: Some(cache.path().into()),
            threads: Some(1),
            ..Config::default()
        };
        Self { engine: Engine::new(config).unwrap(), _cache: cache }
    }

    fn memory(&self) -> MemoryStatus {
        self.engine.status().unwrap().gpu_memory.unwrap()
    }

    /// Takes all of the device but `bytes`.
    fn leave(&self, bytes: u64) {
        let runtime = &self.engine.0.driver.gpu.as_ref().unwrap().runtime;
        runtime.take_from_simulated(runtime.device_memory().unwrap().total_bytes.saturating_sub(bytes));
    }

    fn allocated_bytes(&self) -> u64 {
        let gpu = self.engine.0.driver.gpu.as_ref().unwrap();
        gpu.runtime.device_memory().unwrap().total_bytes - gpu.free_bytes()
    }

    /// The ids of the reply, and how many of the prompt's tokens have a score.
    async fn ask(&self, model: &str, first: u32) -> Result<(Vec<u32>, usize), Error> {
        let mut request = Request::new(crate::Input::Tokens((first..first + 40).collect()));
        request.model = Some(model.into());
        request.max_new_tokens = Some(60);
        request.prompt_logprobs = model != "t5";
        request.sampling.temperature = Some(0.0);
        let reply = self.engine.generate(request).await?.collect().await?;
        Ok((reply.tokens.iter().map(|token| token.id).collect(), reply.prompt.len()))
    }
}

#[tokio::test]
async fn unloading_gives_everything_back_to_the_driver() {
    let rig = Rig::new();
    for model in ["llama3", "t5"] {
        rig.ask(model, 10).await.unwrap();
        assert!((rig.memory().weights / 2..=rig.memory().used).contains(&rig.allocated_bytes()));
        assert_eq!(rig.engine.status().unwrap().memory.weights, 0);
        rig.engine.unload(model).await.unwrap();
        assert_eq!((rig.memory().used, rig.allocated_bytes()), (0, 0));
    }
}

#[tokio::test]
async fn a_load_that_finds_the_gpu_full_evicts_and_tries_again() {
    let rig = Rig::new();
    let expected = rig.ask("qwen2", 10).await.unwrap();
    let alone_bytes = rig.memory().used;
    rig.engine.unload("qwen2").await.unwrap();
    rig.ask("llama3", 10).await.unwrap();
    rig.leave(alone_bytes.max(rig.memory().used) / 4 * 5);

    assert_eq!(rig.ask("qwen2", 10).await.unwrap(), expected);
    let evictions = rig.engine.status().unwrap().evictions;
    assert_eq!(evictions.iter().map(|eviction| &eviction.model).collect::<Vec<_>>(), ["llama3"]);
    assert!([EvictionReason::GpuMemoryTaken, EvictionReason::Memory].contains(&evictions[0].reason));
    assert!(rig.memory().budget < 2 * alone_bytes);
}

#[tokio::test]
async fn steps_that_find_the_gpu_full_are_run_again_with_the_same_result() {
    let ask_all = async |rig: &Rig| {
        let replies = join_all((0..48).map(|client| rig.ask("llama3", 10 + client))).await;
        replies.into_iter().map(Result::unwrap).collect::<Vec<_>>()
    };
    let roomy = Rig::new();
    let expected = ask_all(&roomy).await;
    let memory = roomy.memory();

    let rig = Rig::new();
    rig.leave(memory.used - memory.prefix_cache / 2);
    assert_eq!(ask_all(&rig).await, expected);
    assert!(rig.memory().budget < memory.used);
    assert!(rig.engine.status().unwrap().preemptions > 0);
}

#[tokio::test]
async fn a_gpu_with_no_room_says_so_and_recovers() {
    let rig = Rig::new();
    rig.leave(1 << 10);
    let error = rig.ask("llama3", 10).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert!(error.to_string().contains("another process"), "{error}");

    rig.leave(u64::MAX);
    tokio::time::sleep(super::RECHECK_INTERVAL).await;
    rig.ask("llama3", 10).await.unwrap();
    assert_eq!(rig.memory().budget, LIMIT_BYTES);
}
