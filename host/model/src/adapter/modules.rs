//! The modules of a base that an adapter can change, under the names that `transformers` gives them.

use std::collections::HashMap;
use std::ops::Range;

use bulkhead_checkpoint::Layout;

use crate::adapter::Target;
use crate::architecture::{Architecture, DeltaNet, Layer, Mixer, Mlp, SelfAttention};
use crate::weights::Linear;

/// What may come before a module's name. It depends on the class that held the model, and on the version of
/// `transformers`, so an adapter and its base often differ in it.
const WRAPPERS: [&str; 7] =
    ["model.", "language_model.", "transformer.", "gpt_neox.", "bert.", "roberta.", "mpnet."];

const OUTPUT_NAMES: [&str; 2] = ["lm_head", "embed_out"];

/// Where one module of `transformers` lies in the model.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub target: Target,
    pub inputs: usize,
    pub outputs: Range<usize>,
    /// How the module orders its inputs.
    pub input_layout: Layout,
    /// How the module orders its outputs, after the first `plain_outputs`.
    pub output_layout: Layout,
    pub plain_outputs: usize,
}

pub(super) struct Modules<'a> {
    model: &'a Architecture,
    /// A module has two placements if it gives both the keys and the values.
    by_name: HashMap<String, Vec<Placement>>,
}

/// A module's name without what comes before it in one class or another.
pub(super) fn bare_name(mut name: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    name
}

impl<'a> Modules<'a> {
    pub(super) fn new(model: &'a Architecture, is_gguf: bool) -> Self {
        let mut modules = Self { model, by_name: HashMap::new() };
        if is_gguf {
            model.layers.iter().enumerate().for_each(|(index, layer)| modules.add_gguf_layer(index, layer));
        } else {
            model.all_layers().flat_map(linears).for_each(|linear| modules.add_parts(linear));
        }
        if let Some(embedding) = model.per_layer_embedding {
            modules.add("per_layer_model_projection", modules.whole(embedding.projection));
        }
        if let Some(output) = model.output_layer() {
            OUTPUT_NAMES.into_iter().for_each(|name| modules.add(name, modules.whole(output)));
        }
        // T5's encoder and decoder share one table here, but PEFT gives each an update of its own.
        if model.encoder.is_none() || model.only_encodes() {
            let table =
                Placement::plain(Target::Embedding, model.shape.logits_len, 0..model.shape.hidden_width);
            for name in ["embed_tokens", "embed_in", "wte", "embeddings.word_embeddings"] {
                modules.add(name, table.clone());
            }
        }
        modules
    }

    pub(super) fn find(&self, name: &str) -> &[Placement] {
        self.by_name.get(bare_name(name)).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, name: &str, placement: Placement) {
        self.by_name.entry(bare_name(name).to_owned()).or_default().push(placement);
    }

    fn whole(&self, linear: Linear) -> Placement {
        let matrix = &self.model.weights.matrices[linear.matrix.0];
        Placement::plain(Target::Linear(linear.matrix), matrix.columns, 0..matrix.rows())
    }

    /// In a folder, each part of a fused matrix is one module.
    fn add_parts(&mut self, linear: Linear) {
        let mut start = 0;
        for part in &self.model.weights.matrices[linear.matrix.0].parts {
            let outputs = start..start + part.rows;
            start = outputs.end;
            let placement = Placement { outputs, output_layout: part.layout, ..self.whole(linear) };
            self.add(part.name.trim_end_matches(".weight"), placement);
        }
    }

    /// llama.cpp renames tensors, and fuses or splits some. So a GGUF file's modules are known by what they do, and
    /// each gets every name that it has in some family. The reader has already undone the permutation of query and
    /// key heads.
    fn add_gguf_layer(&mut self, index: usize, layer: &Layer) {
        let mut named = match layer.mixer {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::DeltaNet(net) => self.delta_net(net),
            Mixer::ShortConv(conv) => {
                vec![("conv.in_proj", self.whole(conv.input)), ("conv.out_proj", self.whole(conv.output))]
            }
        };
        named.extend(layer.feed_forward.dense().into_iter().flat_map(|mlp| self.gated_mlp(mlp)));
        if let Some(input) = layer.per_layer_input {
            named.push(("per_layer_input_gate", self.whole(input.mlp.up)));
            named.push(("per_layer_projection", self.whole(input.mlp.down)));
        }
        for (name, placement) in named {
            self.add(&format!("layers.{index}.{name}"), placement);
        }
    }

    fn attention(&self, attention: SelfAttention) -> Vec<(&'static str, Placement)> {
        let (qkv, heads) = (self.whole(attention.qkv), self.model.cache.kv(attention.layer.kind).heads);
        let kv_width = if attention.keys.is_some() { heads.kv * heads.dim } else { 0 };
        let [keys, values, end] = [2, 1, 0].map(|left| qkv.outputs.end - left * kv_width);
        let parts = &self.model.weights.matrices[attention.qkv.matrix.0].parts;
        let output_layout = if attention.is_gated { parts[0].layout } else { Layout::Plain };
        let mut named = vec![
            ("self_attn.q_proj", Placement { output_layout, ..qkv.part(0..keys) }),
            ("self_attn.o_proj", self.whole(attention.output)),
            ("self_attn.out_proj", self.whole(attention.output)),
        ];
        if kv_width > 0 {
            let keys_are_values = matches!(&parts[..], [_, keys, values] if keys == values);
            named.push(("self_attn.k_proj", qkv.part(keys..values)));
            named.push((
                if keys_are_values { "self_attn.k_proj" } else { "self_attn.v_proj" },
                qkv.part(values..end),
            ));
            named.push(("self_attn.qkv_proj", qkv));
        }
        named
    }

    /// `transformers` keeps the value heads of each key head together. A GGUF file has the first value head of every
    /// key head, then the second, and so on.
    fn delta_net(&self, DeltaNet { input, heads, output, .. }: DeltaNet) -> Vec<(&'static str, Placement)> {
        let grouped = |run_rows| Layout::Interleaved { parts: heads.values / heads.keys, run_rows };
        let (input, mut start) = (self.whole(input), 0);
        let mut next = |len, run_rows| {
            start += len;
            let plain_outputs = len - heads.values * run_rows;
            Placement { output_layout: grouped(run_rows), plain_outputs, ..input.part(start - len..start) }
        };
        vec![
            ("linear_attn.in_proj_qkv", next(heads.qkv_width(), heads.value_dim)),
            ("linear_attn.in_proj_z", next(heads.value_width(), heads.value_dim)),
            ("linear_attn.in_proj_b", next(heads.values, 1)),
            ("linear_attn.in_proj_a", next(heads.values, 1)),
            (
                "linear_attn.out_proj",
                Placement { input_layout: grouped(heads.value_dim), ..self.whole(output) },
            ),
        ]
    }

    fn gated_mlp(&self, mlp: Mlp) -> Vec<(&'static str, Placement)> {
        let (both, down) = (self.whole(mlp.up), self.whole(mlp.down));
        let (gate, up) = (both.part(0..mlp.width), both.part(mlp.width..both.outputs.end));
        let names: [(&[&str], _); 4] = [
            (&["mlp.gate_proj", "mlp.shared_expert.gate_proj", "feed_forward.w1"], gate),
            (&["mlp.up_proj", "mlp.shared_expert.up_proj", "feed_forward.w3"], up),
            (&["mlp.gate_up_proj", "shared_mlp.input_linear"], both),
            (
                &[
                    "mlp.down_proj",
                    "mlp.shared_expert.down_proj",
                    "feed_forward.w2",
                    "shared_mlp.output_linear",
                ],
                down,
            ),
        ];
        names
            .iter()
            .flat_map(|(names, placement)| names.iter().map(|&name| (name, placement.clone())))
            .collect()
    }
}

impl Placement {
    fn plain(target: Target, inputs: usize, outputs: Range<usize>) -> Self {
        Self {
            target,
            inputs,
            outputs,
            input_layout: Layout::Plain,
            output_layout: Layout::Plain,
            plain_outputs: 0,
        }
    }

    fn part(&self, outputs: Range<usize>) -> Self {
        Self::plain(self.target, self.inputs, outputs)
    }
}

/// The linear layers that every row goes through, apart from routers.
pub(super) fn linears(layer: &Layer) -> impl Iterator<Item = Linear> {
    let cross =
        layer.cross_attention.into_iter().flat_map(|cross| [cross.queries, cross.keys_values, cross.output]);
    let mlps = layer.feed_forward.dense().into_iter().chain(layer.per_layer_input.map(|input| input.mlp));
    [layer.mixer.input(), layer.mixer.output()]
        .into_iter()
        .chain(cross)
        .chain(mlps.flat_map(|mlp| [mlp.up, mlp.down]))
}
