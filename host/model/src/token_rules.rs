//! The tokens that a checkpoint forces, suppresses or biases, as the logits processors of `transformers` do.
//!
//! The rules only narrow a draw's mask and add to its biases, so every back end's sampler obeys them.

use crate::token::Token;

/// What `generation_config.json` says about particular tokens. The default says nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenRules {
    /// The last token of each sequence is never chosen after the others.
    pub(crate) bad_words: Vec<Vec<Token>>,
    /// The last token of each sequence gets the bias after the others.
    pub(crate) sequence_bias: Vec<(Vec<Token>, f32)>,
    pub(crate) suppressed: Vec<Token>,
    pub(crate) suppressed_at_start: Vec<Token>,
    /// The second token of the decoder's sequence. The first is its start token, or a prompt of one token.
    pub(crate) forced_bos: Option<Token>,
    /// A reply that reaches its limit ends with one of these.
    pub(crate) forced_eos: Vec<Token>,
    /// The fewest tokens before an end token, counting the decoder's prompt.
    pub(crate) min_length: usize,
    /// The same without the prompt. It takes the place of `min_length`.
    pub(crate) min_new_tokens: Option<usize>,
}

/// A sequence whose next token is about to be drawn.
#[derive(Clone, Copy, Debug)]
pub struct DrawContext<'a> {
    /// With an encoder, the token that the decoder reads before `tokens`.
    pub start_token: Option<Token>,
    /// The prompt and the output, or only the output if an encoder has read the prompt.
    pub tokens: &'a [Token],
    /// How many of `tokens` are the output.
    pub output_len: usize,
    /// Whether the reply's limit allows no token after this one.
    pub is_last: bool,
    /// The tokens that end a reply.
    pub end_tokens: &'a [Token],
    /// How many tokens there are to draw from.
    pub vocabulary_len: usize,
}

impl TokenRules {
    /// Narrows the filters' mask, or returns `None` if no rule applies to this draw.
    ///
    /// A rule that would leave no token is skipped, so the filters' constraint always wins.
    pub fn mask(&self, context: &DrawContext<'_>, filters: Option<&[u32]>) -> Option<Vec<u32>> {
        let is_too_short = match self.min_new_tokens {
            Some(least) => context.output_len < least,
            None => context.decoder_len() < self.min_length,
        };
        // The output starts after a forced BOS.
        let forces_bos = self.forced_bos.is_some() && context.decoder_len() - context.output_len == 1;
        let is_start = context.output_len == usize::from(forces_bos);
        let bad_words = self.bad_words.iter().filter(|word| !context.is_end_token(word));
        let bad_words = Vec::from_iter(bad_words.filter_map(|word| context.completion_of(word)));

        let rules: [(bool, Effect, &[Token]); 6] = [
            (context.is_last, Effect::Force, &self.forced_eos),
            (forces_bos && context.output_len == 0, Effect::Force, self.forced_bos.as_slice()),
            (true, Effect::Forbid, &self.suppressed),
            (is_start, Effect::Forbid, &self.suppressed_at_start),
            (true, Effect::Forbid, &bad_words),
            (is_too_short, Effect::Forbid, context.end_tokens),
        ];
        let mut mask = None;
        for (_, effect, tokens) in rules.into_iter().filter(|rule| rule.0 && !rule.2.is_empty()) {
            let mut narrowed = effect.mask(tokens, context.vocabulary_len);
            if let Some(earlier) = mask.as_deref().or(filters) {
                let earlier = earlier.iter().chain(std::iter::repeat(&0));
                narrowed.iter_mut().zip(earlier).for_each(|(word, earlier)| *word &= earlier);
            }
            if narrowed.iter().any(|&word| word != 0) {
                mask = Some(narrowed);
            }
        }
        mask
    }

    /// What to add to the logits of this draw.
    pub fn bias(&self, context: &DrawContext<'_>) -> impl Iterator<Item = (Token, f32)> {
        self.sequence_bias
            .iter()
            .filter_map(|(sequence, bias)| Some((context.completion_of(sequence)?, *bias)))
    }

    /// Whether a reply that reaches its limit is made to end with an end token.
    pub fn forces_eos(&self) -> bool {
        !self.forced_eos.is_empty()
    }
}

impl DrawContext<'_> {
    fn decoder_len(&self) -> usize {
        usize::from(self.start_token.is_some()) + self.tokens.len()
    }

    /// `transformers` does not let a bad word keep a reply from ending.
    fn is_end_token(&self, word: &[Token]) -> bool {
        matches!(word, [token] if self.end_tokens.contains(token))
    }

    /// The last token of `sequence`, if the others have just been read.
    fn completion_of(&self, sequence: &[Token]) -> Option<Token> {
        let (&last, prefix) = sequence.split_last()?;
        let latest = self.start_token.iter().chain(self.tokens).rev().take(prefix.len());
        latest.eq(prefix.iter().rev()).then_some(last)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Force,
    Forbid,
}

impl Effect {
    /// The tokens that are left, as a mask in which no bit beyond the vocabulary is set.
    fn mask(self, tokens: &[Token], vocabulary_len: usize) -> Vec<u32> {
        let mut mask = vec![0u32; vocabulary_len.div_ceil(32)];
        for &token in tokens.iter().filter(|&&token| (token as usize) < vocabulary_len) {
            mask[token as usize / 32] |= 1 << (token % 32);
        }
        if self == Self::Forbid {
            let padding_bits = 32 * mask.len() - vocabulary_len;
            mask.iter_mut().for_each(|word| *word = !*word);
            mask.last_mut().into_iter().for_each(|last| *last &= u32::MAX >> padding_bits);
        }
        mask
    }
}
