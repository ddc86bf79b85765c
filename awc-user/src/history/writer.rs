//! The thread that moves queued records into the databases, saves them in the set-aside file while
//! the databases refuse writes, and deletes expired records. It blocks as long as the disk hangs.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use awc_sqlite_guard::{Database, Error, Phase, Policy, Result};
use awc_sys::space;
use tokio::sync::watch;

use super::{
    DbId, Record, Recorder, Settings,
    database::{DbStats, RecordDb, sweep_delay},
    now,
    set_aside::SetAside,
    spill::{self, SpillStatus},
};
use crate::{
    state::{database_options, explain_lock},
    tenant::TenantId,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Expiry follows the wall clock, which can be stepped during a sleep.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);
/// The wait before another try at deleting an expired payload.
const DELETE_RETRY_MS: u64 = 60_000;
const WAL_TARGET_BYTES: u64 = 2 << 20;
const WAL_MAX_BYTES: u64 = 16 << 20;

/// One of the two databases, as the writer last saw it.
#[derive(Clone, Default)]
pub(crate) struct DbStatus {
    pub(super) db: Option<RecordDb>,
    pub stats: DbStats,
    /// The size of the database and its write-ahead log together.
    pub file_bytes: u64,
    /// Why the database cannot be written now.
    pub problem: Option<String>,
    /// The file exists, and the error is neither a lack of space nor one from the guard's checks.
    pub(super) is_unreadable: bool,
    was_opened: bool,
}

/// The state of every store. The writer publishes a copy after each round of work.
#[derive(Clone, Default)]
pub(crate) struct HistoryStatus {
    pub history: DbStatus,
    pub audit: DbStatus,
    pub spilled: SpillStatus,
    pub set_aside_bytes: u64,
    /// Records up to this sequence number would survive a crash.
    pub(super) saved: u64,
    pub(super) has_tried_opening: bool,
}

pub(super) struct Writer {
    recorder: Recorder,
    settings: Arc<Settings>,
    policy: Policy,
    stores: HistoryStatus,
    published: watch::Sender<HistoryStatus>,
    set_aside: Option<SetAside>,
    /// The last sequence number and the count of lost records when the queue was last set aside.
    saved_version: Option<(Option<u64>, u64)>,
    spill_swept_at: Option<u64>,
}

impl Writer {
    pub(super) fn new(
        recorder: Recorder,
        policy: Policy,
        status: watch::Sender<HistoryStatus>,
    ) -> Self {
        Self {
            settings: Arc::new(recorder.settings().clone()),
            recorder,
            policy,
            stores: HistoryStatus::default(),
            published: status,
            set_aside: None,
            saved_version: None,
            spill_swept_at: None,
        }
    }

    /// Does all the work that is due, and returns how long the thread may sleep.
    pub(super) fn work(&mut self) -> Duration {
        let can_set_aside = self.open_set_aside().is_ok();
        self.sweep_spill();
        let settled = self.recorder.lock().queue.next_seq();
        let is_audit_stored = self.flush(DbId::Audit);
        if is_audit_stored && self.stores.has_tried_opening {
            // The caller of a change may read its record at once, from a database that was just reopened.
            self.published.send_replace(self.stores.clone());
            self.recorder.finish_audit(settled);
        }
        let is_stored = self.flush(DbId::Events) && is_audit_stored;
        if self.set_queue_aside(is_stored).is_ok() || is_stored {
            self.stores.saved = settled;
        }
        self.stores.has_tried_opening = true;
        self.published.send_replace(self.stores.clone());
        self.recorder.finish_round(settled, is_stored);

        let HistoryStatus { history, audit, .. } = &self.stores;
        let sweeps = [history.stats.sweep_at, audit.stats.sweep_at];
        let due = sweeps.into_iter().flatten().chain(self.spill_due()).min();
        match due.map(|due| Duration::from_millis(due.saturating_sub(now()))) {
            _ if !is_stored || !can_set_aside => RETRY_INTERVAL,
            wait => wait.map_or(LONGEST_SLEEP, |wait| wait.min(LONGEST_SLEEP)),
        }
    }

    /// Deletes a tenant's records, except the audit trail. Returns the number of payloads left.
    pub(super) fn delete_tenant(&mut self, tenant: &TenantId) -> Result<u64> {
        let tenant = tenant.as_str();
        self.open(DbId::Events)?.delete(tenant)?;
        let is_gone = |record: &Record| record.tenant == tenant && record.kind.db() == DbId::Events;
        self.recorder.lock().queue.remove(is_gone);
        let payloads = spill::list(&self.settings, Some(tenant));
        let stays = |payload: &&spill::PayloadFile| fs::remove_file(&payload.path).is_err();
        let kept = payloads.iter().filter(stays).count();
        // This fails if the directory was never made, or holds files. Payloads left are in `kept`.
        let _ = fs::remove_dir(self.settings.spill.directory.join(tenant));
        (self.spill_swept_at, self.saved_version) = (None, None);
        self.work();
        Ok(kept as u64)
    }

    /// Writes one database's queued records and updates its status. Returns whether that worked.
    fn flush(&mut self, id: DbId) -> bool {
        let outcome = self.open(id).and_then(|db| {
            let written = self.write(&db, id);
            self.status(id).stats = db.stats()?;
            written
        });
        let path = self.path(id);
        let status = self.status(id);
        let sizes = ["db", "db-wal"].map(|ending| fs::metadata(path.with_extension(ending)));
        status.file_bytes = sizes.iter().flatten().map(fs::Metadata::len).sum();
        match (&outcome, &status.problem) {
            (Err(error), None) => tracing::warn!(?path, "cannot store history for now: {error}"),
            (Ok(()), Some(_)) => tracing::info!(?path, "history is being stored again"),
            _ => {}
        }
        // The file has been removed or replaced, so the next round must open it afresh.
        if (outcome.as_ref()).is_err_and(|error| error.phase() == Some(Phase::Identity)) {
            (status.db, status.stats) = Default::default();
        }
        let is_damage = |error: &Error| !error.is_out_of_space() && error.phase().is_none();
        status.is_unreadable = status.file_bytes > 0 && outcome.as_ref().is_err_and(is_damage);
        status.problem = outcome.err().map(|error| error.to_string());
        status.problem.is_none()
    }

    fn write(&mut self, db: &RecordDb, id: DbId) -> Result<()> {
        let queued: Vec<_> = self.recorder.lock().queue.after(0).cloned().collect();
        let batch = queued.iter().map(|record| &**record);
        let batch: Vec<_> = batch.filter(|record| record.kind.db() == id).collect();
        if let Some(last) = batch.last() {
            let (settings, spilled) = (&self.settings, &mut self.stores.spilled);
            let reserve = self.policy.reserve_bytes().value;
            db.append(&batch, now(), |record| {
                spilled.prepare(settings, reserve, record)
            })?;
            let queue = &mut self.recorder.lock().queue;
            queue.remove(|record| record.kind.db() == id && record.seq <= last.seq);
        }
        match self.status(id).stats.sweep_at {
            Some(due) if due <= now() => db.sweep(now()),
            _ => Ok(()),
        }
    }

    fn status(&mut self, id: DbId) -> &mut DbStatus {
        match id {
            DbId::Events => &mut self.stores.history,
            DbId::Audit => &mut self.stores.audit,
        }
    }

    fn path(&self, id: DbId) -> PathBuf {
        self.settings.directory.join(match id {
            DbId::Events => "events.db",
            DbId::Audit => "audit.db",
        })
    }

    fn open(&mut self, id: DbId) -> Result<RecordDb> {
        if let Some(db) = &self.status(id).db {
            return Ok(db.clone());
        }
        let settings = self.settings.clone();
        let database = match settings.in_memory && id == DbId::Events {
            true => Database::open_in_memory()?,
            false => {
                self.make_directory().map_err(Error::aborted)?;
                (database_options().readers(2))
                    .wal_target_bytes(WAL_TARGET_BYTES)
                    .wal_max_bytes(WAL_MAX_BYTES)
                    .open(self.path(id), &self.policy)
                    .map_err(explain_lock)?
            }
        };
        let max_bytes = match id {
            DbId::Events => settings.max_bytes,
            DbId::Audit => settings.audit.max_bytes,
        };
        let db = RecordDb::open(database, settings, max_bytes, self.recorder.began())?;
        if !self.status(id).was_opened {
            let stored = db.last_stored_seq()?;
            self.recorder.lock().queue.restore(Vec::new(), stored);
        }
        let status = self.status(id);
        (status.db, status.was_opened) = (Some(db.clone()), true);
        Ok(db)
    }

    /// The mode is 0700 because the directory holds every tenant's records. Its parent, the state
    /// directory, is created and locked by another thread.
    fn make_directory(&self) -> io::Result<()> {
        let directory = &self.settings.directory;
        match DirBuilder::new().mode(0o700).create(directory) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    /// Opens and sizes the set-aside file. The first open queues the records of an earlier run.
    fn open_set_aside(&mut self) -> io::Result<()> {
        let (directory, wanted) = (&self.settings.directory, self.settings.set_aside_bytes);
        let file = match &mut self.set_aside {
            Some(file) => file,
            None => {
                self.make_directory()?;
                let (file, earlier) = SetAside::open(&directory.join("set-aside"))?;
                self.recorder.lock().queue.restore(earlier, 0);
                self.set_aside.insert(file)
            }
        };
        let needed = self.policy.reserve_bytes().value.saturating_add(wanted);
        let has_room = || space::beneath(directory).is_some_and(|space| space.free_bytes > needed);
        let resized = match file.bytes() == wanted {
            true => Ok(()),
            false if has_room() => file.resize(wanted).inspect(|()| self.saved_version = None),
            false => Err(io::ErrorKind::StorageFull.into()),
        };
        self.stores.set_aside_bytes = file.bytes();
        resized
    }

    /// Saves the queue if it has changed, or clears the file if the databases took every record.
    fn set_queue_aside(&mut self, is_stored: bool) -> io::Result<()> {
        let file = self.set_aside.as_mut().ok_or(io::ErrorKind::NotFound)?;
        if is_stored {
            self.saved_version = None;
            return file.clear();
        }
        let mut state = self.recorder.lock();
        let queued: Vec<_> = state.queue.after(0).cloned().collect();
        let version = Some((queued.last().map(|last| last.seq), state.lost));
        let (gaps, last) = (state.queue.gaps.clone(), state.queue.next_seq());
        drop(state);
        if version != self.saved_version {
            file.save(&queued, gaps, last)?;
            self.saved_version = version;
        }
        Ok(())
    }

    fn sweep_spill(&mut self) {
        if self.spill_swept_at.is_none() || self.spill_due().is_some_and(|due| due <= now()) {
            let now = now();
            self.stores.spilled.sweep(&self.settings, now);
            self.spill_swept_at = Some(now);
        }
    }

    fn spill_due(&self) -> Option<u64> {
        let (first, swept) = (self.stores.spilled.expires_at?, self.spill_swept_at?);
        if first <= swept {
            return Some(swept + DELETE_RETRY_MS);
        }
        Some(first + sweep_delay(self.settings.spill.expiry))
    }
}
