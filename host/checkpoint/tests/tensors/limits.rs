//! Checkpoints with very many tensors.

use std::fs;

use bulkhead_checkpoint::files::{CONFIG, WEIGHTS_INDEX};
use bulkhead_checkpoint::shard_names;
use bulkhead_kernels::DType;
use safetensors::Dtype;
use tempfile::TempDir;

use crate::{assert_refused, find, fused, part, write_safetensors};

fn with_index(entries: impl Iterator<Item = (String, String)>) -> TempDir {
    let folder = TempDir::new().unwrap();
    let entries = Vec::from_iter(entries.map(|(tensor, file)| format!("{tensor:?}: {file:?}")));
    fs::write(folder.path().join(WEIGHTS_INDEX), format!("{{\"weight_map\": {{{}}}}}", entries.join(",\n")))
        .unwrap();
    folder
}

#[test]
fn an_index_has_bounds() {
    let names = |count: usize| {
        let folder = with_index((0..count).map(|i| (i.to_string(), format!("{i}.safetensors"))));
        shard_names(&folder.path().join(WEIGHTS_INDEX))
    };
    assert_eq!(names(1024).unwrap().len(), 1024);
    assert_refused(names(1025), "more than 1024 files");

    let folder = TempDir::new().unwrap();
    let path = folder.path().join(WEIGHTS_INDEX);
    fs::write(&path, "{\"metadata\": ".repeat(100_000)).unwrap();
    assert_refused(shard_names(&path), "nested");
    fs::File::create(&path).unwrap().set_len((64 << 20) + 1).unwrap();
    assert_refused(shard_names(&path), "the limit is");
}

mod slow {
    use super::*;

    /// Qwen3.5-397B has about this many in FP8. Each of these shards has as many as Qwen3-30B-A3B has in GPTQ.
    #[test]
    fn a_checkpoint_of_200_000_tensors_is_found_and_planned() {
        const SHARD_TENSORS: usize = 75_000;
        let name =
            |i| format!("model.language_model.layers.{}.mlp.experts.{}.down_proj.weight", i / 512, i % 512);
        let file = |shard: usize| format!("model-{shard:05}.safetensors");
        let names = Vec::from_iter((0..200_000).map(name));
        let folder =
            with_index(names.iter().enumerate().map(|(i, name)| (name.clone(), file(i / SHARD_TENSORS))));
        fs::write(folder.path().join(CONFIG), "{}").unwrap();
        for (shard, names) in names.chunks(SHARD_TENSORS).enumerate() {
            let tensors = names.iter().map(|name| (name.as_str(), Dtype::F16, &[1, 2][..], &[0; 4][..]));
            write_safetensors(&folder.path().join(file(shard)), &Vec::from_iter(tensors));
        }
        let matrices = Vec::from_iter(names.iter().map(|name| fused([part(name, 1)], 2)));
        let tensors = find(folder.path(), &matrices, &[]).unwrap();
        assert_eq!((tensors.files.len(), tensors.dtype), (3, DType::F16));
        assert!(
            matrices
                .iter()
                .all(|matrix| tensors.submatrices(matrix, crate::precision(DType::F16)).len() == 1)
        );
    }
}
