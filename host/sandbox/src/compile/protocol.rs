//! What the server and its child say to each other, one JSON value a line.
//!
//! The server sends an [`Order`] and then the Wasm. The child sends [`Report`]s, and the server
//! answers each `Encode` with a list of tokens.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Fault;
use crate::init::Argument;
use crate::{Kind, Limits};

/// The first argument of a process that is to be the child.
pub(super) const HELPER_FLAG: &str = "--bulkhead-compile-helper";

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) digest: String,
    pub(super) wasm_bytes: u64,
    /// The config and argument of `init`. Without them the code is only checked.
    pub(super) init: Option<(Arc<str>, Argument)>,
    pub(super) init_time: Duration,
    pub(super) limits: Limits,
    pub(super) niceness: i32,
    /// An empty file for the machine code.
    pub(super) output: OsString,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Encode(Vec<u8>),
    Done(Result<Facts, Fault>),
}

/// What the child learned about a plugin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) kind: Kind,
    /// If not, each instance must call `init` itself.
    pub(crate) is_snapshot: bool,
    /// Its memories and tables after `init`.
    pub(crate) memory_bytes: u64,
}

pub(super) fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *to, message)?;
    to.write_all(b"\n")?;
    to.flush()
}

pub(super) fn receive<T: DeserializeOwned>(from: impl BufRead, max_bytes: u64) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(max_bytes).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}
