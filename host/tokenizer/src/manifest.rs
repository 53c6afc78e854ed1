//! What a request needs to know about a model's text before the tokenizer is loaded.

use std::collections::BTreeMap;
use std::path::Path;

use bulkhead_checkpoint::files::{self, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use bulkhead_checkpoint::gguf::Header;
use bulkhead_checkpoint::{Error, foreign};
use serde_json::Value;

use crate::chat_templates::ChatTemplates;
use crate::end_tokens;
use crate::estimate::Estimate;
use crate::gguf::convert;
use crate::gguf::special_tokens::SpecialTokens;
use crate::gguf::vocabulary::GgufVocabulary;
use crate::segment::Token;
use crate::tokenizer::Tokenizer;

/// The names under which chat templates know control tokens.
const TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A model's control tokens and chat template, and the identity and size of its tokenizer.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// The tokens that end a sequence, sorted.
    pub end_tokens: Vec<Token>,
    /// How chats become prompts.
    pub chat_templates: ChatTemplates,
    /// Pairs such as `bos_token` and `<s>`.
    pub named_tokens: Vec<(String, String)>,
    /// Models with the same digest can share one [`Tokenizer`].
    pub tokenizer_digest: [u8; 32],
    /// An upper bound on the resident memory of the [`Tokenizer`], while it loads and afterwards.
    pub tokenizer_bytes: u64,
    tokenizer_path: std::path::PathBuf,
    is_gguf: bool,
}

impl Manifest {
    /// Reads a GGUF file's header, or a folder, which need not hold weights.
    pub fn read(path: &Path) -> Result<Manifest, Error> {
        if path.is_file() { Self::of_gguf(path) } else { Self::of_folder(path) }
    }

    /// Loads the tokenizer, unless its file has changed since [`Manifest::read`].
    pub fn load_tokenizer(&self) -> Result<Tokenizer, Error> {
        let load = if self.is_gguf { Tokenizer::load_gguf } else { Tokenizer::load };
        load(&self.tokenizer_path, &self.tokenizer_digest)
    }

    fn of_gguf(path: &Path) -> Result<Manifest, Error> {
        let header = Header::read(path)?;
        let vocabulary = GgufVocabulary::new(&header).map_err(|cause| Error::in_file(path, cause))?;
        let special = SpecialTokens::read(&vocabulary).map_err(|cause| Error::in_file(path, cause))?;
        let estimate = convert::estimate(&vocabulary);
        Ok(Self {
            end_tokens: special.end_tokens,
            chat_templates: ChatTemplates::of_gguf(&header),
            named_tokens: special.named_tokens,
            tokenizer_digest: estimate.digest,
            tokenizer_bytes: estimate.resident_bytes,
            tokenizer_path: header.path,
            is_gguf: true,
        })
    }

    fn of_folder(folder: &Path) -> Result<Manifest, Error> {
        let settings: BTreeMap<String, Value> = files::read_optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let older: BTreeMap<String, Value> = files::read_optional_json(&folder.join(SPECIAL_TOKENS))?;
        let token_texts = |name: &'static str| {
            let tokens = [&settings, &older].into_iter().filter_map(move |file| file.get(name));
            tokens.filter_map(|token| token.as_str().or(token["content"].as_str()))
        };
        let named_tokens = TOKEN_NAMES
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), token_texts(name).next()?.to_owned())));

        let tokenizer_path = folder.join(TOKENIZER);
        if !tokenizer_path.exists() {
            return Err(foreign::lacks(folder, TOKENIZER));
        }
        let estimate = Estimate::of_file(&tokenizer_path)?;
        Ok(Self {
            end_tokens: end_tokens::read(folder, token_texts("eos_token").collect())?,
            chat_templates: ChatTemplates::of_folder(folder, settings.get("chat_template"))?,
            named_tokens: named_tokens.collect(),
            tokenizer_digest: estimate.digest,
            tokenizer_bytes: estimate.resident_bytes,
            tokenizer_path,
            is_gguf: false,
        })
    }
}
