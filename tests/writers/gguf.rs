//! Writes a one-layer Llama as a GGUF file, of any width and with weights that mean nothing.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

const ALIGNMENT_BYTES: usize = 32;

/// A tensor type's number, and the weights and bytes in a block of it.
type Kind = (u32, usize, usize);
const F32: Kind = (0, 1, 4);
const Q8_0: Kind = (8, 32, 34);
const Q4_K: Kind = (12, 256, 144);
const Q6_K: Kind = (14, 256, 210);

/// `width` must be a multiple of 256. `more` adds settings or replaces them.
pub fn write(path: &Path, width: usize, vocabulary: usize, more: &Value) {
    let mut settings = json!({
        "general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 512,
        "llama.embedding_length": width, "llama.feed_forward_length": 4 * width,
        "llama.attention.head_count": width / 64,
    });
    let settings = settings.as_object_mut().unwrap();
    settings.extend(more.as_object().unwrap().clone());
    // Columns come first.
    let tensors: [(&str, &[usize], Kind); 11] = [
        ("token_embd", &[width, vocabulary], Q6_K),
        ("output_norm", &[width], F32),
        ("blk.0.attn_norm", &[width], F32),
        ("blk.0.attn_q", &[width, width], Q4_K),
        ("blk.0.attn_k", &[width, width], Q4_K),
        ("blk.0.attn_v", &[width, width], Q6_K),
        ("blk.0.attn_output", &[width, width], Q8_0),
        ("blk.0.ffn_norm", &[width], F32),
        ("blk.0.ffn_gate", &[width, 4 * width], Q4_K),
        ("blk.0.ffn_up", &[width, 4 * width], Q4_K),
        ("blk.0.ffn_down", &[4 * width, width], Q6_K),
    ];

    let mut file =
        [&b"GGUF"[..], &3u32.to_le_bytes(), &count(tensors.len()), &count(settings.len())].concat();
    for (key, value) in settings {
        let (kind, bytes) = encode(value);
        file.extend([text(key), kind.to_le_bytes().into(), bytes].concat());
    }
    let mut data_bytes = 0;
    for (name, shape, (kind, block_weights, block_bytes)) in tensors {
        file.extend(text(&format!("{name}.weight")));
        file.extend((shape.len() as u32).to_le_bytes());
        file.extend(shape.iter().flat_map(|&len| count(len)));
        file.extend([&kind.to_le_bytes()[..], &count(data_bytes)].concat());
        data_bytes += shape.iter().product::<usize>() / block_weights * block_bytes;
        data_bytes = data_bytes.next_multiple_of(ALIGNMENT_BYTES);
    }
    file.resize(file.len().next_multiple_of(ALIGNMENT_BYTES) + data_bytes, 0x11);
    fs::write(path, file).unwrap();
}

/// The number of a value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Number(number) => match number.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(elements) => {
            let header = encode(&elements[0]).0.to_le_bytes().into_iter().chain(count(elements.len()));
            (9, header.chain(elements.iter().flat_map(|element| encode(element).1)).collect())
        }
        Value::Null | Value::Object(_) => panic!("GGUF has no type for {value}"),
    }
}

fn text(string: &str) -> Vec<u8> {
    [&count(string.len()), string.as_bytes()].concat()
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}
