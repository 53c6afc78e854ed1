//! A GGUF file's tokenizer, rewritten as the `tokenizer.json` that it was converted from.

use std::collections::HashMap;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, unsupported};
use serde::Serialize;
use serde_json::{Value, json};

use crate::segment::Token;
use crate::survey::Survey;

const TOKENS: &str = "tokenizer.ggml.tokens";
const MERGES: &str = "tokenizer.ggml.merges";

// The values of `tokenizer.ggml.token_type` that matter here.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

/// SentencePiece vocabularies have about two.
const MAX_MERGES_PER_PIECE: u64 = 3;
const MAX_PIECE_BYTES: usize = 1 << 10;

/// A file names one end token, and llama.cpp knows the others by how they are spelled.
const END_SPELLINGS: [&str; 5] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

const ROLES: [(&str, &str); 4] =
    [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")];

/// A file has only the name of the way that text is cut into words.
const SPLITTERS: [(&str, Splitter); 6] = [
    ("llama-bpe", Splitter::Llama3),
    ("llama3", Splitter::Llama3),
    ("qwen2", Splitter::Qwen),
    ("deepseek-r1-qwen", Splitter::Qwen),
    ("smollm", Splitter::SmolLm),
    ("gpt-2", Splitter::Gpt2),
];

#[derive(Clone, Copy, PartialEq)]
enum Splitter {
    SentencePiece,
    Llama3,
    Qwen,
    SmolLm,
    Gpt2,
}

#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    steps: Value,
    added_tokens: Vec<Value>,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    vocab: HashMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
    unk_token: Option<&'a str>,
    byte_fallback: bool,
    ignore_merges: bool,
}

/// What a manifest needs of the vocabulary.
#[derive(Default)]
pub(crate) struct Controls {
    pub end_tokens: Vec<Token>,
    pub named_tokens: Vec<(String, String)>,
}

/// The `tokenizer.ggml.*` keys of a GGUF header.
pub(crate) struct GgufVocabulary<'a> {
    header: &'a Header,
}

impl<'h> GgufVocabulary<'h> {
    pub(crate) fn new(header: &'h Header) -> Self {
        Self { header }
    }

    pub(crate) fn survey(&self) -> Result<Survey, Error> {
        let splitter = self.splitter().map_err(|cause| Error::in_file(&self.header.path, cause))?;
        let [(tokens, tokens_bytes), (mut merges, mut merges_bytes)] = [TOKENS, MERGES]
            .map(|key| self.header.array(key).map_or((0, 0), |array| (array.len, array.size_bytes)));
        if splitter == Splitter::SentencePiece {
            (merges, merges_bytes) = (MAX_MERGES_PER_PIECE * tokens, MAX_MERGES_PER_PIECE * tokens_bytes);
        }
        // The arrays are held beside the JSON for a while, and a byte may be escaped in that.
        Ok(Survey::estimate(
            self.header.tokenizer_digest,
            2 * (tokens + merges),
            3 * (tokens_bytes + merges_bytes),
        ))
    }

    pub(crate) fn controls(&self) -> Result<Controls, String> {
        let mut controls = Controls::default();
        for (id, token) in (0..).zip(self.tokens()?) {
            let (text, kind) = token?;
            let has = |role: &str| self.id(role) == Some(id as usize);
            if ["eos", "eot", "eom"].into_iter().any(has)
                || (kind == CONTROL && END_SPELLINGS.contains(&&*text))
            {
                controls.end_tokens.push(id);
            }
            let roles = ROLES.iter().filter(|(role, _)| has(role));
            controls.named_tokens.extend(roles.map(|(_, name)| (name.to_string(), text.clone())));
        }
        Ok(controls)
    }

    pub(crate) fn tokenizer_json(&self) -> Result<Vec<u8>, String> {
        let splitter = self.splitter()?;
        let mut tokens = self.tokens()?.collect::<Result<Vec<_>, _>>()?;
        // Converters pad the vocabulary to the width of the output layer.
        while tokens
            .pop_if(|(text, kind)| *kind == UNUSED || (*kind == USER_DEFINED && text.starts_with("[PAD")))
            .is_some()
        {}
        let vocab: HashMap<_, _> = tokens.iter().map(|(text, _)| text.as_str()).zip(0..).collect();

        let is_pieces = splitter == Splitter::SentencePiece;
        let listed =
            if is_pieces { Vec::new() } else { self.header.elements(MERGES)?.collect::<Result<_, _>>()? };
        let merges = match is_pieces {
            true => self.merges_by_score(&tokens, &vocab)?,
            false => listed
                .iter()
                .map(|merge| merge.as_str()?.split_once(' '))
                .collect::<Option<_>>()
                .ok_or("a merge is not a pair")?,
        };
        let added = tokens.iter().enumerate().filter(|(_, (_, kind))| (UNKNOWN..=UNUSED).contains(kind));
        let added = added
            .map(|(id, (text, kind))| json!({"id": id, "content": text, "special": *kind != USER_DEFINED}));
        let unk_token =
            tokens.iter().find(|(_, kind)| is_pieces && *kind == UNKNOWN).map(|(text, _)| text.as_str());
        let model = Bpe {
            vocab,
            merges,
            unk_token,
            byte_fallback: is_pieces,
            ignore_merges: splitter == Splitter::Llama3,
        };
        let file = File { steps: self.steps(splitter), added_tokens: added.collect(), model };
        serde_json::to_vec(&file).map_err(|cause| cause.to_string())
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score.
    fn merges_by_score<'a>(
        &self,
        tokens: &'a [(String, u64)],
        vocab: &HashMap<&str, usize>,
    ) -> Result<Vec<(&'a str, &'a str)>, String> {
        let mut merges = Vec::new();
        for ((text, _), score) in tokens.iter().zip(self.header.elements("tokenizer.ggml.scores")?) {
            let score = score?.as_f64().unwrap_or(f64::MIN);
            let halves = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
            merges.extend(
                halves.filter_map(|pair| Some((score, (vocab.get(pair.0)?, vocab.get(pair.1)?), pair))),
            );
            if merges.len() > MAX_MERGES_PER_PIECE as usize * tokens.len() {
                return Err(format!("its pieces make more than {MAX_MERGES_PER_PIECE} merges each"));
            }
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        Ok(merges.into_iter().map(|(.., pair)| pair).collect())
    }

    /// All that comes before and after the model.
    fn steps(&self, splitter: Splitter) -> Value {
        let flag = |key: &str, default| {
            self.header.settings[format!("tokenizer.ggml.{key}")].as_bool().unwrap_or(default)
        };
        let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
        let before =
            |first: Value, use_regex| json!({"type": "Sequence", "pretokenizers": [first, bytes(use_regex)]});
        let words = |digits: &str| {
            let pattern = format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            );
            before(
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                false,
            )
        };
        let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
        let mut steps = match splitter {
            Splitter::SentencePiece if flag("add_space_prefix", true) => json!({
                "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]},
                "decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            }),
            Splitter::SentencePiece => json!({"normalizer": spaces}),
            Splitter::Llama3 => json!({"pre_tokenizer": words(r"\p{N}{1,3}")}),
            Splitter::Qwen => json!({"normalizer": {"type": "NFC"}, "pre_tokenizer": words(r"\p{N}")}),
            Splitter::SmolLm => {
                json!({"pre_tokenizer": before(json!({"type": "Digits", "individual_digits": true}), true)})
            }
            Splitter::Gpt2 => json!({"pre_tokenizer": bytes(true)}),
        };

        let adds_bos = matches!(splitter, Splitter::SentencePiece | Splitter::Llama3);
        let [bos, eos] = [("bos", adds_bos), ("eos", false)].map(|(role, default)| {
            let ids = Vec::from_iter(self.id(role).filter(|_| flag(&format!("add_{role}_token"), default)));
            (
                json!({"SpecialToken": {"id": role, "type_id": 0}}),
                json!({"id": role, "tokens": vec![role; ids.len()], "ids": ids}),
            )
        });
        steps["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [bos.0, {"Sequence": {"id": "A", "type_id": 0}}, eos.0],
            "pair": [],
            "special_tokens": {"bos": bos.1, "eos": eos.1},
        });
        steps
    }

    fn splitter(&self) -> Result<Splitter, String> {
        let name = |key: &str| self.header.settings[key].as_str().unwrap_or("(none)");
        match (name("tokenizer.ggml.model"), name("tokenizer.ggml.pre")) {
            ("llama", _) => Ok(Splitter::SentencePiece),
            ("gpt2", pre) => {
                let known = SPLITTERS.iter().find(|known| known.0 == pre).map(|known| known.1);
                known.ok_or_else(|| unsupported("tokenizer.ggml.pre", pre, SPLITTERS.map(|known| known.0)))
            }
            (other, _) => Err(unsupported("tokenizer.ggml.model", other, ["llama", "gpt2"])),
        }
    }

    /// Each token's spelling and type.
    fn tokens(&self) -> Result<impl Iterator<Item = Result<(String, u64), String>>, String> {
        let pairs = self.header.elements(TOKENS)?.zip(self.header.elements("tokenizer.ggml.token_type")?);
        Ok(pairs.map(|(text, kind)| match (text?, kind?.as_u64()) {
            (Value::String(text), Some(kind)) if text.len() <= MAX_PIECE_BYTES => Ok((text, kind)),
            _ => {
                Err(format!("{TOKENS} must be strings of at most {MAX_PIECE_BYTES} bytes, each with a type"))
            }
        }))
    }

    fn id(&self, role: &str) -> Option<usize> {
        self.header.settings[format!("tokenizer.ggml.{role}_token_id")].as_u64().map(|id| id as usize)
    }
}
