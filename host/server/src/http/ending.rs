//! Says when a reply is over, which for a stream is long after its handler has returned.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::http::header;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

/// Calls `ended` when the connection lets go of the body, with whether it took all of it.
pub fn on_end(response: Response, ended: impl FnOnce(bool) + Send + Unpin + 'static) -> Response {
    let length = response.headers().get(header::CONTENT_LENGTH);
    let left_bytes = length.and_then(|length| length.to_str().ok()?.parse().ok());
    response.map(|body| Body::new(Ending { body, left_bytes, ended: Some(ended) }))
}

struct Ending<F: FnOnce(bool)> {
    body: Body,
    /// A connection that knows the length does not ask for the end.
    left_bytes: Option<usize>,
    ended: Option<F>,
}

impl<F: FnOnce(bool) + Unpin> HttpBody for Ending<F> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.left_bytes = match &frame {
            Some(Ok(frame)) => {
                self.left_bytes.map(|left| left.saturating_sub(frame.data_ref().map_or(0, Bytes::len)))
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

impl<F: FnOnce(bool)> Drop for Ending<F> {
    fn drop(&mut self) {
        if let Some(ended) = self.ended.take() {
            ended(self.left_bytes == Some(0) || self.body.is_end_stream());
        }
    }
}
