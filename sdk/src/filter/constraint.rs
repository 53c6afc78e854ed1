use std::borrow::Borrow;

use crate::token::{Token, is_allowed};

/// Which tokens may come next, and how much likelier each should be.
///
/// Where just one token is allowed, the server appends it without waiting for the model.
#[derive(Clone, Debug)]
pub struct Constraint {
    pub(crate) allowed: Allowed,
    pub(crate) bias: Vec<(Token, f32)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Allowed {
    All,
    Only(Vec<Token>),
    Except(Vec<Token>),
    Bits(Vec<u32>),
}

impl Constraint {
    /// Allows every token.
    pub fn all() -> Constraint {
        Constraint::new(Allowed::All)
    }

    /// Allows these tokens and no others.
    pub fn only(tokens: impl IntoIterator<Item: Borrow<Token>>) -> Constraint {
        Constraint::new(Allowed::Only(tokens.into_iter().map(|token| *token.borrow()).collect()))
    }

    /// Allows every token but these.
    pub fn except(tokens: impl IntoIterator<Item: Borrow<Token>>) -> Constraint {
        Constraint::new(Allowed::Except(tokens.into_iter().map(|token| *token.borrow()).collect()))
    }

    /// Allows token `i` when bit `i % 32` of word `i / 32` is set. There must be exactly
    /// `vocabulary.size().div_ceil(32)` words.
    pub fn bits(words: Vec<u32>) -> Constraint {
        Constraint::new(Allowed::Bits(words))
    }

    /// Adds a finite amount to the logit of each of these tokens.
    #[must_use]
    pub fn with_bias(mut self, bias: impl IntoIterator<Item = (Token, f32)>) -> Constraint {
        self.bias.extend(bias);
        self
    }

    /// Whether this token may come next.
    pub fn allows(&self, token: Token) -> bool {
        match &self.allowed {
            Allowed::All => true,
            Allowed::Only(tokens) => tokens.contains(&token),
            Allowed::Except(tokens) => !tokens.contains(&token),
            Allowed::Bits(words) => is_allowed(words, token),
        }
    }

    /// What is added to this token's logit.
    pub fn bias(&self, token: Token) -> f32 {
        self.bias.iter().filter(|(biased, _)| *biased == token).map(|(_, delta)| delta).sum()
    }

    fn new(allowed: Allowed) -> Constraint {
        Constraint { allowed, bias: Vec::new() }
    }
}
