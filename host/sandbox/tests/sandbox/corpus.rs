//! Real schemas and chat templates, from the folder that `BULKHEAD_SHARED` names.

use std::sync::Arc;

use bulkhead_sandbox::harness::Outcome;
use bulkhead_sandbox::{Init, TemplateModel};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::model::{MODEL, read_shared};
use crate::trials;

trials![schemas, templates];

async fn schemas() {
    let (results, summary) =
        run_cases(&subject(builtin("grammar")), &read_shared("schemas/cases.jsonl")).await.unwrap();
    for result in &results {
        if let Some(detail) = &result.detail {
            println!("{} {}: {detail}", result.outcome, result.id);
        }
    }
    println!("{summary:?}");
    let count = |outcome| results.iter().filter(|result| result.outcome == outcome).count();
    assert_eq!(count(Outcome::WronglyAccepted), 0);
    assert!(count(Outcome::Pass) >= 255);
}

async fn templates() {
    const SECOND_OF_JANUARY_2025: u64 = 1_735_776_000;
    let named = [("bos_token", "<|im_start|>"), ("eos_token", "<|im_end|>")];
    let named_tokens = named.map(|(name, token)| (name.into(), token.into())).into();
    let mut subject = subject(builtin("jinja"));
    subject.init =
        Init::Template(Arc::new(TemplateModel { named_tokens, ..(*MODEL.template_model).clone() }));

    let mut cases = String::new();
    for line in read_shared("templates/expected.jsonl").lines() {
        let mut case: Value = serde_json::from_str(line).unwrap();
        case["params"] =
            json!({"source": read_shared(&format!("templates/{}", case["template"].as_str().unwrap()))});
        case["id"] = case["template"].clone();
        case["unix_time"] = SECOND_OF_JANUARY_2025.into();
        cases += &format!("{case}\n");
    }
    let (mut results, summary) = run_cases(&subject, &cases).await.unwrap();
    println!("{summary:?}");
    results.retain(|result| result.outcome != Outcome::Pass);
    assert!(results.is_empty() && summary.steps > 0, "{results:#?}");
}
