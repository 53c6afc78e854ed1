//! Builds a layer's mixer.

use bulkhead_checkpoint::{Layout, TensorPart};
use bulkhead_kernels::{Activation, ConvShape, DeltaHeads, KvKind, KvLayer, Scoring};

use crate::architecture::{Conv, DeltaNet, HeadSteps, Mixer, SelfAttention, ShortConv};
use crate::families::build::builder::Builder;
use crate::families::description::{Description, KvSource, LayerDescription, MixerKind};
use crate::weights::{Conversion, VectorId};

impl Builder<'_> {
    pub(super) fn mixer(&mut self) -> Mixer {
        let Description { sizes, sliding_heads, .. } = *self.description;
        match self.description.layers[self.layer_index].mixer {
            // No page ever leaves a window that is as long as the context, so one kind of page will do.
            MixerKind::Attention(_)
                if self.cache.window_tokens >= sizes.context_tokens && sliding_heads.is_none() =>
            {
                Mixer::Attention(self.attention(KvKind::Full))
            }
            MixerKind::Attention(kind) => Mixer::Attention(self.attention(kind)),
            MixerKind::DeltaNet { heads, taps } => Mixer::DeltaNet(self.delta_net(heads, taps)),
            MixerKind::ShortConv { taps, has_bias } => Mixer::ShortConv(self.short_conv(taps, has_bias)),
        }
    }

    fn attention(&mut self, kind: KvKind) -> SelfAttention {
        let description @ &Description { names, biases, scoring, .. } = self.description;
        let (heads, hidden_width) = (self.cache.kv(kind).heads, description.sizes.hidden_width);
        let LayerDescription { rope, kv_source, .. } = description.layers[self.layer_index];
        let has_kv = kv_source != KvSource::EarlierLayer;
        let layer = match has_kv {
            true => self.cache.add_kv_layer(kind),
            false => KvLayer { kind, index: self.cache.kv(kind).layers - 1 },
        };
        let depth = if description.divides_scores_by_depth { self.layer_index + 1 } else { 1 };
        let learned = Conversion::Affine { scale: 1.0, offset: description.norm_offset };
        let mut steps = |module| HeadSteps {
            norm: description.has_head_norms.then(|| self.head_norm(module, heads.dim, learned)),
            rope,
        };
        let (queries, keys) = (steps(names.head_norms[0]), has_kv.then(|| steps(names.head_norms[1])));
        // The file has no weight for the values' norm, so this makes ones in the shape of the keys' weight.
        let ones = Conversion::Affine { scale: 0.0, offset: 1.0 };
        SelfAttention {
            qkv: self.weights.linear(&self.qkv_parts(kind, kv_source), hidden_width, biases.qkv),
            layer,
            queries,
            keys,
            value_norm: (has_kv && description.normalizes_values)
                .then(|| self.head_norm(names.head_norms[1], heads.dim, ones)),
            scoring: Scoring { scale: scoring.scale / depth as f32, ..scoring },
            sinks: description.has_sinks.then(|| self.tensor(names.sinks, heads.queries, Conversion::NONE)),
            is_gated: description.has_attention_gates,
            output: self.linear(
                names.attention_output,
                [hidden_width, heads.query_width()],
                biases.attention_output,
            ),
        }
    }

    fn qkv_parts(&self, kind: KvKind, kv_source: KvSource) -> Vec<TensorPart> {
        let (description, heads) = (self.description, self.cache.kv(kind).heads);
        let qk_part = |module, rows| TensorPart { layout: description.qk_layout, ..self.part(module, rows) };
        let [query, key, value] = *description.names.qkv else {
            return vec![qk_part(description.names.qkv[0], heads.qkv_width())];
        };
        let queries = if description.has_attention_gates {
            let layout = Layout::Interleaved { parts: 2, run_rows: heads.dim };
            TensorPart { layout, ..self.part(query, 2 * heads.query_width()) }
        } else {
            qk_part(query, heads.query_width())
        };
        let keys = qk_part(key, heads.kv * heads.dim);
        match kv_source {
            KvSource::TwoProjections => vec![queries, keys, self.part(value, heads.kv * heads.dim)],
            KvSource::OneProjection => vec![queries, keys.clone(), keys],
            KvSource::EarlierLayer => vec![queries],
        }
    }

    fn head_norm(&mut self, module: &str, dim: usize, conversion: Conversion) -> VectorId {
        self.weights.norm(self.name(module), dim, false, conversion).weight
    }

    fn delta_net(&mut self, heads: DeltaHeads, taps: usize) -> DeltaNet {
        let (names, hidden_width) = (self.description.names.delta_net, self.description.sizes.hidden_width);
        let rows = [heads.qkv_width(), heads.value_width(), heads.values, heads.values];
        let rows = rows.chunks(rows.len() / names.inputs.len()).map(|rows| rows.iter().sum());
        let inputs: Vec<_> =
            names.inputs.iter().zip(rows).map(|(module, rows)| self.part(module, rows)).collect();
        let conv = ConvShape { channels: heads.qkv_width(), taps, activation: Some(Activation::Silu) };
        let rates = if names.has_log_rates { Conversion::NegatedExp } else { Conversion::NONE };
        DeltaNet {
            input: self.weights.linear(&inputs, hidden_width, false),
            heads,
            conv: self.conv(names.conv, conv, false),
            decay_rates: self.tensor(names.decay_rates, heads.values, rates),
            decay_biases: self.tensor(names.decay_biases, heads.values, Conversion::NONE),
            state_offset: self.cache.add_state(heads.state_len()),
            // Unlike the family's other norms, this one has no offset.
            norm: self.head_norm(names.norm, heads.value_dim, Conversion::NONE),
            output: self.linear(names.output, [hidden_width, heads.value_width()], false),
        }
    }

    fn short_conv(&mut self, taps: usize, has_bias: bool) -> ShortConv {
        let (channels, [input, conv, output]) =
            (self.description.sizes.hidden_width, self.description.names.short_conv);
        ShortConv {
            input: self.linear(input, [3 * channels, channels], has_bias),
            conv: self.conv(conv, ConvShape { channels, taps, activation: None }, has_bias),
            output: self.linear(output, [channels, channels], has_bias),
        }
    }

    fn conv(&mut self, module: &str, shape: ConvShape, has_bias: bool) -> Conv {
        let module = [self.part(module, shape.channels)];
        Conv {
            shape,
            weights: self.weights.vector(&module, ".weight", shape.taps, Conversion::Transpose),
            bias: has_bias.then(|| self.weights.vector(&module, ".bias", 1, Conversion::NONE)),
            state_offset: self.cache.add_state(shape.state_len()),
        }
    }
}
