//! Which PEFT folders are accepted, and how the others are refused.

use std::collections::BTreeMap;
use std::fs;

use bulkhead_cpu::BackendKind;
use bulkhead_model::{Adapter, AdapterCheckpoint, Checkpoint, Error, adapter_base_name};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{IN_F32, adapter_fixture, cases, runtime};
use crate::checkpoints::assert_blames;
use crate::families::fixture;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// Of the embedding in `llama3-embedding`.
const ROW_BYTES: usize = 32 * size_of::<u16>();
const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

type Tensor = (Dtype, Vec<usize>, Vec<u8>);

/// The files of a fixture, which a test may change before it loads them.
struct Files {
    config: Value,
    tensors: BTreeMap<String, Tensor>,
}

impl Files {
    fn of(name: &str) -> Self {
        let read = |file| fs::read(adapter_fixture(name).join(file)).unwrap();
        let weights = read(WEIGHTS);
        let tensors = SafeTensors::deserialize(&weights).unwrap().tensors().into_iter();
        Self {
            config: serde_json::from_slice(&read(CONFIG)).unwrap(),
            tensors: tensors
                .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
                .collect(),
        }
    }

    fn with_settings(mut self, settings: &Value) -> Self {
        self.config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        self
    }

    fn with_tensor(mut self, name: &str) -> Self {
        self.tensors.insert(name.to_owned(), (Dtype::F32, vec![32], vec![0; 128]));
        self
    }

    fn renamed(self, old: &str, new: &str) -> Self {
        let tensors = self.tensors.into_iter().map(|(name, tensor)| (name.replacen(old, new, 1), tensor));
        Self { tensors: tensors.collect(), config: self.config }
    }

    fn write(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(CONFIG), self.config.to_string()).unwrap();
        let views = self.tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join(WEIGHTS)).unwrap();
        folder
    }

    fn load_on(&self, base: &str) -> Result<Adapter, Error> {
        let folder = self.write();
        AdapterCheckpoint::open(folder.path(), &Checkpoint::open(&fixture(base))?)?
            .load(&runtime(BackendKind::Cpu))
    }
}

#[test]
fn folders_as_other_versions_and_trainers_save_them_give_the_same_logits() {
    let case = &cases()[0];
    let base = case.open_base();
    let model = base.load(&runtime(BackendKind::Cpu), IN_F32).unwrap();
    let logits = |files: Files| case.run(&base, &model, &[Some(&files.load_on("llama3").unwrap())], 20);
    let (files, expected) = (|| Files::of("llama3"), logits(Files::of("llama3")));

    let oldest = json!({
        "peft_type": "LORA", "r": 3, "lora_alpha": 6.0, "enable_lora": null, "merge_weights": false, "bias": "none",
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    });
    assert!(logits(Files { config: oldest, ..files() }) == expected);
    for settings in [
        json!({ "use_something_new": false, "new_config": null, "modules_to_save": [], "loftq_config": {} }),
        json!({ "init_lora_weights": "gaussian", "lora_dropout": 0.1, "task_type": "CAUSAL_LM" }),
        json!({ "unsloth_training_method": "qlora", "unsloth_load_in_4bit": true, "model_type": "llama" }),
        // PEFT saves no bias for a base that has none.
        json!({ "bias": "all" }),
        json!({ "target_modules": "all-linear", "layers_to_transform": [], "ensure_weight_tying": true }),
        json!({ "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], "layers_to_transform": [0, 1] }),
        json!({ "r": 64, "rank_pattern": { ".*": 3 } }),
    ] {
        assert!(logits(files().with_settings(&settings)) == expected, "{settings}");
    }
    for (old, new) in [
        ("base_model.model.", ""),
        ("base_model.model.model.", "base_model.model."),
        ("model.layers", "model.language_model.layers"),
        (".weight", ".default.weight"),
    ] {
        let any_module = json!({ "target_modules": ".*_proj" });
        assert!(logits(files().with_settings(&any_module).renamed(old, new)) == expected, "{new}");
    }
}

#[test]
fn a_setting_that_would_be_ignored_is_refused_by_name() {
    for (settings, cause) in [
        (json!({ "peft_type": "IA3" }), r#"peft_type "IA3" is not supported"#),
        (json!({ "peft_type": null }), "peft_type is missing"),
        (json!({ "use_dora": true }), "use_dora (DoRA) is not supported"),
        (json!({ "lora_bias": true }), "lora_bias"),
        (json!({ "modules_to_save": ["lm_head"] }), "modules_to_save"),
        (json!({ "alora_invocation_tokens": [1] }), "alora_invocation_tokens"),
        (json!({ "trainable_token_indices": [1] }), "trainable_token_indices"),
        (json!({ "target_parameters": ["experts.down_proj"] }), "target_parameters"),
        (json!({ "layer_replication": [[0, 2]] }), "layer_replication"),
        (json!({ "use_something_new": true }), r#"the setting "use_something_new" is not supported"#),
        (json!({ "init_lora_weights": "pissa_niter_4" }), r#"init_lora_weights "pissa_niter_4""#),
        (json!({ "init_lora_weights": "olora" }), "changes the base's weights"),
        (json!({ "init_lora_weights": "loftq" }), "changes the base's weights"),
        (json!({ "r": 513 }), "must be from 1 to 512"),
        (json!({ "rank_pattern": { "q_proj": 0 } }), "the rank of model.layers.0.self_attn.q_proj is 0"),
        (json!({ "alpha_pattern": { "q_(proj": 1 } }), "is not a usable regular expression"),
        (json!({ "lora_alpha": 1e300 }), "lora_alpha"),
        (json!({ "target_modules": ["q_proj"] }), "layers.0.mlp.down_proj, which target_modules leaves out"),
        (json!({ "target_modules": "_proj" }), "which target_modules leaves out"),
        (json!({ "exclude_modules": ".*k_proj" }), "k_proj, which exclude_modules leaves out"),
    ] {
        assert_blames(Files::of("llama3").with_settings(&settings).load_on("llama3"), CONFIG, cause);
    }
    for (name, settings, cause) in [
        ("llama3-layer", json!({ "layers_to_transform": 0 }), "which layers_to_transform leaves out"),
        ("llama3-embedding", json!({ "ensure_weight_tying": true }), "ensure_weight_tying"),
    ] {
        assert_blames(Files::of(name).with_settings(&settings).load_on("llama3"), CONFIG, cause);
    }
}

#[test]
fn a_tensor_that_would_be_ignored_is_refused_by_name() {
    for (name, cause) in [
        (format!("{QUERY}.lora_magnitude_vector"), "is not part of plain LoRA"),
        (format!("{QUERY}.lora_B.bias"), "is not part of plain LoRA"),
        (format!("{QUERY}.base_layer.weight"), "is not part of plain LoRA"),
        ("base_model.model.model.norm.weight".to_owned(), "is not part of plain LoRA"),
        (format!("{QUERY}.lora_embedding_A"), "is for a module that the base lacks"),
        (format!("{}.lora_A.weight", QUERY.replace(".0.", ".2.")), "is for a module that the base lacks"),
        (
            "base_model.model.vision_tower.q_proj.lora_A.weight".to_owned(),
            "is for a module that the base lacks",
        ),
    ] {
        let result = Files::of("llama3").with_tensor(&name).load_on("llama3");
        assert_blames(result, WEIGHTS, &format!("the tensor {name} {cause}"));
    }
    let biased = Files::of("llama3").with_settings(&json!({ "bias": "lora_only" }));
    assert_blames(
        biased.with_tensor(&format!("{QUERY}.base_layer.bias")).load_on("llama3"),
        WEIGHTS,
        "trained bias",
    );
    for module in ["mlp.experts.0.up_proj", "mlp.gate"] {
        let files = Files::of("qwen3_moe").with_tensor(&format!("model.layers.0.{module}.lora_A.weight"));
        assert_blames(
            files.load_on("qwen3_moe"),
            WEIGHTS,
            &format!("{module}.lora_A.weight adapts an expert"),
        );
    }
}

#[test]
fn weights_that_do_not_fit_the_base_or_are_damaged_are_refused() {
    let (files, b) = (|| Files::of("llama3"), format!("{QUERY}.lora_B.weight"));
    assert_blames(files().load_on("gptq-act-order"), WEIGHTS, "that the adapter was trained on this base");
    assert_blames(
        files().with_settings(&json!({ "r": 4 })).load_on("llama3"),
        WEIGHTS,
        "has the shape [3, 32]",
    );
    assert_blames(
        Files { tensors: BTreeMap::new(), ..files() }.load_on("llama3"),
        WEIGHTS,
        "no LoRA tensors",
    );
    assert_blames(
        files().with_tensor(&b.replace(".weight", ".default.weight")).load_on("llama3"),
        WEIGHTS,
        "are the same matrix",
    );

    let mut halved = files();
    halved.tensors.remove(&b);
    assert_blames(halved.load_on("llama3"), WEIGHTS, "lora_B of model.layers.0.self_attn.q_proj is missing");

    let mut diverged = files();
    diverged.tensors.get_mut(&b).unwrap().2[8..12].copy_from_slice(&f32::NAN.to_le_bytes());
    assert_blames(diverged.load_on("llama3"), WEIGHTS, &format!("{b}: it holds NaN"));

    let error = files().load_on("starcoder2").unwrap_err().to_string();
    assert!(error.contains("this family of models cannot have adapters"), "{error}");
}

#[test]
fn a_saved_embedding_must_be_the_bases() {
    for module in ["model.embed_tokens", "lm_head"] {
        let name = format!("base_model.model.{module}.base_layer.weight");
        let mut retrained = Files::of("llama3-embedding");
        retrained.tensors.get_mut(&name).unwrap().2.copy_within(..ROW_BYTES, 300 * ROW_BYTES);
        assert_blames(
            retrained.load_on("llama3"),
            WEIGHTS,
            &format!("{name} differs from the base's in row 300"),
        );
    }
}

#[test]
fn a_resized_embedding_may_lack_rows_but_not_add_or_change_any() {
    let saved = Files::of("llama3-embedding");
    let (dtype, shape, table) = &saved.tensors["base_model.model.model.embed_tokens.base_layer.weight"];
    let load = |bytes: &[u8]| {
        let mut files = Files::of("llama3");
        for module in ["model.embed_tokens", "lm_head"] {
            let copy = (*dtype, vec![bytes.len() / ROW_BYTES, shape[1]], bytes.to_vec());
            files.tensors.insert(format!("base_model.model.{module}.weight"), copy);
        }
        files.load_on("llama3")
    };
    load(&table[..300 * ROW_BYTES]).unwrap();
    let changed = [&table[..299 * ROW_BYTES], &table[..ROW_BYTES]].concat();
    assert_blames(load(&changed), WEIGHTS, "differs from the base's in row 299");
    let grown = [table, &table[..ROW_BYTES]].concat();
    assert_blames(load(&grown), WEIGHTS, "has rows for 385 tokens and the base has 384");
}

#[test]
fn a_saved_embedding_may_differ_from_a_quantized_base_by_its_rounding() {
    let name = "base_model.model.model.embed_tokens.base_layer.weight";
    let scaled = |factor: f32| {
        let mut files = Files::of("qwen3.gguf");
        let (dtype, _, bytes) = files.tensors.get_mut(name).unwrap();
        assert_eq!(*dtype, Dtype::F32);
        for number in bytes.as_chunks_mut().0 {
            *number = (f32::from_le_bytes(*number) * factor).to_le_bytes();
        }
        files.load_on("qwen3.gguf")
    };
    scaled(1.1).unwrap();
    assert_blames(scaled(2.0), WEIGHTS, "differs from the base's in row 0");
}

#[test]
fn an_adapter_whose_files_have_changed_is_not_loaded() {
    let (folder, base) = (Files::of("llama3").write(), Checkpoint::open(&fixture("llama3")).unwrap());
    let adapter = AdapterCheckpoint::open(folder.path(), &base).unwrap();
    assert!(
        adapter.is_unchanged() && adapter.files().eq(&[CONFIG, WEIGHTS].map(|file| folder.path().join(file)))
    );
    fs::write(folder.path().join(WEIGHTS), "").unwrap();
    assert!(!adapter.is_unchanged());
    assert_blames(adapter.load(&runtime(BackendKind::Cpu)), WEIGHTS, "has changed");
    fs::remove_file(folder.path().join(WEIGHTS)).unwrap();
    assert_blames(
        AdapterCheckpoint::open(folder.path(), &base),
        WEIGHTS,
        "there is no adapter_model.bin either",
    );
}

#[test]
fn an_adapter_that_is_opened_as_a_model_names_its_base() {
    let folder = adapter_fixture("phi3");
    assert_eq!(adapter_base_name(&folder).unwrap().as_deref(), Some("tiny/phi3"));
    let remedy = "give its base model, tiny/phi3, as `source`, and this folder as `adapter`";
    assert_blames(Checkpoint::open(&folder), "phi3", remedy);
}
