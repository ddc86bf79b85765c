//! The cache's two threads. One installs. The other reconciles and then keeps the index's rows, so
//! that no install waits for SQLite.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use awc_sqlite_guard::Policy;
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::entry::{self, SECOND, Stamp};
use super::keeper::Keeper;
use super::records::Records;
use super::tenants::Tenant;
use super::{Error, Fetched, Object, Shared, memory};
use awc_snapshot::Buffer;
use awc_sys::process::release_freed_memory;

const SAVE_EVERY: Duration = Duration::from_secs(5);
const COMPACT_EVERY: Duration = Duration::from_secs(60);
/// Memory lets go of what has not been read for this long.
const IDLE: Stamp = 10 * SECOND;
/// Bytes that may wait to be written.
const BACKLOG_BYTES: usize = Object::MAX_BYTES as usize;
/// How long a fetch waits for room in the backlog before its object goes uncached.
const BACKLOG_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Background {
    jobs: Sender<Job>,
    saves: Sender<oneshot::Sender<()>>,
    backlog: Arc<Semaphore>,
}

pub(super) type Installed = oneshot::Receiver<Result<(), Error>>;

enum Job {
    Install {
        tenant: Arc<Tenant>,
        object: Object,
        bytes: Bytes,
        room: OwnedSemaphorePermit,
        done: oneshot::Sender<Result<(), Error>>,
    },
    Inspect(Arc<Tenant>, Object),
    /// Dropped when its turn comes.
    Mark(oneshot::Sender<()>),
}

impl Background {
    pub(super) fn start(
        cache: &Arc<Shared>,
        policy: impl FnOnce() -> Option<Policy> + Send + 'static,
    ) -> io::Result<Self> {
        let ((jobs, to_do), (saves, to_save)) = (mpsc::channel(), mpsc::channel());
        let (reconciling, reconciled) = oneshot::channel::<()>();
        let shared = Arc::clone(cache);
        thread::Builder::new()
            .name("cache-install".into())
            .spawn(move || {
                if reconciled.blocking_recv().is_ok() {
                    to_do.into_iter().for_each(|job| run(&shared, job));
                }
            })?;
        let shared = Arc::clone(cache);
        thread::Builder::new()
            .name("cache-index".into())
            .spawn(move || {
                let Some(records) = policy().map(Records::new) else {
                    return;
                };
                reconcile(&shared, &records);
                let _ = reconciling.send(());
                maintain(&shared, records, &to_save);
            })?;
        Ok(Self {
            jobs,
            saves,
            backlog: Arc::new(Semaphore::new(BACKLOG_BYTES)),
        })
    }

    /// Queues verified bytes for the disk. `None` if the disk is too far behind to take them.
    pub(super) async fn install(
        &self,
        cache: &Shared,
        tenant: &Arc<Tenant>,
        object: &Object,
        Fetched { bytes, stored }: &Fetched,
    ) -> Option<Installed> {
        let frame = Some(stored.len()).filter(|&length| length < bytes.len());
        let charge = memory::charge(bytes) + frame.unwrap_or(0) as u64;
        let charge = charge.min(BACKLOG_BYTES as u64).try_into().ok()?;
        let room = match Arc::clone(&self.backlog).try_acquire_many_owned(charge) {
            Err(_) if cache.is_reconciled() => {
                let room = Arc::clone(&self.backlog).acquire_many_owned(charge);
                tokio::time::timeout(BACKLOG_PATIENCE, room)
                    .await
                    .ok()
                    .and_then(Result::ok)
            }
            room => room.ok(),
        };
        let mut held = tenant.lock();
        let Some(room) = room else {
            held.counters.not_cached += 1;
            return None;
        };
        held.index.expect(object, entry::now());
        held.arriving.insert(object.hash, bytes.clone());
        let (done, installed) = oneshot::channel();
        let (tenant, object, bytes) = (Arc::clone(tenant), *object, stored.clone());
        self.jobs
            .send(Job::Install {
                tenant,
                object,
                bytes,
                room,
                done,
            })
            .ok()?;
        Some(installed)
    }

    /// Has a file that failed to load looked at, once however many readers met it.
    pub(super) fn inspect(&self, tenant: &Arc<Tenant>, object: &Object) {
        if tenant.lock().suspects.insert(object.hash) {
            let _ = self.jobs.send(Job::Inspect(Arc::clone(tenant), *object));
        }
    }

    pub(super) async fn drain(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.jobs.send(Job::Mark(mark));
        let _ = reached.await;
    }

    pub(super) async fn save(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.saves.send(mark);
        let _ = reached.await;
    }
}

fn run(cache: &Shared, job: Job) {
    match job {
        Job::Install {
            tenant,
            object,
            bytes,
            room,
            done,
        } => {
            let outcome = Keeper::of(cache).install(&tenant, &object, &bytes);
            drop((bytes, room));
            // Readers do not stay for the answer.
            let _ = done.send(outcome);
        }
        Job::Inspect(tenant, object) => {
            if let Err(error) = Keeper::of(cache).inspect(&tenant, &object) {
                tracing::warn!(%error, object = %object.name(), "cannot check a cached object");
            }
            tenant.lock().suspects.remove(&object.hash);
        }
        Job::Mark(mark) => drop(mark),
    }
}

fn reconcile(cache: &Shared, records: &Records) {
    let mut keeper = Keeper::of(cache);
    if let Err(error) = keeper.scan() {
        tracing::error!(%error, "cannot count the cache's files, so none will be added; repair this and restart");
        cache.scan_error.get_or_init(|| error.to_string());
    }
    records.restore(cache);
    keeper.shrink_to_limit();
    cache.reconciled.send_replace(true);
}

fn maintain(cache: &Shared, mut records: Records, requests: &Receiver<oneshot::Sender<()>>) {
    let mut compacted = Instant::now();
    records.save(cache, true);
    loop {
        let request = requests.recv_timeout(SAVE_EVERY);
        if matches!(request, Err(RecvTimeoutError::Disconnected)) {
            return;
        }
        for tenant in cache.tenants.all() {
            tenant.forget_before(entry::now().saturating_sub(IDLE));
        }
        Buffer::release_spares();
        if compacted.elapsed() < COMPACT_EVERY {
            records.save(cache, false);
        } else {
            records.save(cache, true);
            Keeper::of(cache).compact(entry::now());
            release_freed_memory();
            compacted = Instant::now();
        }
    }
}
