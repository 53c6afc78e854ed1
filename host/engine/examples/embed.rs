//! Two models in a budget that holds one: the engine swaps them as they are asked for.
//!
//! `cargo run --release -p bulkhead-engine --example embed`

use bulkhead_engine::{Config, Engine, Error, ModelOptions, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    bulkhead_engine::init();
    Ok(tokio::runtime::Runtime::new()?.block_on(run())?)
}

async fn run() -> Result<(), Error> {
    let mut config = Config::default();
    config.memory_bytes = Some(900 << 20);
    let engine = Engine::new(config)?;
    engine.add_model("small", ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct")).await?;
    engine.add_model("large", ModelOptions::new("HuggingFaceTB/SmolLM2-360M-Instruct")).await?;

    for name in ["small", "large"] {
        let mut request = Request::new("The capital of France is");
        request.model = Some(name.into());
        request.max_new_tokens = Some(8);
        let mut generation = engine.generate(request).await?;
        print!("{name}:");
        while let Some(update) = generation.next().await {
            print!("{}", update?.text());
        }
        println!();
    }

    engine.unload("large").await?;
    for model in engine.status()?.models {
        println!("{}: {:?}, {} loads, {} evictions", model.name, model.state, model.loads, model.evictions);
    }
    Ok(())
}
