//! What goes into a tokenizer, and what comes out.

use std::ops::{ControlFlow, Range};

/// An index into a model's vocabulary.
pub type Token = u32;

/// A piece of a prompt. The pieces are tokenized as the one string they make together.
#[derive(Clone, Copy, Debug)]
pub enum Segment<'a> {
    /// It may spell control tokens.
    Markup(&'a str),
    /// It never gives a control token, whatever it spells.
    Text(&'a str),
}

/// A token, and the bytes of the text that it came from.
pub(crate) type Located = (Token, Range<usize>);

/// Takes each token with the bytes of the text that it came from, until it has had enough.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Token, Range<usize>) -> ControlFlow<()>;
