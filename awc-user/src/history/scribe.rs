//! The thread that moves the queue into the books, sets it aside while they refuse, and deletes
//! what has expired. It sleeps until one of those is due, and may block as long as the disk hangs.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    sync::Arc,
    time::Duration,
};

use awc_sqlite_guard::{Database, Error, Phase, Policy, Result};
use tokio::sync::watch;

use super::{
    Kind, Record, Recorder, Settings,
    book::{Book, Survey},
    record::now,
    set_aside::SetAside,
    spill::{self, Spilled},
};
use crate::{
    state::{database_options, explain_lock},
    tenant::TenantId,
};
use awc_sys::space;

const RETRY: Duration = Duration::from_secs(1);
/// Expiry follows the wall clock, which can be stepped during a sleep.
const LONGEST_SLEEP: Duration = Duration::from_hours(1);
/// Before an expired payload that could not be deleted is tried again.
const UNDELETABLE_MS: u64 = 60_000;
const WAL_TARGET_BYTES: u64 = 2 << 20;
const WAL_MAX_BYTES: u64 = 16 << 20;

/// One of the two books, as the scribe last saw it.
#[derive(Clone, Default)]
pub(crate) struct Shelf {
    pub(super) book: Option<Book>,
    pub survey: Survey,
    /// Of the database and its log.
    pub file_bytes: u64,
    /// Why it takes no records.
    pub problem: Option<String>,
    /// It is there, and cannot be opened.
    pub(super) is_unreadable: bool,
    was_opened: bool,
}

/// What the scribe publishes.
#[derive(Clone, Default)]
pub(crate) struct Stores {
    pub history: Shelf,
    pub audit: Shelf,
    pub spilled: Spilled,
    pub set_aside_bytes: u64,
    /// The place up to which the queue would outlive a crash.
    pub(super) saved: u64,
    pub(super) has_tried: bool,
}

pub(super) struct Scribe {
    recorder: Recorder,
    settings: Arc<Settings>,
    policy: Policy,
    stores: Stores,
    published: watch::Sender<Stores>,
    set_aside: Option<SetAside>,
    /// The last place and the count of lost records when the queue was last set aside.
    set_aside_as: Option<(Option<u64>, u64)>,
    spill_swept_at: Option<u64>,
}

impl Scribe {
    pub(super) fn new(
        recorder: Recorder,
        policy: Policy,
        published: watch::Sender<Stores>,
    ) -> Self {
        Self {
            settings: Arc::new(recorder.settings().clone()),
            recorder,
            policy,
            stores: Stores::default(),
            published,
            set_aside: None,
            set_aside_as: None,
            spill_swept_at: None,
        }
    }

    /// Does all that is due, and says how long it may sleep.
    pub(super) fn work(&mut self) -> Duration {
        let has_room_aside = self.open_set_aside().is_ok();
        self.sweep_spill();
        let settled = self.recorder.inbox().queue.mark();
        let is_stored = self.tend(false) & self.tend(true);
        if self.set_queue_aside(is_stored).is_ok() || is_stored {
            self.stores.saved = settled;
        }
        self.stores.has_tried = true;
        self.published.send_replace(self.stores.clone());
        self.recorder.report(settled, is_stored);

        let Stores { history, audit, .. } = &self.stores;
        let due = [
            history.survey.sweep_at,
            audit.survey.sweep_at,
            self.spill_due(),
        ];
        let due = due.into_iter().flatten().min();
        match due.map(|due| Duration::from_millis(due.saturating_sub(now()))) {
            _ if !is_stored || !has_room_aside => RETRY,
            wait => wait.map_or(LONGEST_SLEEP, |wait| wait.min(LONGEST_SLEEP)),
        }
    }

    /// Deletes a tenant's events, index, roll-ups and spill. Returns how many payloads had to stay.
    pub(super) fn forget(&mut self, tenant: &TenantId) -> Result<u64> {
        let tenant = tenant.as_str();
        self.book(false)?.delete(tenant)?;
        let is_gone = |record: &Record| record.tenant == tenant && !record.kind.is_audit();
        self.recorder.inbox().queue.remove(is_gone);
        let payloads = spill::list(&self.settings, Some(tenant));
        let stays = |payload: &&spill::Entry| fs::remove_file(&payload.path).is_err();
        let kept = payloads.iter().filter(stays).count();
        // It fails if it is not empty, or was never made.
        let _ = fs::remove_dir(self.settings.spill.directory.join(tenant));
        (self.spill_swept_at, self.set_aside_as) = (None, None);
        self.work();
        Ok(kept as u64)
    }

    /// Whether the book took all that was queued for it.
    fn tend(&mut self, is_audit: bool) -> bool {
        let outcome = (self.book(is_audit)).and_then(|book| {
            let written = self.write(&book, is_audit);
            let survey = book.survey()?;
            self.shelf(is_audit).survey = survey;
            written
        });
        let path = self.path(is_audit);
        let shelf = self.shelf(is_audit);
        let sizes = ["db", "db-wal"].map(|ending| fs::metadata(path.with_extension(ending)));
        shelf.file_bytes = sizes.iter().flatten().map(fs::Metadata::len).sum();
        match (&outcome, &shelf.problem) {
            (Err(error), None) => tracing::warn!(?path, "it takes no records for now: {error}"),
            (Ok(()), Some(_)) => tracing::info!(?path, "it takes records again"),
            _ => {}
        }
        // Its file has been removed or replaced.
        if (outcome.as_ref()).is_err_and(|error| error.phase() == Some(Phase::Identity)) {
            (shelf.book, shelf.survey) = Default::default();
        }
        let is_damage = |error: &Error| !error.is_out_of_space() && error.phase().is_none();
        shelf.is_unreadable = shelf.file_bytes > 0 && outcome.as_ref().is_err_and(is_damage);
        shelf.problem = outcome.err().map(|error| error.to_string());
        shelf.problem.is_none()
    }

    fn write(&mut self, book: &Book, is_audit: bool) -> Result<()> {
        let is_ours = |kind: Kind| kind.is_audit() == is_audit;
        let queued: Vec<_> = self.recorder.inbox().queue.after(0).cloned().collect();
        let batch = queued.iter().map(|record| &**record);
        let batch: Vec<_> = batch.filter(|record| is_ours(record.kind)).collect();
        if let Some(last) = batch.last() {
            let (settings, spilled) = (&self.settings, &mut self.stores.spilled);
            let reserve = self.policy.reserve_bytes().value;
            book.append(&batch, now(), |record| {
                spilled.prepare(settings, reserve, record)
            })?;
            let queue = &mut self.recorder.inbox().queue;
            queue.remove(|record| is_ours(record.kind) && record.seq <= last.seq);
        }
        match self.shelf(is_audit).survey.sweep_at {
            Some(due) if due <= now() => book.sweep(now()),
            _ => Ok(()),
        }
    }

    fn shelf(&mut self, is_audit: bool) -> &mut Shelf {
        match is_audit {
            true => &mut self.stores.audit,
            false => &mut self.stores.history,
        }
    }

    fn path(&self, is_audit: bool) -> std::path::PathBuf {
        let name = if is_audit { "audit.db" } else { "events.db" };
        self.settings.directory.join(name)
    }

    fn book(&mut self, is_audit: bool) -> Result<Book> {
        if let Some(book) = &self.shelf(is_audit).book {
            return Ok(book.clone());
        }
        let settings = self.settings.clone();
        let database = match settings.in_memory && !is_audit {
            true => Database::open_in_memory()?,
            false => {
                self.make_directory().map_err(Error::aborted)?;
                (database_options().readers(2))
                    .wal_target_bytes(WAL_TARGET_BYTES)
                    .wal_max_bytes(WAL_MAX_BYTES)
                    .open(self.path(is_audit), &self.policy)
                    .map_err(explain_lock)?
            }
        };
        let max_bytes = match is_audit {
            true => settings.audit.max_bytes,
            false => settings.max_bytes,
        };
        let book = Book::open(database, settings, max_bytes, self.recorder.began())?;
        if !self.shelf(is_audit).was_opened {
            let stored = book.stored()?;
            self.recorder.inbox().queue.restore(Vec::new(), stored);
        }
        let shelf = self.shelf(is_audit);
        (shelf.book, shelf.was_opened) = (Some(book.clone()), true);
        Ok(book)
    }

    /// Private, because it holds every tenant's records. The state directory is not ours to make.
    fn make_directory(&self) -> io::Result<()> {
        match DirBuilder::new()
            .mode(0o700)
            .create(&self.settings.directory)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    fn open_set_aside(&mut self) -> io::Result<()> {
        let (directory, wanted) = (&self.settings.directory, self.settings.set_aside_bytes);
        let file = match &mut self.set_aside {
            Some(file) => file,
            None => {
                self.make_directory()?;
                let (file, earlier) = SetAside::open(&directory.join("set-aside"))?;
                self.recorder.inbox().queue.restore(earlier, 0);
                self.set_aside.insert(file)
            }
        };
        let needed = self.policy.reserve_bytes().value.saturating_add(wanted);
        let has_room = || space::beneath(directory).is_some_and(|space| space.free_bytes > needed);
        let resized = match file.bytes() == wanted {
            true => Ok(()),
            false if has_room() => file.resize(wanted).inspect(|()| self.set_aside_as = None),
            false => Err(io::ErrorKind::StorageFull.into()),
        };
        self.stores.set_aside_bytes = file.bytes();
        resized
    }

    /// It writes only if the queue has changed.
    fn set_queue_aside(&mut self, is_stored: bool) -> io::Result<()> {
        let file = self.set_aside.as_mut().ok_or(io::ErrorKind::NotFound)?;
        if is_stored {
            self.set_aside_as = None;
            return file.clear();
        }
        let mut inbox = self.recorder.inbox();
        let queued: Vec<_> = inbox.queue.after(0).cloned().collect();
        let state = Some((queued.last().map(|last| last.seq), inbox.lost));
        let (gaps, last) = (inbox.queue.gaps.clone(), inbox.queue.mark());
        drop(inbox);
        if state != self.set_aside_as {
            file.save(&queued, gaps, last)?;
            self.set_aside_as = state;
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
            return Some(swept + UNDELETABLE_MS);
        }
        let mut survey = Survey::default();
        survey.expect(Some(first), self.settings.spill.expiry);
        survey.sweep_at
    }
}
