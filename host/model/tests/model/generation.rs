//! What `generation_config.json` sets, and what becomes of the rest.

use std::fs;

use bulkhead_model::{Checkpoint, DrawContext, GenerationConfig};
use serde_json::{Value, json};
use tempfile::TempDir;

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

fn read(settings: Value) -> GenerationConfig {
    GenerationConfig::read(t5_with(settings).path(), 384)
}

#[track_caller]
fn assert_warns(config: &GenerationConfig, part: &str) {
    let is_it = |warning: &String| warning.starts_with(FILE) && warning.contains(part);
    assert!(matches!(&config.warnings[..], [warning] if is_it(warning)), "{part}: {:?}", config.warnings);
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
        assert_eq!(read(settings.clone()).defaults.top_k, top_k, "{settings}");
    }
}

#[test]
fn a_setting_with_no_counterpart_gets_a_warning_unless_it_is_off() {
    for (name, off, on) in [
        ("num_beams", json!(1), json!(4)),
        ("penalty_alpha", json!(0), json!(0.6)),
        ("no_repeat_ngram_size", json!(0), json!(3)),
        ("encoder_no_repeat_ngram_size", json!(0), json!(3)),
        ("encoder_repetition_penalty", json!(1.0), json!(1.2)),
        ("epsilon_cutoff", json!(0.0), json!(3e-4)),
        ("eta_cutoff", json!(0.0), json!(3e-4)),
        ("guidance_scale", json!(1), json!(1.5)),
        ("exponential_decay_length_penalty", json!(null), json!([15, 1.5])),
        ("dola_layers", json!(null), json!("high")),
        ("forced_decoder_ids", json!([]), json!([[1, 7]])),
    ] {
        assert_eq!(read(json!({ name: off })), GenerationConfig::default());
        assert_warns(&read(json!({ name: on })), &format!("{name} is not applied"));
    }
}

#[test]
fn a_bad_value_costs_only_its_own_setting() {
    let good = json!({ "do_sample": true, "temperature": 0.5, "begin_suppress_tokens": [3] });
    for (name, value) in [
        ("top_p", json!(1.5)),
        ("min_p", json!("low")),
        ("min_length", json!(-1)),
        ("eos_token_id", json!([1, 384])),
        ("suppress_tokens", json!([384])),
        ("forced_bos_token_id", json!([1, 2])),
        ("bad_words_ids", json!([7])),
        ("sequence_bias", json!([[[7], "much"]])),
        ("stop_strings", json!([""])),
    ] {
        let mut settings = good.clone();
        settings[name] = value;
        let mut config = read(settings);
        assert_warns(&config, name);
        config.warnings.clear();
        assert_eq!(config, read(good.clone()));
    }
}

#[test]
fn the_config_and_its_text_config_stand_in_for_a_damaged_file() {
    let folder = TempDir::new().unwrap();
    let config = json!({ "max_new_tokens": 5, "text_config": { "max_new_tokens": 6, "stop_strings": "." } });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join(FILE), r#"{"max_new_tokens": 7"#).unwrap();
    let config = GenerationConfig::read(folder.path(), 384);
    assert_warns(&config, "the file is ignored");
    assert_eq!((config.defaults.max_new_tokens, config.stop_strings), (Some(5), vec![".".to_owned()]));
}

#[test]
fn a_rule_gives_way_to_filters_that_allow_nothing_else() {
    let settings = json!({ "suppress_tokens": [2, 3], "min_new_tokens": 9, "forced_eos_token_id": 1 });
    let rules = read(settings).rules;
    let mask = |is_last, filters: Option<u32>| {
        let (tokens, end_tokens) = (&[4, 4], &[1]);
        let context =
            DrawContext { start_token: None, tokens, output_len: 1, is_last, end_tokens, vocabulary_len: 6 };
        rules.mask(&context, filters.as_ref().map(std::slice::from_ref)).map(|mask| mask[0]).or(filters)
    };
    for (is_last, filters, expected) in [
        (false, None, 0b11_0001),
        (false, Some(0b01_0110), 0b01_0000),
        (false, Some(0b00_1100), 0b00_1100),
        (false, Some(0b00_0110), 0b00_0010),
        (true, None, 0b00_0010),
        (true, Some(0b11_0100), 0b11_0000),
    ] {
        assert_eq!(mask(is_last, filters), Some(expected), "{is_last} {filters:?}");
    }
}

#[test]
fn its_start_token_comes_before_that_of_the_config() {
    let start = |settings| Checkpoint::open(t5_with(settings).path()).unwrap().start_token();
    assert_eq!(start(json!({})), Some(0));
    assert_eq!(start(json!({ "decoder_start_token_id": 7 })), Some(7));
    assert_eq!(start(json!({ "decoder_start_token_id": 384 })), Some(0));
    assert_eq!(start(json!({ "decoder_start_token_id": [1, 2] })), Some(0));
}
