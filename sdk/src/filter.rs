//! Filters decide which tokens may come next.
//!
//! A [`ByteFilter`] is the easier kind to write. A [`Filter`] works with tokens, masks and biases:
//!
//! ```
//! use bulkhead_sdk::filter::{Constraint, Filter, Request, Sequence, Token, Vocabulary};
//! use bulkhead_sdk::{Empty, Result, export_filter};
//!
//! /// Never writes the letter e.
//! struct Lipogram(Vec<Token>);
//!
//! impl Filter for Lipogram {
//!     type Config = Empty;
//!     type Params = Empty;
//!
//!     fn init(_: Empty, vocabulary: Vocabulary) -> Result<Self> {
//!         let with_e = vocabulary.text_tokens().filter(|(_, text)| text.contains(&b'e'));
//!         Ok(Lipogram(with_e.map(|(token, _)| token).collect()))
//!     }
//!
//!     fn start(&self, _: Request<Empty>) -> Result<impl Sequence> {
//!         Ok(|_: &[Token]| Ok(Constraint::except(&self.0)))
//!     }
//! }
//!
//! export_filter!(Lipogram);
//! ```

use std::borrow::Borrow;

use serde::de::DeserializeOwned;

use crate::Result;
pub use crate::bytewise::{ByteFilter, Bytewise};
use crate::trie::is_allowed;
pub use crate::vocabulary::Vocabulary;

/// What a filter knows before any request.
pub trait Filter: Sized + 'static {
    /// Set by the plugin's owner.
    type Config: DeserializeOwned;
    /// Set by the caller of a request.
    type Params: DeserializeOwned + 'static;

    /// Runs once for a vocabulary. Build tables here, where they cost a request nothing.
    fn init(config: Self::Config, vocabulary: Vocabulary) -> Result<Self>;

    /// Checks a request and returns the state of its sequence, which may be a closure.
    fn start(&self, request: Request<Self::Params>) -> Result<impl Sequence>;
}

/// Follows one generated sequence.
pub trait Sequence {
    /// Takes the tokens appended since the last call (none the first time) and constrains the
    /// next one. To end the sequence, allow only [`Vocabulary::end`].
    fn step(&mut self, appended: &[Token]) -> Result<Constraint>;

    /// Takes the last tokens. An error fails the request, so a filter can refuse output that
    /// was cut short.
    fn finish(&mut self, _appended: &[Token], _ending: Ending) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&[Token]) -> Result<Constraint>> Sequence for F {
    fn step(&mut self, appended: &[Token]) -> Result<Constraint> {
        self(appended)
    }
}

/// An index into the [`Vocabulary`].
pub type Token = u32;

/// The request that a sequence belongs to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request<P> {
    /// The caller's parameters for this filter.
    pub params: P,
    /// The tokens that come before the output.
    pub prompt: Vec<Token>,
    /// The most tokens that the server will generate.
    pub max_tokens: u32,
    /// The request's seed. An instance has no other source of randomness.
    pub seed: u64,
}

impl<P> Request<P> {
    /// For tests: a request with no prompt, a limit of 65,536 tokens and a seed of 0.
    pub fn new(params: P) -> Self {
        Request { params, prompt: Vec::new(), max_tokens: 1 << 16, seed: 0 }
    }
}

impl<P> From<P> for Request<P> {
    fn from(params: P) -> Self {
        Request::new(params)
    }
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// An end token was chosen.
    EndToken,
    /// The text reached one of the caller's stop strings.
    StopString,
    /// The request's token limit was reached.
    TokenLimit,
}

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
