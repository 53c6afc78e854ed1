//! The names that checkpoints give to their modules.

use bulkhead_checkpoint::Layout;

/// The modules of a layer are named `{base}{layers}.{index}.{name}`. A name that says it is a tensor's is complete,
/// and the others get `.weight` or `.bias` added.
#[derive(Clone, Copy)]
pub(crate) struct ModuleNames {
    /// The prefixes that every name except `output` may have, with the usual one first.
    pub bases: &'static [&'static str],
    pub embedding: &'static str,
    pub layers: &'static str,
    pub mixer_norm: &'static str,
    /// The query, key and value modules, or a single module that holds all three.
    pub qkv: &'static [&'static str],
    pub head_norms: [&'static str; 2],
    /// A tensor's name.
    pub sinks: &'static str,
    pub attention_output: &'static str,
    pub delta_net: DeltaNetNames,
    /// The input projection, the convolution and the output projection.
    pub short_conv: [&'static str; 3],
    pub mlp_norm: &'static str,
    pub mlp: MlpNames,
    /// The ways in which the experts may be stored, with the usual one first.
    pub experts: &'static [ExpertNames],
    pub shared_expert: MlpNames,
    pub shared_expert_gate: &'static str,
    /// The norms after the mixer and after the feed-forward block.
    pub post_norms: [&'static str; 2],
    pub gemma4: Gemma4Names,
    pub final_norm: &'static str,
    /// The names that the output layer may have, with the usual one first.
    pub outputs: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub(crate) struct MlpNames {
    /// The gate and up modules, or a single module if the checkpoint fuses the two or has no gate.
    pub up: &'static [&'static str],
    pub down: &'static str,
}

#[derive(Clone, Copy)]
pub(crate) struct ExpertNames {
    pub router: &'static str,
    /// `{}` stands for an expert's index. Without it, a tensor holds all the experts of its layer.
    pub mlp: MlpNames,
    /// What is added to those names for the weights and for the biases.
    pub suffixes: [&'static str; 2],
    /// How the rows of the gate and of the up projection are ordered, if one tensor holds both.
    pub up_layout: Layout,
    pub is_transposed: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct DeltaNetNames {
    /// The projections to the queries, keys and values, to the gates, to the learning rates and to the time steps.
    /// With two names, each holds two of them.
    pub inputs: &'static [&'static str],
    pub conv: &'static str,
    /// A tensor's name.
    pub decay_rates: &'static str,
    /// Whether that tensor holds the logarithms of the negated rates.
    pub has_log_rates: bool,
    /// A tensor's name.
    pub decay_biases: &'static str,
    pub norm: &'static str,
    pub output: &'static str,
}

/// The modules that only Gemma 4 has.
#[derive(Clone, Copy)]
pub(crate) struct Gemma4Names {
    /// The table, the projection and the norm. They belong to no layer.
    pub per_layer_embedding: [&'static str; 3],
    /// The gate, the output projection and the norm.
    pub per_layer_input: [&'static str; 3],
    /// A tensor's name.
    pub output_scale: &'static str,
    /// The norms after the dense MLP, before the experts and after them.
    pub parallel_norms: [&'static str; 3],
    /// A tensor's name.
    pub router_scale: &'static str,
    /// A tensor's name.
    pub expert_scales: &'static str,
}

/// The names in most of `transformers`' models.
pub(super) const NAMES: ModuleNames = ModuleNames {
    // A model that was saved without its output layer has no prefix. The last three are those of the text model in a
    // multimodal checkpoint.
    bases: &["model.", "", "model.language_model.", "language_model.model.", "language_model."],
    embedding: "embed_tokens",
    layers: "layers",
    mixer_norm: "input_layernorm",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    sinks: "self_attn.sinks",
    attention_output: "self_attn.o_proj",
    delta_net: DeltaNetNames {
        inputs: &[
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_z",
            "linear_attn.in_proj_b",
            "linear_attn.in_proj_a",
        ],
        conv: "linear_attn.conv1d",
        decay_rates: "linear_attn.A_log",
        has_log_rates: true,
        decay_biases: "linear_attn.dt_bias",
        norm: "linear_attn.norm",
        output: "linear_attn.out_proj",
    },
    short_conv: ["conv.in_proj", "conv.conv", "conv.out_proj"],
    mlp_norm: "post_attention_layernorm",
    mlp: MlpNames { up: &["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" },
    experts: &[
        ExpertNames::modules(
            "mlp.gate",
            &["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
            "mlp.experts.{}.down_proj",
        ),
        STACKED_EXPERTS,
    ],
    shared_expert: MlpNames {
        up: &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        down: "mlp.shared_expert.down_proj",
    },
    shared_expert_gate: "mlp.shared_expert_gate",
    post_norms: ["post_attention_layernorm", "post_feedforward_layernorm"],
    gemma4: Gemma4Names {
        per_layer_embedding: [
            "embed_tokens_per_layer",
            "per_layer_model_projection",
            "per_layer_projection_norm",
        ],
        per_layer_input: ["per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"],
        output_scale: "layer_scalar",
        parallel_norms: [
            "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_2",
        ],
        router_scale: "router.scale",
        expert_scales: "router.per_expert_scale",
    },
    final_norm: "norm",
    outputs: &["lm_head", "language_model.lm_head"],
};

/// Experts as `transformers` 5 holds them in memory.
pub(super) const STACKED_EXPERTS: ExpertNames =
    ExpertNames::tensors("mlp.gate", &["mlp.experts.gate_up_proj"], "mlp.experts.down_proj");

impl ExpertNames {
    /// Modules that have a `weight` and perhaps a `bias`.
    pub(super) const fn modules(
        router: &'static str,
        up: &'static [&'static str],
        down: &'static str,
    ) -> Self {
        let (mlp, suffixes) = (MlpNames { up, down }, [".weight", ".bias"]);
        Self { router, mlp, suffixes, up_layout: Layout::Plain, is_transposed: false }
    }

    /// Tensors that have just these names.
    pub(super) const fn tensors(
        router: &'static str,
        up: &'static [&'static str],
        down: &'static str,
    ) -> Self {
        Self { suffixes: ["", "_bias"], ..Self::modules(router, up, down) }
    }
}
