//! `adapter_config.json`, read as PEFT reads it.

use bulkhead_checkpoint::{Settings, unsupported};
use fancy_regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::adapter::MAX_RANK;

/// PEFT's default for both `r` and `lora_alpha`.
const DEFAULT_RANK: usize = 8;

/// EVA writes a pattern for each module, and a model of 128 layers has about 900 modules.
const MAX_PATTERNS: usize = 2048;
const MAX_PATTERN_BYTES: usize = 4 << 10;
const MAX_COMPILED_PATTERN_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 100_000;

/// The settings that this file reads.
const READ: [&str; 13] = [
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "use_rslora",
];

/// The settings that change nothing once an adapter is trained. `fan_in_fan_out` is one of them, because it describes
/// the base's matrix, and PEFT saves `A` and `B` in the same way whatever it says.
const WITHOUT_EFFECT: [&str; 22] = [
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_dtype",
    "lora_ga_config",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "model_type",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

/// Unsloth adds notes on how it trained, such as `unsloth_training_method`. PEFT does not read them.
const UNSLOTH_PREFIX: &str = "unsloth_";

/// The settings that ask for more than plain LoRA, with what each asks for.
const VARIANTS: [(&str, &str); 10] = [
    ("alora_invocation_tokens", "Activated LoRA"),
    ("arrow_config", "Arrow routing"),
    ("layer_replication", "repeated layers"),
    ("lora_bias", "a bias in the adapter"),
    ("modules_to_save", "whole modules that replace the base's"),
    ("target_parameters", "LoRA on parameters such as stacked experts"),
    ("trainable_token_indices", "trainable tokens"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
];

/// The values of `init_lora_weights` that leave the base's weights as they are.
const PLAIN_INITS: [&str; 5] = ["eva", "gaussian", "mica", "nora", "orthogonal"];

pub(super) const MERGE_REMEDY: &str =
    "merge the adapter into its base with PEFT's `merge_and_unload`, and serve that as a model";

pub(super) struct AdapterConfig<'a>(Settings<'a>);

/// The rank of one module's update, and the factor of its product.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    pub rank: usize,
    pub scale: f32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a value or a list of such values")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

/// A setting that picks modules, by a pattern for the whole name or by the last parts of names.
enum Selector {
    Pattern(Pattern),
    Suffixes(Vec<String>),
}

/// One of Python's regular expressions.
struct Pattern {
    setting: &'static str,
    regex: Regex,
}

impl<'a> AdapterConfig<'a> {
    /// Refuses anything but plain LoRA. Each version of PEFT adds settings, and writes them all. So an unknown
    /// setting is fine while it is off.
    pub(super) fn new(json: &'a Value) -> Result<Self, String> {
        let settings = Settings { json };
        let kind: String = settings.require("peft_type")?;
        if kind != "LORA" {
            return Err(unsupported("peft_type", &kind, ["LORA"]));
        }
        for (name, _) in json.as_object().into_iter().flatten().filter(|(_, value)| !is_off(value)) {
            if let Some((_, what)) = VARIANTS.iter().find(|variant| variant.0 == name) {
                return Err(format!("{name} ({what}) is not supported; {MERGE_REMEDY}"));
            }
            let is_known = READ.iter().chain(&WITHOUT_EFFECT).any(|known| known == name);
            if !is_known && !name.starts_with(UNSLOTH_PREFIX) {
                return Err(format!(
                    "the setting {name:.80?} is not supported; remove it if it only affects training, or else \
                     {MERGE_REMEDY}"
                ));
            }
        }
        match json["init_lora_weights"].as_str() {
            Some(init) if !PLAIN_INITS.contains(&init.to_lowercase().as_str()) => Err(format!(
                "init_lora_weights {init:.80?} is not supported, because it changes the base's weights; save the \
                 adapter with `path_initial_model_for_weight_conversion`, which makes it plain LoRA, or {MERGE_REMEDY}"
            )),
            _ => Ok(Self(settings)),
        }
    }

    /// Whether the base's biases were trained too. That is harmless if the base has none.
    pub(super) fn trains_biases(&self) -> Result<bool, String> {
        Ok(self.0.get::<String>("bias")?.is_some_and(|which| which != "none"))
    }

    /// Whether a tied embedding and output layer share one update.
    pub(super) fn ties_updates(&self) -> Result<bool, String> {
        self.0.flag("ensure_weight_tying", false)
    }

    /// Refuses a module that PEFT would put no adapter on, because PEFT would then drop the module's tensors.
    pub(super) fn check_targeted(&self, modules: &[&str]) -> Result<(), String> {
        let excluded = self.selector("exclude_modules")?;
        let is_all =
            self.0.json["target_modules"].as_str().is_some_and(|all| all.eq_ignore_ascii_case("all-linear"));
        let targets = if is_all { None } else { self.selector("target_modules")? };
        let (layers, layer_patterns) = (self.list::<usize>("layers_to_transform")?, self.layer_patterns()?);

        for &module in modules {
            let refusal =
                |setting| Err(format!("the adapter has tensors for {module}, which {setting} leaves out"));
            if excluded.as_ref().map_or(Ok(false), |excluded| excluded.picks(module))? {
                return refusal("exclude_modules");
            }
            let Some(targets) = &targets else { continue };
            if !targets.picks(module)? {
                return refusal("target_modules");
            }
            // A pattern or a full name picks a module in any layer.
            let is_by_suffix =
                matches!(targets, Selector::Suffixes(names) if !names.iter().any(|name| name == module));
            if is_by_suffix && !layers.is_empty() {
                let index = layer_patterns.iter().find_map(|pattern| pattern.layer_index(module));
                if !index.is_some_and(|index| layers.contains(&index)) {
                    return refusal("layers_to_transform");
                }
            }
        }
        Ok(())
    }

    /// The rank and the scale of each module's update.
    pub(super) fn scalings(&self, modules: &[&str]) -> Result<Vec<Scaling>, String> {
        let ranks = self.per_module("r", "rank_pattern", DEFAULT_RANK, modules)?;
        let alphas = self.per_module("lora_alpha", "alpha_pattern", DEFAULT_RANK as f32, modules)?;
        let is_rank_stabilized = self.0.flag("use_rslora", false)?;
        let scaling = |((module, rank), alpha): ((&&str, usize), f32)| {
            if !(1..=MAX_RANK).contains(&rank) {
                return Err(format!("the rank of {module} is {rank}, and must be from 1 to {MAX_RANK}"));
            }
            if !alpha.is_finite() {
                return Err(format!("the lora_alpha of {module} is too large"));
            }
            let divisor = if is_rank_stabilized { (rank as f32).sqrt() } else { rank as f32 };
            Ok(Scaling { rank, scale: alpha / divisor })
        };
        modules.iter().zip(ranks).zip(alphas).map(scaling).collect()
    }

    /// For each module, the value of the first of the `patterns` that matches the last parts of its name, or else
    /// that of `setting`.
    fn per_module<T: DeserializeOwned + Copy>(
        &self,
        setting: &str,
        patterns: &'static str,
        default: T,
        modules: &[&str],
    ) -> Result<Vec<T>, String> {
        let by_pattern: Map<String, Value> = self.0.get(patterns)?.unwrap_or_default();
        check_count(patterns, by_pattern.len(), MAX_PATTERNS)?;
        let mut values = vec![None; modules.len()];
        for (key, value) in &by_pattern {
            let value = T::deserialize(value).map_err(|cause| format!("{patterns}: {key:.80?}: {cause}"))?;
            let pattern = Pattern::new(patterns, &format!(r"^(.*\.)?({key})$"))?;
            for (module, place) in modules.iter().zip(&mut values) {
                if place.is_none() && pattern.matches(module)? {
                    *place = Some(value);
                }
            }
        }
        let default = self.0.get(setting)?.unwrap_or(default);
        Ok(values.into_iter().map(|value| value.unwrap_or(default)).collect())
    }

    fn selector(&self, setting: &'static str) -> Result<Option<Selector>, String> {
        Ok(match self.0.get::<OneOrMany<String>>(setting)? {
            Some(OneOrMany::One(pattern)) => {
                Some(Selector::Pattern(Pattern::new(setting, &format!("^(?:{pattern})$"))?))
            }
            Some(OneOrMany::Many(names)) => Some(Selector::Suffixes(names)),
            None => None,
        })
    }

    /// Patterns that find the index of a module's layer.
    fn layer_patterns(&self) -> Result<Vec<Pattern>, String> {
        /// These are all compiled at once, and a model has one or two lists of layers.
        const MAX_LAYER_PATTERNS: usize = 16;
        let mut lists = self.list::<String>("layers_pattern")?;
        check_count("layers_pattern", lists.len(), MAX_LAYER_PATTERNS)?;
        lists.retain(|list| !list.is_empty());
        if lists.is_empty() {
            lists.push("[^.]*".to_owned());
        }
        let pattern =
            |list| Pattern::new("layers_pattern", &format!(r"^(?:.*?\.)??{list}\.(?P<index>[0-9]+)\."));
        lists.iter().map(pattern).collect()
    }

    fn list<T: DeserializeOwned>(&self, setting: &str) -> Result<Vec<T>, String> {
        Ok(match self.0.get(setting)? {
            Some(OneOrMany::One(item)) => vec![item],
            Some(OneOrMany::Many(items)) => items,
            None => Vec::new(),
        })
    }
}

impl Selector {
    fn picks(&self, module: &str) -> Result<bool, String> {
        match self {
            Self::Pattern(pattern) => pattern.matches(module),
            Self::Suffixes(names) => Ok(names.iter().any(|name| {
                module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            })),
        }
    }
}

impl Pattern {
    fn new(setting: &'static str, pattern: &str) -> Result<Self, String> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(format!("{setting} has a pattern of more than {MAX_PATTERN_BYTES} bytes"));
        }
        let mut builder = RegexBuilder::new(pattern);
        match builder.delegate_size_limit(MAX_COMPILED_PATTERN_BYTES).backtrack_limit(MAX_BACKTRACKS).build()
        {
            Ok(regex) => Ok(Self { setting, regex }),
            Err(cause) => {
                Err(format!("{setting}: {pattern:.200?} is not a usable regular expression: {cause}"))
            }
        }
    }

    fn matches(&self, module: &str) -> Result<bool, String> {
        self.regex.is_match(module).map_err(|cause| format!("{}: {cause}", self.setting))
    }

    fn layer_index(&self, module: &str) -> Option<usize> {
        self.regex.captures(module).ok()??.name("index")?.as_str().parse().ok()
    }
}

fn check_count(setting: &str, count: usize, limit: usize) -> Result<(), String> {
    if count > limit {
        Err(format!("{setting} has {count} patterns, and the limit is {limit}"))
    } else {
        Ok(())
    }
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}
