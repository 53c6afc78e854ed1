//! The `quantization_config` of `config.json`.
//!
//! The settings also say which modules are quantized and how, by names, classes and Python's regular expressions.
//! Those lists are not read. The tensors in the files show whether a module is quantized, and their types and shapes
//! show which of the schemes it has.

use serde_json::Value;

use crate::error::unsupported;
use crate::foreign::REQUANTIZE_REMEDY;
use crate::settings::Settings;

/// The length of a block that spans the matrix.
const WHOLE: usize = usize::MAX;

/// The kernels can give a scale to as few as this many columns.
pub(super) const MIN_BLOCK_COLUMNS: usize = 16;

/// Every scheme may be tried on every tensor.
const MAX_SCHEMES: usize = 32;

type ReadSchemes = fn(Settings<'_>) -> Result<Vec<Scheme>, String>;

const METHODS: [(&str, ReadSchemes); 7] = [
    ("gptq", gptq),
    ("awq", awq),
    ("auto-round", auto_round),
    ("fp8", fp8),
    ("fbgemm_fp8", fp8),
    ("compressed-tensors", compressed_tensors),
    ("mxfp4", |_| Ok(vec![Scheme::new(Format::Blocks, Code::Fp4, [1, 32])])),
];

/// The values of AutoRound's `packing_format` that are GPTQ's or AWQ's layout.
const AUTO_ROUND_FORMATS: [(&str, Format); 6] = [
    ("auto_round:auto_gptq", Format::Gptq { zero_offset: 1 }),
    ("auto_round:gptq", Format::Gptq { zero_offset: 1 }),
    ("auto_round", Format::Gptq { zero_offset: 0 }),
    ("auto_round:gptqmodel", Format::Gptq { zero_offset: 0 }),
    ("auto_round:auto_awq", Format::Awq),
    ("auto_round:awq", Format::Awq),
];

#[rustfmt::skip]
const COMPRESSED_FORMATS: [&str; 9] = [
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense",
];

/// The ways in which a checkpoint's settings say that its matrices may be quantized.
#[derive(Clone, Debug)]
pub struct Quantization {
    pub(super) schemes: Vec<Scheme>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scheme {
    pub format: Format,
    pub code: Code,
    /// The rows and the columns that share a scale.
    pub block: [usize; 2],
    /// Whether the zero points must be there. They are used whenever they are.
    pub needs_zeros: bool,
    /// The columns were grouped by importance, so a block's columns are not adjacent.
    pub is_act_order: bool,
    /// NVFP4 divides its scales by one more for the whole matrix.
    pub has_global_scale: bool,
}

/// What the tensors are named, and how the codes are packed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    /// The first version of the format stores each zero point minus one, so its `zero_offset` is 1.
    Gptq {
        zero_offset: u8,
    },
    Awq,
    /// compressed-tensors' `weight_packed`.
    Packed,
    /// The tensor keeps its name, and has a byte for each weight.
    Bytes,
    /// gpt-oss's `_blocks` and `_scales`.
    Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Code {
    Int4,
    Int8,
    Fp4,
    Fp8,
}

impl Quantization {
    /// Reads the settings from `config.json`. Returns `None` for a checkpoint that is not quantized.
    pub fn read(config: Settings<'_>) -> Result<Option<Self>, String> {
        let json = config.json;
        // Early versions of compressed-tensors used this key, which also described plain weights that were pruned.
        let early =
            Some(&json["compression_config"]).filter(|json| json["quant_method"] == "compressed-tensors");
        let places = [&json["quantization_config"], &json["text_config"]["quantization_config"]];
        let Some(json) = places.into_iter().find(|json| !json.is_null()).or(early) else { return Ok(None) };
        Self::of_method(Settings { json })
            .map(Some)
            .map_err(|cause| format!("in quantization_config, {cause}"))
    }

    fn of_method(config: Settings<'_>) -> Result<Self, String> {
        let method = lowercase(config, "quant_method")?.unwrap_or_else(|| "(unnamed)".to_owned());
        let Some((_, read)) = METHODS.iter().find(|known| known.0 == method) else {
            let remedy = match method.as_str() {
                "exl2" => REQUANTIZE_REMEDY,
                _ => "GGUF files and `quantize` are other ways to save memory",
            };
            let refusal = unsupported("quant_method", &method, METHODS.map(|known| known.0));
            return Err(format!("{refusal}; {remedy}"));
        };
        let mut schemes = Vec::new();
        for scheme in read(config)? {
            if !schemes.contains(&scheme) {
                schemes.push(scheme);
            }
            if schemes.len() > MAX_SCHEMES {
                return Err(format!("there are more than {MAX_SCHEMES} different schemes"));
            }
        }
        Ok(Self { schemes })
    }
}

impl Scheme {
    fn new(format: Format, code: Code, block: [usize; 2]) -> Self {
        let needs_zeros = matches!(format, Format::Gptq { .. } | Format::Awq);
        Self { format, code, block, needs_zeros, is_act_order: false, has_global_scale: false }
    }
}

impl Code {
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Int4 | Self::Fp4 => 4,
            Self::Int8 | Self::Fp8 => 8,
        }
    }
}

fn gptq(config: Settings<'_>) -> Result<Vec<Scheme>, String> {
    let format = lowercase(config, "checkpoint_format")?.or(lowercase(config, "format")?);
    let zero_offset = match format.as_deref() {
        None | Some("gptq") => 1,
        Some("gptq_v2") => 0,
        Some(other) => return Err(unsupported("checkpoint_format", other, ["gptq", "gptq_v2"])),
    };
    // GPTQModel's `dynamic` overrides the settings for some modules.
    let modules = [config].into_iter().chain(members(&config.json["dynamic"]));
    modules.map(|overrides| integer_scheme(Format::Gptq { zero_offset }, config, overrides)).collect()
}

/// The scheme of some modules in GPTQ's or AWQ's layout. `config` has the settings that `overrides` leaves out.
fn integer_scheme(format: Format, config: Settings<'_>, overrides: Settings<'_>) -> Result<Scheme, String> {
    let holder = |name: &str| if overrides.json[name].is_null() { config } else { overrides };
    let code = match (format, holder("bits").get::<u32>("bits")?) {
        (_, Some(4)) | (Format::Awq, None) => Code::Int4,
        (Format::Awq, Some(bits)) => {
            return Err(format!("AWQ in {bits} bits is not supported; the supported size is 4"));
        }
        (_, Some(8)) => Code::Int8,
        (_, Some(bits)) => {
            return Err(format!("GPTQ in {bits} bits is not supported; the supported sizes are 4 and 8"));
        }
        (_, None) => return Err("bits is missing".to_owned()),
    };
    Ok(Scheme {
        is_act_order: format != Format::Awq && holder("desc_act").flag("desc_act", false)?,
        ..Scheme::new(format, code, group(holder("group_size"))?)
    })
}

fn awq(config: Settings<'_>) -> Result<Vec<Scheme>, String> {
    let backend = lowercase(config, "backend")?.filter(|backend| backend == "llm-awq");
    let version = backend.or(lowercase(config, "version")?).or(lowercase(config, "format")?);
    if let Some(version) = version.filter(|version| version != "gemm") {
        return Err(unsupported("AWQ's version", &version, ["gemm"]));
    }
    Ok(vec![integer_scheme(Format::Awq, config, config)?])
}

fn auto_round(config: Settings<'_>) -> Result<Vec<Scheme>, String> {
    let packing: String = config.require("packing_format")?;
    let Some(&(_, format)) = AUTO_ROUND_FORMATS.iter().find(|known| known.0 == packing) else {
        return Err(unsupported("packing_format", &packing, AUTO_ROUND_FORMATS.map(|known| known.0)));
    };
    for name in ["rotation_config", "spinquant_config"] {
        if !config.json[name].is_null() {
            return Err(format!("{name} would have the activations rotated, which is not supported"));
        }
    }
    let mut schemes = Vec::new();
    for overrides in [config].into_iter().chain(members(&config.json["extra_config"])) {
        // Modules that were left in floats are listed with 16 bits or more.
        if overrides.get::<u32>("bits")?.is_some_and(|bits| bits >= 16) {
            continue;
        }
        if let Some(kind) = lowercase(overrides, "data_type")?.filter(|kind| !kind.starts_with("int")) {
            return Err(unsupported("data_type", &kind, ["int"]));
        }
        // With quantized activations, AutoRound packs the weights in another way, with further scales.
        if let Some(bits) = overrides.get::<u32>("act_bits")?.filter(|&bits| bits < 16) {
            return Err(format!("act_bits is {bits}, which is not supported"));
        }
        schemes.push(integer_scheme(format, config, overrides)?);
    }
    Ok(schemes)
}

/// Nothing in the settings tells a scale for each row from a single one. `transformers` assumes blocks of 128 by 128
/// if the settings are silent.
fn fp8(config: Settings<'_>) -> Result<Vec<Scheme>, String> {
    let blocks = block(config, "weight_block_size")?.into_iter().chain([[WHOLE; 2], [1, WHOLE], [128; 2]]);
    Ok(blocks.map(|block| Scheme::new(Format::Bytes, Code::Fp8, block)).collect())
}

fn compressed_tensors(config: Settings<'_>) -> Result<Vec<Scheme>, String> {
    check_format(Settings { json: &config.json["sparsity_config"] }, "sparsity_config's format", &["dense"])?;
    // A rotation that is not wholly merged into the weights would have to be applied to the activations.
    let transforms = members(&config.json["transform_config"]["config_groups"]);
    for transform in transforms.flat_map(|group| group.json["apply"].as_array()).flatten() {
        let location: String = Settings { json: transform }.require("location")?;
        let merged = ["weight_input", "weight_output"];
        if !merged.contains(&location.as_str()) {
            return Err(unsupported("transform_config's location", &location, merged));
        }
    }
    check_format(config, "format", &COMPRESSED_FORMATS)?;
    let mut schemes = Vec::new();
    for group in members(&config.json["config_groups"]) {
        check_format(group, "format", &COMPRESSED_FORMATS)?;
        // A group without `weights` quantizes only activations.
        if group.json["weights"].is_null() {
            continue;
        }
        let scheme = compressed_scheme(Settings { json: &group.json["weights"] })?;
        schemes.push(scheme);
        // Integers may also be saved without packing, and then take a byte each whatever their range.
        if matches!(scheme.code, Code::Int4 | Code::Int8) {
            schemes.push(Scheme { format: Format::Bytes, code: Code::Int8, ..scheme });
        }
    }
    Ok(schemes)
}

fn compressed_scheme(weights: Settings<'_>) -> Result<Scheme, String> {
    let kind = lowercase(weights, "type")?.unwrap_or_else(|| "int".to_owned());
    let (format, code) = match (kind.as_str(), weights.get::<u32>("num_bits")?.unwrap_or(8)) {
        ("int", 4) => (Format::Packed, Code::Int4),
        ("int", 8) => (Format::Packed, Code::Int8),
        ("float", 4) => (Format::Packed, Code::Fp4),
        ("float", 8) => (Format::Bytes, Code::Fp8),
        ("int" | "float", bits) => {
            return Err(format!(
                "num_bits is {bits}, which is not supported; the supported sizes are 4 and 8"
            ));
        }
        _ => return Err(unsupported("the type", &kind, ["int", "float"])),
    };
    let implied = if weights.json["group_size"].is_null() { "tensor" } else { "group" };
    let strategy = lowercase(weights, "strategy")?.unwrap_or_else(|| implied.to_owned());
    let block = match strategy.as_str() {
        "tensor" => [WHOLE; 2],
        "channel" => [1, WHOLE],
        "group" | "tensor_group" => group(weights)?,
        "block" => block(weights, "block_structure")?.ok_or("block_structure is missing")?,
        other => {
            return Err(unsupported(
                "the strategy",
                other,
                ["tensor", "channel", "group", "tensor_group", "block"],
            ));
        }
    };
    let needs_zeros = !weights.flag("symmetric", true)?;
    if needs_zeros && kind == "float" {
        return Err("symmetric is false, which is not supported for floats".to_owned());
    }
    Ok(Scheme {
        needs_zeros,
        has_global_scale: strategy == "tensor_group",
        ..Scheme::new(format, code, block)
    })
}

fn check_format(settings: Settings<'_>, what: &str, supported: &[&str]) -> Result<(), String> {
    match lowercase(settings, "format")? {
        Some(format) if !supported.contains(&format.as_str()) => {
            Err(unsupported(what, &format, supported.iter().copied()))
        }
        _ => Ok(()),
    }
}

/// The block that `group_size` describes.
fn group(settings: Settings<'_>) -> Result<[usize; 2], String> {
    match settings.get::<i32>("group_size")?.unwrap_or(128) {
        -1 => Ok([1, WHOLE]),
        size @ 1.. if (size as usize).is_multiple_of(MIN_BLOCK_COLUMNS) => Ok([1, size as usize]),
        size => Err(format!("group_size must be -1 or a multiple of {MIN_BLOCK_COLUMNS}, and is {size}")),
    }
}

fn block(settings: Settings<'_>, name: &str) -> Result<Option<[usize; 2]>, String> {
    match settings.get::<[usize; 2]>(name)? {
        Some(block @ [_, columns]) if block.contains(&0) || !columns.is_multiple_of(MIN_BLOCK_COLUMNS) => {
            Err(format!(
                "{name} must be positive, with a multiple of {MIN_BLOCK_COLUMNS} columns, and is {block:?}"
            ))
        }
        block => Ok(block),
    }
}

fn lowercase(settings: Settings<'_>, name: &str) -> Result<Option<String>, String> {
    Ok(settings.get::<String>(name)?.map(|text| text.to_lowercase()))
}

fn members(object: &Value) -> impl Iterator<Item = Settings<'_>> {
    object.as_object().into_iter().flat_map(|object| object.values()).map(|json| Settings { json })
}
