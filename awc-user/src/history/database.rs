//! One SQLite database of record streams: `events.db`, which may be in memory, or `audit.db`. Every
//! call blocks. Callers pass in the time, so that tests need no sleep.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc, time::Duration};

use awc_sqlite_guard::{Database, Reader, Result, Transaction};

use super::{Kind, Record, Settings, millis, schema, stream::Stream, usage};

#[derive(Clone)]
pub(super) struct RecordDb {
    pub database: Database,
    pub settings: Arc<Settings>,
    max_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DbStats {
    /// For each kind: the number of records, their bytes, and the length of the longest stream.
    pub kinds: BTreeMap<Kind, (u64, u64, u64)>,
    /// When the next record expires.
    pub expires_at: Option<u64>,
    /// When the writer should next call [`RecordDb::sweep`].
    pub(super) sweep_at: Option<u64>,
}

impl DbStats {
    fn add_expiry(&mut self, at: Option<u64>, lifetime: Duration) {
        let sweep_at = at.map(|at| at + sweep_delay(lifetime));
        self.expires_at = self.expires_at.into_iter().chain(at).min();
        self.sweep_at = self.sweep_at.into_iter().chain(sweep_at).min();
    }
}

/// Expired records are hidden at once, and deleted in a batch this many milliseconds later.
pub(super) fn sweep_delay(lifetime: Duration) -> u64 {
    (millis(lifetime) / 16).min(60_000)
}

impl RecordDb {
    /// `began` is a sequence number below that of every record of this run of the daemon.
    pub(super) fn open(
        database: Database,
        settings: Arc<Settings>,
        max_bytes: u64,
        began: u64,
    ) -> Result<Self> {
        database.migrate(&schema::migrations())?;
        if database.read(|reader| read_mark(reader, "began"))? == 0 {
            database.write(|tx| tx.execute("UPDATE marks SET began = ?1", [began]))?;
        }
        Ok(Self {
            database,
            settings,
            max_bytes,
        })
    }

    /// Returns the sequence number of the last record that was stored.
    pub(super) fn last_stored_seq(&self) -> Result<u64> {
        self.database.read(|reader| read_mark(reader, "stored"))
    }

    /// Stores `records`, which are in order, in one commit, skipping those already stored.
    /// `prepare` spills a record's payload, and runs only once the guard has admitted the write.
    pub(super) fn append(
        &self,
        records: &[&Record],
        now: u64,
        mut prepare: impl FnMut(&Record) -> Cow<'_, Record>,
    ) -> Result<()> {
        self.database.write(|tx| {
            let stored = read_mark(tx, "stored")?;
            let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
            let mut roll_ups = Vec::new();
            for &record in records.iter().filter(|record| record.seq > stored) {
                match record.kind {
                    Kind::Usage => roll_ups.push(record),
                    kind => (batches.entry((&*record.tenant, kind)).or_default()).push(record),
                }
            }
            for ((tenant, kind), batch) in batches {
                Stream::create(tx, tenant, kind)?;
                let streams = Stream::list(tx, &self.settings, Some(tenant))?;
                for mut stream in streams.into_iter().filter(|stream| stream.kind == kind) {
                    // Trim first, or the append would bring an expired stream's records back.
                    stream.trim(tx, batch[0].at)?;
                    (batch.iter()).try_for_each(|record| stream.append(tx, &prepare(record)))?;
                    stream.trim(tx, now)?;
                    stream.save(tx)?;
                }
            }
            if !roll_ups.is_empty() {
                usage::add(tx, &self.settings, &roll_ups)?;
                usage::trim(tx, &self.settings, now)?;
            }
            let last = records.last().map_or(0, |last| last.seq);
            tx.execute("UPDATE marks SET stored = ?1", [stored.max(last)])?;
            self.trim_to_size(tx)
        })
    }

    /// Deletes the records that have expired, or that exceed a limit that has been lowered.
    pub(super) fn sweep(&self, now: u64) -> Result<()> {
        self.database.write(|tx| {
            let streams = Stream::list(tx, &self.settings, None)?.into_iter();
            for mut stream in streams.filter(|stream| stream.needs_trim(now)) {
                stream.trim(tx, now)?;
                stream.save(tx)?;
            }
            usage::trim(tx, &self.settings, now)?;
            self.trim_to_size(tx)
        })
    }

    pub(super) fn stats(&self) -> Result<DbStats> {
        self.database.read(|reader| {
            let (mut stats, mut is_over, mut total) = (DbStats::default(), false, 0);
            for stream in Stream::list(reader, &self.settings, None)? {
                let (messages, bytes, longest) = stats.kinds.entry(stream.kind).or_default();
                (*messages, *bytes) = (*messages + stream.messages, *bytes + stream.bytes);
                *longest = stream.messages.max(*longest);
                stats.add_expiry(stream.expires_at(), stream.retention.lifetime);
                is_over |= stream.needs_trim(0);
                total += stream.bytes;
            }
            let rows = read_mark(reader, "usage_rows")?;
            let (bytes, lifetime) = (rows * usage::ROW_BYTES, self.settings.usage_retention);
            stats.kinds.insert(Kind::Usage, (rows, bytes, rows));
            stats.add_expiry(usage::expires_at(reader, lifetime)?, lifetime);
            if is_over || total > self.max_bytes || rows > self.settings.max_usage_rows {
                stats.sweep_at = Some(0);
            }
            Ok(stats)
        })
    }

    /// Counts a tenant's records of each kind.
    pub(super) fn count(&self, tenant: &str) -> Result<BTreeMap<Kind, u64>> {
        self.database.read(|reader| {
            let streams = Stream::list(reader, &self.settings, Some(tenant))?;
            let counts = streams.iter().map(|stream| (stream.kind, stream.messages));
            let rows = usage::count(reader, tenant)?;
            Ok(counts.chain([(Kind::Usage, rows)]).collect())
        })
    }

    pub(super) fn delete(&self, tenant: &str) -> Result<()> {
        self.database.write(|tx| {
            let streams = Stream::list(tx, &self.settings, Some(tenant))?;
            streams.iter().try_for_each(|stream| stream.delete(tx))?;
            usage::delete(tx, tenant)
        })
    }

    /// While the database is over `max_bytes`, deletes the oldest eighth of the largest stream.
    /// Streams of a [priority](Kind::is_priority) kind are trimmed only when all others are empty.
    fn trim_to_size(&self, tx: &Transaction<'_>) -> Result<()> {
        let sql = "SELECT coalesce(sum(bytes), 0) FROM streams";
        let mut total: u64 = tx.query_row(sql, [], |row| row.get(0))?;
        if total <= self.max_bytes {
            return Ok(());
        }
        let mut streams = Stream::list(tx, &self.settings, None)?;
        while total > self.max_bytes
            && let Some(largest) = (streams.iter_mut().filter(|stream| stream.messages > 0))
                .max_by_key(|stream| (!stream.kind.is_priority(), stream.bytes))
        {
            let before = largest.bytes;
            largest.delete_oldest(tx, largest.messages.div_ceil(8))?;
            largest.save(tx)?;
            total -= before - largest.bytes;
        }
        Ok(())
    }
}

/// Reads one column of the only row of the table `marks`.
pub(super) fn read_mark(reader: &Reader<'_>, column: &'static str) -> Result<u64> {
    reader.query_row(&format!("SELECT {column} FROM marks"), [], |row| row.get(0))
}
