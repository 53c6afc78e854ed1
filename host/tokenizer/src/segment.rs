//! What goes into a tokenizer, and what comes out.

use std::ops::{ControlFlow, Range};

/// An index into a model's vocabulary.
pub type Token = u32;

/// A piece of a prompt. The pieces are tokenized as if they were joined into one string.
#[derive(Clone, Copy, Debug)]
pub enum Segment<'a> {
    /// Text in which control tokens are recognised, such as a chat template's own.
    Markup(&'a str),
    /// Text that never becomes a control token, such as a user's message.
    Text(&'a str),
}

/// A token, and its byte range in the text.
pub(crate) type TokenWithOffsets = (Token, Range<usize>);

/// Receives each token with its byte range in the text, and breaks to stop tokenizing.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Token, Range<usize>) -> ControlFlow<()>;
