//! Accepts connections and deals them out by peer credentials, before a byte is read. The operator
//! has a thread to itself, so it never queues behind tenants, whose threads have a lower priority.

use std::{io, num::NonZero, os::unix::net, path::Path, sync::Arc, thread, time::Duration};

use axum::{Extension, Router, http::header::CONNECTION};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    runtime::{Builder, Handle, Runtime},
};

use super::{
    Host, Socket,
    caller::{Caller, Callers, Peer},
    connection::{Lobby, converse, converse_with},
    error::ApiError,
    metrics, routes,
    trail::turned_away,
};
use crate::quota::{Held, limits};
use awc_protocol::fallback_socket::FallbackSocket;
use awc_sys::peer::is_operator;

const TENANT_NICENESS: i32 = 10;
const MAX_TENANT_THREADS: usize = 4;

pub(crate) struct Server {
    host: Arc<Host>,
    callers: Arc<Callers>,
    router: Router,
    /// Gives the one answer that a connection was kept for.
    turn_away: Router,
    operator: Threads,
    tenants: Threads,
}

/// A runtime that does not wait for its tasks when dropped: one may be stuck in a hung disk.
struct Threads(Handle, Option<Runtime>);

impl Threads {
    fn start(name: &str, count: usize, niceness: i32) -> io::Result<Self> {
        // On Linux a priority belongs to a thread. Serving at the usual one is no reason to stop.
        let own = rustix::process::getpriority_process(None)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(count)
            .thread_name(name)
            .on_thread_start(move || {
                let _ = rustix::process::setpriority_process(None, own + niceness);
            })
            .enable_all()
            .build()?;
        Ok(Self(runtime.handle().clone(), Some(runtime)))
    }

    /// Moves the stream to these threads' own reactor.
    fn take<F>(&self, stream: UnixStream, talk: impl FnOnce(UnixStream) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let stream = stream.into_std();
        self.0.spawn(async move {
            match stream.and_then(UnixStream::from_std) {
                Ok(stream) => talk(stream).await,
                Err(error) => tracing::warn!("cannot serve a connection: {error}"),
            }
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.1
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

impl Server {
    pub(crate) fn start(host: Arc<Host>) -> io::Result<Self> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let tenant_threads = (cores - 1).clamp(1, MAX_TENANT_THREADS);
        let say_no =
            |Extension(error): Extension<ApiError>| async { ([(CONNECTION, "close")], error) };
        let server = Self {
            callers: Arc::new(Callers {
                roster: host.config.tenants.clone(),
                members: host.members.clone(),
            }),
            router: routes::router(host.clone()),
            turn_away: Router::new().fallback(say_no).with_state(()),
            operator: Threads::start("operator", 1, 0)?,
            tenants: Threads::start("tenants", tenant_threads, TENANT_NICENESS)?,
            host,
        };
        let keys = server.host.admission.keys.clone();
        server.operator.0.spawn(keys.keep());
        Ok(server)
    }

    /// Anyone may scrape, so the metrics are served beside the tenants.
    pub(crate) fn serve_metrics(
        &self,
        listener: std::net::TcpListener,
        exporter: PrometheusHandle,
    ) -> io::Result<()> {
        let _inside = self.tenants.0.enter();
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let host = self.host.clone();
        let router = metrics::router(exporter, host.clone());
        let gauge = host.admission.metrics_connections.clone();
        let mut lobby = Lobby::new(host.config.metrics_connections, gauge);
        tokio::spawn(async move {
            loop {
                let (stream, _) = accept(|| listener.accept()).await;
                let (host, router) = (host.clone(), router.clone());
                let talk = async move { converse(stream, &host.config.api, router, ()).await };
                if lobby.seat(talk).await {
                    limits::METRICS_CONNECTIONS.count();
                }
            }
        });
        Ok(())
    }

    /// Serves the API until dropped.
    pub(crate) async fn serve(&self, socket: &Socket) -> io::Result<()> {
        (self.listen(&socket.listener, &self.router, Some(socket.path()))).await
    }

    /// Serves the operator's `status` until dropped. File permissions do not guard a stand-in, and
    /// root in a container may reach it, so it offers nothing else.
    pub(crate) async fn serve_status(&self, stand_in: &FallbackSocket) -> io::Result<()> {
        let router = routes::status_only(self.host.clone());
        self.listen(&stand_in.0, &router, None).await
    }

    async fn listen(
        &self,
        listener: &net::UnixListener,
        router: &Router,
        socket: Option<&Path>,
    ) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener.try_clone()?)?;
        let admission = &self.host.admission;
        let gauge = admission.refused_connections.clone();
        let mut lobby = Lobby::new(admission.settings.refused_connections, gauge);
        loop {
            let (stream, _) = accept(|| listener.accept()).await;
            let (host, router) = (self.host.clone(), router.clone());
            let Ok(process) = awc_sys::peer::Peer::of(&stream) else {
                continue;
            };
            match self.sort(&stream, socket) {
                Ok(None) => self.operator.take(stream, async move |stream| {
                    converse_with(stream, &host.config.api, router, Caller::Operator, process)
                        .await;
                }),
                Ok(Some((peer, uid, held))) => {
                    let (callers, turn_away) = (self.callers.clone(), self.turn_away.clone());
                    self.tenants.take(stream, async move |stream| {
                        let (_held, settings) = (held, &host.config.api);
                        match callers.name(peer, uid).await {
                            Ok(caller) => {
                                converse_with(stream, settings, router, caller, process).await
                            }
                            Err(error) => {
                                turned_away(&host.history.recorder, Some(uid), &error);
                                converse(stream, settings, turn_away, error).await
                            }
                        }
                    });
                }
                Err(error) => {
                    let uid = stream.peer_cred().ok().map(|peer| peer.uid());
                    turned_away(&host.history.recorder, uid, &error);
                    let router = self.turn_away.clone();
                    let talk =
                        async move { converse(stream, &host.config.api, router, error).await };
                    lobby.seat(talk).await;
                }
            }
        }
    }

    /// `None` for the operator. A tenant comes with its uid and its counted connection.
    fn sort(
        &self,
        stream: &UnixStream,
        socket: Option<&Path>,
    ) -> Result<Option<(Peer, u32, Held<Peer>)>, ApiError> {
        let credentials = stream.peer_cred().map_err(ApiError::internal)?;
        if is_operator(credentials.uid()) {
            return Ok(None);
        }
        let socket = socket.ok_or_else(routes::no_socket)?;
        let peer = self.callers.recognise(stream, credentials, socket)?;
        let held = self.host.admission.connections.claim(&peer, 1)?;
        Ok(Some((peer, credentials.uid(), held)))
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
