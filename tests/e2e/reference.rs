//! Greedy output against what `transformers` generates in float32.

use crate::support::*;

/// Below this lead over the runner-up, rounding may choose another token.
const CLOSE_CALL: f64 = 0.15;

fn matches_the_reference(model: &str, backend: &str) {
    let server = Server::exactly("", &["--model", model, "--backend", backend]);
    assert!(server.status()["backend"].text().starts_with(backend));
    let lines = std::fs::read_to_string(repository().join("tests/data/greedy.jsonl")).unwrap();
    let cases: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let cases: Vec<_> = cases.iter().filter(|case| case["model"] == model).collect();
    assert_eq!(cases.len(), 6);

    at_once(cases.len(), |index| {
        let case = cases[index];
        let request = tgi(case["prompt"].text(), 20).with(json!({ "parameters": { "details": true } }));
        assert_eq!(server.post("/tokenize", &request).ok().each("id"), case["prompt_ids"]);
        let reply = server.post("/generate", &request).ok();
        let tokens = &reply["details"]["tokens"];
        let mut errors = Vec::new();
        for (position, token) in tokens.list().iter().enumerate() {
            let expected = |key: &str| case[key][position].as_f64().unwrap();
            if token["id"] != case["ids"][position] {
                assert!(expected("margins") < CLOSE_CALL, "{reply} leaves {case} at {position}");
                break;
            }
            errors.push((token["logprob"].as_f64().unwrap() - expected("logprobs")).abs());
        }
        if errors.len() == tokens.list().len() {
            assert_eq!(tokens.each("id"), case["ids"]);
        }
        assert!(errors.iter().all(|&error| error <= 0.15), "{errors:?}");
        assert!(errors.iter().sum::<f64>() <= 0.03 * errors.len() as f64, "{errors:?}");
    });
}

#[test]
fn small_on_cpu() {
    matches_the_reference(SMALL, "cpu");
}

#[test]
fn large_on_cpu() {
    matches_the_reference(LARGE, "cpu");
}

#[test]
fn small_on_candle() {
    matches_the_reference(SMALL, "candle");
}

#[test]
fn large_on_candle() {
    matches_the_reference(LARGE, "candle");
}
