//! Guesses a sequence's next tokens from its own text.
//!
//! The text is the request's prediction, then its prompt, then its output. The drafter keeps track of the place
//! in that text that has the longest match with the text's end, and guesses that what followed there follows again.

mod hit_rates;
mod pair_index;

use std::cmp::Reverse;

use bulkhead_model::Token;
use bulkhead_scheduler::DraftToken;

use self::hit_rates::HitRates;
use self::pair_index::PairIndex;

/// A match of this length is followed until it fails, without looking for a better one.
const LONG_MATCH_TOKENS: usize = 8;
/// The start of a prediction counts as a match of this length, since the caller vouches for it.
const PREDICTION_MATCH_TOKENS: usize = 16;
/// These two bound the work for one token, however repetitive the text is.
const MAX_CANDIDATES: usize = 64;
const MAX_COMPARED_TOKENS: usize = 32;
/// After an edit, the old text is likely to go on within this many tokens of where the reply left it.
const EDIT_TOKENS: usize = 16;
/// Stands between the prediction and the prompt, so that no match runs from one into the other.
const SEPARATOR: Token = Token::MAX;

pub(crate) struct Drafter {
    /// With a separator at its end.
    prediction: Vec<Token>,
    index: PairIndex,
    /// How many tokens of the sequence have been indexed.
    seen_tokens: usize,
    best: Option<Match>,
    /// The position at which the last long match failed.
    left_off: Option<usize>,
    hit_rates: HitRates,
}

/// The `len` tokens before the position `next` are the same as the text's last ones.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    len: usize,
}

/// The prediction and the sequence, end to end.
#[derive(Clone, Copy)]
struct Text<'a>(&'a [Token], &'a [Token]);

impl Drafter {
    /// The memory of a drafter, for a sequence that may reach `max_tokens`.
    pub fn bytes(prediction_tokens: usize, max_tokens: usize) -> usize {
        (prediction_tokens + 1) * size_of::<Token>() + PairIndex::bytes(prediction_tokens + 1 + max_tokens)
    }

    pub fn new(prediction: &[Token], prompt: &[Token], max_tokens: usize) -> Self {
        let mut drafter = Self {
            prediction: [prediction, &[SEPARATOR]].concat(),
            index: PairIndex::new(prediction.len() + 1 + max_tokens),
            seen_tokens: prompt.len(),
            best: None,
            left_off: None,
            hit_rates: HitRates::default(),
        };
        let text = Text(&drafter.prediction, prompt);
        (1..=text.len()).for_each(|end| drafter.index.push(text.pair_before(end)));
        drafter.best = match prediction {
            [] => drafter.longest_match(text),
            _ => Some(Match { next: 0, len: PREDICTION_MATCH_TOKENS }),
        };
        drafter
    }

    /// Takes in what is new in `tokens`, which is the whole sequence.
    ///
    /// Each token is scored against the guess for it, whether or not a step computed that guess. So a sequence
    /// whose drafts have stopped finds out for free when they would be right again.
    pub fn catch_up(&mut self, tokens: &[Token]) {
        for end in std::mem::replace(&mut self.seen_tokens, tokens.len()) + 1..=tokens.len() {
            let text = Text(&self.prediction, &tokens[..end]);
            self.index.push(text.pair_before(text.len()));
            if let Some(Match { next, len }) = self.best {
                let is_hit = text.at(next) == tokens[end - 1];
                self.hit_rates.observe(len, is_hit);
                self.best = is_hit.then_some(Match { next: next + 1, len: len + 1 });
                if !is_hit && len >= LONG_MATCH_TOKENS {
                    self.left_off = Some(next);
                }
            }
            if self.best.is_none_or(|best| best.len < LONG_MATCH_TOKENS) {
                self.best = self.longest_match(text);
            }
        }
    }

    /// The guesses at what follows `tokens`, which it has caught up with. They may never end.
    pub fn guesses<'a>(&'a self, tokens: &'a [Token]) -> impl Iterator<Item = DraftToken> + 'a {
        let text = Text(&self.prediction, tokens);
        // A match that runs into the end of the text is a repetition, which goes round again.
        let positions =
            self.best.into_iter().flat_map(move |best| (best.next..text.len()).cycle().zip(best.len..));
        positions.scan(1.0, move |chance, (position, len)| {
            *chance *= self.hit_rates.rate(len);
            Some(DraftToken { token: text.at(position), chance: *chance })
                .filter(|guess| guess.token != SEPARATOR)
        })
    }

    /// Of equal matches, it takes the first from where the last long match failed, or else the latest.
    fn longest_match(&self, text: Text<'_>) -> Option<Match> {
        let after_an_edit = self.left_off.into_iter().flat_map(|from| from..=from + EDIT_TOKENS);
        let candidates = self.index.ends_of(text.pair_before(text.len())).take(MAX_CANDIDATES);
        let candidates = candidates.chain(after_an_edit).chain(self.best.map(|best| best.next));
        let distance =
            |next: usize| self.left_off.and_then(|from| next.checked_sub(from)).unwrap_or(usize::MAX);
        candidates
            .filter(|&next| next < text.len() && text.at(next) != SEPARATOR)
            .map(|next| Match { next, len: text.match_len(next) })
            .filter(|found| found.len > 0)
            .max_by_key(|found| (found.len, Reverse(distance(found.next)), found.next))
    }
}

impl Text<'_> {
    fn len(self) -> usize {
        self.0.len() + self.1.len()
    }

    fn at(self, position: usize) -> Token {
        position.checked_sub(self.0.len()).map_or_else(|| self.0[position], |index| self.1[index])
    }

    fn pair_before(self, end: usize) -> [Token; 2] {
        [2, 1].map(|back| end.checked_sub(back).map_or(SEPARATOR, |position| self.at(position)))
    }

    /// How many of the tokens before `end` are the same as the text's last ones.
    fn match_len(self, end: usize) -> usize {
        let is_same = |&back: &usize| self.at(end - back) == self.at(self.len() - back);
        (1..=end.min(MAX_COMPARED_TOKENS)).take_while(is_same).count()
    }
}

#[cfg(test)]
mod tests;
