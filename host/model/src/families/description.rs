//! The ways in which decoder-only families differ, and the architecture that follows from them.

use bulkhead_checkpoint::{Layout, TensorPart};
use bulkhead_kernels::{Activation, Normalization};

use crate::architecture::{
    Architecture, FeedForward, Layer, Mixer, Mlp, Positions, Rope, SelfAttention, Shape,
};
use crate::families::config::ModelConfig;
use crate::weights::{Linear, Weights};

pub(crate) struct Description {
    pub names: ModuleNames,
    pub shape: Shape,
    /// A layer norm has a bias, and an RMS norm has none.
    pub normalization: Normalization,
    pub activation: Activation,
    pub is_gated: bool,
    pub has_parallel_residual: bool,
    pub is_tied: bool,
    /// A family without rope has learned positions.
    pub rope: Option<Rope>,
    pub has_head_norms: bool,
    pub biases: Biases,
    /// Each layer's sliding window. Layers past the end of the list have full attention.
    pub sliding_windows: Vec<Option<usize>>,
    /// Gives the scale of attention's scores from the size of a head and the index of a layer.
    pub score_scale: fn(f32, f32) -> f32,
    /// How the file stores the tensors that make queries and keys.
    pub qk_layout: Layout,
    /// Whether the file has a layer's matrices with a row for each input.
    pub is_transposed: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
    pub output: bool,
}

/// The names that a checkpoint gives to its modules. The modules of a layer are named
/// `{base}{layers}.{index}.{name}`.
#[derive(Clone, Copy)]
pub(crate) struct ModuleNames {
    /// The prefix of every name except `output`. A model that was saved without its output layer has no prefix.
    pub base: &'static str,
    pub embedding: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The query, key and value modules, or a single module that holds all three.
    pub qkv: &'static [&'static str],
    pub head_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    /// The gate and up modules, or a single module if the checkpoint fuses the two or has no gate.
    pub up: &'static [&'static str],
    pub down: &'static str,
    pub final_norm: &'static str,
    pub output: &'static str,
}

impl Description {
    pub(crate) fn build(self, config: &ModelConfig<'_>) -> Architecture {
        let Self { names, shape, biases, .. } = self;
        let has = |module: &str| (config.has_tensor)(&format!("{module}.weight"));
        let base = if has(names.embedding) { "" } else { names.base };
        let mut weights = Weights::default();

        // A file holds tied tensors once, under either name.
        let mut embedding = format!("{base}{}", names.embedding);
        // A file that has both names may have trained the two tensors apart, and `transformers` then keeps both.
        let is_tied = self.is_tied && !(has(&embedding) && has(names.output));
        if is_tied && has(names.output) {
            embedding = names.output.to_owned();
        }
        let embedding = weights.table(embedding, shape.logits_len, shape.hidden_width);
        let layers = (0..shape.layers).map(|index| self.layer(base, index, &mut weights)).collect();
        let positions = self.rope.map_or_else(
            || {
                let table = weights.table(format!("{base}wpe"), shape.context_tokens, shape.hidden_width);
                weights.matrices[table.0].stays_float = true;
                Positions::Learned(table)
            },
            Positions::Rotary,
        );
        let final_norm = format!("{base}{}", names.final_norm);
        let output = [TensorPart::new(names.output.to_owned(), shape.logits_len)];
        Architecture {
            shape,
            normalization: self.normalization,
            activation: self.activation,
            has_parallel_residual: self.has_parallel_residual,
            positions,
            embedding,
            encoder: None,
            layers,
            final_norm: weights.norm(final_norm, shape.hidden_width, self.normalization.subtracts_mean),
            output: Linear {
                bias: biases.output.then(|| weights.vector(&output, "bias", 1)),
                matrix: if is_tied {
                    embedding
                } else {
                    weights.linear(&output, shape.hidden_width, false).matrix
                },
            },
            weights,
        }
    }

    fn layer(&self, base: &str, index: usize, weights: &mut Weights) -> Layer {
        let Self { names, biases, shape: Shape { hidden_width: hidden, mlp_width: mlp, heads, .. }, .. } =
            *self;
        let name = |module: &str| format!("{base}{}.{index}.{module}", names.layers);
        let part = |module: &str, rows| TensorPart {
            is_transposed: self.is_transposed,
            ..TensorPart::new(name(module), rows)
        };
        let qk_part = |module, rows| TensorPart { layout: self.qk_layout, ..part(module, rows) };

        let (q, kv) = (heads.queries * heads.dim, heads.kv * heads.dim);
        let qkv = match *names.qkv {
            [query, key, value] => vec![qk_part(query, q), qk_part(key, kv), part(value, kv)],
            _ => vec![qk_part(names.qkv[0], q + 2 * kv)],
        };
        let up_rows = if self.is_gated { 2 * mlp } else { mlp } / names.up.len();
        let up: Vec<_> = names.up.iter().map(|module| part(module, up_rows)).collect();
        let head_norms = names.head_norms.map(|module| TensorPart::new(name(module), heads.dim));
        let mixer_norm = weights.norm(name(names.attention_norm), hidden, self.normalization.subtracts_mean);
        let attention = SelfAttention {
            qkv: weights.linear(&qkv, hidden, biases.qkv),
            head_norms: self.has_head_norms.then(|| weights.vector(&head_norms, "weight", 1)),
            sliding_window_tokens: self.sliding_windows.get(index).copied().flatten(),
            score_scale: (self.score_scale)(heads.dim as f32, index as f32),
            output: weights.linear(&[part(names.attention_output, hidden)], q, biases.attention_output),
        };
        Layer {
            mixer_norm,
            mixer: Mixer::Attention(attention),
            cross_attention: None,
            feed_forward_norm: weights.norm(name(names.mlp_norm), hidden, self.normalization.subtracts_mean),
            feed_forward: FeedForward::Dense(Mlp {
                up: weights.linear(&up, hidden, biases.mlp),
                down: weights.linear(&[part(names.down, hidden)], mlp, biases.mlp),
            }),
        }
    }
}
