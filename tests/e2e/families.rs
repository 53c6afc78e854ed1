//! What every family of models gets alike, and the checkpoints that are refused.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::reference::{GPT2, PYTHIA, T5};
use crate::residency::queue_up;
use crate::support::*;

fn detailed(model: &str, inputs: &str, max_new_tokens: usize) -> Value {
    tgi(inputs, max_new_tokens).with(json!({ "model": model, "parameters": { "details": true } }))
}

fn prose() -> String {
    fs::read_to_string(repository().join("tests/data/prose.txt")).unwrap()
}

/// A tiny checkpoint that can be changed.
fn copy_of(name: &str) -> TempDir {
    let folder = scratch();
    for file in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

fn serving(folder: &Path) -> Server {
    Server::start("", &[&format!("--model=m={}", folder.display())])
}

#[test]
fn t5_and_unbatched_models_say_the_same_after_preemption() {
    for (name, end_token) in [("t5", "1"), ("gemma2", "2")] {
        let prompts = Vec::from_iter((0..6).map(|index| prose()[..40 + 5 * index].to_owned()));
        let request = json!({ "prompt": prompts, "max_tokens": 200, "temperature": 0, "logit_bias": { end_token: -100 } });
        let run = |budget_bytes: u64| {
            // These replies repeat themselves, and with drafts one would end before the next had grown.
            let memory = format!("--memory={budget_bytes}");
            let server = Server::start("", &["--model", &tiny(name), &memory, "--speculation=off"]);
            let loaded_bytes = server.status()["memory"]["used"].number();
            let choices = server.post("/v1/completions", &request).ok()["choices"].take();
            (choices, server.wait_until_idle()["preemptions"].number(), loaded_bytes)
        };
        let (roomy, preemptions, loaded_bytes) = run(500 * MIB);
        assert_eq!(preemptions, 0);
        let (tight, preemptions, _) = run(loaded_bytes + MIB / 2);
        assert!(preemptions > 0, "{name}");
        assert_eq!(tight, roomy, "{name}");
    }
}

/// The prompts begin alike. T5's state depends on its whole input, so it must not reuse that beginning.
#[test]
fn every_kind_of_model_answers_the_same_alone_and_in_a_batch() {
    let names = ["t5", "gemma2", "starcoder2", "mistral", "gptq-act-order", "llama.gguf"];
    let flags = names.map(|name| format!("--model={}", tiny(name)));
    let server =
        Server::start("", &[&flags.each_ref().map(String::as_str)[..], &["--max-loaded-models=2"]].concat());
    let ask = |index: usize| {
        let request = detailed(names[index / 3], &prose()[..150 + 40 * (index % 3)], 30);
        server.post("/generate", &request).ok()["details"]["tokens"].each("id")
    };
    let together = concurrently(3 * names.len(), ask);
    for (index, tokens) in together.iter().enumerate() {
        server.post("/models/unload", &json!({ "model": names[index / 3] })).ok();
        assert_eq!(&ask(index), tokens, "{}", names[index / 3]);
    }
    for name in names {
        let filter = json!({ "filters": [{ "name": "grammar", "params": { "choice": ["the café"] } }] });
        assert_eq!(server.generate(&detailed(name, "The", 20).with(filter)), "the café");
    }
}

#[test]
fn only_a_reply_that_starts_a_text_loses_its_first_space() {
    let server = Server::start("", &["--model", &tiny("llama.gguf")]);
    let the = &server.post("/tokenize", &tgi("the", 1)).ok()[1]["id"];
    let says_the = json!({ "max_tokens": 2, "logit_bias": { the.to_string(): 100 } });
    let completion = server.post("/v1/completions", &says_the.clone().with(json!({ "prompt": "At" }))).ok();
    assert_eq!(completion["choices"][0]["text"], " the the");
    let chat = says_the.with(json!({ "messages": [{ "role": "user", "content": "At" }] }));
    assert_eq!(
        server.post("/v1/chat/completions", &chat).ok()["choices"][0]["message"]["content"],
        "the the"
    );
    assert_eq!(server.post("/apply-template", &chat).ok()["prompt"], "<s>At</s>");
}

#[test]
fn generation_config_gives_defaults_that_a_request_overrides() {
    let folder = copy_of("qwen3");
    let defaults = json!({ "do_sample": true, "top_k": 1, "max_new_tokens": 12 });
    fs::write(folder.path().join("generation_config.json"), defaults.to_string()).unwrap();
    let server = serving(folder.path());
    let ids = |parameters: Value| {
        let request =
            json!({ "inputs": "The", "parameters": parameters.with(json!({ "details": true, "seed": 1 })) });
        server.post("/generate", &request).ok()["details"]["tokens"].each("id")
    };
    let greedy = ids(json!({}));
    assert_eq!(greedy.list().len(), 12);
    assert_eq!(ids(json!({ "do_sample": true })), greedy);
    assert_ne!(ids(json!({ "top_k": 100 })), greedy);
    assert_eq!(ids(json!({ "max_new_tokens": 13 })).list().len(), 13);
}

#[test]
fn an_output_layer_in_the_file_is_used_even_if_the_config_says_tied() {
    let folder = copy_of("llama2");
    let reply = || serving(folder.path()).generate(&tgi("The", 12));
    let (untied, path) = (reply(), folder.path().join("config.json"));
    let config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, config.with(json!({ "tie_word_embeddings": true })).to_string()).unwrap();
    assert_eq!(reply(), untied);
}

#[test]
fn other_formats_are_refused_with_a_remedy() {
    let server = serving(Path::new(&tiny("gpt2")));
    let add = |options: Value| server.put("/models/other", &options);
    for (file, in_its_place, parts) in [
        ("model.safetensors", "tf_model.h5", ["model.safetensors", "pytorch_model.bin"]),
        ("model.safetensors", "model.bin", ["CTranslate2", "q8"]),
        ("model.safetensors", "output.safetensors", ["EXL2", "GGUF"]),
        ("tokenizer.json", "tekken.json", ["tokenizer.json", "tokenizer.model"]),
        ("tokenizer.json", "vocab.txt", ["tokenizer.json", "BertTokenizer"]),
    ] {
        let folder = copy_of("llama2");
        fs::rename(folder.path().join(file), folder.path().join(in_its_place)).unwrap();
        add(json!({ "source": folder.path() })).fails(422, &parts);
    }
    let edited = |name, edit: &dyn Fn(Value) -> Value| {
        let (folder, file) = (copy_of(name), Path::new(&tiny(name)).join("config.json"));
        let config = edit(serde_json::from_slice(&fs::read(file).unwrap()).unwrap());
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        add(json!({ "source": folder.path() }))
    };
    edited("gptq", &|config| config.with(json!({ "quantization_config": null })))
        .fails(422, &["quantize_config.json"]);
    add(json!({ "source": repository().join("LICENSE") })).fails(422, &["not a GGUF file"]);
    add(json!({ "source": tiny("starcoder2"), "quantize": "q8" })).fails(422, &["`quantize`", "family"]);
    add(json!({ "source": tiny("starcoder2"), "context_tokens": 401 })).fails(422, &["a context of 400"]);
}

mod slow {
    use super::*;

    #[test]
    fn a_schema_constrains_gpt2_and_pythia() {
        let server = Server::start("", &["--model", GPT2, "--model", PYTHIA]);
        let properties = json!({ "city": { "enum": ["Zürich", "東京"] }, "big": { "type": "boolean" } });
        let schema = json!({ "type": "object", "properties": properties, "required": ["city", "big"], "additionalProperties": false });
        for model in [GPT2, PYTHIA] {
            let grammar = json!({ "parameters": { "grammar": { "type": "json", "value": schema } } });
            let reply = server.post("/generate", &detailed(model, "A city:", 200).with(grammar)).ok();
            let value: Value = serde_json::from_str(reply["generated_text"].text()).unwrap();
            assert!(
                properties["city"]["enum"].list().contains(&value["city"]) && value["big"].is_boolean(),
                "{value}"
            );
            assert_eq!(reply["details"]["finish_reason"], "eos_token");
        }

        // Pythia's output layer has 27 rows more than its tokenizer has tokens.
        let padding = json!({ "model": PYTHIA, "prompt": "a", "logit_bias": { "50277": 100 } });
        server.post("/v1/completions", &padding).fails(400, &["below 50277"]);
        let chat = json!({ "model": GPT2, "messages": [{ "role": "user", "content": "Hello" }] });
        server.post("/v1/chat/completions", &chat).fails(400, &["no chat template", "source"]);
    }

    #[test]
    fn t5_takes_a_regex_and_has_a_limit_for_each_side() {
        let server =
            Server::start("", &["--model", T5, "--max-input-tokens=2048", "--max-total-tokens=3072"]);
        let regex = |pattern| json!({ "parameters": { "grammar": { "type": "regex", "value": pattern } } });
        let question = "Is snow cold? Answer yes or no.";
        let answer = server.generate(&tgi(question, 20).with(regex("(yes|no), it is [a-z]{3,6}\\.")));
        let (first, rest) = answer.split_once(", it is ").unwrap();
        assert!(
            ["yes", "no"].contains(&first) && (4..=7).contains(&rest.len()) && rest.ends_with('.'),
            "{answer}"
        );
        assert_eq!(server.generate(&tgi(question, 20).with(regex(" maybe"))), " maybe");
        let free = server.generate(&tgi(question, 20)).to_lowercase();
        let constrained = server.generate(&tgi(question, 20).with(regex(" (?i:yes|no)")));
        assert_eq!(constrained.trim().to_lowercase(), free);

        // The tokenizer adds an end token to the input.
        let long = |words, max_tokens| json!({ "prompt": hellos(words).trim(), "max_tokens": max_tokens, "logit_bias": { "1": -100 } });
        let usage = &server.post("/v1/completions", &long(2047, 1024)).ok()["usage"];
        assert_eq!((usage["prompt_tokens"].number(), usage["completion_tokens"].number()), (2048, 1024));
        server.post("/v1/completions", &long(2048, 1)).fails(400, &["2049 tokens", "limit is 2048"]);
        assert_eq!(
            server.post("/v1/completions", &long(2047, 1025)).ok()["usage"]["completion_tokens"],
            1024
        );
        server.post("/generate", &tgi(hellos(2047).trim(), 1025)).fails(422, &["3073", "3072"]);
        let scored = tgi(question, 1).with(json!({ "parameters": { "decoder_input_details": true } }));
        server.post("/generate", &scored).fails(422, &["encoder"]);

        // The encoder's memory is charged, and comes back when the client leaves in the middle of its work.
        // The CPU cannot be paused, so this repeats until a hang-up arrives before the encoder is done.
        let (layers, heads_width, hidden_width) = (8, 384, 512);
        let encoder_bytes = 2048 * (layers * 2 * heads_width * 2 + hidden_width * 4);
        let prefilled = |status: &Value| status["tokens"]["prefilled"].number();
        wait_for("a hang-up in the middle of the encoder's work", || {
            let when_done = prefilled(&server.wait_until_idle()) + 2048;
            let socket = server.open("/v1/completions", &long(2047, 1));
            server.wait_for_status(|status| {
                status["memory"]["kv"].number() >= encoder_bytes || prefilled(status) >= when_done
            });
            drop(socket);
            prefilled(&server.wait_until_idle()) < when_done
        });
        assert_eq!(server.status()["memory"]["prefix_cache"], 0);
    }

    #[test]
    fn a_grammar_that_the_vocabulary_cannot_spell_is_refused() {
        let server = Server::start("", &["--model", T5, "--model", GPT2]);
        let request =
            |params| tgi("Answer:", 30).with(json!({ "filters": [{ "name": "grammar", "params": params }] }));
        let objects = json!({ "type": "array", "items": { "type": "object" }, "minItems": 1 });
        for (params, missing) in [
            (json!({ "json_schema": { "type": "object" } }), r#"`json_schema`: it needs "{""#),
            (json!({ "json_schema": objects }), "`json_schema`: it needs"),
            (json!({ "regex": "(yes|no), since\n" }), r#"`regex`: it needs "\n""#),
            (json!({ "choice": ["a < b", "b < a"] }), r#"`choice`: it needs "<""#),
            (json!({ "choice": ["{", "<"] }), "`choice`: it needs text"),
        ] {
            let request = request(params);
            server.post("/generate_stream", &request).fails(422, &[missing, "cannot spell"]);
            server.generate(&request.with(json!({ "model": GPT2 })));
        }
        assert_eq!(server.generate(&request(json!({ "choice": ["<b>", "bold"] }))), "bold");
        // After "caf", the pattern forces only the first byte of a two-byte character.
        assert!(
            ["café", "cafè"].contains(&server.generate(&request(json!({ "regex": "caf[éè]" }))).as_str())
        );
        // Too many paths lead to the line break to check them up front, so this fails while generating.
        server.post("/generate", &request(json!({ "regex": "[a-z]{3}\n" }))).fails(422, &["cannot spell"]);
    }

    #[test]
    fn q8_halves_the_weights_and_keeps_the_perplexity() {
        let toml = format!("[models.full]\nsource = {LARGE:?}\ndtype = 'bf16'");
        let server = Server::start(&toml, &[&format!("--model=q8={LARGE}"), "--quantize=q8"]);
        let measure = |model: &str| {
            let request =
                detailed(model, &prose(), 1).with(json!({ "parameters": { "decoder_input_details": true } }));
            let logprobs = server.post("/generate", &request).ok()["details"]["prefill"].each("logprob");
            let sum: f64 = logprobs.list()[1..].iter().map(|logprob| logprob.as_f64().unwrap()).sum();
            let status = server.wait_until_idle();
            assert!(
                server.process().peak_resident_bytes() <= status["memory"]["used"].number() + 64 * MIB,
                "{status}"
            );
            server.post("/models/unload", &json!({ "model": model })).ok();
            (status["memory"]["weights"].number() as f64, (-sum / (logprobs.list().len() - 1) as f64).exp())
        };
        let (q8, full) = (measure("q8"), measure("full"));
        println!("bytes and perplexity: {q8:?} in q8, {full:?} in bf16");
        assert!(q8.0 <= 0.56 * full.0 && (q8.1 / full.1 - 1.0).abs() <= 0.01);

        let [q8, full] = [json!({ "quantize": "q8" }), json!({ "dtype": "f32" })].map(|options| {
            server.put("/models/t5", &options.with(json!({ "source": T5 }))).ok();
            let text =
                server.generate(&detailed("t5", "translate English to German: The house is small.", 20));
            (text, server.wait_until_idle()["memory"]["weights"].number())
        });
        assert!(q8.0 == full.0 && q8.1 * 100 < full.1 * 28, "{q8:?} against {full:?}");
    }

    /// A server whose budget holds SmolLM2 or GPT-2, but not both.
    fn with_memory_for_one_model(flags: &[&str]) -> Server {
        Small.serve(&[&[&format!("--model=g={GPT2}"), "--memory=520MiB"], flags].concat())
    }

    #[test]
    fn gpt2_is_not_starved_and_evicts_nothing_in_use() {
        let server = with_memory_for_one_model(&["--swap-wait=1s"]);
        let endless = json!({ "model": "s", "prompt": counting(1, 20), "max_tokens": 300, "temperature": 0, "stream": true });
        let mut events = server
            .stream("/v1/completions", &endless.with(json!({ "stream_options": { "include_usage": true } })));
        events.next().unwrap();
        let done = std::sync::atomic::AtomicBool::new(false);
        let order = std::sync::atomic::Ordering::SeqCst;
        std::thread::scope(|scope| {
            let streamed = scope.spawn(move || {
                events.filter_map(|event| event["usage"]["completion_tokens"].as_u64()).last()
            });
            concurrently(5, |client| {
                if client == 0 {
                    assert_eq!(
                        server.generate(&detailed("g", "The capital of France is", 2)),
                        " the capital"
                    );
                    done.store(true, order);
                }
                while !done.load(order) {
                    server.generate(&detailed("s", &counting(client, 5), 20));
                }
                assert_eq!(server.generate(&detailed("s", "The capital of France is", 1)), " Paris");
            });
            assert_eq!(streamed.join().unwrap(), Some(300));
        });
        assert_eq!((server.model("s")["loads"].number(), server.model("g")["evictions"].number()), (2, 1));
    }

    #[test]
    fn alternating_with_gpt2_does_not_thrash() {
        let server = with_memory_for_one_model(&["--swap-wait=10m", "--max-batch-size=1"]);
        queue_up(&server, 20, |index| {
            let (model, expected) = [("s", " Paris."), ("g", " the capital")][index % 2];
            assert_eq!(server.generate(&detailed(model, "The capital of France is", 2)), expected);
        });
        let total = |key: &str| server.model("s")[key].number() + server.model("g")[key].number();
        assert!(total("loads") <= 4 && total("evictions") > 0, "{}", server.status());
    }
}
