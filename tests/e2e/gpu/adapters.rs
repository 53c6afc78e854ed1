//! LoRA adapters on a GPU.

use super::*;
use crate::reference::{EXACT_TOLERANCE, assert_matches, cases};
use crate::retrieval::{embed, tiny_retriever, words};

on_one_and_two_gpus! {
    adapters_match_peft_in_one_batch_and_swap_within_the_gpu_budget,
}

fn adapter_folder(name: &str) -> String {
    tiny(&format!("../adapters/{name}"))
}

/// A server with a name for each case's adapter, all on one tiny Llama.
fn with_adapters(gpus: usize, flags: &[&str], cases: &[Value]) -> GpuFixture {
    let fixture = GpuFixture::new(gpus, flags);
    for name in cases.iter().map(|case| case["model"].text()) {
        let base = json!({ "source": tiny("llama3"), "dtype": "f32", "device": fixture.gpu_name() });
        fixture.add_with(name, base.with(json!({ "adapter": adapter_folder(name) })));
    }
    fixture
}

fn adapters_match_peft_in_one_batch_and_swap_within_the_gpu_budget(gpus: usize) {
    let cases = cases("adapters/greedy.jsonl");
    let names = Vec::from_iter(cases.iter().map(|case| case["model"].text()));
    let ask_all = |fixture: &GpuFixture| {
        concurrently(cases.len(), |index| assert_matches(&fixture.server, &cases[index], EXACT_TOLERANCE));
        fixture.server.wait_until_idle()["adapters"]["evictions"].number()
    };

    let roomy = with_adapters(gpus, &[], &cases);
    roomy.load(names[0]);
    let (used_bytes, allocated_bytes) = (roomy.ledger("used"), roomy.allocated_bytes());
    names.iter().for_each(|name| roomy.load(name));
    let sizes =
        Vec::from_iter(names.iter().map(|name| roomy.server.model(name)["adapter"]["bytes"].number()));
    let added_bytes: u64 = sizes[1..].iter().sum();
    assert_eq!(roomy.ledger("used") - used_bytes, added_bytes);
    assert!((added_bytes / 100 * 95..=added_bytes).contains(&(roomy.allocated_bytes() - allocated_bytes)));
    assert_eq!(ask_all(&roomy), 0);

    // The adapters alone would fill this, so some must make room for the pages.
    let budget_bytes = used_bytes + added_bytes;
    let tight = with_adapters(gpus, &[&format!("--gpu-memory={budget_bytes}")], &cases);
    tight.leave_free(budget_bytes);
    assert!(ask_all(&tight) > 0);
    assert_eq!(
        (tight.ledger("budget"), tight.server.model(names[0])["evictions"].number()),
        (budget_bytes, 0)
    );

    // Unloading the base takes its adapters with it.
    roomy.add_with("base", json!({ "source": tiny("llama3"), "dtype": "f32", "device": roomy.gpu_name() }));
    roomy.unload("base");
    assert_eq!((roomy.ledger("used"), roomy.allocated_bytes()), (0, 0));
    assert_eq!(roomy.gpu.free_bytes(), roomy.idle_free_bytes);
}

mod slow {
    use super::*;

    #[test]
    fn an_encoder_with_an_adapter_gives_what_it_gives_on_the_cpu() {
        let fixture = GpuFixture::new(1, &[]);
        let vectors = |name: &str, device: &str, adapter: Option<String>| {
            let options = json!({ "source": tiny_retriever("bert"), "dtype": "f32", "device": device, "adapter": adapter });
            fixture.add_with(name, options);
            embed(&fixture.server, json!({ "model": name, "input": [words(40), words(9)] })).concat()
        };
        let expected = vectors("on-cpu", "cpu", Some(adapter_folder("bert")));
        let errors = [("adapted", Some(adapter_folder("bert"))), ("plain", None)].map(|(name, adapter)| {
            let ours = vectors(name, &fixture.gpu_name(), adapter);
            ours.iter().zip(&expected).map(|(a, b)| (a - b).abs()).reduce(f64::max).unwrap()
        });
        assert!(errors[0] < 0.005 && errors[1] > 0.02, "{errors:?}");
    }
}
