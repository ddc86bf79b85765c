//! The one route of the metrics port.

use std::sync::Arc;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::answer;
use crate::{
    frontends::metrics,
    service::{Error, Host},
};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn router(exporter: PrometheusHandle, host: Arc<Host>) -> Router {
    // Any local user can scrape, so scrapes take turns, and use one thread between them.
    let turn = Arc::new(Mutex::new(()));
    let scrape = move || async move {
        let turn = turn.lock_owned().await;
        let text = spawn_blocking(move || {
            let _turn = turn;
            metrics::render(&exporter, &host)
        });
        let text = text.await.map_err(Error::internal)?;
        Ok::<_, Error>(([(CONTENT_TYPE, PROMETHEUS_TEXT)], text))
    };
    (Router::new().route("/metrics", get(scrape)))
        .method_not_allowed_fallback(answer::no_method)
        .fallback(answer::no_route)
}
