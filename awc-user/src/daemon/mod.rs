//! `awcd`: starts the threads below, serves the API and the metrics, and stops on a signal.
//!
//! ```text
//! discovery ──volumes──► monitor ──report──► API, metrics
//! wake-ups ──► (monitor) ──► a gauge for each volume ──readings──► monitor
//! monitor ──changes of level──► journal ◄── wake-ups
//! monitor ──readings──► containment
//! monitor ──report──► state: the directory and its database ──health──► API, metrics
//! ```

mod discovery;
mod door;
mod evidence;
mod gauge;
mod journal;
mod monitor;
mod program;
mod reload;
mod state_dir;
mod succession;
mod supervisor;
mod volume;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::{Arc, mpsc},
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub(crate) use program::Arguments;
pub use program::awcd_main;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::spawn_blocking,
    time::timeout,
};

use self::{
    discovery::{Discovery, Selector},
    door::Door,
    evidence::Evidence,
    journal::Chore,
    monitor::{Event, Monitor, Wiring},
    state_dir::Keeping,
    succession::Succession,
};
use crate::{
    api::{self, Admission, Coverage, Host, Members, Server},
    config::Config,
    disks::{
        containment::{self, Containment},
        observe::{Observer, WakeUp},
        pressure::Report,
    },
    fd_store::FdStore,
    history::{History, Recorder},
    state::{Keeper, State},
    storage::{
        repository::Repository, store::StoreError, upper_directories::WorkspaceRoot, workspace,
    },
};
use awc_sys::{
    mounts::MountWatch,
    process::{monotonic, spawn_urgent, spawn_vital},
};

/// How long the first status waits for every volume's first reading. One of them may be hung.
const FIRST_READINGS: Duration = Duration::from_millis(500);
/// How long the start waits for the state directory, and for the socket, before going on without.
const DISK_WAIT: Duration = Duration::from_millis(500);

/// How long a stop waits for the cache, whose disk may be hung.
const LAST_WRITES: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    StateDir(#[from] state_dir::Error),
    #[error(transparent)]
    Socket(#[from] api::SocketError),
    #[error("cannot serve metrics on {0}: {1}; free that port, or set metrics.listen")]
    Metrics(SocketAddr, io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

async fn run(
    config: Config,
    file: Option<PathBuf>,
    mounts: MountWatch,
    fd_store: FdStore,
) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangups = signal(SignalKind::hangup())?;
    let config = Arc::new(config);
    raise_descriptor_limit()?;
    let (report, report_watch) = watch::channel(Arc::default());
    let (keeper, state) = Keeper::new(config.state.clone());
    let Keeping {
        claimed,
        held,
        mut failed,
    } = state_dir::keep(config.state_dir.clone(), keeper, report_watch.clone())?;
    if let Ok(Err(_)) = timeout(DISK_WAIT, claimed).await {
        return Err(failed.await.map_err(io::Error::other)?.into());
    }
    let exporter = api::install_exporter()?;
    let repository = Repository::start(
        config.repository.clone(),
        &config.state_dir,
        report_watch,
        state.clone(),
        held.clone(),
    )?;
    let succession = Succession::start(&config, fd_store, repository.clone(), held).await;
    let door = Door::open(&config).await?;
    let metrics = TcpListener::bind(config.metrics_listen)
        .map_err(|error| Error::Metrics(config.metrics_listen, error))?;

    let host = start_watching(
        config.clone(),
        mounts,
        metrics.local_addr()?,
        report,
        state,
        repository,
        &succession,
    )
    .await?;
    if let Ok(error) = failed.try_recv() {
        return Err(error.into());
    }
    tracing::info!(socket = ?config.socket, metrics = %host.metrics_address, "ready");
    let host = Arc::new(host);
    tokio::spawn(reload::on_hangup(hangups, file, host.clone()));
    let evidence = Evidence::start(host.clone());
    let server = Server::start(host.clone())?;
    server.serve_metrics(metrics, exporter)?;
    supervisor::ready();
    tokio::select! {
        served = door.serve(&server) => served?,
        Ok(error) = failed => return Err(error.into()),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    supervisor::stopping();
    host.workspaces.stop().await;
    let _ = tokio::join!(
        evidence.stop(),
        timeout(LAST_WRITES, host.repository.flush())
    );
    if let Some(observer) = host.observer.clone() {
        drop(timeout(LAST_WRITES, spawn_blocking(move || observer.sample())).await);
    }
    Ok(())
}

/// Raises the soft limit on descriptors as far as it may go, and returns it.
fn raise_descriptor_limit() -> io::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}

async fn start_watching(
    config: Arc<Config>,
    mut mounts: MountWatch,
    metrics_address: SocketAddr,
    report: watch::Sender<Arc<Report>>,
    state: State,
    repository: Arc<Repository>,
    succession: &Succession,
) -> Result<Host, Error> {
    let recorder = Recorder::new(&config.history);
    let descriptors = raise_descriptor_limit()?;
    let admission = Admission::new(&config, state.clone(), recorder.clone(), descriptors);
    let admission = Arc::new(admission.map_err(io::Error::other)?);
    let started_at = monotonic();
    let (events, event_queue) = mpsc::channel();
    let (chores, chore_queue) = mpsc::channel();
    let (coverage, coverage_watch) = watch::channel(Coverage::default());
    let mut report_watch = report.subscribe();
    let (journal, journal_watch) = watch::channel(api::Journal::default());

    // Not on this thread, whose timers and sockets the lowers may need meanwhile.
    let (settings, table) = (config.observe.clone(), mounts.read()?);
    let loading = spawn_blocking(move || Observer::start(&settings, &table));
    let observer = match loading.await.map_err(io::Error::other)? {
        Ok((observer, rings)) => {
            let (observer, events, chores) = (Arc::new(observer), events.clone(), chores.clone());
            // Neither receiver is ever dropped.
            observer
                .clone()
                .listen(rings, move |wake_up| match wake_up {
                    WakeUp::Volume(device) => drop(events.send(Event::BudgetSpent(device))),
                    WakeUp::Accounting => drop(chores.send(Chore::Sample)),
                })?;
            Some(observer)
        }
        Err(probes) => {
            coverage.send_modify(|coverage| coverage.update(Some(probes), Vec::new()));
            None
        }
    };

    let gauges = events.clone();
    let containment = Containment::start(containment::Wiring {
        settings: config.containment.clone(),
        state_dir: config.state_dir.clone(),
        uppers: Arc::new(WorkspaceRoot::new(&config.state_dir)),
        cgroup_parent: config.workspaces.cgroup_parent.clone(),
        relax_after: config.policy.relax_after,
        observer: observer.clone(),
        recorder: recorder.clone(),
        read_again: Box::new(move |device| drop(gauges.send(Event::BudgetSpent(device)))),
    })?;
    let monitor = Monitor::new(Wiring {
        containment: containment.clone(),
        policy: config.policy.clone(),
        poll_interval: config.poll_interval,
        observer: observer.clone(),
        events: events.clone(),
        chores,
        report,
    });
    spawn_urgent("monitor", move || monitor.run(&event_queue))?;
    let sampled = observer.clone();
    spawn_vital("journal", move || {
        journal::run(sampled, &chore_queue, &journal)
    })?;
    let discovery = Discovery {
        selector: Selector::new(config.state_dir.clone(), config.volumes.clone()),
        mounts,
        observer: observer.clone(),
        monitor: events,
        coverage,
    };
    let found = discovery.start()?;
    if let Some(observer) = &observer {
        succession.carry_counters(observer.clone()).await;
    }
    let all_read = report_watch.wait_for(|report| report.volumes.len() >= found);
    drop(timeout(FIRST_READINGS, all_read).await);

    let wiring = workspace::Wiring {
        settings: config.workspaces.clone(),
        state_dir: config.state_dir.clone(),
        repository: repository.clone(),
        containment: containment.clone(),
        observer: observer.clone(),
    };
    Ok(Host {
        workspaces: workspace::Service::start(wiring, succession.lowers.clone()),
        repository,
        containment,
        reload_warning: Default::default(),
        started_at,
        metrics_address,
        observer,
        coverage: coverage_watch,
        report: report_watch,
        journal: journal_watch,
        history: History::start(recorder, state.clone())?,
        members: Members::start(&config.state_dir)?,
        config,
        state,
        admission,
    })
}
