//! Loading `tokenizer.json`, or what a GGUF file has in its place.

use std::panic::catch_unwind;
use std::path::Path;
use std::sync::Arc;

use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, files};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokenizers::{Encoding, ModelWrapper, PostProcessor, PostProcessorWrapper};

use crate::added::{AddedToken, AddedTokens};
use crate::gguf::GgufVocabulary;
use crate::pipeline::{Pipeline, steps};
use crate::segment::Token;
use crate::survey::FILE_LIMIT_BYTES;
use crate::tokenizer::Tokenizer;
use crate::vocabulary::{Spelling, Vocabulary};

/// `truncation` and `padding` are left out: they are for training, and the caller has its own limits.
#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    post_processor: Option<PostProcessorWrapper>,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: &'a RawValue,
}

impl Tokenizer {
    pub(crate) fn load(path: &Path, digest: &[u8; 32]) -> Result<Self, Error> {
        let json = files::read(path, FILE_LIMIT_BYTES)?;
        check_digest(path, &Sha256::digest(&json), digest)?;
        Self::from_json(path, json)
    }

    pub(crate) fn load_gguf(path: &Path, digest: &[u8; 32]) -> Result<Self, Error> {
        let header = Header::read(path)?;
        check_digest(path, &header.tokenizer_digest, digest)?;
        Self::from_json(
            path,
            GgufVocabulary::new(&header).tokenizer_json().map_err(|cause| Error::in_file(path, cause))?,
        )
    }

    fn from_json(path: &Path, json: Vec<u8>) -> Result<Self, Error> {
        // `tokenizers` panics on some malformed files.
        let parsed =
            catch_unwind(move || Self::parse(&json)).unwrap_or_else(|_| Err("it is malformed".into()));
        // Parsing takes more memory than its result does.
        bulkhead_kernels::trim_heap();
        parsed.map_err(|cause| Error::in_file(path, cause))
    }

    fn parse(json: &[u8]) -> tokenizers::Result<Self> {
        let mut file: File<'_> = serde_json::from_slice(json)?;
        let model = parse_model(file.model)?;
        // SentencePiece drops the whitespace at a text's ends, and so does `transformers` 5 whatever an older file says.
        if matches!(model, ModelWrapper::Unigram(_)) && file.pre_tokenizer["type"] == "Metaspace" {
            let steps = [json!({"type": "WhitespaceSplit"}), file.pre_tokenizer.take()];
            file.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
        }
        let is_byte_level = |steps: &[Value]| steps.iter().any(|step| step["type"] == "ByteLevel");
        let is_byte_level = is_byte_level(steps(&mut file.pre_tokenizer, "pretokenizers"))
            || is_byte_level(steps(&mut file.decoder, "decoders"));
        let spelling = if is_byte_level { Spelling::ByteLevel } else { Spelling::Pieces };
        let vocabulary = Arc::new(Vocabulary::new(&model, &file.added_tokens, spelling)?);
        let (prefix, suffix) = frame(file.post_processor.as_ref())?;
        if let Some(token) = prefix.iter().chain(&suffix).find(|&&token| token as usize >= vocabulary.len()) {
            return Err(
                format!("post_processor adds the token {token}, which is outside the vocabulary").into()
            );
        }
        Ok(Self {
            added: AddedTokens::new(file.added_tokens)?,
            pipeline: Pipeline::new(
                &file.normalizer,
                &file.pre_tokenizer,
                model,
                Arc::clone(&vocabulary),
                spelling,
            )?,
            prefix,
            suffix,
            strips_first_space: steps(&mut file.decoder, "decoders").iter().any(strips_first_space),
            vocabulary,
        })
    }
}

fn check_digest(path: &Path, found: &[u8], expected: &[u8]) -> Result<(), Error> {
    if found == expected {
        Ok(())
    } else {
        Err(Error::in_file(path, "the file has changed since it was checked"))
    }
}

fn strips_first_space(decoder: &Value) -> bool {
    match decoder["type"].as_str() {
        Some("Metaspace") => decoder["prepend_scheme"] != "never" && decoder["add_prefix_space"] != false,
        Some("Strip") => decoder["content"] == " " && decoder["start"].as_u64() > Some(0),
        _ => false,
    }
}

/// Goes straight to the model's own type, since `ModelWrapper` first copies the JSON twice.
fn parse_model(json: &RawValue) -> tokenizers::Result<ModelWrapper> {
    #[derive(Deserialize)]
    struct Kind {
        r#type: Option<String>,
        merges: Option<IgnoredAny>,
        unk_id: Option<IgnoredAny>,
        continuing_subword_prefix: Option<String>,
        end_of_word_suffix: Option<String>,
    }

    let kind: Kind = serde_json::from_str(json.get())?;
    if [kind.continuing_subword_prefix, kind.end_of_word_suffix].iter().flatten().any(|mark| !mark.is_empty())
    {
        return Err("continuing_subword_prefix and end_of_word_suffix are not supported".into());
    }
    // Old files do not name the type.
    let implied = kind.merges.map(|_| "BPE").or(kind.unk_id.map(|_| "Unigram"));
    let mut model = match kind.r#type.as_deref().or(implied).unwrap_or("(none)") {
        "BPE" => ModelWrapper::BPE(serde_json::from_str(json.get())?),
        "Unigram" => ModelWrapper::Unigram(serde_json::from_str(json.get())?),
        other => {
            return Err(format!(
                "the model type {other} is not supported; the supported ones are BPE and Unigram"
            )
            .into());
        }
    };
    // The cache of words belongs to each calling thread, and would outlive the tokenizer.
    model.resize_cache(0);
    Ok(model)
}

/// What a post-processor puts before and after a text, found by giving it a text of one marker.
fn frame(processor: Option<&PostProcessorWrapper>) -> tokenizers::Result<(Vec<Token>, Vec<Token>)> {
    const MARKER: Token = Token::MAX;
    let Some(processor) = processor else { return Ok(Default::default()) };
    let text = Encoding::from_tokens(vec![tokenizers::Token::new(MARKER, "x".to_owned(), (0, 1))], 0);
    let framed = processor.process(text, None, true)?;
    let mut sides = framed.get_ids().split(|&id| id == MARKER).map(<[Token]>::to_vec);
    Ok((sides.next().unwrap_or_default(), sides.next().unwrap_or_default()))
}
