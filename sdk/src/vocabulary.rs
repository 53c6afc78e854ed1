use crate::imports;
use crate::token::Token;

/// A model's tokens and the bytes that they spell.
///
/// A token need not be whole UTF-8, and some bytes may have no token of their own.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    offsets: Vec<u32>,
    special: Vec<Token>,
    end: Vec<Token>,
    /// The text tokens, ordered by their bytes.
    sorted: Vec<Token>,
}

impl Vocabulary {
    pub(crate) fn new(bytes: Vec<u8>, offsets: Vec<u32>, mut special: Vec<Token>, end: Vec<Token>) -> Self {
        special.extend(&end);
        special.sort_unstable();
        special.dedup();
        let mut vocabulary = Vocabulary { bytes, offsets, special, end, sorted: Vec::new() };
        let mut sorted: Vec<_> = vocabulary.text_tokens().map(|(token, _)| token).collect();
        sorted.sort_by_key(|&token| vocabulary.bytes(token));
        vocabulary.sorted = sorted;
        vocabulary
    }

    /// How many tokens there are. Their ids are `0..size`.
    pub fn size(&self) -> u32 {
        self.offsets.len().saturating_sub(1) as u32
    }

    /// What a token spells. A control token spells its name.
    ///
    /// # Panics
    /// If the token is not in the vocabulary.
    pub fn bytes(&self, token: Token) -> &[u8] {
        let index = token as usize;
        &self.bytes[self.offsets[index] as usize..self.offsets[index + 1] as usize]
    }

    /// What a token adds to the text, which is nothing for a control token.
    ///
    /// # Panics
    /// If the token is not in the vocabulary.
    pub fn text(&self, token: Token) -> &[u8] {
        if self.is_special(token) { &[] } else { self.bytes(token) }
    }

    /// Whether this is a control token. End tokens are.
    pub fn is_special(&self, token: Token) -> bool {
        self.special.binary_search(&token).is_ok()
    }

    /// The tokens that end a sequence.
    pub fn end(&self) -> &[Token] {
        &self.end
    }

    /// Every token that adds to the text, with its bytes.
    pub fn text_tokens(&self) -> impl Iterator<Item = (Token, &[u8])> {
        (0..self.size()).map(|token| (token, self.text(token))).filter(|(_, text)| !text.is_empty())
    }

    /// The text tokens that start with `prefix`, found by binary search.
    pub fn starting_with(&self, prefix: &[u8]) -> impl Iterator<Item = Token> + use<'_> {
        let rest = &self.sorted[self.sorted.partition_point(|&token| self.bytes(token) < prefix)..];
        rest[..rest.partition_point(|&token| self.bytes(token).starts_with(prefix))].iter().copied()
    }

    /// The text tokens that `text` starts with, shortest first.
    pub fn prefixes_of(&self, text: &[u8]) -> impl Iterator<Item = Token> {
        (1..=text.len())
            .map(|length| (length, self.starting_with(&text[..length]).peekable()))
            .map_while(|(length, mut tokens)| tokens.peek().is_some().then_some((length, tokens)))
            .flat_map(move |(length, tokens)| tokens.take_while(move |&t| self.bytes(t).len() == length))
    }

    /// The model's own tokens for `text` as a continuation, with no leading space and no control
    /// tokens. Stops before the first byte that has no token. More than 64 KiB fails the request.
    ///
    /// A native test has no model, so there it takes the longest token each time.
    pub fn encode(&self, mut text: &[u8]) -> Vec<Token> {
        if cfg!(target_family = "wasm") {
            return imports::encode(text);
        }
        let mut tokens = Vec::new();
        while let Some(token) = self.prefixes_of(text).last() {
            tokens.push(token);
            text = &text[self.bytes(token).len()..];
        }
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vocabulary() -> Vocabulary {
        // 0 <e>, 1 ab, 2 a, 3 abc, 4 b, 5 nothing, 6 a again, 7 <
        Vocabulary::new(b"<e>abaabcba<".to_vec(), vec![0, 3, 5, 6, 9, 10, 10, 11, 12], vec![], vec![0])
    }

    #[test]
    fn finds_the_tokens_that_start_with_a_text() {
        assert_eq!(vocabulary().starting_with(b"ab").collect::<Vec<_>>(), [1, 3]);
        assert_eq!(vocabulary().starting_with(b"<").collect::<Vec<_>>(), [7]);
        assert_eq!(vocabulary().starting_with(b"c").count(), 0);
    }

    #[test]
    fn finds_the_tokens_that_a_text_starts_with() {
        assert_eq!(vocabulary().prefixes_of(b"abd").collect::<Vec<_>>(), [2, 6, 1]);
        assert_eq!(vocabulary().prefixes_of(b"<e>").collect::<Vec<_>>(), [7]);
    }
}
