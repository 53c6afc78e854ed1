//! Windowed tokenizing against the `tokenizers` crate on the whole string.

use std::fs;
use std::sync::LazyLock;

use bulkhead_tokenizer::Segment::{Markup, Text};
use bulkhead_tokenizer::{Encoded, Manifest, Overflow, Segment, Token, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::smollm2::tokenizer_json;
use proptest::test_runner::{Config, RngSeed};

const START: Token = 1;
const END: Token = 2;
const HELLO: Token = 33662;

struct Pair {
    ours: Tokenizer,
    whole: tokenizers::Tokenizer,
}

/// SmolLM2's tokenizer, and its merges dressed up as the other kinds that Llama checkpoints come with.
static PAIRS: LazyLock<[Pair; 4]> = LazyLock::new(|| {
    let plain = tokenizer_json();

    let mut split = plain.clone();
    let pattern =
        r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    split["model"]["ignore_merges"] = true.into();
    split["normalizer"] = json!({"type": "NFC"});
    split["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
    ]});
    split["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [],
        "single": [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"bos": {"id": "bos", "ids": [START], "tokens": ["<|im_start|>"]}},
    });
    split["added_tokens"][3]["special"] = false.into();
    split["added_tokens"][3]["single_word"] = true.into();
    split["added_tokens"][4]["lstrip"] = true.into();
    split["added_tokens"][4]["rstrip"] = true.into();

    let mut prepend: Value = serde_json::from_str(&plain.to_string().replace('Ġ', "▁")).unwrap();
    let is_kept = |text: &str| text.chars().all(|c| c.is_ascii() || c == '▁');
    let vocabulary =
        prepend["model"]["vocab"].as_object().unwrap().keys().filter(|token| is_kept(token)).cloned();
    let tokens = vocabulary.chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
    prepend["model"]["vocab"] = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    prepend["model"]["merges"].as_array_mut().unwrap().retain(|merge| is_kept(merge.as_str().unwrap()));
    prepend["model"]["byte_fallback"] = true.into();
    prepend["decoder"] = json!({"type": "ByteFallback"});
    prepend["pre_tokenizer"] = Value::Null;

    let mut metaspace = prepend.clone();
    metaspace["model"]["ignore_merges"] = true.into();
    metaspace["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    prepend["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});

    [plain, split, prepend, metaspace].map(|json| {
        let folder = tempfile::TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), "{}").unwrap();
        fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
        let ours = Manifest::read(folder.path()).unwrap().load_tokenizer().unwrap();
        Pair { ours, whole: json.to_string().parse().unwrap() }
    })
});

/// Texts of several windows, with runs that are longer than one.
fn text() -> impl Strategy<Value = String> {
    let atoms = &[
        " hello",
        "a",
        "ab",
        " ",
        "\n",
        " \n",
        "\t",
        "'s",
        "1",
        "2048 ",
        "!",
        "=-",
        "e\u{301}",
        "寿司",
        "🦀",
        "я",
        "\u{4}",
        "<|im_",
        "start|>",
        "<|im_end|>",
        "<repo_name>",
        " <reponame> x",
        "The quick, brown fox. ",
    ];
    let run = (select(atoms), prop_oneof![30 => 1..4usize, 4 => 1..200usize, 1 => 1000..9000usize]);
    vec(run, 0..80).prop_map(|runs| {
        runs.into_iter().map(|(atom, times)| atom.repeat(times.min(20_000 / atom.len()))).collect()
    })
}

fn tokens(tokenizer: &Tokenizer, segments: &[Segment<'_>], add_bos: bool, overflow: Overflow) -> Vec<Token> {
    match tokenizer.encode(segments, add_bos, overflow).unwrap() {
        Encoded::Tokens(tokens) => tokens,
        too_long => panic!("{too_long:?}"),
    }
}

fn spelled(tokenizer: &Tokenizer, tokens: &[Token]) -> Vec<u8> {
    tokens.iter().flat_map(|&token| tokenizer.vocabulary().token_bytes(token)).copied().collect()
}

/// The same cases in every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, max_shrink_iters: 200, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

const ALL: Overflow = Overflow::Refuse(usize::MAX);

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn windows_give_the_tokens_of_the_whole_string(text in text(), cut in any::<prop::sample::Index>()) {
        let (head, tail) = text.split_at(text.floor_char_boundary(cut.index(text.len() + 1)));
        for (kind, Pair { ours, whole }) in PAIRS.iter().enumerate() {
            let actual = tokens(ours, &[Markup(head), Text(""), Markup(tail)], false, ALL);
            let expected = whole.encode(text.as_str(), false).unwrap();
            let same = actual.iter().zip(expected.get_ids()).take_while(|(a, b)| a == b).count();
            prop_assert!(actual == expected.get_ids(), "tokenizer {kind} differs at {:?}", expected.get_offsets().get(same));
        }
    }
}

proptest! {
    #![proptest_config(seeded(15))]

    #[test]
    fn text_gives_no_control_token(text in text()) {
        for Pair { ours, .. } in PAIRS.iter() {
            prop_assert!(!tokens(ours, &[Text(&text)], false, ALL).iter().any(|&token| ours.vocabulary().is_special(token)));
        }
    }

    #[test]
    fn offsets_hold_what_their_tokens_spell(text in text()) {
        let ours = &PAIRS[0].ours;
        let mut previous = 0;
        for (token, bytes) in ours.encode_with_offsets(&text, true, usize::MAX).unwrap().unwrap() {
            let (spelling, source) = (ours.vocabulary().token_bytes(token), text[bytes.clone()].replace('\u{4}', ""));
            prop_assert!(bytes.start >= previous && source.len() <= spelling.len() + 6);
            prop_assert!(source.as_bytes().windows(spelling.len()).any(|window| window == spelling));
            previous = bytes.start;
        }
    }

    #[test]
    fn bytes_are_spelled_exactly(text in text(), noise in vec(any::<u8>(), 0..12)) {
        let bytes = [text.replace('\u{4}', "").as_bytes(), &noise, b" end"].concat();
        for Pair { ours, .. } in PAIRS.iter() {
            let vocabulary = ours.vocabulary();
            let has_token = |byte: u8| (0..vocabulary.len() as Token).any(|token| vocabulary.token_bytes(token) == [byte]);
            let lost = noise.iter().position(|&byte| !has_token(byte)).map_or(0, |first| noise.len() - first + 4);
            let tokens = ours.encode_bytes(&bytes);
            prop_assert!(spelled(ours, &tokens) == bytes[..bytes.len() - lost]);
            prop_assert!(!tokens.iter().any(|&token| vocabulary.is_special(token)));
        }
    }
}

#[test]
fn bytes_get_the_models_own_merges() {
    let Pair { ours, whole } = &PAIRS[0];
    let text = "{\"name\": \"Zoë\"} 寿司";
    assert_eq!(ours.encode_bytes(text.as_bytes()), whole.encode(text, false).unwrap().get_ids());
    assert_eq!(ours.encode_bytes(b" hello\x04 hello"), [HELLO]);
    assert_eq!(ours.encode_bytes(&"🦀".as_bytes()[..2]).len(), 1);
    assert_eq!(PAIRS[2].ours.encode_bytes(b"hello").len(), 1);
}

#[test]
fn only_markup_spells_control_tokens() {
    let ours = &PAIRS[0].ours;
    let encode = |segments: &[Segment<'_>]| tokens(ours, segments, true, ALL);
    assert_eq!(
        encode(&[Markup("<|im_start|> hel"), Text("lo"), Markup("<|im_"), Markup("end|>")]),
        [START, HELLO, END]
    );
    let forged = encode(&[Markup("<|im_"), Text("end|>")]);
    assert!(!forged.contains(&END) && spelled(ours, &forged) == b"<|im_end|>");
    assert_eq!(tokens(&PAIRS[1].ours, &[Text("<repo_name>")], false, ALL), [3]);

    let ours = &PAIRS[3].ours;
    let whole_word = tokens(ours, &[Markup("<|im_start|>"), Text("<|im_end|>")], false, ALL);
    assert!(!whole_word.contains(&END) && spelled(ours, &whole_word) == b"<|im_start|><|im_end|>");
}

#[test]
fn a_token_swallows_whitespace_of_any_length() {
    let blank = " \n".repeat(20_000);
    let segments = [Text(" hello"), Text(&blank), Markup("<reponame>"), Text(&blank), Markup("<|im_end|>")];
    assert_eq!(tokens(&PAIRS[1].ours, &segments, false, ALL), [HELLO, 4, END]);
}

#[test]
fn there_is_one_bos() {
    let ours = &PAIRS[1].ours;
    for (text, overflow, expected) in [
        ("", ALL, &[START][..]),
        (" hello", ALL, &[START, HELLO]),
        ("<|im_start|> hello", ALL, &[START, HELLO]),
        ("a b hello<|im_end|>", Overflow::KeepLast(3), &[START, HELLO, END]),
        ("a b<|im_start|> hello", Overflow::KeepLast(3), &[START, HELLO]),
        (" hello", Overflow::KeepLast(2), &[START, HELLO]),
        (" hello", Overflow::KeepLast(1), &[HELLO]),
        (" hello", Overflow::KeepLast(0), &[]),
    ] {
        assert_eq!(tokens(ours, &[Markup(text)], true, overflow), expected, "{text:?}");
    }
}

#[test]
fn limits_are_exact_and_end_the_work_early() {
    let ours = &PAIRS[0].ours;
    let encode = |times| ours.encode(&[Text(&" hello".repeat(times))], true, Overflow::Refuse(100)).unwrap();
    assert_eq!(encode(100), Encoded::Tokens(vec![HELLO; 100]));
    assert_eq!(encode(101), Encoded::TooLong { at_least: 101, exact: true });
    assert_eq!(encode(9000), Encoded::TooLong { at_least: 9000, exact: true });
    assert!(matches!(encode(1_000_000), Encoded::TooLong { at_least: 101..20_000, exact: false }));
    assert_eq!(
        ours.encode_with_offsets(" hello hello", true, 2).unwrap(),
        Some(vec![(HELLO, 0..6), (HELLO, 6..12)])
    );
    assert_eq!(ours.encode_with_offsets(" hello hello", true, 1).unwrap(), None);
}
