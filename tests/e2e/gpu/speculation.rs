//! Drafts are verified on the GPU, from the workspace's logits and from saved rows.

use super::*;
use crate::speculation::Pair;
use crate::speculation::property::{Coverage, check, checkpoint};

/// Returns what was covered by this many random requests for each family.
fn compare(families: &[&str], requests: u64, new_tokens: usize) -> Coverage {
    // So small a batch leaves the workspace four rows of logits, so a draft's rows are sampled in turns.
    let [on, off] = ["--speculation=auto", "--speculation=off"]
        .map(|flag| GpuFixture::new(1, &[flag, "--max-batch-size=4"]));
    let mut coverage = Coverage::default();
    for (family, first) in families.iter().zip((0..).step_by(requests as usize)) {
        let copy = checkpoint(family);
        [&on, &off].iter().for_each(|fixture| fixture.add(family, copy.path()));
        check(
            &Pair { on: &on.server, off: &off.server },
            family,
            first..first + requests,
            new_tokens,
            &mut coverage,
        );
    }
    coverage.assert_drafts_went_both_ways(families);
    coverage
}

#[test]
fn replies_are_the_same_with_speculation_and_without() {
    compare(&["llama3"], 4, 16);
}

mod slow {
    #[test]
    fn the_same_holds_for_every_kind_of_layer_and_plugin() {
        let coverage = super::compare(&["llama3", "gemma3", "qwen3_5", "lfm2", "qwen3_moe", "t5"], 8, 40);
        coverage.assert_drafts_went_both_ways(&["filter", "sampler", "penalties", "stop"]);
    }
}
