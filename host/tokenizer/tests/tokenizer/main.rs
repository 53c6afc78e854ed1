//! The crate's tests, in one binary because linking takes longer than most of them.

mod manifest;
mod slow;
