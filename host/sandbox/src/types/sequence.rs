//! How a sequence begins for a filter, and how it ends.

use crate::vocabulary::Token;

/// The sequence that a filter is started for.
#[derive(Clone, Debug)]
pub struct FilterRequest {
    /// The caller's parameters for this filter.
    pub params_json: String,
    /// The tokens that come before the output.
    pub prompt: Vec<Token>,
    /// The most tokens that will be generated.
    pub max_tokens: u32,
    /// The sequence's seed.
    pub seed: u64,
    /// The name of the caller's team, which is authenticated.
    pub team: Option<String>,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token was chosen.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// The token limit was reached.
    TokenLimit,
}
