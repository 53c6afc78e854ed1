//! The candle back end on a simulated device, whose memory the tests take away as another process would.

use std::time::Duration;

use bulkhead_engine::*;
use futures::future::join_all;
use libtest_mimic::{Arguments, Trial};

const LIMIT_BYTES: u64 = 4 << 30;

fn main() {
    init();
    macro_rules! trials {
        ($($test:ident,)*) => {
            vec![$(Trial::test(stringify!($test), || {
                tokio::runtime::Runtime::new()?.block_on($test());
                Ok(())
            })),*]
        };
    }
    let trials = trials![
        unloading_gives_everything_back_to_the_driver,
        a_load_that_finds_the_gpu_full_evicts_and_tries_again,
        steps_that_find_the_gpu_full_are_run_again_with_the_same_result,
        a_gpu_with_no_room_says_so_and_recovers,
        a_reply_that_lacks_room_only_for_now_may_be_asked_for_again,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

struct Rig {
    engine: Engine,
}

impl Rig {
    fn new() -> Self {
        let tiny = |name: &str| {
            (
                name.into(),
                ModelOptions::new(format!("{}/../../tests/data/tiny/{name}", env!("CARGO_MANIFEST_DIR"))),
            )
        };
        let mut config = Config::default();
        config.models = ["llama3", "t5"].map(tiny).into();
        config.device = Device::Simulated;
        config.gpu_memory_bytes = Some(LIMIT_BYTES);
        config.cache_dir = Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/cache").into());
        config.threads = Some(1);
        Self { engine: Engine::new(config).unwrap() }
    }

    /// `a`, which is loaded, and `b`. A tiny model is nearly all workspace, so two always fit.
    async fn with_real_models() -> Self {
        let rig = Self::new();
        for (name, dtype) in [("a", DType::Bf16), ("b", DType::F16)] {
            let mut options = ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
            options.dtype = Some(dtype);
            rig.engine.add_model(name, options).await.unwrap();
        }
        rig.engine.load("a").await.unwrap();
        rig
    }

    fn memory(&self) -> MemoryStatus {
        self.engine.status().unwrap().gpu_memory.unwrap()
    }

    /// Takes all of the device but `bytes`.
    fn leave(&self, bytes: u64) {
        let runtime = tools::gpu_runtime(&self.engine).unwrap();
        runtime.take_from_simulated(runtime.device_memory().unwrap().total_bytes.saturating_sub(bytes));
    }

    fn allocated_bytes(&self) -> u64 {
        tools::gpu_runtime(&self.engine).unwrap().device_memory().unwrap().held_bytes
    }

    /// The ids of the reply, and how many of the prompt's tokens have a score.
    async fn ask(&self, model: &str, first: u32) -> Result<(Vec<u32>, usize), Error> {
        let mut request = Request::new(Input::Tokens((first..first + 40).collect()));
        request.model = Some(model.into());
        request.max_new_tokens = Some(60);
        request.prompt_logprobs = model != "t5";
        request.sampling.temperature = Some(0.0);
        let reply = self.engine.generate(request).await?.collect().await?;
        Ok((reply.tokens.iter().map(|token| token.id).collect(), reply.prompt.len()))
    }
}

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

async fn a_load_that_finds_the_gpu_full_evicts_and_tries_again() {
    let rig = Rig::with_real_models().await;
    let alone = rig.memory();
    let left_bytes = alone.used + alone.weights / 2;
    rig.leave(left_bytes);

    rig.engine.load("b").await.unwrap();
    let evictions = rig.engine.status().unwrap().evictions;
    let evicted: Vec<_> = evictions.iter().map(|eviction| (&*eviction.model, eviction.reason)).collect();
    assert_eq!(evicted, [("a", EvictionReason::Memory)]);
    assert!((alone.used..left_bytes).contains(&rig.memory().budget));
}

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

async fn a_reply_that_lacks_room_only_for_now_may_be_asked_for_again() {
    let rig = Rig::with_real_models().await;
    rig.leave(rig.memory().used + (64 << 20));
    rig.engine.load("b").await.unwrap();

    let mut request = Request::new("Once");
    (request.model, request.max_new_tokens) = (Some("b".into()), Some(8000));
    let error = rig.engine.generate(request).await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert!(error.to_string().contains("room for 8001 tokens"), "{error}");
}

async fn a_gpu_with_no_room_says_so_and_recovers() {
    let rig = Rig::new();
    rig.leave(1 << 10);
    let error = rig.ask("llama3", 10).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overloaded);
    assert!(error.to_string().contains("another process"), "{error}");

    rig.leave(u64::MAX);
    // The driver is asked at most once a second.
    tokio::time::sleep(Duration::from_secs(1)).await;
    rig.ask("llama3", 10).await.unwrap();
    assert_eq!(rig.memory().budget, LIMIT_BYTES);
}
