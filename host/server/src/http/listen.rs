//! Connections: how many, how long they may stall, and how they end.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request, header};
use futures::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep, timeout};

use super::app::App;
use super::body_end::on_body_end;
use super::routes::router;

/// The limit on a request's headers, and on the output that is buffered for a connection.
const BUFFER_BYTES: usize = 32 << 10;
/// How long a closing connection goes on reading, so that the client sees the last response.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a stopping server keeps an idle connection. Its client may be about to reuse the
/// connection, and then gets an answer with `Connection: close` instead of a reset.
const IDLE_GRACE: Duration = Duration::from_millis(500);
/// The most connections to accept while stopping. This is more than a listener's backlog holds.
const MAX_DRAINED_CONNECTIONS: usize = 2048;

/// Serves until `stop` completes, and then until the requests that have begun are answered.
pub async fn serve(listener: TcpListener, app: impl Into<Arc<App>>, stop: impl Future<Output = ()>) {
    let app: Arc<App> = app.into();
    let (router, slots) = (router(app.clone()), Arc::new(Semaphore::new(app.limits.connections as usize)));
    let start =
        |stream| serve_connection(stream, router.clone(), app.config.limits.stall, app.stopping.subscribe());
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = start(stream);
                    tokio::spawn(async move {
                        connection.await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! { () = accept => {}, () = app.history.run(&app.engine) => {}, () = stop => {} }
    app.stopping.send_replace(true);
    for stream in close_listener(listener) {
        tokio::spawn(start(stream));
    }
    app.stopping.closed().await;
}

/// Closes the listener, and returns the connections that were waiting to be accepted. Their clients may
/// have sent a request, which a proxy could not safely send again.
fn close_listener(listener: TcpListener) -> Vec<TcpStream> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let waiting: Vec<_> = listener.incoming().map_while(Result::ok).take(MAX_DRAINED_CONNECTIONS).collect();
    drop(listener);
    let adopt =
        |stream: std::net::TcpStream| stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream));
    waiting.into_iter().flat_map(adopt).collect()
}

/// Serves one connection. When the client hangs up, hyper drops the handler or the stream, and that cancels
/// the request.
async fn serve_connection(
    mut stream: TcpStream,
    router: Router,
    stall: Duration,
    stopping: watch::Receiver<bool>,
) {
    _ = stream.set_nodelay(true);
    // Each reply that is under way holds a receiver of this channel.
    let replies = watch::Sender::new(());
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request: Request<Incoming>| {
        let (response, under_way, stopping) = (router.call(request), replies.subscribe(), stopping.clone());
        response.map_ok(move |mut response| {
            if *stopping.borrow() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            on_body_end(response, move |_| drop(under_way))
        })
    });
    let idle_at_shutdown = async {
        _ = stopping.clone().wait_for(|&is_stopping| is_stopping).await;
        replies.closed().await;
        sleep(IDLE_GRACE).await;
    };
    let closed_cleanly = {
        let io = TokioIo::new(WriteTimeout { stream: &mut stream, stall, deadline: None });
        let mut options = http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(stall).max_buf_size(BUFFER_BYTES);
        let mut connection = pin!(options.serve_connection(io, service));
        tokio::select! {
            biased;
            result = &mut connection => result.is_ok(),
            () = idle_at_shutdown => {
                connection.as_mut().graceful_shutdown();
                _ = connection.await;
                return;
            }
        }
    };
    // Closing a socket with unread input resets the connection, and the client may then lose the response.
    // That matters when a request's body was refused without being read.
    if closed_cleanly && stream.shutdown().await.is_ok() {
        _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    }
}

/// A stream that fails any write that has made no progress for `stall`.
struct WriteTimeout<'a> {
    stream: &'a mut TcpStream,
    stall: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncWrite for WriteTimeout<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Poll::Ready(result) = Pin::new(&mut self.stream).poll_write(cx, bytes) {
            self.deadline = None;
            return Poll::Ready(result);
        }
        let stall = self.stall;
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(stall))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl AsyncRead for WriteTimeout<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}
