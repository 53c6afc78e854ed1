//! Reports when a response has been sent, which for a stream is long after its handler has returned.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::http::header;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

/// Calls `callback` when the connection drops the body. The argument says whether all of the body was read.
pub fn on_body_end(response: Response, callback: impl FnOnce(bool) + Send + Unpin + 'static) -> Response {
    let length = response.headers().get(header::CONTENT_LENGTH);
    let remaining_bytes = length.and_then(|length| length.to_str().ok()?.parse().ok());
    response.map(|body| Body::new(WatchedBody { body, remaining_bytes, callback: Some(callback) }))
}

struct WatchedBody<F: FnOnce(bool)> {
    body: Body,
    /// hyper stops polling a body once it has read `Content-Length` bytes, so the bytes are counted here.
    remaining_bytes: Option<usize>,
    callback: Option<F>,
}

impl<F: FnOnce(bool) + Unpin> HttpBody for WatchedBody<F> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.remaining_bytes = match &frame {
            Some(Ok(frame)) => {
                self.remaining_bytes.map(|left| left.saturating_sub(frame.data_ref().map_or(0, Bytes::len)))
            }
            Some(Err(_)) => None,
            None => Some(0),
        };
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<F: FnOnce(bool)> Drop for WatchedBody<F> {
    fn drop(&mut self) {
        if let Some(callback) = self.callback.take() {
            callback(self.remaining_bytes == Some(0) || self.body.is_end_stream());
        }
    }
}
