use serde::de::DeserializeOwned;

use super::constraint::Constraint;
use super::traits::{Filter, Request, Sequence};
use crate::error::{Error, Result};
use crate::token::Token;
use crate::trie::Trie;
use crate::vocabulary::Vocabulary;

/// A filter that judges text one byte at a time, and need not know about tokens.
///
/// A value of this type is the state after some text. Many states are made for each token, so keep
/// the type small and let it borrow from the config and the request. Export it wrapped in [`Bytewise`].
///
/// ```
/// use bulkhead_sdk::filter::{ByteFilter, Bytewise, Request};
/// use bulkhead_sdk::{Empty, Result, export_filter};
///
/// /// Allows brackets that balance.
/// struct Depth(u32);
///
/// impl ByteFilter for Depth {
///     type Config = Empty;
///     type Params = Empty;
///
///     fn start(_: &Empty, _: &Request<Empty>) -> Result<Self> {
///         Ok(Depth(0))
///     }
///
///     fn next(&self, byte: u8) -> Option<Self> {
///         match byte {
///             b'(' => self.0.checked_add(1).map(Depth),
///             b')' => self.0.checked_sub(1).map(Depth),
///             _ => Some(Depth(self.0)),
///         }
///     }
///
///     fn may_end(&self) -> bool {
///         self.0 == 0
///     }
/// }
///
/// export_filter!(Bytewise<Depth>);
/// ```
pub trait ByteFilter: Sized + 'static {
    /// Set by the plugin's owner. It is read once, so a type with `#[serde(try_from)]` can build
    /// tables that cost a request nothing.
    type Config: DeserializeOwned + 'static;
    /// Set by the caller of a request.
    type Params: DeserializeOwned + 'static;

    /// Checks a request and returns the state before the first byte.
    fn start(config: &'static Self::Config, request: &'static Request<Self::Params>) -> Result<Self>;

    /// The state after `byte`, or `None` if it may not come next.
    ///
    /// Allow a byte only if the text can still be finished: a state that allows no byte and may
    /// not end fails the request. A character beyond ASCII arrives as several bytes.
    fn next(&self, byte: u8) -> Option<Self>;

    /// Whether the text may end here.
    fn may_end(&self) -> bool;
}

/// Makes a [`Filter`] of a [`ByteFilter`].
///
/// It allows every tokenization of the text, and no control token but the end. Output that a
/// token limit or a stop string cuts short is returned unfinished.
pub struct Bytewise<B: ByteFilter> {
    config: &'static B::Config,
    vocabulary: Vocabulary,
    trie: Trie,
}

// Leaking the config and the request loses nothing, since an instance is dropped with its request.
impl<B: ByteFilter> Filter for Bytewise<B> {
    type Config = B::Config;
    type Params = B::Params;

    fn init(config: B::Config, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Bytewise { config: Box::leak(Box::new(config)), trie: Trie::new(&vocabulary), vocabulary })
    }

    fn start(&self, request: Request<B::Params>) -> Result<impl Sequence> {
        let mut state = B::start(self.config, Box::leak(Box::new(request)))?;
        Ok(move |appended: &[Token]| {
            for &byte in appended.iter().flat_map(|&token| self.vocabulary.text(token)) {
                state = state.next(byte).ok_or_else(|| {
                    Error::failed(format!("`next` refused '{}', which it had allowed", byte.escape_ascii()))
                })?;
            }
            let ends = if state.may_end() { self.vocabulary.end() } else { &[] };
            Ok(Constraint::bits(self.trie.mask(&state, B::next, ends)))
        })
    }
}
