//! Each quantized format against its own library. `scripts/tiny/formats.py` writes the checkpoints and the references.

use std::fs;
use std::path::{Path, PathBuf};

use bulkhead_checkpoint::files::WEIGHTS;
use bulkhead_checkpoint::{Precision, Quantization, Settings};
use bulkhead_kernels::{DType, Encoding, Quant};
use bytemuck::cast_slice;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::{assert_refused, folder, fused, part, precision, read_matrix, read_matrix_as, read_vector};

/// The largest errors allowed, as shares of a row's largest weight. The second allows for scales and offsets that are
/// rounded to f16, and the third for codes that are also rounded to 8 bits.
const EXACT: f32 = 0.0;
const SAME_CODES: f32 = 1.0 / 1024.0;
const ROUNDED: f32 = SAME_CODES + 1.0 / 254.0;

/// A checkpoint, a part of a tensor's name, and what becomes of that tensor. The first match counts.
const CONVERSIONS: [(&str, &str, Quant, f32); 22] = [
    ("awq", "", Quant::Q4Offset, SAME_CODES),
    ("gptq8", ".2.", Quant::Q8, ROUNDED),
    ("gptq8", ".3.", Quant::Q6, EXACT),
    ("gptq8", "", Quant::Q8, EXACT),
    ("fp8", "", Quant::Q8, ROUNDED),
    ("fp8-blocks", "", Quant::Q8, ROUNDED),
    ("compressed-integers", "q_proj", Quant::Q4, SAME_CODES),
    ("compressed-integers", "k_proj", Quant::Q4Offset, SAME_CODES),
    ("compressed-integers", "v_proj", Quant::Q8, ROUNDED),
    ("compressed-integers", "up_proj", Quant::Q6, SAME_CODES),
    ("compressed-integers", "down_proj", Quant::Q4, SAME_CODES),
    ("compressed-integers", "", Quant::Q8, SAME_CODES),
    ("compressed-floats", "o_proj", Quant::Q6, SAME_CODES),
    ("compressed-floats", "gate_proj", Quant::Q5, EXACT),
    ("compressed-floats", "", Quant::Q8, ROUNDED),
    // These are Q2_K twice, Q3_K twice, IQ4_NL, MXFP4 and IQ4_XS. The references of Q2_K are rounded to 4 bits too.
    ("low-bits.gguf", "attn_q", Quant::Q4Offset, EXACT),
    ("low-bits.gguf", "ffn_up", Quant::Q4Offset, EXACT),
    ("low-bits.gguf", "attn_k", Quant::Q6K, EXACT),
    ("low-bits.gguf", "token_embd", Quant::Q6K, EXACT),
    ("low-bits.gguf", "attn_output", Quant::Q8, EXACT),
    ("low-bits.gguf", "ffn_down", Quant::Q5, EXACT),
    ("low-bits.gguf", "", Quant::Q8, SAME_CODES),
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/tiny/formats").join(name)
}

#[test]
fn weights_are_those_that_the_format_s_own_library_gives() {
    let file = fs::read(fixture("rows.safetensors")).unwrap();
    let heights = SafeTensors::read_metadata(&file).unwrap().1.metadata().clone().unwrap();
    let last_rows = SafeTensors::deserialize(&file).unwrap().tensors();
    assert_eq!(last_rows.len(), 7 * 28 + 1);
    for (key, row) in last_rows {
        let (checkpoint, name) = key.split_once('/').unwrap();
        let is_ignored = checkpoint.starts_with("compressed") && name.contains(".2.self_attn.k_proj");
        let (encoding, tolerance) =
            match CONVERSIONS.iter().find(|case| case.0 == checkpoint && name.contains(case.1)) {
                Some(&(.., quant, tolerance)) if !is_ignored => (Encoding::Quantized(quant), tolerance),
                _ => (Encoding::Float(DType::F32), EXACT),
            };
        let expected =
            Vec::from_iter(row.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        let matrix = fused([part(name, heights[&key].parse().unwrap())], expected.len());
        let (numbers, found) = read_matrix(&fixture(checkpoint), &matrix, DType::F32).unwrap();
        assert_eq!(found, encoding, "{key}");

        let errors =
            numbers.rchunks(expected.len()).next().unwrap().iter().zip(&expected).map(|(a, b)| a - b);
        let error = largest(errors) / largest(expected.iter().copied());
        assert!(error <= tolerance, "{key}: {error}");
        assert!(read_vector(&fixture(checkpoint), &matrix).unwrap() == numbers, "{key}");

        if encoding == Encoding::Quantized(Quant::Q6K) {
            let flat = Precision { keeps_super_blocks: false, ..precision(DType::F32) };
            let (rounded, found) = read_matrix_as(&fixture(checkpoint), &matrix, flat).unwrap();
            assert_eq!(found, Encoding::Quantized(Quant::Q6), "{key}");
            assert!(
                rounded.iter().zip(&numbers).all(|(a, b)| (a - b).abs() <= SAME_CODES * b.abs()),
                "{key}"
            );
        }
    }
}

fn largest(numbers: impl Iterator<Item = f32>) -> f32 {
    numbers.map(f32::abs).max_by(f32::total_cmp).unwrap()
}

fn compressed(weights: Value) -> Value {
    json!({ "quant_method": "compressed-tensors", "config_groups": { "group_0": { "weights": weights } } })
}

fn auto_round(packing: &str, mut settings: Value) -> Value {
    settings["quant_method"] = json!("auto-round");
    settings["packing_format"] = json!(packing);
    settings
}

#[test]
fn auto_round_is_read_as_the_format_that_it_packs() {
    let overrides =
        json!({ "lm_head": { "bits": 16, "data_type": "fp" }, "layers.3": { "bits": 4, "group_size": 16 } });
    let mixed = json!({ "bits": 8, "group_size": 32, "data_type": "int", "extra_config": overrides });
    let gptq = |format| {
        let dynamic = json!({ "+:.*3.*": { "bits": 4, "group_size": 16 } });
        json!({ "quant_method": "gptq", "format": format, "bits": 8, "group_size": 32, "dynamic": dynamic })
    };
    let awq = json!({ "quant_method": "awq", "bits": 4, "group_size": 32 });
    for (checkpoint, settings, twin) in [
        ("gptq8", auto_round("auto_round:auto_gptq", mixed.clone()), gptq("gptq")),
        ("gptq8", auto_round("auto_round", mixed), gptq("gptq_v2")),
        ("awq", auto_round("auto_round:auto_awq", awq.clone()), awq),
    ] {
        let read = |settings| {
            let folder = folder(settings, &[]);
            fs::copy(fixture(checkpoint).join(WEIGHTS), folder.path().join(WEIGHTS)).unwrap();
            let parts = [0, 3].map(|layer| part(&format!("model.layers.{layer}.mlp.up_proj.weight"), 32));
            read_matrix(folder.path(), &fused(parts, 64), DType::F32).unwrap()
        };
        assert!(read(settings.clone()) == read(twin), "{settings}");
    }
}

#[test]
fn awq_s_scales_for_an_activation_are_refused_and_not_ignored() {
    let tensors =
        [("w", Dtype::F32, &[1, 1][..], &[0; 4][..]), ("mlp.act.scales", Dtype::F32, &[1], &[0; 4])];
    let folder = folder(json!({ "quant_method": "awq" }), &tensors);
    assert_refused(
        read_vector(folder.path(), &fused([part("w", 1)], 1)),
        "mlp.act.scales scales an activation",
    );
}

#[test]
fn compression_config_counts_only_if_it_is_that_of_compressed_tensors() {
    let is_quantized = |settings: Value| {
        Quantization::read(Settings { json: &json!({ "compression_config": settings }) }).unwrap().is_some()
    };
    assert!(is_quantized(compressed(json!({}))));
    assert!(!is_quantized(json!({ "sparsity_config": { "format": "dense" } })));
}

#[test]
fn an_activation_order_applies_only_to_its_own_part() {
    let order = Vec::from_iter((0..64).map(|column| column % 2));
    let tensors = [
        ("a_packed", Dtype::I32, &[1, 8][..], &[0x99; 32][..]),
        ("a_scale", Dtype::F32, &[1, 2], cast_slice(&[1.0f32, 2.0])),
        ("a_g_idx", Dtype::I32, &[64], cast_slice::<i32, _>(&order)),
        ("b_packed", Dtype::I32, &[1, 8], &[0x99; 32]),
        ("b_scale", Dtype::F32, &[1, 2], cast_slice(&[3.0f32, 4.0])),
    ];
    let folder = folder(compressed(json!({ "num_bits": 4, "group_size": 32 })), &tensors);
    let numbers = read_matrix(folder.path(), &fused([part("a", 1), part("b", 1)], 64), DType::F32).unwrap().0;
    assert_eq!(numbers, [[1.0, 2.0].repeat(32), vec![3.0; 32], vec![4.0; 32]].concat());
}

#[test]
fn zero_points_may_be_unpacked_but_not_missing() {
    let tensors = [
        ("w_packed", Dtype::I32, &[2, 4][..], &[0x99; 32][..]),
        ("w_scale", Dtype::F32, &[2, 1], cast_slice(&[1.0f32, 2.0])),
        ("w_zero_point", Dtype::I8, &[2, 1], cast_slice(&[-8i8, 7])),
    ];
    let read = |tensors| {
        let settings = compressed(json!({ "num_bits": 4, "strategy": "channel", "symmetric": false }));
        read_matrix(folder(settings, tensors).path(), &fused([part("w", 2)], 32), DType::F32)
    };
    assert_eq!(read(&tensors[..]).unwrap().0, [[9.0; 32], [-12.0; 32]].concat());
    assert_refused(read(&tensors[..2]), "w_zero_point is missing");
    assert_refused(read(&tensors[..1]), "w_scale is missing");
}

#[test]
fn settings_that_would_change_the_weights_are_refused_by_name() {
    let with = |key: &str, value: Value| {
        let mut settings = compressed(json!({}));
        settings[key] = value;
        settings
    };
    let rotation = |location| json!({ "config_groups": { "r": { "apply": [{ "location": location }] } } });
    let read = |config: Value| Quantization::read(Settings { json: &config });
    for (settings, cause) in [
        (json!({ "quant_method": "bitsandbytes" }), "\"bitsandbytes\" is not supported"),
        (json!({ "quant_method": "awq", "version": "GEMV" }), "\"gemv\" is not supported"),
        (json!({ "quant_method": "awq", "format": "gemv_fast" }), "\"gemv_fast\" is not supported"),
        (json!({ "quant_method": "awq", "backend": "llm-awq" }), "\"llm-awq\" is not supported"),
        (json!({ "quant_method": "awq", "bits": 8 }), "8 bits"),
        (json!({ "quant_method": "gptq", "bits": 4, "dynamic": { "+:.*": { "bits": 2 } } }), "2 bits"),
        (json!({ "quant_method": "auto-round", "bits": 4 }), "packing_format is missing"),
        (auto_round("auto_round:llm_compressor", json!({ "bits": 4 })), "\"auto_round:llm_compressor\""),
        (auto_round("auto_round", json!({ "bits": 4, "data_type": "mx_fp" })), "\"mx_fp\""),
        (auto_round("auto_round", json!({ "bits": 4, "act_bits": 8 })), "act_bits is 8"),
        (auto_round("auto_round", json!({ "bits": 4, "rotation_config": {} })), "rotation_config"),
        (auto_round("auto_round", json!({ "bits": 4, "extra_config": { "a": { "bits": 2 } } })), "2 bits"),
        (json!({ "quant_method": "fp8", "weight_block_size": [0, 128] }), "weight_block_size"),
        (with("format", json!("marlin-24")), "\"marlin-24\" is not supported"),
        (with("sparsity_config", json!({ "format": "sparse-24-bitmask" })), "\"sparse-24-bitmask\""),
        (with("transform_config", rotation("input")), "transform_config"),
        (compressed(json!({ "num_bits": 3 })), "num_bits is 3"),
        (compressed(json!({ "strategy": "attn_head" })), "\"attn_head\""),
        (compressed(json!({ "type": "float", "symmetric": false })), "symmetric"),
    ] {
        for config in [
            json!({ "quantization_config": settings }),
            json!({ "text_config": { "quantization_config": settings } }),
        ] {
            let error = read(config).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
    for settings in [
        json!({ "quant_method": "awq", "version": "GEMM" }),
        json!({ "quant_method": "gptq", "bits": 4, "dynamic": { "-:.*attn.*": {}, "lm_head": false } }),
        with("sparsity_config", json!({ "format": "dense" })),
        with("transform_config", rotation("weight_input")),
    ] {
        assert!(read(json!({ "quantization_config": settings })).unwrap().is_some());
    }
}
