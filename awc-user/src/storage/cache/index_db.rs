//! The index's copy in SQLite, written in batches. Losing it loses only the order of eviction.

use std::collections::HashMap;

use awc_sqlite_guard::{
    Database, Error, Migrations, Policy, Result, Synchronous,
    rusqlite::{ErrorCode, params},
};

use super::{
    Segment, Shared,
    entry::{self, CacheEntry, FileState, Micros},
    files,
    object::Hash,
    tenants::Tenant,
};
use crate::{
    state::{database_options, explain_lock},
    storage::fetch::lock,
};

const SCHEMA: &str = "CREATE TABLE objects (
    tenant TEXT NOT NULL,
    hash BLOB NOT NULL,
    state TEXT NOT NULL,
    segment TEXT NOT NULL,
    used_micros INTEGER NOT NULL,
    PRIMARY KEY (tenant, hash)
) STRICT, WITHOUT ROWID";
const FILE: &str = "index.db";
/// The most rows in one transaction. Other databases wait for the volume's write lease meanwhile.
const BATCH: usize = 2048;

pub(super) struct IndexDb {
    policy: Policy,
    /// Closed at any failure. Reopening it brings the rows into line with the index.
    database: Option<Database>,
    has_tombstones: bool,
}

impl IndexDb {
    pub(super) fn new(policy: Policy) -> Self {
        Self {
            policy,
            database: None,
            has_tombstones: true,
        }
    }

    /// Gives the entries the segments and access times that their rows hold.
    pub(super) fn restore(&self, cache: &Shared) {
        let opened = self.open(cache);
        if let Err(error) = opened.and_then(|database| merge(&database, cache)) {
            self.report(cache, Err(error));
        }
    }

    /// Writes the entries that have changed, and with `compact` deletes the rows of tombstones.
    pub(super) fn save(&mut self, cache: &Shared, compact: bool) {
        let saved = self.try_save(cache, compact);
        self.report(cache, saved);
    }

    fn try_save(&mut self, cache: &Shared, compact: bool) -> Result<()> {
        let database = match self.database.take() {
            Some(database) => database,
            None => {
                let database = self.open(cache)?;
                // While the disk guard refuses writes, this fails before every row has been read.
                database.write(|_| Ok::<_, Error>(()))?;
                delete(&database, &merge(&database, cache)?)?;
                database
            }
        };
        for tenant in cache.tenants.all() {
            if tenant.lock().index.totals.dirty > 0 {
                self.save_tenant(&database, &tenant)?;
            }
        }
        if compact && self.has_tombstones {
            database.write(|tx| tx.execute("DELETE FROM objects WHERE state != 'Present'", []))?;
            self.has_tombstones = false;
        }
        self.database = Some(database);
        Ok(())
    }

    fn save_tenant(&mut self, database: &Database, tenant: &Tenant) -> Result<()> {
        let mut dirty = tenant.entries().filter(|(_, entry)| entry.dirty);
        loop {
            let batch: Vec<(Hash, CacheEntry)> = dirty.by_ref().take(BATCH).collect();
            if batch.is_empty() {
                return Ok(());
            }
            database.write(|tx| {
                let mut replace = tx.prepare("REPLACE INTO objects VALUES (?1, ?2, ?3, ?4, ?5)")?;
                batch.iter().try_for_each(|(hash, entry)| {
                    let (state, segment) = (label(entry.state), entry.unpinned_segment.label());
                    let row = params![tenant.id.as_str(), hash, state, segment, entry.last_used];
                    replace.execute(row).map(drop)
                })
            })?;
            for (hash, saved) in &batch {
                self.has_tombstones |= saved.state != FileState::Present;
                let index = &mut tenant.lock().index;
                index.update(hash, |entry| entry.dirty = entry != saved);
            }
        }
    }

    fn open(&self, cache: &Shared) -> Result<Database> {
        files::create_dir(cache.files.root()).map_err(Error::aborted)?;
        let options = database_options()
            .readers(0)
            .synchronous(Synchronous::Normal)
            .wal_target_bytes(4 << 20);
        let path = cache.files.root().join(FILE);
        let database = options.open(path, &self.policy).map_err(explain_lock)?;
        database.migrate(&Migrations::new().sql("objects", SCHEMA))?;
        Ok(database)
    }

    fn report(&self, cache: &Shared, outcome: Result<()>) {
        if let Err(Error::Sqlite(error)) = &outcome
            && let Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) =
                error.sqlite_error_code()
        {
            for suffix in ["-wal", "-shm", ""] {
                // If the damaged file stays, the next attempt fails and reports the error.
                let _ = files::remove(&cache.files.root().join(format!("{FILE}{suffix}")));
            }
        }
        let error = outcome.err().map(|error| error.to_string());
        let before = std::mem::replace(&mut *lock(&cache.index_error), error.clone());
        if let (None, Some(error)) = (before, error) {
            tracing::warn!(%error, "cannot save the cache's index; reads and eviction go on");
        }
    }
}

/// Marks dirty exactly the entries whose rows differ, and returns the rows that have no entry.
fn merge(database: &Database, cache: &Shared) -> Result<Vec<(String, Hash)>> {
    let all = cache.tenants.all();
    let by_name = all.iter().map(|tenant| (tenant.id.as_str(), tenant));
    let tenants: HashMap<_, _> = by_name.collect();
    for tenant in &all {
        for (hash, _) in tenant.entries().filter(|(_, entry)| !entry.dirty) {
            let index = &mut tenant.lock().index;
            index.update(&hash, |entry| entry.dirty = true);
        }
    }
    let (mut orphans, now) = (Vec::new(), entry::now());
    database.read(|reader| {
        let mut rows =
            reader.prepare("SELECT tenant, hash, state, segment, used_micros FROM objects")?;
        rows.for_each([], |row| {
            let (name, hash, state, segment, last_used): (String, Hash, String, String, Micros) =
                row.try_into()?;
            let mut locked = tenants.get(name.as_str()).map(|tenant| tenant.lock());
            let Some(locked) = locked
                .as_mut()
                .filter(|locked| locked.index.get(&hash).is_some())
            else {
                orphans.push((name, hash));
                return Ok(());
            };
            let reused = [Segment::Hot, Segment::Metadata];
            let unpinned_segment = reused.into_iter().find(|known| known.label() == segment);
            locked.index.update(&hash, |entry| {
                if entry.state == FileState::Present && state == label(FileState::Present) {
                    let unpinned_segment = unpinned_segment.unwrap_or(Segment::OneHit);
                    entry.unpinned_segment = entry.unpinned_segment.max(unpinned_segment);
                    entry.last_used = entry.last_used.max(last_used.min(now));
                    entry.dirty =
                        (entry.unpinned_segment, entry.last_used) != (unpinned_segment, last_used);
                }
            });
            Ok::<_, Error>(())
        })
    })?;
    Ok(orphans)
}

fn delete(database: &Database, rows: &[(String, Hash)]) -> Result<()> {
    rows.chunks(BATCH).try_for_each(|batch| {
        database.write(|tx| {
            let mut delete = tx.prepare("DELETE FROM objects WHERE tenant = ?1 AND hash = ?2")?;
            let mut rows = batch.iter();
            rows.try_for_each(|(tenant, hash)| delete.execute(params![tenant, hash]).map(drop))
        })
    })
}

fn label(state: FileState) -> &'static str {
    match state {
        FileState::Installing => "Installing",
        FileState::Present => "Present",
        FileState::Corrupt => "Corrupt",
        FileState::Evicted => "Evicted",
    }
}
