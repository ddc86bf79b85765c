//! HTTP/1.1 on one connection, with bounded buffers, and a bound on how long the peer may dawdle.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::Router;
use hyper::{
    Request,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    task::JoinHandle,
    time::{Sleep, sleep},
};

use super::{body::too_slow, error::ApiError};
use crate::{config, quota::limits};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves `router` until the connection ends. Each request carries `extension`.
pub(super) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    settings: &config::Api,
    router: Router,
    extension: impl Clone + Send + Sync + 'static,
) {
    converse_with(stream, settings, router, extension, ()).await;
}

/// The same, with a second extension.
pub(super) async fn converse_with(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    settings: &config::Api,
    router: Router,
    extension: impl Clone + Send + Sync + 'static,
    second: impl Clone + Send + Sync + 'static,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(extension.clone());
        request.extensions_mut().insert(second.clone());
        router.call(request)
    });
    let stall = Stall::new(settings.write_timeout);
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(settings.read_timeout)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(Impatient { stream, stall }), service);
    let Err(error) = (&mut connection).await else {
        return;
    };
    tracing::debug!("a connection ended: {error}");
    let parts = connection.into_parts();
    // With nothing read it was only idle, and no request is refused.
    if error.is_timeout() && !parts.read_buf.is_empty() {
        let answer = ApiError::from(too_slow(settings.read_timeout)).to_http();
        let _ = parts.io.into_inner().write_all(answer.as_bytes()).await;
    }
}

/// Times how long something has been pending without a break.
pub(super) struct Stall {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stall {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Passes on what was polled, or fails with the limit.
    pub(super) fn watch<T>(
        &mut self,
        context: &mut Context<'_>,
        polled: Poll<T>,
    ) -> Poll<Result<T, Duration>> {
        if polled.is_ready() {
            self.timer = None;
            return polled.map(Ok);
        }
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep(self.limit)));
        timer.as_mut().poll(context).map(|()| Err(self.limit))
    }
}

/// A stream whose writes fail once the peer has stopped reading for too long.
struct Impatient<S> {
    stream: S,
    stall: Stall,
}

impl<S: AsyncRead + Unpin> AsyncRead for Impatient<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Impatient<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        Poll::Ready(
            ready!(self.stall.watch(context, polled)).unwrap_or_else(|_| {
                limits::WRITE_TIMEOUT.count();
                Err(io::ErrorKind::TimedOut.into())
            }),
        )
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Connections that anyone may open. When it is full the oldest goes, so that holding connections
/// open shuts nobody out.
pub(super) struct Lobby {
    room: usize,
    tasks: VecDeque<JoinHandle<()>>,
    gauge: Arc<AtomicUsize>,
}

struct Present(Arc<AtomicUsize>);

impl Drop for Present {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Lobby {
    pub(super) fn new(room: usize, gauge: Arc<AtomicUsize>) -> Self {
        let tasks = VecDeque::new();
        Self { room, tasks, gauge }
    }

    /// Returns whether another was closed to make room.
    pub(super) async fn seat(&mut self, talk: impl Future<Output = ()> + Send + 'static) -> bool {
        self.tasks.retain(|task| !task.is_finished());
        let is_full = self.tasks.len() >= self.room;
        let mut closed = false;
        if let Some(oldest) = self.tasks.pop_front_if(|_| is_full) {
            oldest.abort();
            // Its descriptor is free only once it has been dropped.
            closed = oldest.await.is_err();
        }
        self.gauge.fetch_add(1, Relaxed);
        let present = Present(self.gauge.clone());
        self.tasks.push_back(tokio::spawn(async move {
            let _present = present;
            talk.await;
        }));
        // Lets a newcomer be answered before a burst of others can push it out.
        tokio::task::yield_now().await;
        closed
    }
}
