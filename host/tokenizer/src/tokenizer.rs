//! The parts of a loaded tokenizer.

use std::sync::Arc;

use crate::added::AddedTokens;
use crate::pipeline::Pipeline;
use crate::segment::Token;
use crate::vocabulary::Vocabulary;

/// A model's tokenizer.
pub struct Tokenizer {
    pub(crate) added: AddedTokens,
    pub(crate) pipeline: Pipeline,
    /// What the tokenizer puts before and after a text, such as a BOS.
    pub(crate) prefix: Vec<Token>,
    pub(crate) suffix: Vec<Token>,
    pub(crate) strips_first_space: bool,
    pub(crate) vocabulary: Arc<Vocabulary>,
}

impl Tokenizer {
    /// Whether a space at the very start of a text only marks its first word, as in SentencePiece.
    pub fn strips_first_space(&self) -> bool {
        self.strips_first_space
    }

    /// What each token spells.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }
}
