//! The promised sizes against the kernel's count. It is one test in its own process, because
//! anything that ran beside it would be counted too.

#![cfg(target_os = "linux")]

#[path = "../../../../tests/writers/gguf.rs"]
mod gguf;
mod slow;
#[path = "../support/mod.rs"]
mod support;
