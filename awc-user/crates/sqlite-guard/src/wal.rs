//! Checkpoints, and the bound on the write-ahead log. Nothing here takes the lease or delays a reader.
//!
//! SQLite rewinds the log only at a moment when nobody is reading from it, and overlapping readers
//! never leave such a moment. Pausing the writers makes one: once the log is copied back, new
//! readers use the database file alone, and the older ones finish.

use std::{
    fs::File,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rusqlite::OpenFlags;

use crate::{Database, Error, Options, Result, pool::Pool, semaphore::lock, session::Session};

/// SQLite's default threshold. A WAL hook turns off SQLite's own automatic checkpoints.
const AUTO_CHECKPOINT_FRAMES: u64 = 1000;
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;
/// Unused space in the log that is not worth trimming.
const SLACK_BYTES: u64 = 1 << 20;
const POLL: Duration = Duration::from_millis(1);

/// How much a checkpoint does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointMode {
    /// Copy what no reader still needs, without waiting.
    Passive,
    /// Copy everything, then cut the log to nothing. Waits up to the deadline for readers.
    Truncate,
}

/// What a checkpoint achieved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Whether a reader, a writer or another checkpoint kept this checkpoint from finishing.
    pub busy: bool,
    /// Frames in the log afterwards.
    pub wal_frames: u64,
    /// The number of those frames that are also in the database file.
    pub checkpointed_frames: u64,
}

/// Runs checkpoints, also with the reserve exhausted, and no other SQL:
///
/// ```compile_fail,E0599
/// # let db = awc_sqlite_guard::Database::open_in_memory().unwrap();
/// db.checkpointer().execute_script("DELETE FROM t");
/// ```
#[derive(Clone, Debug)]
pub struct Checkpointer(Arc<Pool>);

impl Database {
    /// A handle that can checkpoint and do nothing else.
    pub fn checkpointer(&self) -> Checkpointer {
        Checkpointer(Arc::clone(&self.pool))
    }
}

impl Checkpointer {
    /// Copies the log into the database file. A database without a log reports zero frames.
    pub fn checkpoint(&self, mode: CheckpointMode) -> Result<Checkpoint> {
        let pool = &self.0;
        if pool.is_read_only() {
            return Err(Error::ReadOnly);
        }
        if pool.file.is_none() {
            return Ok(Checkpoint::default());
        }
        checkpoint(pool, mode, Instant::now() + pool.timeout())
    }
}

fn checkpoint(pool: &Pool, mode: CheckpointMode, deadline: Instant) -> Result<Checkpoint> {
    let _span = tracing::error_span!("sqlite", path = ?pool.path()).entered();
    let session = pool.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // SQLite's busy handler waits on one reader slot, which newer readers can keep occupied for ever.
    // Starting again looks at the slots afresh.
    session.conn.busy_timeout(Duration::ZERO)?;
    let sql = match mode {
        CheckpointMode::Passive => "PRAGMA wal_checkpoint(PASSIVE)",
        CheckpointMode::Truncate => "PRAGMA wal_checkpoint(TRUNCATE)",
    };
    loop {
        let done = session.conn.query_row(sql, [], |row| {
            // The counts are -1 where there is no log.
            let frames = |column| row.get(column).map(|n: i64| u64::try_from(n).unwrap_or(0));
            Ok(Checkpoint {
                busy: row.get(0)?,
                wal_frames: frames(1)?,
                checkpointed_frames: frames(2)?,
            })
        })?;
        if mode == CheckpointMode::Passive || !done.busy || Instant::now() >= deadline {
            return Ok(done);
        }
        thread::sleep(POLL);
    }
}

#[derive(Debug)]
pub(crate) struct Wal {
    /// The log's length after the latest commit. SQLite reports it, which spares a system call.
    frames: Arc<AtomicU64>,
    frame_bytes: AtomicU64,
    /// The size at which a write next waits for readers.
    next_drain: Arc<AtomicU64>,
    first_drain: u64,
    draining: Mutex<()>,
}

impl Wal {
    pub(crate) fn new(options: &Options) -> Self {
        let first_drain = options.wal_target_bytes.min(options.wal_max_bytes);
        Self {
            frames: Arc::default(),
            frame_bytes: AtomicU64::new(0),
            next_drain: Arc::new(AtomicU64::new(first_drain)),
            first_drain,
            draining: Mutex::default(),
        }
    }

    pub(crate) fn watch(&self, session: &mut Session) -> Result<()> {
        let (frames, next_drain) = (Arc::clone(&self.frames), Arc::clone(&self.next_drain));
        let first_drain = self.first_drain;
        session
            .conn
            .wal_hook(Some(move |wal: &mut rusqlite::hooks::Wal, count: i32| {
                let count = u64::from(count.unsigned_abs());
                if count < frames.swap(count, Relaxed) {
                    next_drain.store(first_drain, Relaxed);
                }
                // The commit has happened, so a failure here must not be reported as the commit's.
                if count >= AUTO_CHECKPOINT_FRAMES
                    && let Err(error) = wal.checkpoint().map_err(Error::from)
                {
                    tracing::debug!(%error, "automatic checkpoint failed");
                }
                Ok(())
            }))?;
        self.note_page_size(session)
    }

    pub(crate) fn note_page_size(&self, session: &Session) -> Result<()> {
        let conn = &session.conn;
        let page: u64 = conn.pragma_query_value(None, "page_size", |row| row.get(0))?;
        self.frame_bytes.store(page + FRAME_HEADER_BYTES, Relaxed);
        Ok(())
    }

    fn bytes(&self) -> u64 {
        self.frames.load(Relaxed) * self.frame_bytes.load(Relaxed)
    }

    /// Trims the pages that a rolled-back transaction spilled into the log. If they took the last
    /// free space, no commit would be admitted to trim them, and no checkpoint could grow the
    /// database.
    pub(crate) fn trim_after_rollback(&self, pool: &Pool) {
        let Some(guard) = &pool.guard else { return };
        let location = &guard.file.location;
        let file_bytes = location.wal_bytes().unwrap_or(0);
        if file_bytes > self.bytes() + SLACK_BYTES
            && (file_bytes > self.first_drain || guard.sample(0).is_err())
            && let Err(error) = self.cut_uncommitted(pool, &location.wal_path())
        {
            tracing::debug!(path = ?pool.path(), file_bytes, %error, "cannot trim the log");
        }
    }

    /// Cuts the file after its last commit, as SQLite does for `journal_size_limit`. Nobody reads past
    /// that point, and while the write lock is held nobody can move it. SQLite keeps no POSIX lock on
    /// this file, so closing another descriptor for it releases nothing.
    fn cut_uncommitted(&self, pool: &Pool, wal: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let holder = pool.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        holder.conn.busy_timeout(Duration::ZERO)?;
        holder.control("BEGIN IMMEDIATE")?;
        self.note_page_size(&holder)?;
        // The pragma cannot run in a transaction, so it needs a second connection. An unknown count
        // is -1, which fails to convert.
        let observer = pool.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let count_frames = "PRAGMA wal_checkpoint(NOOP)";
        let frames: u64 = observer
            .conn
            .query_row(count_frames, [], |row| row.get(1))?;
        self.frames.store(frames, Relaxed);
        let committed = WAL_HEADER_BYTES + frames * self.frame_bytes.load(Relaxed);
        let file = File::options().write(true).open(wal)?;
        if file.metadata()?.len() > committed {
            file.set_len(committed)?;
        }
        Ok(())
    }

    /// Empties the log if it is over its target. This runs before the lease is taken, so that
    /// waiting for readers holds up no other database.
    pub(crate) fn drain_if_due(&self, pool: &Pool) -> Result<()> {
        let due = || self.bytes() > self.next_drain.load(Relaxed);
        if !due() {
            return Ok(());
        }
        let deadline = Instant::now() + pool.timeout();
        let _draining = lock(&self.draining);
        if !due() {
            return Ok(());
        }
        let (wal_bytes, limit_bytes) = (self.bytes(), pool.options.wal_max_bytes);
        match checkpoint(pool, CheckpointMode::Truncate, deadline) {
            Ok(done) if !done.busy => {
                self.frames.store(0, Relaxed);
                self.next_drain.store(self.first_drain, Relaxed);
                Ok(())
            }
            outcome if wal_bytes > limit_bytes => outcome.and(Err(Error::WalLimit {
                wal_bytes,
                limit_bytes,
            })),
            outcome => {
                tracing::warn!(path = ?pool.path(), wal_bytes, ?outcome, "cannot empty the write-ahead log");
                let next_drain = wal_bytes.saturating_add(self.first_drain).min(limit_bytes);
                self.next_drain.store(next_drain, Relaxed);
                Ok(())
            }
        }
    }
}
