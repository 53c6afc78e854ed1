//! A tokenizer in memory, as the host uses it and as plugins see it.

use std::sync::Arc;

use bulkhead_tokenizer::{Manifest, Tokenizer, Vocabulary};

use crate::error::Error;

#[derive(Clone)]
pub(crate) struct LoadedTokenizer {
    pub native: Arc<Tokenizer>,
    pub for_plugins: bulkhead_sandbox::Tokenizer,
}

impl LoadedTokenizer {
    /// What loading it will take. The plugins' copy of the vocabulary is far smaller than the host's tables.
    pub fn bytes(manifest: &Manifest) -> u64 {
        manifest.tokenizer_bytes + manifest.tokenizer_bytes / 16
    }

    pub fn load(manifest: &Manifest) -> Result<Self, Error> {
        let native = Arc::new(manifest.load_tokenizer()?);
        let Vocabulary { bytes, offsets, special, .. } = &**native.vocabulary();
        let end = manifest.end_tokens.clone();
        let vocabulary =
            Arc::new(bulkhead_sandbox::Vocabulary::new(bytes.clone(), offsets.clone(), special.clone(), end));
        let encoder = Arc::new(TokenizeForPlugins(native.clone()));
        Ok(Self { native, for_plugins: bulkhead_sandbox::Tokenizer { vocabulary, encoder } })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        self.native.vocabulary()
    }
}

/// Tokenizes bytes for a plugin that asks the host to.
struct TokenizeForPlugins(Arc<Tokenizer>);

impl bulkhead_sandbox::Tokenize for TokenizeForPlugins {
    fn encode(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.encode_bytes(bytes)
    }
}
