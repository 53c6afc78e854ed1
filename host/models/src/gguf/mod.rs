//! GGUF files: settings, tokenizer and weights in one, as llama.cpp writes them.

mod blocks;
mod header;
mod vocabulary;

use std::collections::HashSet;
use std::os::unix::fs::FileExt;

pub(crate) use blocks::Blocks;
pub(crate) use header::Header;
use serde_json::{Value, json};

use crate::checkpoint::Kind;
use crate::decoder::{Architecture, Layout};
use crate::families::{self, Config, Description, Names, unsupported};
use crate::{DType, Error, files};

type Describe = fn(&Config<'_>) -> Result<Description, String>;

/// Mistral's files are of the first kind too.
const FAMILIES: [(&str, Describe); 3] =
    [("llama", families::llama), ("qwen2", families::qwen2), ("qwen3", families::qwen3)];

const NAMES: Names = Names {
    base: "",
    embedding: "token_embd",
    layers: "blk",
    attention_norm: "attn_norm",
    qkv: &["attn_q", "attn_k", "attn_v"],
    head_norms: ["attn_q_norm", "attn_k_norm"],
    attention_output: "attn_output",
    mlp_norm: "ffn_norm",
    up: &["ffn_gate", "ffn_up"],
    down: "ffn_down",
    final_norm: "output_norm",
    output: "output",
};

/// Llama 3's rope scaling, as a divisor for each frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

impl Header {
    pub(crate) fn describe(&self) -> Result<Architecture, Error> {
        self.architecture().map_err(|cause| Error::in_file(&self.path, cause))
    }

    fn architecture(&self) -> Result<Architecture, String> {
        if self.settings["split.count"].as_u64() > Some(1) {
            return Err(
                "it is one part of a split file; join the parts with `llama-gguf-split --merge`".to_owned()
            );
        }
        let name = self.settings["general.architecture"].as_str().ok_or("general.architecture is missing")?;
        let family = FAMILIES.iter().find(|family| family.0 == name);
        let (_, describe) = family
            .ok_or_else(|| unsupported("the GGUF architecture", name, FAMILIES.map(|family| family.0)))?;
        let setting = |key: &str| &self.settings[format!("{name}.{key}")];
        if setting("expert_count").as_u64() > Some(0) {
            return Err("a mixture of experts is not supported".to_owned());
        }
        let unread = [
            ("attention.sliding_window", json!(0)),
            ("attention.scale", json!(0.0)),
            ("attention.causal", json!(true)),
            ("rope.scaling.attn_factor", json!(1.0)),
        ];
        if let Some((key, off)) =
            unread.iter().find(|(key, off)| !setting(key).is_null() && setting(key) != off)
        {
            return Err(format!("{name}.{key} is supported only where it is {off}"));
        }
        let config =
            Config { json: &self.as_config(setting), has_tensor: &|name| self.tensors.contains_key(name) };
        let mut description = Description { names: NAMES, ..describe(&config)? };

        let dim = description.shape.heads.dim;
        for key in ["rope.dimension_count", "attention.value_length"] {
            if !setting(key).is_null() && setting(key) != dim {
                return Err(format!("{name}.{key} is supported only where it is the size of a head, {dim}"));
            }
        }
        if name == "llama" {
            description.qk_layout = Layout::Paired(dim);
        }
        if let Some(rope) = description.rope.as_mut().filter(|_| self.tensors.contains_key(ROPE_DIVISORS)) {
            rope.frequencies
                .iter_mut()
                .zip(self.rope_divisors(dim / 2)?)
                .for_each(|(frequency, by)| *frequency /= by);
        }
        let architecture = description.build(&config);
        self.check_all_are_used(&architecture).map(|()| architecture)
    }

    /// The `config.json` that it would have.
    fn as_config<'a>(&self, setting: impl Fn(&str) -> &'a Value) -> Value {
        let (width, heads) = (setting("embedding_length"), setting("attention.head_count"));
        let head_dim = width.as_u64().zip(heads.as_u64()).and_then(|(width, heads)| width.checked_div(heads));
        let factor = setting("rope.scaling.factor")
            .as_f64()
            .or(setting("rope.scale_linear").as_f64())
            .filter(|&by| by != 0.0);
        let scaling =
            setting("rope.scaling.type").as_str().or(factor.map(|_| "linear")).filter(|&kind| kind != "none");
        json!({
            "vocab_size": self.tensors.get("token_embd.weight").map(|embedding| embedding.shape[0]),
            "hidden_size": width,
            "intermediate_size": setting("feed_forward_length"),
            "num_hidden_layers": setting("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": setting("attention.head_count_kv"),
            "head_dim": setting("attention.key_length").as_u64().or(head_dim),
            "max_position_embeddings": setting("context_length"),
            "rms_norm_eps": setting("attention.layer_norm_rms_epsilon"),
            "rope_parameters": {"rope_theta": setting("rope.freq_base"), "rope_type": scaling, "factor": factor},
            "tie_word_embeddings": !self.tensors.contains_key("output.weight"),
            "attention_bias": self.tensors.contains_key("blk.0.attn_output.bias"),
            "mlp_bias": self.tensors.contains_key("blk.0.ffn_down.bias"),
        })
    }

    fn rope_divisors(&self, len: usize) -> Result<Vec<f32>, String> {
        let (entry, mut divisors) = (&self.tensors[ROPE_DIVISORS], vec![0.0; len]);
        let (file, _) = files::open_within(&self.path, u64::MAX).map_err(|cause| cause.to_string())?;
        let is_whole = entry.shape == [len]
            && entry.kind == Kind::Float(DType::F32)
            && file.read_exact_at(bytemuck::cast_slice_mut(&mut divisors), entry.place.offset_bytes).is_ok();
        match is_whole && divisors.iter().all(|&divisor| divisor > 0.0) {
            true => Ok(divisors),
            false => Err(format!("the tensor {ROPE_DIVISORS} must be {len} positive numbers in F32")),
        }
    }

    /// A converter leaves nothing behind, so a tensor that is not used means a variant that is not known.
    fn check_all_are_used(&self, architecture: &Architecture) -> Result<(), String> {
        let weights = &architecture.weights;
        let stacks = weights.matrices.iter().chain(weights.vectors.iter().map(|vector| &vector.stack));
        let used: HashSet<_> = stacks.flat_map(|stack| &stack.parts).map(|part| part.name.as_str()).collect();
        match self.tensors.keys().filter(|name| *name != ROPE_DIVISORS && !used.contains(name.as_str())).min()
        {
            Some(name) => Err(format!("the tensor {name} is not supported in this architecture")),
            None => Ok(()),
        }
    }
}
