//! The model's tokenizer, in the form that llguidance wants.

use bulkhead_sdk::filter::{Token, Vocabulary};
use bulkhead_sdk::{Error, Result};
use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

const MAX_ENCODE_BYTES: usize = 64 << 10;

pub struct Tokens {
    pub vocabulary: Vocabulary,
    trie: TokTrie,
}

impl Tokens {
    pub fn new(vocabulary: Vocabulary) -> Result<Tokens> {
        let Some(&end) = vocabulary.end().first() else {
            return Err(Error::failed("the model has no end token, so a grammar could never finish"));
        };
        let spell = |token| match vocabulary.bytes(token) {
            name if vocabulary.is_special(token) => [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat(),
            // It would pass for a control token, and no UTF-8 text has this byte anyway.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            text => text.to_vec(),
        };
        let words: Vec<_> = (0..vocabulary.size()).map(spell).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(vocabulary.size(), end), &words).with_eos_tokens(vocabulary.end());
        Ok(Tokens { vocabulary, trie })
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, text: &[u8]) -> Vec<Token> {
        text.chunks(MAX_ENCODE_BYTES).flat_map(|chunk| self.vocabulary.encode(chunk)).collect()
    }
}
