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

use super::App;
use super::ending::on_end;

/// For a connection's headers, and for the output that it has not taken.
const BUFFER_BYTES: usize = 32 << 10;
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a stopping server keeps an idle connection. A client that was told that it could reuse
/// one may be doing so, and is then answered and told to close.
const LAST_CALL: Duration = Duration::from_millis(500);
/// More than a listener's backlog.
const MAX_LATECOMERS: usize = 2048;

/// Serves until `stop`, and then until the requests that have begun are answered.
pub async fn serve(listener: TcpListener, app: App, stop: impl Future<Output = ()>) {
    let app = Arc::new(app);
    let (router, places) =
        (super::router(app.clone()), Arc::new(Semaphore::new(app.limits.connections as usize)));
    let converse =
        |stream| converse(stream, router.clone(), app.config.limits.stall, app.stopping.subscribe());
    let accept = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = converse(stream);
                    tokio::spawn(async move {
                        connection.await;
                        drop(place);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! { () = accept => {}, () = app.history.keep(&app.engine) => {}, () = stop => {} }
    app.stopping.send_replace(true);
    for stream in close(listener) {
        tokio::spawn(converse(stream));
    }
    app.stopping.closed().await;
}

/// Gives the connections that were waiting to be accepted. Their clients may have sent a request,
/// which a proxy could not safely send again.
fn close(listener: TcpListener) -> Vec<TcpStream> {
    let Ok(listener) = listener.into_std() else { return Vec::new() };
    let waiting: Vec<_> = listener.incoming().map_while(Result::ok).take(MAX_LATECOMERS).collect();
    drop(listener);
    let adopt =
        |stream: std::net::TcpStream| stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream));
    waiting.into_iter().flat_map(adopt).collect()
}

/// When the client hangs up, hyper drops the handler or the stream, and that cancels the request.
async fn converse(mut stream: TcpStream, router: Router, stall: Duration, stopping: watch::Receiver<bool>) {
    _ = stream.set_nodelay(true);
    // Has a receiver for each reply that is under way.
    let replies = watch::Sender::new(());
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request: Request<Incoming>| {
        let (response, under_way, stopping) = (router.call(request), replies.subscribe(), stopping.clone());
        response.map_ok(move |mut response| {
            if *stopping.borrow() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            on_end(response, move |_| drop(under_way))
        })
    });
    let unwanted = async {
        _ = stopping.clone().wait_for(|&is_stopping| is_stopping).await;
        replies.closed().await;
        sleep(LAST_CALL).await;
    };
    let ended_well = {
        let io = TokioIo::new(Impatient { stream: &mut stream, stall, stalled: None });
        let mut options = http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(stall).max_buf_size(BUFFER_BYTES);
        let mut connection = pin!(options.serve_connection(io, service));
        tokio::select! {
            biased;
            result = &mut connection => result.is_ok(),
            () = unwanted => {
                connection.as_mut().graceful_shutdown();
                _ = connection.await;
                return;
            }
        }
    };
    // Closing on a body that was refused unread would reset the connection and lose the refusal.
    if ended_well && stream.shutdown().await.is_ok() {
        _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    }
}

/// Fails a write that has made no progress for `stall`.
struct Impatient<'a> {
    stream: &'a mut TcpStream,
    stall: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncWrite for Impatient<'_> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Poll::Ready(result) = Pin::new(&mut self.stream).poll_write(cx, bytes) {
            self.stalled = None;
            return Poll::Ready(result);
        }
        let stall = self.stall;
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(stall))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl AsyncRead for Impatient<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}
