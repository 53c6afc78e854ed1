//! Writes a small random Llama, in which no size is a multiple of a vector or a tile.

use std::collections::BTreeMap;
use std::fs;

use bulkhead_model::DType;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const VOCABULARY: usize = 101;

pub struct Tiny {
    pub config: Value,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub dtype: DType,
    pub shards: usize,
}

impl Default for Tiny {
    fn default() -> Self {
        Self::with_heads(6, 2, 20)
    }
}

impl Tiny {
    pub fn with_heads(queries: usize, kv: usize, dim: usize) -> Self {
        let config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": 38,
            "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": queries, "num_key_value_heads": kv,
            "head_dim": dim, "rope_theta": 500.0, "rope_scaling": null, "tie_word_embeddings": true,
        });
        let mut shapes = BTreeMap::from([
            ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, 38]),
            ("model.norm.weight".to_owned(), vec![38]),
        ]);
        for layer in 0..2 {
            for (name, shape) in [
                ("input_layernorm", vec![38]),
                ("self_attn.q_proj", vec![queries * dim, 38]),
                ("self_attn.k_proj", vec![kv * dim, 38]),
                ("self_attn.v_proj", vec![kv * dim, 38]),
                ("self_attn.o_proj", vec![38, queries * dim]),
                ("post_attention_layernorm", vec![38]),
                ("mlp.gate_proj", vec![70, 38]),
                ("mlp.up_proj", vec![70, 38]),
                ("mlp.down_proj", vec![38, 70]),
            ] {
                shapes.insert(format!("model.layers.{layer}.{name}.weight"), shape);
            }
        }
        Self { config, shapes, dtype: DType::Bf16, shards: 1 }
    }

    /// The default with these settings added or replaced.
    pub fn with(settings: Value) -> Self {
        let mut tiny = Self::default();
        tiny.config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        tiny
    }

    pub fn write(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        let dtype = match self.dtype {
            DType::Bf16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            DType::F32 => Dtype::F32,
        };
        let mut weight_map = BTreeMap::new();
        for shard in 0..self.shards {
            let file = if self.shards == 1 {
                "model.safetensors".to_owned()
            } else {
                format!("model-{shard}.safetensors")
            };
            let tensors = self.shapes.iter().skip(shard).step_by(self.shards);
            let tensors: Vec<_> =
                tensors.map(|(name, shape)| (name, shape, self.numbers(name, shape))).collect();
            weight_map.extend(tensors.iter().map(|&(name, ..)| (name, file.clone())));
            let views = tensors
                .iter()
                .map(|(name, shape, bytes)| (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap()));
            safetensors::serialize_to_file(views, None, &folder.path().join(file)).unwrap();
        }
        if self.shards > 1 {
            fs::write(
                folder.path().join("model.safetensors.index.json"),
                json!({"weight_map": weight_map}).to_string(),
            )
            .unwrap();
        }
        folder
    }

    /// Numbers that every dtype holds exactly, and that depend only on the name.
    fn numbers(&self, name: &str, shape: &[usize]) -> Vec<u8> {
        let mut random = StdRng::seed_from_u64(
            name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte)),
        );
        let range = if shape.len() == 1 { 128..256i16 } else { -100..100 };
        let numbers: Vec<f32> = (0..shape.iter().product())
            .map(|_: usize| f32::from(random.random_range(range.clone())) / 256.0)
            .collect();
        let mut bytes = vec![0; numbers.len() * self.dtype.size_bytes()];
        DType::F32.convert(bytemuck::cast_slice(&numbers), self.dtype, &mut bytes);
        bytes
    }
}
