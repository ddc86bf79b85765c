//! Accepts connections and sorts them by peer credentials, before a byte is read. The operator
//! has a thread to itself, so it never queues behind tenants, whose threads have a lower priority.

use std::{io, num::NonZero, os::unix::net, path::Path, sync::Arc, thread, time::Duration};

use awc_protocol::fallback_socket::FallbackSocket;
use awc_sys::peer::{self, Peer, is_operator};
use axum::{
    Extension, Router,
    http::{Extensions, header::CONNECTION},
};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream, unix::UCred},
    runtime::{Builder, Handle, Runtime},
};

use super::{
    connection::{BoundedConnections, serve_connection},
    routes, scrape,
    socket::{self, Socket},
};
use crate::{
    quota::{CounterGuard, limits},
    service::{Caller, Code, Error, Host, KnownUser, Result, audit_refused_connection},
};

const TENANT_NICENESS: i32 = 10;
const MAX_TENANT_THREADS: usize = 4;

pub(crate) struct Server {
    host: Arc<Host>,
    router: Router,
    /// Answers any request with the error that its connection was refused for.
    refuse: Router,
    operator: Threads,
    tenants: Threads,
}

/// A runtime that does not wait for its tasks when dropped: one may be stuck in a hung disk.
struct Threads(Handle, Option<Runtime>);

impl Threads {
    fn start(name: &str, count: usize, niceness: i32) -> io::Result<Self> {
        // On Linux each thread has its own priority. If it cannot be lowered, the thread still serves.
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
    fn take<F>(&self, stream: UnixStream, serve: impl FnOnce(UnixStream) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let stream = stream.into_std();
        self.0.spawn(async move {
            match stream.and_then(UnixStream::from_std) {
                Ok(stream) => serve(stream).await,
                Err(error) => tracing::warn!("cannot serve a connection: {error}"),
            }
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let runtime = self.1.take().into_iter();
        runtime.for_each(Runtime::shutdown_background);
    }
}

impl Server {
    pub(crate) fn start(host: Arc<Host>) -> io::Result<Self> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let tenant_threads = (cores - 1).clamp(1, MAX_TENANT_THREADS);
        let answer_with_error =
            |Extension(error): Extension<Error>| async { ([(CONNECTION, "close")], error) };
        let server = Self {
            router: routes::router(host.clone()),
            refuse: Router::new().fallback(answer_with_error).with_state(()),
            operator: Threads::start("operator", 1, 0)?,
            tenants: Threads::start("tenants", tenant_threads, TENANT_NICENESS)?,
            host,
        };
        let admission = server.host.admission.clone();
        server.operator.0.spawn(admission.maintain_keys());
        Ok(server)
    }

    /// Anyone may scrape, so the metrics are served on the tenants' threads.
    pub(crate) fn serve_metrics(
        &self,
        listener: std::net::TcpListener,
        exporter: PrometheusHandle,
    ) -> io::Result<()> {
        let _inside = self.tenants.0.enter();
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let host = self.host.clone();
        let router = scrape::router(exporter, host.clone());
        let gauge = host.admission.metrics_connections.clone();
        let mut connections = BoundedConnections::new(host.config.metrics_connections, gauge);
        tokio::spawn(async move {
            loop {
                let (stream, _) = accept(|| listener.accept()).await;
                let (host, router) = (host.clone(), router.clone());
                let serve = async move {
                    serve_connection(stream, &host.config.api, router, Extensions::new()).await
                };
                if connections.spawn(serve).await {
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

    /// Serves the operator's `status` until dropped. File permissions do not guard the fallback socket, and
    /// root in a container may reach it, so it offers nothing else.
    pub(crate) async fn serve_status(&self, fallback: &FallbackSocket) -> io::Result<()> {
        let router = routes::status_only(self.host.clone());
        self.listen(&fallback.0, &router, None).await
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
        let mut connections =
            BoundedConnections::new(admission.settings.refused_connections, gauge);
        loop {
            let (stream, _) = accept(|| listener.accept()).await;
            let (host, router) = (self.host.clone(), router.clone());
            let Ok(process) = Peer::of(&stream) else {
                continue;
            };
            let uid = stream.peer_cred().ok().map(|credentials| credentials.uid());
            let refuse = self.refuse.clone();
            match self.identify(&stream, socket) {
                Ok(None) => self.operator.take(stream, async move |stream| {
                    serve_caller(stream, &host, router, Caller::Operator, process).await;
                }),
                Ok(Some((user, uid, counted))) => self.tenants.take(stream, async move |stream| {
                    let _counted = counted;
                    match user
                        .caller(uid, &host.config.tenants, &host.tenant_uids)
                        .await
                    {
                        Ok(caller) => serve_caller(stream, &host, router, caller, process).await,
                        Err(error) => {
                            refuse_connection(stream, host, refuse, Some(uid), error).await
                        }
                    }
                }),
                Err(error) => {
                    let refusal = refuse_connection(stream, host, refuse, uid, error);
                    connections.spawn(refusal).await;
                }
            }
        }
    }

    /// Returns `None` for the operator. A tenant comes with its uid and its counted connection.
    fn identify(
        &self,
        stream: &UnixStream,
        socket: Option<&Path>,
    ) -> Result<Option<(KnownUser, u32, CounterGuard<KnownUser>)>> {
        let credentials = stream.peer_cred().map_err(Error::internal)?;
        if is_operator(credentials.uid()) {
            return Ok(None);
        }
        let socket = socket.ok_or_else(routes::no_socket)?;
        let user = match self.host.config.tenants.get().of_user(credentials.uid()) {
            Some(tenant) => KnownUser::Configured(tenant.name.clone()),
            None => group_member(stream, credentials, socket)?,
        };
        let counted = self.host.admission.connections.claim(&user, 1)?;
        Ok(Some((user, credentials.uid(), counted)))
    }
}

/// Refuses a peer that is not in the socket's group.
fn group_member(stream: &UnixStream, credentials: UCred, socket: &Path) -> Result<KnownUser> {
    let group = socket::group_of(socket).map_err(Error::internal)?;
    let uid = credentials.uid();
    let groups = peer::groups(stream).map_err(Error::internal)?;
    if credentials.gid() == group || groups.contains(&group) {
        return Ok(KnownUser::Member(uid));
    }
    let join = match group {
        0 => "join the group awc, which must exist when awcd starts".to_owned(),
        _ => format!("join the socket's group (gid {group})"),
    };
    Err(Code::PermissionDenied.error(format!(
        "uid {uid} is not a tenant; use sudo, {join}, or ask the operator to add it to a [[tenants]] entry"
    )))
}

async fn serve_caller(
    stream: UnixStream,
    host: &Host,
    router: Router,
    caller: Caller,
    process: Peer,
) {
    let mut extensions = Extensions::new();
    extensions.insert(caller);
    extensions.insert(process);
    serve_connection(stream, &host.config.api, router, extensions).await;
}

/// Audits the refusal at once. The future answers the connection's first request with it.
fn refuse_connection(
    stream: UnixStream,
    host: Arc<Host>,
    router: Router,
    uid: Option<u32>,
    error: Error,
) -> impl Future<Output = ()> {
    audit_refused_connection(&host.history.recorder, uid, &error);
    let mut extensions = Extensions::new();
    extensions.insert(error);
    async move { serve_connection(stream, &host.config.api, router, extensions).await }
}

async fn accept<T, F: Future<Output = io::Result<T>>>(next: impl Fn() -> F) -> T {
    loop {
        match next().await {
            Ok(accepted) => return accepted,
            // The likely cause is a lack of descriptors, which passes.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
