//! LoRA adapters against `peft`, and within a budget.

use std::path::Path;

use crate::reference::{EXACT_TOLERANCE, assert_matches, cases};
use crate::support::*;

/// The table of a model that has an adapter.
fn table(name: &str, source: &str, adapter: &Path) -> String {
    format!("[models.{name}]\nsource = '{source}'\nadapter = '{}'\n", adapter.display())
}

#[test]
fn tiny_adapters_generate_what_peft_does_on_one_copy_of_their_base() {
    let cases = cases("adapters/greedy.jsonl");
    assert_eq!(cases.len(), 5);
    let tables = cases.iter().map(|case| case["model"].text()).map(|name| {
        table(name, &tiny("llama3"), &repository().join("tests/data/adapters").join(name)) + "dtype = 'f32'\n"
    });
    let toml: String = tables.collect();
    for backend in ["candle", "cpu"] {
        let server = Server::start(&toml, &["--backend", backend]);
        cases.iter().for_each(|case| assert_matches(&server, case, EXACT_TOLERANCE));
        concurrently(cases.len(), |index| assert_matches(&server, &cases[index], EXACT_TOLERANCE));
        assert_eq!(server.model("llama3")["loads"], 1);
        assert_eq!(server.status()["adapters"], json!({ "loads": 5, "evictions": 0 }));
    }
}

mod slow {
    use bulkhead_model::Checkpoint;
    use bulkhead_model::bench::write_adapter;

    use super::*;
    use crate::reference::{TOLERANCE, assert_within, logprob_errors};

    const ADAPTERS: usize = 100;
    const RESIDENT_ADAPTERS: u64 = 10;
    const CLIENTS: usize = 8;

    fn errors<'a>(server: &Server, cases: impl IntoIterator<Item = &'a Value>) -> Vec<f64> {
        let of_case = |case: &Value| logprob_errors(server, case, case["ids"].list().len(), TOLERANCE);
        cases.into_iter().flat_map(of_case).collect()
    }

    /// Room for the base, for ten adapters and for the clients' KV pages, which are smaller than one more adapter.
    fn budget_bytes(toml: &str, case: &Value) -> u64 {
        // The share of a budget that is set aside for intake is the same for all budgets this small.
        let server = Server::start(toml, &["--memory=800MiB"]);
        errors(&server, [case]);
        let used_bytes = server.wait_until_idle()["memory"]["used"].number();
        let adapter_bytes = server.model(case["model"].text())["adapter"]["bytes"].number();
        used_bytes + RESIDENT_ADAPTERS * adapter_bytes - adapter_bytes / 4
    }

    /// Whether a reply that matches one case could match the other too.
    fn are_alike(one: &Value, other: &Value) -> bool {
        let logprobs = one["logprobs"].list().iter().zip(other["logprobs"].list());
        let distance: f64 = logprobs.map(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs()).sum();
        one["ids"] == other["ids"] && distance < 2.0 * TOLERANCE
    }

    /// `scripts/tiny/adapters.py` gave `peft` the weights that these seeds make.
    #[test]
    fn a_hundred_adapters_match_peft_in_a_budget_that_holds_ten() {
        let cases = cases("adapters/seeded.jsonl");
        assert_eq!(cases.len(), ADAPTERS);
        for (index, case) in cases.iter().enumerate() {
            assert!(!cases[..index].iter().any(|other| are_alike(case, other)), "{case} proves too little");
        }
        let (base, folder) = (Checkpoint::open(&hub_folder(SMALL)).unwrap(), scratch());
        let tables = (0..).zip(&cases).map(|(seed, case)| {
            let path = folder.path().join(case["model"].text());
            write_adapter(&base, &path, 16, seed).unwrap();
            table(case["model"].text(), SMALL, &path)
        });
        let tables = Vec::from_iter(tables);
        let memory = format!("--memory={}", budget_bytes(&tables[0], &cases[0]));
        let server = Server::start(&tables.concat(), &[&memory]);
        let steps = |status: &Value| status["devices"][0]["steps"]["count"].number();

        assert_within(&errors(&server, &cases), TOLERANCE, "alone");
        let alone = server.wait_until_idle();
        let of_clients =
            concurrently(CLIENTS, |client| errors(&server, cases[client..].iter().step_by(CLIENTS)));
        assert_within(&of_clients.concat(), TOLERANCE, "in mixed batches");
        let mixed = server.wait_until_idle();
        assert!(steps(&mixed) - steps(&alone) < steps(&alone), "no step had two adapters");
        assert_eq!(server.model("seed-0")["loads"], 1);
        let evictions = ADAPTERS as u64 - RESIDENT_ADAPTERS;
        assert_eq!(alone["adapters"], json!({ "loads": ADAPTERS, "evictions": evictions }));
        assert!(mixed["adapters"]["evictions"].number() >= 2 * evictions, "{}", mixed["adapters"]);
        assert!(mixed["memory"]["used"].number() <= mixed["memory"]["budget"].number());
    }
}
