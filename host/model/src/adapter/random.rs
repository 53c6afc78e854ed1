//! Writes adapters of random weights, for benchmarks and tests. `scripts/tiny/adapters.py` makes the same numbers.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bulkhead_checkpoint::files::{ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::adapter::modules::linears;
use crate::adapter::{MAX_RANK, PEFT_PREFIX};
use crate::checkpoint::Checkpoint;
use crate::error::Error;

/// Each weight is a random signed byte times this, which bf16 holds exactly.
const WEIGHT_UNIT: f32 = 1.0 / 2048.0;

/// `lora_alpha / r`. At rank 16 it changes SmolLM2's replies, and leaves them readable.
const SCALE: usize = 4;

/// Writes a PEFT folder that adapts the linear modules of every layer, apart from experts and routers. The base must
/// be a folder. The same arguments always give the same files.
pub fn write_adapter(base: &Checkpoint, folder: &Path, rank: usize, seed: u64) -> Result<(), Error> {
    if base.is_gguf() || base.spec.unbatched.is_some() {
        return Err(Error::Input(
            "a random adapter needs a base that is a folder, of a batched family".to_owned(),
        ));
    }
    if !(1..=MAX_RANK).contains(&rank) {
        return Err(Error::Input(format!("the rank must be from 1 to {MAX_RANK}, and is {rank}")));
    }
    let (model, mut shapes) = (&base.spec.architecture, BTreeMap::new());
    for matrix in model.all_layers().flat_map(linears).map(|linear| &model.weights.matrices[linear.matrix.0])
    {
        for part in &matrix.parts {
            let module = part.name.trim_end_matches(".weight");
            shapes.insert(format!("{PEFT_PREFIX}{module}.lora_A.weight"), [rank, matrix.columns]);
            shapes.insert(format!("{PEFT_PREFIX}{module}.lora_B.weight"), [part.rows, rank]);
        }
    }

    let mut state = seed;
    let weights =
        Vec::from_iter(shapes.values().map(|[rows, columns]| random_bf16(&mut state, rows * columns)));
    let tensors = shapes.iter().zip(&weights).map(|((name, shape), bytes)| {
        (
            name,
            TensorView::new(Dtype::BF16, shape.to_vec(), bytes)
                .expect("the weights were made for this shape"),
        )
    });
    let config =
        json!({ "peft_type": "LORA", "r": rank, "lora_alpha": SCALE * rank, "target_modules": "all-linear" });
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(folder.join(ADAPTER_CONFIG), config.to_string()))
        .map_err(|cause| Error::in_file(folder, cause))?;
    let path = folder.join(ADAPTER_WEIGHT_FILES[0]);
    safetensors::serialize_to_file(tensors, None, &path).map_err(|cause| Error::in_file(&path, cause))
}

fn random_bf16(state: &mut u64, len: usize) -> Vec<u8> {
    let mut words = vec![[0; 16]; len.div_ceil(8)];
    for word in &mut words {
        for (weight, byte) in word.as_chunks_mut().0.iter_mut().zip(split_mix(state).to_le_bytes()) {
            let [_, _, low, high] = (f32::from(byte.cast_signed()) * WEIGHT_UNIT).to_le_bytes();
            *weight = [low, high];
        }
    }
    let mut bytes = words.into_flattened();
    bytes.truncate(2 * len);
    bytes
}

/// SplitMix64. Unlike the generators of `rand`, it takes four lines in NumPy too.
fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}
