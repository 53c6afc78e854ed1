//! The tokenizer in a GGUF file's header.

pub(crate) mod convert;
pub(crate) mod special_tokens;
pub(crate) mod vocabulary;
