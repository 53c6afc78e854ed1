//! Connections: how many, how long they may stall, and how they end.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep, timeout};

use super::App;

/// For a connection's headers, and for the output that it has not taken.
const BUFFER_BYTES: usize = 32 << 10;
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop`, and then until the requests that have begun are answered.
pub async fn serve(listener: TcpListener, app: App, stop: impl Future<Output = ()>) {
    let (stall, places) =
        (app.config.limits.stall, Arc::new(Semaphore::new(app.limits.connections as usize)));
    let router = super::router(Arc::new(app));
    let stopping = watch::Sender::new(());
    let accept = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = converse(stream, router.clone(), stall, stopping.subscribe());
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
    tokio::select! { () = accept => {}, () = stop => {} }
    drop(listener);
    stopping.send_replace(());
    stopping.closed().await;
}

/// When the client hangs up, hyper drops the handler or the stream, and that cancels the request.
async fn converse(mut stream: TcpStream, router: Router, stall: Duration, mut stopping: watch::Receiver<()>) {
    _ = stream.set_nodelay(true);
    let ended_well = {
        let io = TokioIo::new(Impatient { stream: &mut stream, stall, stalled: None });
        let mut options = http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(stall).max_buf_size(BUFFER_BYTES);
        let mut connection = pin!(options.serve_connection(io, TowerToHyperService::new(router)));
        tokio::select! {
            result = &mut connection => result.is_ok(),
            _ = stopping.changed() => {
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
