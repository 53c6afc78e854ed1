//! What `generation_config.json` sets, and what it may not.

use std::fs;

use bulkhead_model::{Checkpoint, Defaults, Error};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoints::assert_blames;
use crate::families::fixture;

const FILE: &str = "generation_config.json";

fn t5_with(settings: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("t5")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    fs::write(folder.path().join(FILE), settings.to_string()).unwrap();
    folder
}

fn defaults(settings: Value) -> Result<Defaults, Error> {
    Defaults::read(t5_with(settings).path())
}

#[test]
fn top_k_is_50_for_a_file_that_samples_and_does_not_say() {
    for (settings, top_k) in [
        (json!({ "do_sample": true }), Some(50)),
        (json!({ "do_sample": true, "top_k": 7 }), Some(7)),
        (json!({ "do_sample": true, "top_k": 0 }), None),
        (json!({ "do_sample": true, "top_k": null }), None),
        (json!({ "top_k": 7 }), None),
        (json!({}), None),
    ] {
        assert_eq!(defaults(settings.clone()).unwrap().top_k, top_k, "{settings}");
    }
}

#[test]
fn a_setting_with_no_counterpart_is_refused_unless_it_is_off() {
    for (name, off, on) in [
        ("num_beams", json!(1), json!(4)),
        ("penalty_alpha", json!(0), json!(0.6)),
        ("no_repeat_ngram_size", json!(0), json!(3)),
        ("encoder_no_repeat_ngram_size", json!(0), json!(3)),
        ("encoder_repetition_penalty", json!(1.0), json!(1.2)),
        ("epsilon_cutoff", json!(0.0), json!(3e-4)),
        ("eta_cutoff", json!(0.0), json!(3e-4)),
        ("min_length", json!(0), json!(30)),
        ("min_new_tokens", json!(0), json!(5)),
        ("guidance_scale", json!(1), json!(1.5)),
        ("exponential_decay_length_penalty", json!(null), json!([15, 1.5])),
        ("dola_layers", json!(null), json!("high")),
        ("stop_strings", json!([]), json!(["\n"])),
        ("bad_words_ids", json!([]), json!([[7]])),
        ("sequence_bias", json!(null), json!([[[7], -10.0]])),
        ("suppress_tokens", json!([]), json!([7])),
        ("begin_suppress_tokens", json!([]), json!([7])),
        ("forced_bos_token_id", json!(null), json!(0)),
        ("forced_eos_token_id", json!(null), json!(1)),
    ] {
        assert_eq!(defaults(json!({ name: off })).unwrap(), Defaults::default());
        assert_blames(defaults(json!({ name: on })), FILE, &format!("{name} is not supported"));
    }
    assert_blames(defaults(json!({ "do_sample": true, "top_p": 1.5 })), FILE, "top_p must be from 0 to 1");
}

#[test]
fn its_start_token_comes_before_that_of_the_config() {
    let start = |settings| Checkpoint::open(t5_with(settings).path()).map(|t5| t5.start_token());
    assert_eq!(start(json!({})).unwrap(), Some(0));
    assert_eq!(start(json!({ "decoder_start_token_id": 7 })).unwrap(), Some(7));
    assert_blames(start(json!({ "decoder_start_token_id": 384 })), FILE, "outside the vocabulary");
    assert_blames(start(json!({ "decoder_start_token_id": [1, 2] })), FILE, "decoder_start_token_id");
}
