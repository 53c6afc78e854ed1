//! Sizing and loading `tokenizer.json`.

use std::io::Read;
use std::panic::catch_unwind;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tokenizers::{Encoding, ModelWrapper, PostProcessor, PostProcessorWrapper};

use super::added::{AddedToken, AddedTokens};
use super::pipeline::{Pipeline, steps};
use super::vocabulary::Spelling;
use super::{Tokenizer, Vocabulary};
use crate::{Error, Token, files};

/// Twice the largest in common use.
const FILE_LIMIT_BYTES: u64 = 64 << 20;

// The peak of a load, as measured: a part for regexes, one for each JSON value, and one for each byte.
const BASE_BYTES: u64 = 4 << 20;
const VALUE_BYTES: u64 = 150;
const FILE_COPIES: u64 = 2;

/// What can be learned about a tokenizer without the memory that loading it takes.
pub(crate) struct Survey {
    pub digest: [u8; 32],
    pub resident_bytes: u64,
}

impl Survey {
    pub(crate) fn of(path: &Path) -> Result<Self, Error> {
        let (file, size_bytes) = files::open_within(path, FILE_LIMIT_BYTES)?;
        let (mut file, mut buffer) = (file.take(size_bytes), vec![0; 64 << 10]);
        let (mut hasher, mut values) = (Sha256::new(), 0);
        loop {
            let read_bytes = file.read(&mut buffer).map_err(|cause| Error::in_file(path, cause))?;
            if read_bytes == 0 {
                let resident_bytes = BASE_BYTES + VALUE_BYTES * values + FILE_COPIES * size_bytes;
                return Ok(Self { digest: hasher.finalize().into(), resident_bytes });
            }
            hasher.update(&buffer[..read_bytes]);
            values += buffer[..read_bytes].iter().filter(|byte| matches!(byte, b',' | b':')).count() as u64;
        }
    }
}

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
        if Sha256::digest(&json)[..] != digest[..] {
            return Err(Error::in_file(path, "the file has changed since it was checked"));
        }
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
            vocabulary,
        })
    }
}

/// Goes straight to the model's own type, since `ModelWrapper` first copies the JSON twice.
fn parse_model(json: &RawValue) -> tokenizers::Result<ModelWrapper> {
    #[derive(Deserialize)]
    struct Kind {
        r#type: Option<String>,
        merges: Option<serde::de::IgnoredAny>,
        continuing_subword_prefix: Option<String>,
        end_of_word_suffix: Option<String>,
    }

    let kind: Kind = serde_json::from_str(json.get())?;
    if [kind.continuing_subword_prefix, kind.end_of_word_suffix].iter().flatten().any(|mark| !mark.is_empty())
    {
        return Err("continuing_subword_prefix and end_of_word_suffix are not supported".into());
    }
    let mut model = match (kind.r#type.as_deref(), kind.merges) {
        (Some("BPE"), _) | (None, Some(_)) => ModelWrapper::BPE(serde_json::from_str(json.get())?),
        (other, _) => {
            return Err(format!(
                "the model type {} is not supported; the supported one is BPE",
                other.unwrap_or("(none)")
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
