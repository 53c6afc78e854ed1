//! Accounts for every tensor in an adapter's file.

use std::collections::BTreeMap;

use bulkhead_checkpoint::Catalog;

use crate::adapter::config::MERGE_REMEDY;
use crate::adapter::copies::SavedCopy;
use crate::adapter::modules::{Modules, Placement, bare_name};
use crate::adapter::{PEFT_PREFIX, Target};
use crate::checkpoint::Checkpoint;

/// How the names of `A` and `B` end. A state dict that was saved without PEFT's help keeps the adapter's name.
const LINEAR_SUFFIXES: [[&str; 2]; 2] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_A.default.weight", ".lora_B.default.weight"]];
const EMBEDDING_SUFFIXES: [[&str; 2]; 2] =
    [[".lora_embedding_A", ".lora_embedding_B"], [".lora_embedding_A.default", ".lora_embedding_B.default"]];

/// The parts of a multimodal model that text never passes through.
const MEDIA_ENCODERS: [&str; 6] =
    ["audio_tower.", "embed_audio.", "embed_vision.", "multi_modal_projector.", "vision_tower.", "visual."];

/// A module that has an update.
pub(super) struct AdaptedModule {
    /// The name that the patterns in the settings are matched against.
    pub name: String,
    /// The names of `A` and `B`.
    pub tensors: [String; 2],
    pub placements: Vec<Placement>,
}

pub(super) struct AdapterTensors {
    pub modules: Vec<AdaptedModule>,
    pub copies: Vec<SavedCopy>,
}

impl AdapterTensors {
    /// Refuses a tensor that would change PEFT's results and not ours.
    pub(super) fn sort(catalog: &Catalog, base: &Checkpoint, trains_biases: bool) -> Result<Self, String> {
        let model = &base.spec.architecture;
        let known = Modules::new(model, base.is_gguf());
        let (mut pairs, mut copies) = (BTreeMap::new(), Vec::new());
        for tensor in catalog.names() {
            let name = tensor.strip_prefix(PEFT_PREFIX).unwrap_or(tensor);
            if is_never_run(name, base) {
                continue;
            }
            if let Some((module, factor, is_embedding)) = parse_factor(name) {
                let placements = known.find(module);
                if placements.first().is_none_or(|first| (first.target == Target::Embedding) != is_embedding)
                {
                    return Err(unknown_module(tensor, module));
                }
                let pair: &mut [Option<&str>; 2] = pairs.entry(module).or_default();
                if let Some(other) = pair[factor].replace(tensor) {
                    return Err(format!("the tensors {other} and {tensor} are the same matrix"));
                }
            } else if let Some(copy) = SavedCopy::find(catalog, tensor, name, &known, model) {
                copies.push(copy.check_rows()?);
            } else if trains_biases && name.ends_with(".bias") {
                return Err(format!(
                    "the tensor {tensor} is a trained bias, and `bias` is supported only where it is \"none\"; \
                     {MERGE_REMEDY}"
                ));
            } else {
                return Err(format!("the tensor {tensor} is not part of plain LoRA; {MERGE_REMEDY}"));
            }
        }
        if pairs.is_empty() {
            return Err("it has no LoRA tensors for the text model".to_owned());
        }
        let module = |(name, pair): (&str, [Option<&str>; 2])| match pair {
            [Some(a), Some(b)] => Ok(AdaptedModule {
                name: name.to_owned(),
                tensors: [a, b].map(str::to_owned),
                placements: known.find(name).to_vec(),
            }),
            [a, _] => {
                Err(format!("the tensor lora_{} of {name} is missing", if a.is_some() { "B" } else { "A" }))
            }
        };
        Ok(Self { modules: pairs.into_iter().map(module).collect::<Result<_, _>>()?, copies })
    }
}

/// Gives the module, 0 for `A` or 1 for `B`, and whether the module is an embedding.
fn parse_factor(name: &str) -> Option<(&str, usize, bool)> {
    let kinds = [(LINEAR_SUFFIXES, false), (EMBEDDING_SUFFIXES, true)];
    kinds.into_iter().find_map(|(suffixes, is_embedding)| {
        let mut suffixes = suffixes.into_iter().flat_map(|pair| pair.into_iter().enumerate());
        suffixes.find_map(|(factor, suffix)| Some((name.strip_suffix(suffix)?, factor, is_embedding)))
    })
}

/// Whether a tensor belongs to a part of the base that has no effect on what Bulkhead serves. A target such as
/// `q_proj` or `dense` picks modules there too.
fn is_never_run(name: &str, base: &Checkpoint) -> bool {
    let (name, spec) = (bare_name(name), &base.spec);
    // A GGUF file does not say whether its model had an encoder for images.
    let may_be_multimodal = spec.is_multimodal || base.is_gguf();
    let is_media = may_be_multimodal && MEDIA_ENCODERS.iter().any(|encoder| name.starts_with(encoder));
    is_media || (base.only_encodes() && spec.classifier.is_none() && name.starts_with("pooler."))
}

fn unknown_module(tensor: &str, module: &str) -> String {
    let is_routed =
        |part| ["experts", "gate", "router", "shared_expert_gate", "block_sparse_moe"].contains(&part);
    if module.split('.').any(is_routed) {
        format!("the tensor {tensor} adapts an expert or a router, which is not supported; {MERGE_REMEDY}")
    } else {
        format!(
            "the tensor {tensor} is for a module that the base lacks, or that cannot be adapted; check that the \
             adapter was trained on this base"
        )
    }
}
