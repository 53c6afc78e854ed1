//! What a request needs to know about a model's text before the tokenizer is loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_checkpoint::files::{self, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, VOCABULARY_FILES};
use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, foreign};
use serde_json::Value;

use crate::added_tokens::TOKEN_NAMES;
use crate::chat_templates::ChatTemplates;
use crate::end_tokens;
use crate::estimate::Estimate;
use crate::gguf::convert;
use crate::gguf::special_tokens::SpecialTokens;
use crate::gguf::vocabulary::GgufVocabulary;
use crate::legacy::LegacyTokenizer;
use crate::lookup::find_ids;
use crate::segment::Token;
use crate::tokenizer::Tokenizer;

/// A model's control tokens and chat template, and the identity and size of its tokenizer.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// The tokens that end a sequence, sorted.
    pub end_tokens: Vec<Token>,
    /// How chats become prompts.
    pub chat_templates: ChatTemplates,
    /// How replies are parsed, as the JSON that `transformers` reads.
    pub response_template: Option<String>,
    /// Pairs such as `bos_token` and `<s>`.
    pub named_tokens: Vec<(String, String)>,
    /// Models with the same digest can share one [`Tokenizer`].
    pub tokenizer_digest: [u8; 32],
    /// An upper bound on the resident memory of the [`Tokenizer`], while it loads and afterwards.
    pub tokenizer_bytes: u64,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Json(PathBuf),
    Gguf(PathBuf),
    Legacy(Arc<LegacyTokenizer>),
}

impl Manifest {
    /// Reads a GGUF file's header, or a folder, which need not hold weights.
    pub fn read(path: &Path) -> Result<Manifest, Error> {
        if path.is_file() { Self::of_gguf(path) } else { Self::of_folder(path) }
    }

    /// Loads the tokenizer, unless its file has changed since [`Manifest::read`].
    pub fn load_tokenizer(&self) -> Result<Tokenizer, Error> {
        match &self.source {
            Source::Json(path) => Tokenizer::load(path, &self.tokenizer_digest),
            Source::Gguf(path) => Tokenizer::load_gguf(path, &self.tokenizer_digest),
            Source::Legacy(legacy) => Tokenizer::load_legacy(legacy, &self.tokenizer_digest),
        }
    }

    fn of_gguf(path: &Path) -> Result<Manifest, Error> {
        let header = Header::read(path)?;
        let vocabulary = GgufVocabulary::new(&header).map_err(|cause| Error::in_file(path, cause))?;
        let special = SpecialTokens::read(&vocabulary).map_err(|cause| Error::in_file(path, cause))?;
        let estimate = convert::estimate(&vocabulary);
        Ok(Self {
            end_tokens: special.end_tokens,
            chat_templates: ChatTemplates::of_gguf(&header),
            response_template: None,
            named_tokens: special.named_tokens,
            tokenizer_digest: estimate.digest,
            tokenizer_bytes: estimate.resident_bytes,
            source: Source::Gguf(header.path),
        })
    }

    fn of_folder(folder: &Path) -> Result<Manifest, Error> {
        let settings: Value = files::read_optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let older: Value = files::read_optional_json(&folder.join(SPECIAL_TOKENS))?;
        let token_texts = |name: &'static str| {
            let tokens = [&settings, &older].into_iter().filter_map(move |file| file.get(name));
            tokens.filter_map(|token| token.as_str().or(token["content"].as_str()))
        };

        let (path, eos_texts) = (folder.join(TOKENIZER), token_texts("eos_token").collect());
        let file = VOCABULARY_FILES.into_iter().find(|file| folder.join(file).exists());
        let legacy_file = file.filter(|&file| file != TOKENIZER);
        let (source, named_tokens, (estimate, eos_ids)) = if let Some(file) = legacy_file {
            let legacy = Arc::new(LegacyTokenizer::open(folder, file, &settings, &older)?);
            (Source::Legacy(legacy.clone()), legacy.named_tokens().to_vec(), legacy.inspect(eos_texts)?)
        } else if path.exists() {
            let named_tokens = TOKEN_NAMES
                .into_iter()
                .filter_map(|name| Some((name.to_owned(), token_texts(name).next()?.to_owned())));
            let inspected = (Estimate::of_file(&path)?, find_ids(&path, eos_texts)?);
            (Source::Json(path), named_tokens.collect(), inspected)
        } else {
            return Err(foreign::lacks(folder, TOKENIZER));
        };
        Ok(Self {
            end_tokens: end_tokens::read(folder, eos_ids)?,
            chat_templates: ChatTemplates::of_folder(folder, &settings)?,
            response_template: settings
                .get("response_template")
                .filter(|value| value.is_object())
                .map(Value::to_string),
            named_tokens,
            tokenizer_digest: estimate.digest,
            tokenizer_bytes: estimate.resident_bytes,
            source,
        })
    }
}
