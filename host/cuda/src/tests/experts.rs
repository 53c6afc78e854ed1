use std::collections::BTreeSet;

use bulkhead_kernels::{Heads, Span};
use bulkhead_model::architecture::{CacheLayout, KvLayout};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::GPU;
use crate::batch::{DeviceBatch, Partials};
use crate::driver::Address;
use crate::experts::{ExpertGroup, MAX_EXPERTS, Mixture};

/// A product reads an expert for each group that has choices, so the groups show which weights a step reads.
#[test]
fn the_groups_hold_each_real_rows_best_experts_and_no_others() {
    let mut random = StdRng::seed_from_u64(0);
    let no_layers = KvLayout {
        heads: Heads { queries: 1, kv: 1, dim: 2, f32_keys: false, f32_values: false },
        layers: 0,
    };
    let cache = CacheLayout { full: no_layers, sliding: no_layers, window_tokens: 1, state_len: 0 };
    for (experts, active, rows, padded_len) in
        [(MAX_EXPERTS, 10, 3, 4), (45, 40, 9, 16), (3, 1, 250, 256), (1, 1, 1, 1)]
    {
        // With so few values, most rows have equal logits among their best.
        let logits = (0..padded_len * (experts + 1)).map(|_| f32::from(random.random_range(-4..4i8)));
        let logits = Vec::from_iter(logits);
        let (on_device, scratch) = (
            GPU.array(&logits).unwrap(),
            GPU.zeros(Mixture::scratch_bytes(experts, padded_len * active)).unwrap(),
        );
        let (spans, tokens) = (vec![Span { rows: 1, ..Span::default() }; rows], vec![0; rows]);
        let mut stream = GPU.pass_stream();
        let batch = DeviceBatch::send(
            &mut stream,
            &cache,
            Partials::default(),
            (&spans, &tokens),
            &[],
            &[],
            Some(padded_len),
        );
        let mixture = Mixture {
            experts,
            active,
            renormalizes: true,
            scales: Address::default(),
            logits: on_device.address(),
            scratch: scratch.address(),
        };
        let groups = GPU.experts.route(&mut stream, &batch.unwrap(), mixture).unwrap();
        let sorted: Vec<u32> = stream.download(groups.sorted_choices, rows * active).unwrap();
        let mut list: Vec<ExpertGroup> = stream.download(groups.address, groups.count).unwrap();
        list.retain(|group| group.len > 0);

        let mut chosen = vec![None; rows * active];
        for group in &list {
            assert!(group.len as usize <= groups.max_len);
            for &choice in &sorted[group.first as usize..][..group.len as usize] {
                assert_eq!(chosen[choice as usize].replace(group.expert as usize), None);
            }
        }
        let expected = logits.chunks(experts + 1).take(rows).flat_map(|logits| {
            let mut ranking = Vec::from_iter(0..experts);
            ranking.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            ranking.into_iter().take(active).map(Some)
        });
        assert_eq!(chosen, Vec::from_iter(expected), "{experts} experts");
        let mut unfilled = BTreeSet::new();
        let is_only_unfilled =
            |group: &ExpertGroup| group.len as usize == groups.max_len || unfilled.insert(group.expert);
        assert!(list.iter().all(is_only_unfilled), "an expert has more groups than it needs");
    }
}
