//! HTTP/1.1 on one connection, with bounded buffers, and timeouts for a peer that stops reading or writing.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use axum::Router;
use hyper::{
    Request,
    http::Extensions,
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
};

use super::{
    answer,
    timeout::{ProgressTimer, too_slow},
};
use crate::{config, quota::limits};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// Serves `router` until the connection ends. Each request carries `extensions`.
pub(super) async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    settings: &config::Api,
    router: Router,
    extensions: Extensions,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().extend(extensions.clone());
        router.call(request)
    });
    let timer = ProgressTimer::new(settings.write_timeout);
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(settings.read_timeout)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(WriteTimeout { stream, timer }), service);
    let Err(error) = (&mut connection).await else {
        return;
    };
    tracing::debug!("a connection ended: {error}");
    let parts = connection.into_parts();
    // A connection that timed out with nothing read was only idle, and gets no answer.
    if error.is_timeout() && !parts.read_buf.is_empty() {
        let answer = answer::raw(&too_slow(settings.read_timeout).into());
        // The peer may have gone already.
        let _ = parts.io.into_inner().write_all(answer.as_bytes()).await;
    }
}

/// A stream whose writes fail once the peer has stopped reading for too long.
struct WriteTimeout<S> {
    stream: S,
    timer: ProgressTimer,
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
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
        let watched = ready!(self.timer.watch(context, polled));
        Poll::Ready(watched.unwrap_or_else(|_| {
            limits::WRITE_TIMEOUT.count();
            Err(io::ErrorKind::TimedOut.into())
        }))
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

/// A bounded set of connections that anyone may open. When it is full the oldest is closed, so that
/// holding connections open shuts nobody out.
pub(super) struct BoundedConnections {
    capacity: usize,
    tasks: VecDeque<JoinHandle<()>>,
    gauge: Arc<AtomicUsize>,
}

/// Counts one connection in the gauge until it is dropped.
struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl BoundedConnections {
    pub(super) fn new(capacity: usize, gauge: Arc<AtomicUsize>) -> Self {
        let tasks = VecDeque::new();
        Self {
            capacity,
            tasks,
            gauge,
        }
    }

    /// Returns whether another connection was closed to make room.
    pub(super) async fn spawn(&mut self, serve: impl Future<Output = ()> + Send + 'static) -> bool {
        self.tasks.retain(|task| !task.is_finished());
        let is_full = self.tasks.len() >= self.capacity;
        let mut closed = false;
        if let Some(oldest) = self.tasks.pop_front_if(|_| is_full) {
            oldest.abort();
            // The connection's descriptor is free only once its task has been dropped.
            closed = oldest.await.is_err();
        }
        self.gauge.fetch_add(1, Relaxed);
        let counted = Counted(self.gauge.clone());
        self.tasks.push_back(tokio::spawn(async move {
            let _counted = counted;
            serve.await;
        }));
        // This lets the new connection be answered before a burst of others can push it out.
        tokio::task::yield_now().await;
        closed
    }
}
