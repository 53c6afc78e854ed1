//! Memory for bodies on their way in and replies on their way out.
//!
//! How long those stay is up to the client, so they have a share of their own, and when it is
//! full the oldest are dropped. A client that stalls or trickles then costs only its own request.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use futures::{StreamExt, TryStreamExt, stream};

use super::{ApiError, State};

/// This much counts as part of the connection, so ordinary requests are never refused or dropped.
const SMALL_BYTES: usize = 16 << 10;
/// A client that keeps up is done by then.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Transfers(Arc<Mutex<Pool>>);

struct Pool {
    capacity_bytes: usize,
    used_bytes: usize,
    /// By id, so oldest first. They are kept here so that dropping one frees it at once.
    buffers: BTreeMap<u64, (Instant, Vec<u8>)>,
    next_id: u64,
}

/// One buffer, unless it has been dropped to make room.
pub struct Transfer {
    pool: Transfers,
    id: u64,
}

impl Transfers {
    pub fn new(capacity_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Pool {
            capacity_bytes,
            used_bytes: 0,
            buffers: BTreeMap::new(),
            next_id: 0,
        })))
    }

    /// Never refuses: a reply exists already. The share is overdrawn only by those within their grace.
    pub fn begin(&self, bytes: Vec<u8>) -> Transfer {
        let mut pool = self.lock();
        let id = pool.next_id;
        pool.next_id += 1;
        pool.used_bytes += charge(&bytes);
        pool.buffers.insert(id, (Instant::now(), bytes));
        pool.make_room(id);
        Transfer { pool: self.clone(), id }
    }

    fn lock(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    /// Whether the buffers fit now, or the one that is `kept` is alone.
    fn make_room(&mut self, kept: u64) -> bool {
        while self.used_bytes > self.capacity_bytes {
            let mut others = self.buffers.iter().filter(|(id, (_, bytes))| **id != kept && charge(bytes) > 0);
            match others.next() {
                Some((&id, (began, _))) if began.elapsed() >= GRACE => drop(self.remove(id)),
                oldest => return oldest.is_none(),
            }
        }
        true
    }

    fn remove(&mut self, id: u64) -> Option<Vec<u8>> {
        let (_, bytes) = self.buffers.remove(&id)?;
        self.used_bytes -= charge(&bytes);
        Some(bytes)
    }
}

impl Transfer {
    pub fn append(&self, chunk: &[u8]) -> Result<(), ApiError> {
        let mut pool = self.pool.lock();
        let (_, bytes) = pool.buffers.get_mut(&self.id).ok_or_else(crowded_out)?;
        let before = charge(bytes);
        bytes.extend_from_slice(chunk);
        let added_bytes = charge(bytes) - before;
        pool.used_bytes += added_bytes;
        if added_bytes == 0 || pool.make_room(self.id) { Ok(()) } else { Err(crowded_out()) }
    }

    pub fn into_bytes(self) -> Result<Vec<u8>, ApiError> {
        self.pool.lock().remove(self.id).ok_or_else(crowded_out)
    }

    fn piece(&self, start: usize) -> io::Result<Bytes> {
        let pool = self.pool.lock();
        let (_, bytes) = pool.buffers.get(&self.id).ok_or(io::ErrorKind::TimedOut)?;
        Ok(Bytes::copy_from_slice(&bytes[start..bytes.len().min(start + SMALL_BYTES)]))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.pool.lock().remove(self.id);
    }
}

fn charge(bytes: &[u8]) -> usize {
    if bytes.len() > SMALL_BYTES { bytes.len() } else { 0 }
}

fn crowded_out() -> ApiError {
    ApiError::new(
        StatusCode::TOO_MANY_REQUESTS,
        "too many large bodies are arriving at once; try again shortly",
    )
}

/// Holds each large part of a reply in the share, and gives the connection a little at a time.
pub async fn meter_reply(app: State, request: Request, next: Next) -> Response {
    let (mut head, body) = next.run(request).await.into_parts();
    match body.size_hint().exact() {
        Some(bytes) if bytes <= SMALL_BYTES as u64 => return Response::from_parts(head, body),
        Some(bytes) => _ = head.headers.insert(header::CONTENT_LENGTH, bytes.into()),
        None => {}
    }
    let transfers = app.transfers.clone();
    let pieces = body.into_data_stream().map_err(io::Error::other).map_ok(move |part| {
        if part.len() <= SMALL_BYTES {
            return stream::iter([Ok(part)]).left_stream();
        }
        let (starts, transfer) = ((0..part.len()).step_by(SMALL_BYTES), transfers.begin(part.into()));
        stream::iter(starts).map(move |start| transfer.piece(start)).right_stream()
    });
    Response::from_parts(head, Body::from_stream(pieces.try_flatten()))
}
