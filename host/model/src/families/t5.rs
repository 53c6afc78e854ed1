//! T5 and Flan-T5: an encoder and a decoder of the same layers, which know only distances.

use bulkhead_checkpoint::TensorPart;
use bulkhead_kernels::Heads;

use crate::architecture::{
    Architecture, CrossAttention, Encoder, FeedForward, Layer, Mixer, Mlp, Positions, RelativeBias,
    SelfAttention, Shape,
};
use crate::families::config::{Config, MAX_COUNT, MAX_WIDTH};
use crate::token::Token;
use crate::weights::{Linear, Weights};

/// For the input and for the output. T5 has no limit of its own: `n_positions` is only how it was trained.
const CONTEXT_TOKENS: usize = 4096;

const MAX_DISTANCE_TOKENS: usize = 1 << 14;

struct Builder {
    shape: Shape,
    is_gated: bool,
    buckets: usize,
    max_distance: usize,
    weights: Weights,
}

pub(super) fn t5(config: &Config<'_>) -> Result<Architecture, String> {
    config.refuse("is_encoder_decoder", false)?;
    let (count, encoder_layers) =
        (config.size("num_heads", Some(8), MAX_COUNT)?, config.size("num_layers", Some(6), MAX_COUNT)?);
    let shape = Shape {
        hidden_width: config.even("d_model", Some(512), MAX_WIDTH)?,
        mlp_width: config.even("d_ff", Some(2048), MAX_WIDTH)?,
        logits_len: config.size("vocab_size", Some(32_128), MAX_WIDTH)?,
        layers: config.size("num_decoder_layers", Some(encoder_layers), MAX_COUNT)?,
        heads: Heads {
            queries: count,
            kv: count,
            dim: config.even("d_kv", Some(64), MAX_COUNT)?,
            wide_keys: false,
        },
        context_tokens: config.size("n_positions", Some(CONTEXT_TOKENS), MAX_WIDTH)?.max(CONTEXT_TOKENS),
    };
    let start_token = match start_token(config, shape.logits_len)? {
        Some(token) => token,
        None => token(config, "pad_token_id", shape.logits_len)?.unwrap_or(0),
    };
    let projection = config.get("feed_forward_proj")?.unwrap_or_else(|| "relu".to_owned());
    let function =
        if projection == "gated-gelu" { "gelu_new" } else { projection.trim_start_matches("gated-") };
    let buckets = config.size("relative_attention_num_buckets", Some(32), MAX_COUNT)?;
    let max_distance = config.size("relative_attention_max_distance", Some(128), MAX_DISTANCE_TOKENS)?;
    if buckets < 4 || max_distance <= buckets / 2 {
        return Err(format!(
            "{buckets} relative_attention_num_buckets cannot cover a distance of {max_distance}"
        ));
    }
    let is_gated = config.flag("is_gated_act", projection.starts_with("gated-"))?;
    let mut b = Builder { shape, is_gated, buckets, max_distance, weights: Weights::default() };

    let has = |module: &str| (config.has_tensor)(&format!("{module}.weight"));
    let shared =
        ["shared", "encoder.embed_tokens"].into_iter().find(|module| has(module)).unwrap_or("shared");
    let embedding = b.weights.table(shared.to_owned(), shape.logits_len, shape.hidden_width);
    let encoder = Encoder {
        layers: (0..encoder_layers).map(|index| b.layer("encoder", index)).collect(),
        bias: b.bias("encoder"),
        final_norm: b.weights.norm("encoder.final_layer_norm".to_owned(), shape.hidden_width, false),
        start_token,
    };
    let final_norm = b.weights.norm("decoder.final_layer_norm".to_owned(), shape.hidden_width, false);
    // `transformers` 5 calls every T5 tied, and keeps what that used to mean in a setting of its own.
    let is_tied = config.flag("tie_word_embeddings", true)?;
    if config.flag("scale_decoder_outputs", is_tied)? {
        b.weights.vectors[final_norm.weight.0].scale = (shape.hidden_width as f32).sqrt().recip();
    }
    let matrix = match is_tied && !has("lm_head") {
        true => embedding,
        false => b.weights.table("lm_head".to_owned(), shape.logits_len, shape.hidden_width),
    };
    Ok(Architecture {
        shape,
        normalization: config.normalization("layer_norm_epsilon", 1e-6, false)?,
        activation: config.activation("dense_act_fn", function)?,
        has_parallel_residual: false,
        positions: Positions::Relative(b.bias("decoder")),
        embedding,
        encoder: Some(encoder),
        layers: (0..shape.layers).map(|index| b.layer("decoder", index)).collect(),
        final_norm,
        output: Linear { matrix, bias: None },
        weights: b.weights,
    })
}

/// Read from `generation_config.json` too, which `transformers` prefers when it generates.
pub(super) fn start_token(config: &Config<'_>, logits_len: usize) -> Result<Option<Token>, String> {
    token(config, "decoder_start_token_id", logits_len)
}

fn token(config: &Config<'_>, name: &str, logits_len: usize) -> Result<Option<Token>, String> {
    match config.get::<Token>(name)? {
        Some(token) if token as usize >= logits_len => {
            Err(format!("{name} {token} is outside the vocabulary"))
        }
        token => Ok(token),
    }
}

impl Builder {
    fn layer(&mut self, stack: &str, index: usize) -> Layer {
        let Shape { hidden_width: hidden, mlp_width: mlp, heads, .. } = self.shape;
        let (inner, is_decoder, weights) = (heads.queries * heads.dim, stack == "decoder", &mut self.weights);
        let name = |sublayer: usize, module: &str| format!("{stack}.block.{index}.layer.{sublayer}.{module}");
        let last = 1 + usize::from(is_decoder);
        let [mixer_norm, feed_forward_norm] =
            [0, last].map(|sublayer| weights.norm(name(sublayer, "layer_norm"), hidden, false));
        let cross_norm = is_decoder.then(|| weights.norm(name(1, "layer_norm"), hidden, false));
        let mut linear = |sublayer: usize, modules: &[&str], rows, columns| {
            let kind = if sublayer == last {
                "DenseReluDense"
            } else {
                ["SelfAttention", "EncDecAttention"][sublayer]
            };
            let parts = modules
                .iter()
                .map(|module| TensorPart::new(name(sublayer, &format!("{kind}.{module}")), rows));
            weights.linear(&parts.collect::<Vec<_>>(), columns, false)
        };
        Layer {
            mixer_norm,
            mixer: Mixer::Attention(SelfAttention {
                qkv: linear(0, &["q", "k", "v"], inner, hidden),
                head_norms: None,
                sliding_window_tokens: None,
                score_scale: 1.0,
                output: linear(0, &["o"], hidden, inner),
            }),
            cross_attention: cross_norm.map(|norm| CrossAttention {
                norm,
                queries: linear(1, &["q"], inner, hidden),
                keys_values: linear(1, &["k", "v"], inner, hidden),
                output: linear(1, &["o"], hidden, inner),
            }),
            feed_forward_norm,
            feed_forward: FeedForward::Dense(Mlp {
                up: linear(last, if self.is_gated { &["wi_0", "wi_1"] } else { &["wi"] }, mlp, hidden),
                down: linear(last, &["wo"], hidden, mlp),
            }),
        }
    }

    /// The encoder gives half its buckets to the keys after a query. The decoder sees none of those.
    fn bias(&mut self, stack: &str) -> RelativeBias {
        let (per_side, max) =
            (if stack == "encoder" { self.buckets / 2 } else { self.buckets }, self.max_distance);
        let before = (0..=max).rev().map(|distance| bucket(distance, per_side, max));
        let after = (1..=max).map(|distance| (per_side + bucket(distance, per_side, max)) % self.buckets);
        let table = [TensorPart::new(
            format!("{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"),
            self.buckets,
        )];
        RelativeBias {
            buckets: before.chain(after).map(|bucket| bucket as u32).collect(),
            weights: self.weights.vector(&table, "weight", self.shape.heads.queries),
        }
    }
}

/// Half the buckets hold one distance each, and the rest grow geometrically. Some distances lie on
/// an edge, so this rounds as `transformers` does.
fn bucket(distance: usize, buckets: usize, max_distance: usize) -> usize {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    let share = (distance as f32 / exact as f32).ln() / (max_distance as f64 / exact as f64).ln() as f32;
    (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1)
}
