//! A checkpoint's small files, as publishers really write them.

#[path = "../writers/gguf.rs"]
mod gguf_writer;

use std::fs;

use crate::support::*;

fn copy_of(name: &str) -> ModelCopy {
    ModelCopy::of(tiny(name).as_ref())
}

fn write(copy: &ModelCopy, file: &str, contents: impl ToString) {
    fs::write(copy.make_writable(file), contents.to_string()).unwrap();
}

fn add(server: &Server, source: &str) -> Reply {
    server.put("/models/m", &json!({ "source": source }))
}

/// The text and the finish reason of a completion of two tokens, in which `token` is always chosen.
fn forced(server: &Server, token: usize) -> Value {
    let request = json!({ "model": "m", "prompt": "a", "max_tokens": 2, "temperature": 0, "logit_bias": { token.to_string(): 100 } });
    let choice = server.post("/v1/completions", &request).ok()["choices"][0].take();
    json!([choice["text"], choice["finish_reason"]])
}

#[test]
fn a_reply_ends_at_an_end_token_that_any_file_names() {
    let server = Server::start("", &["--model", &tiny("phi")]);
    for (file, contents) in [
        ("tokenizer_config.json", json!({ "eos_token": "</s>" })),
        ("special_tokens_map.json", json!({ "eos_token": { "content": "</s>" } })),
        ("generation_config.json", json!({ "eos_token_id": [TINY_END_TOKEN] })),
    ] {
        let copy = copy_of("phi");
        copy.edit("config.json", |config| config["eos_token_id"] = Value::Null);
        write(&copy, file, contents);
        add(&server, copy.path()).ok();
        assert_eq!(forced(&server, TINY_END_TOKEN), json!(["", "stop"]), "{file}");
        let grammar =
            json!({ "model": "m", "filters": [{ "name": "grammar", "params": { "choice": ["the café"] } }] });
        assert_eq!(server.generate(&tgi("a", 20).with(grammar)), "the café");
    }
}

#[test]
fn a_gguf_reply_ends_where_it_does_in_llama_cpp() {
    let tokens = ["<unk>", "<s>", "<eos>", "<|end|>", "<end_of_turn>", "</s>", "<|file_sep|>", "▁", "a"];
    let settings = json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3, 3, 4, 1, 3, 1, 1],
        "tokenizer.ggml.scores": vec![0.5; tokens.len()],
        "tokenizer.ggml.eos_token_id": 2,
    });
    let folder = scratch();
    let path = folder.path().join("model.gguf");
    gguf_writer::write(&path, 256, tokens.len(), &settings);
    let server = Server::start("", &[&format!("--model=m={}", path.display())]);
    for (id, token) in tokens.iter().enumerate().take(7).skip(2) {
        assert_eq!(forced(&server, id), json!(["", "stop"]), "{token}");
    }
    assert_eq!(forced(&server, 8), json!(["aa", "length"]));
}

#[test]
fn an_added_token_is_decoded_like_any_other() {
    let copy = copy_of("gemma2");
    let token = json!({ "id": 329, "content": "▁▁", "special": false });
    copy.edit("tokenizer.json", |tokenizer| tokenizer["added_tokens"].as_array_mut().unwrap().push(token));
    assert_eq!(forced(&Server::start("", &[&copy.flag("m")]), 329), json!(["    ", "length"]));
}

/// The ids are those of `AutoTokenizer` in `transformers` 5.17, where `tokenizer.json` alone decides.
#[test]
fn add_bos_token_and_add_eos_token_do_what_they_do_in_transformers() {
    let server = Server::start("", &["--model", &tiny("llama2")]);
    for (has_post_processor, settings, ids) in [
        (false, json!({ "add_bos_token": true }), json!([290])),
        (false, json!({ "add_bos_token": true, "add_eos_token": true }), json!([290])),
        (true, json!({ "add_bos_token": false }), json!([1, 290])),
        (true, json!({ "add_bos_token": true, "add_eos_token": true }), json!([1, 290])),
    ] {
        let copy = copy_of("llama2");
        let names = json!({ "tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>" });
        write(&copy, "tokenizer_config.json", names.with(settings));
        if !has_post_processor {
            copy.edit("tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null);
        }
        add(&server, copy.path()).ok();
        assert_eq!(server.post("/tokenize", &json!({ "model": "m", "inputs": "a" })).ok().each("id"), ids);
    }
}

#[test]
fn settings_may_hold_the_numbers_that_only_python_writes() {
    let server = Server::start("", &["--model", &tiny("mistral")]);
    let with_fields = |file: &str, fields: &str| {
        let copy = copy_of("mistral");
        let original = fs::read_to_string(copy.make_writable(file)).unwrap_or_else(|_| r#"{"a": 0}"#.into());
        write(&copy, file, format!("{}, {fields}}}", original.trim_end().strip_suffix('}').unwrap()));
        copy
    };
    let fields =
        r#""limits": [Infinity, -Infinity, NaN], "model_max_length": 1000000000000000019884624838656"#;
    let expected = server.generate(&tgi("The", 5));
    for file in [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "model.safetensors.index.json",
    ] {
        let copy = with_fields(file, fields);
        add(&server, copy.path()).ok();
        assert_eq!(server.generate(&tgi("The", 5).with(json!({ "model": "m" }))), expected, "{file}");
    }
    // Taking a default in place of such a number would run another model.
    add(&server, with_fields("config.json", r#""rms_norm_eps": NaN"#).path())
        .fails(422, &["config.json", "rms_norm_eps cannot be NaN"]);
}

#[test]
fn a_model_whose_tokenizer_cannot_load_is_not_added() {
    let server = Server::start("", &["--model", &tiny("gpt2")]);
    let refuses = |source: &str, file: &str, cause: &str| {
        add(&server, source).fails(422, &[file, cause]);
        assert_eq!(server.status()["models"].list().len(), 1);
    };

    let copy = copy_of("llama2");
    let path = copy.make_writable("tokenizer.json");
    fs::write(&path, &fs::read(&path).unwrap()[..1000]).unwrap();
    refuses(copy.path(), "tokenizer.json", "EOF");

    for (pointer, value, cause) in [
        ("/post_processor/special_tokens", json!({}), "missing from its special_tokens"),
        ("/post_processor/special_tokens/<s>/ids/0", json!(9999), "outside the vocabulary"),
        ("/post_processor/single", json!([]), "the text exactly once"),
        ("/model/merges", json!(["no such"]), "out of vocabulary"),
    ] {
        let copy = copy_of("llama2");
        copy.edit("tokenizer.json", |tokenizer| *tokenizer.pointer_mut(pointer).unwrap() = value);
        refuses(copy.path(), "tokenizer.json", cause);
    }

    let folder = scratch();
    let path = folder.path().join("model.gguf");
    let without_scores = json!({ "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.token_type": [1] });
    gguf_writer::write(&path, 256, 1, &without_scores);
    refuses(path.to_str().unwrap(), "model.gguf", "tokenizer.ggml.scores");
}

mod slow {
    use super::*;

    #[test]
    #[ignore = "it downloads 2.8 GB"]
    fn phi_stops_and_follows_a_schema() {
        let server = Server::start("", &["--model=m=microsoft/phi-1_5"]);
        let request = json!({ "prompt": "The capital of France is", "max_tokens": 100, "temperature": 0 });
        let choice = server.post("/v1/completions", &request).ok()["choices"][0].take();
        assert_eq!((choice["text"].text().trim(), choice["finish_reason"].text()), ("Paris.", "stop"));

        let properties =
            json!({ "city": { "type": "string", "maxLength": 20 }, "is_capital": { "type": "boolean" } });
        let schema = json!({ "type": "object", "properties": properties, "required": ["city", "is_capital"], "additionalProperties": false });
        let grammar = json!({ "parameters": { "grammar": { "type": "json", "value": schema } } });
        let reply = server.generate(&tgi("The capital of France, as JSON:\n", 100).with(grammar));
        assert_eq!(
            serde_json::from_str::<Value>(&reply).unwrap(),
            json!({ "city": "Paris", "is_capital": true })
        );
    }
}
