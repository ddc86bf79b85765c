//! `awcd`: starts the threads below, serves the API and the metrics, and stops on a signal.
//!
//! ```text
//! discovery ──volumes──► monitor ──report──► API, metrics
//! wake-ups ──► (monitor) ──► a gauge for each volume ──readings──► monitor
//! monitor ──changes of level──► journal ◄── wake-ups
//! ```

mod discovery;
mod gauge;
mod journal;
mod monitor;
mod program;
mod state_dir;
mod volume;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

pub use program::awcd_main;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use self::{
    discovery::{Discovery, Selector},
    journal::Chore,
    monitor::{Event, Monitor, Wiring},
    state_dir::StateDir,
};
use crate::{
    api::{self, Callers, Coverage, Host, Socket},
    config::Config,
    library::{self, Library},
    observe::{Observer, WakeUp},
    sys::{
        mounts::MountWatch,
        process::{monotonic, spawn_vital},
    },
};

/// How long the first status waits for every volume's first reading. One of them may be hung.
const FIRST_READINGS: Duration = Duration::from_millis(500);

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
    Library(#[from] library::StartError),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

async fn run(config: Config, mounts: MountWatch) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let _state_dir = StateDir::claim(&config.state_dir)?;
    let socket = Socket::bind(&config.socket, config.socket_group.as_deref())?;
    let metrics = (TcpListener::bind(config.metrics_listen).await)
        .map_err(|error| Error::Metrics(config.metrics_listen, error))?;
    let exporter = api::install_exporter()?;

    let host = Arc::new(start_watching(&config, mounts, metrics.local_addr()?).await?);
    tracing::info!(socket = ?config.socket, metrics = %host.metrics_address, "ready");
    tokio::select! {
        () = api::serve(&socket, Callers::new(&config.tenants), host.clone()) => {}
        () = api::serve_metrics(metrics, exporter, host.clone()) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    drop(tokio::time::timeout(LAST_WRITES, host.library.flush()).await);
    Ok(())
}

async fn start_watching(
    config: &Config,
    mut mounts: MountWatch,
    metrics_address: SocketAddr,
) -> Result<Host, Error> {
    let started_at = monotonic();
    let (events, event_queue) = mpsc::channel();
    let (chores, chore_queue) = mpsc::channel();
    let (coverage, coverage_watch) = watch::channel(Coverage::default());
    let (report, mut report_watch) = watch::channel(Arc::default());
    let (journal, journal_watch) = watch::channel(api::Journal::default());

    let table = mounts.read()?;
    let observer = match Observer::start(&config.observe, &table) {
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

    let monitor = Monitor::new(Wiring {
        policy: config.policy.clone(),
        poll_interval: config.poll_interval,
        observer: observer.clone(),
        events: events.clone(),
        chores,
        report,
    });
    spawn_vital("monitor", move || monitor.run(&event_queue))?;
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
    let all_read = report_watch.wait_for(|report| report.volumes.len() >= found);
    drop(tokio::time::timeout(FIRST_READINGS, all_read).await);

    let policy = awc_sqlite_guard::Settings::new().default_reserve_bytes(0);
    let policy = policy.lock_dir(config.state_dir.join("locks")).resolve();
    let library = Library::start(
        config.library.clone(),
        &config.state_dir,
        &table,
        report_watch.clone(),
        policy.map_err(io::Error::other)?,
    )?;
    Ok(Host {
        library,
        started_at,
        metrics_address,
        observer,
        coverage: coverage_watch,
        report: report_watch,
        journal: journal_watch,
    })
}
