//! Accepts connections and speaks HTTP/1.1 on them.

use std::{io, sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};

use super::{Callers, Host, Socket, metrics, routes};

const HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves the API until dropped.
pub(crate) async fn serve(socket: &Socket, callers: Callers, host: Arc<Host>) {
    let (router, callers) = (routes::router(host), Arc::new(callers));
    loop {
        let (stream, _) = accept(|| socket.listener.accept()).await;
        let (router, callers, path) = (router.clone(), callers.clone(), socket.path().to_owned());
        tokio::spawn(async move {
            let caller = callers.identify(&stream, &path).await;
            converse(stream, router.layer(Extension(caller))).await;
        });
    }
}

/// Serves the metrics until dropped.
pub(crate) async fn serve_metrics(
    listener: TcpListener,
    exporter: PrometheusHandle,
    host: Arc<Host>,
) {
    let router = metrics::router(exporter, host);
    loop {
        let (stream, _) = accept(|| listener.accept()).await;
        tokio::spawn(converse(stream, router.clone()));
    }
}

async fn accept<T, F: Future<Output = io::Result<T>>>(next: impl Fn() -> F) -> T {
    loop {
        match next().await {
            Ok(accepted) => return accepted,
            // Out of descriptors, most likely, which passes.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Err(error) = connection.await {
        tracing::debug!("a connection ended: {error}");
    }
}
