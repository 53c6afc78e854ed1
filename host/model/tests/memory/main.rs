//! The promised sizes against the kernel's count. These tests have a process to themselves,
//! because anything that ran beside them would be counted too.

#![cfg(target_os = "linux")]

#[path = "../../../../tests/writers/gguf.rs"]
mod gguf;
mod slow;
#[path = "../support/mod.rs"]
mod support;
