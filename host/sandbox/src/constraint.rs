//! The mask and biases that a filter returns for the next token, checked against the vocabulary.

use crate::error::Fault;
use crate::runtime::wit::filter as wit;
use crate::vocabulary::Token;

/// Far beyond any logit, and small enough that sums of biases stay finite.
const MAX_BIAS: f32 = 1e9;

/// Which tokens may come next, and what to add to their logits. The default allows every token.
///
/// Every id is in the vocabulary and every bias is finite. One filter's constraint allows at
/// least one token, but an intersection may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraint {
    /// Bits beyond the vocabulary are clear.
    mask: Option<Vec<u32>>,
    /// Sorted, with each token once.
    bias: Vec<(Token, f32)>,
}

impl Constraint {
    /// Keeps only the tokens that both constraints allow, and adds their biases together.
    pub fn intersect(&mut self, other: Constraint) {
        match (&mut self.mask, other.mask) {
            (Some(ours), Some(theirs)) => {
                ours.iter_mut()
                    .zip(theirs.into_iter().chain(std::iter::repeat(0)))
                    .for_each(|(a, b)| *a &= b);
            }
            (None, theirs) => self.mask = theirs,
            (Some(_), None) => {}
        }
        if !other.bias.is_empty() {
            self.bias.extend(other.bias);
            sum_by_token(&mut self.bias);
        }
    }

    /// Token `i` is allowed when bit `i % 32` of word `i / 32` is set. `None` allows every token.
    pub fn mask(&self) -> Option<&[u32]> {
        self.mask.as_deref()
    }

    /// What to add to the logits, sorted by token.
    pub fn bias(&self) -> &[(Token, f32)] {
        &self.bias
    }

    /// Whether no token is allowed.
    pub fn is_empty(&self) -> bool {
        // A fold, unlike `all`, is vectorised.
        self.mask().is_some_and(|mask| mask.iter().fold(0, |any, word| any | word) == 0)
    }

    /// The token, if exactly one is allowed.
    pub fn only_token(&self) -> Option<Token> {
        let mut words = self.mask()?.iter().zip(0..).filter(|&(&word, _)| word != 0);
        let (word, index): (_, u32) = words.next()?;
        (word.is_power_of_two() && words.next().is_none()).then(|| index * 32 + word.trailing_zeros())
    }

    /// Whether this token may come next.
    pub fn allows(&self, token: Token) -> bool {
        self.mask().is_none_or(|mask| {
            mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
        })
    }

    /// Validates what a filter returned. Every constraint but the default is made here.
    pub(crate) fn checked(given: wit::Constraint, vocabulary_size: usize) -> Result<Constraint, Fault> {
        let mask = checked_mask(given.allowed, vocabulary_size).map_err(Fault::Failed)?;
        let bias = checked_bias(given.bias, vocabulary_size).map_err(Fault::Failed)?;
        let constraint = Constraint { mask, bias };
        if constraint.is_empty() {
            return Err(Fault::Failed("it allowed no token".into()));
        }
        Ok(constraint)
    }
}

fn checked_mask(allowed: wit::Allowed, size: usize) -> Result<Option<Vec<u32>>, String> {
    let words = size.div_ceil(32);
    let mask_of = |tokens: Vec<Token>| {
        let mut mask = vec![0u32; words];
        for token in tokens {
            mask[in_range(token, size)? as usize / 32] |= 1 << (token % 32);
        }
        Ok::<_, String>(mask)
    };
    let mut mask = match allowed {
        wit::Allowed::All => return Ok(None),
        wit::Allowed::Only(tokens) => mask_of(tokens)?,
        wit::Allowed::Except(tokens) => mask_of(tokens)?.into_iter().map(|word| !word).collect(),
        wit::Allowed::Bits(mask) if mask.len() == words => mask,
        wit::Allowed::Bits(mask) => {
            return Err(format!("its mask has {} words, but {size} tokens need exactly {words}", mask.len()));
        }
    };
    if let Some(last) = mask.last_mut() {
        *last &= u32::MAX >> (words * 32 - size);
    }
    Ok(Some(mask))
}

fn checked_bias(given: Vec<wit::Bias>, size: usize) -> Result<Vec<(Token, f32)>, String> {
    if given.len() > size {
        return Err(format!("it gave {} biases for {size} tokens", given.len()));
    }
    let mut bias = Vec::with_capacity(given.len());
    for wit::Bias { token, delta } in given {
        if !delta.is_finite() {
            return Err(format!(
                "its bias for token {token} is {delta}; a bias must be finite, so forbid by mask"
            ));
        }
        bias.push((in_range(token, size)?, delta.clamp(-MAX_BIAS, MAX_BIAS)));
    }
    sum_by_token(&mut bias);
    Ok(bias)
}

fn in_range(token: Token, size: usize) -> Result<Token, String> {
    if (token as usize) < size {
        Ok(token)
    } else {
        Err(format!("it named token {token}, but the vocabulary has {size}"))
    }
}

fn sum_by_token(bias: &mut Vec<(Token, f32)>) {
    bias.sort_by_key(|&(token, _)| token);
    bias.dedup_by(|next, kept| {
        let same = next.0 == kept.0;
        if same {
            kept.1 += next.1;
        }
        same
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use wit::Allowed::{All, Bits, Except, Only};

    fn checked(allowed: wit::Allowed, bias: &[(Token, f32)]) -> Result<Constraint, Fault> {
        let bias = bias.iter().map(|&(token, delta)| wit::Bias { token, delta }).collect();
        Constraint::checked(wit::Constraint { allowed, bias }, 40)
    }

    #[test]
    fn padding_bits_allow_nothing() {
        assert_eq!(checked(Except((0..39).collect()), &[]).unwrap().only_token(), Some(39));
        assert!(checked(Bits(vec![0, 1 << 8]), &[]).is_err());
    }

    #[test]
    fn stacking_intersects_masks_and_adds_biases() {
        let mut stack = Constraint::default();
        stack.intersect(checked(Only(vec![1, 33]), &[(5, 1.0), (1, 1.0), (5, 1.0)]).unwrap());
        assert_eq!(stack.only_token(), None);
        stack.intersect(checked(All, &[(5, 0.5)]).unwrap());
        stack.intersect(checked(Except(vec![1]), &[]).unwrap());
        assert_eq!((stack.only_token(), stack.bias()), (Some(33), &[(1, 1.0), (5, 2.5)][..]));
        stack.intersect(checked(Only(vec![2]), &[]).unwrap());
        assert!(stack.is_empty());
    }

    #[test]
    fn huge_biases_add_up_to_a_finite_one() {
        assert!(checked(All, &[(0, f32::MAX), (0, f32::MAX)]).unwrap().bias()[0].1.is_finite());
    }
}
