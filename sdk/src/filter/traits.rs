use serde::de::DeserializeOwned;

use super::constraint::Constraint;
use crate::error::Result;
use crate::token::Token;
use crate::vocabulary::Vocabulary;

/// A filter plugin. A value of this type holds what all requests for one vocabulary share.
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
    /// The team whose key the request came with, which the server has checked.
    pub team: Option<String>,
}

impl<P> Request<P> {
    /// For tests: a request with no prompt or team, a limit of 65,536 tokens and a seed of 0.
    pub fn new(params: P) -> Self {
        Request { params, prompt: Vec::new(), max_tokens: 1 << 16, seed: 0, team: None }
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
