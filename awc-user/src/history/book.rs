//! A database of streams, on disk behind the guard or in memory. The history is one and the audit
//! trail another. Every call blocks, and takes the time from its caller.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use awc_sqlite_guard::{Database, Reader, Result, Transaction};

use super::{Kind, Record, Settings, record::millis, schema, stream::Stream, usage};

/// Expired rows are hidden at once, and deleted this much later at most, many at a time.
const MAX_SWEEP_DELAY_MS: u64 = 60_000;

#[derive(Clone)]
pub(super) struct Book {
    pub database: Database,
    pub settings: Arc<Settings>,
    max_bytes: u64,
}

/// What a book holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Survey {
    /// By kind: messages in all, their bytes, and the messages of the longest stream.
    pub kinds: BTreeMap<Kind, (u64, u64, u64)>,
    /// When the first of them expires.
    pub expires_at: Option<u64>,
    pub(super) sweep_at: Option<u64>,
}

impl Survey {
    pub(super) fn expect(&mut self, at: Option<u64>, lifetime: std::time::Duration) {
        let delay = MAX_SWEEP_DELAY_MS.min(millis(lifetime) / 16);
        self.expires_at = self.expires_at.into_iter().chain(at).min();
        self.sweep_at = (self.sweep_at.into_iter().chain(at.map(|at| at + delay))).min();
    }
}

impl Book {
    /// `began` is a place before any record of this run.
    pub(super) fn open(
        database: Database,
        settings: Arc<Settings>,
        max_bytes: u64,
        began: u64,
    ) -> Result<Self> {
        database.migrate(&schema::migrations())?;
        if database.read(|reader| mark(reader, "began"))? == 0 {
            database.write(|tx| tx.execute("UPDATE marks SET began = ?1", [began]))?;
        }
        Ok(Self {
            database,
            settings,
            max_bytes,
        })
    }

    /// The last place that it has taken.
    pub(super) fn stored(&self) -> Result<u64> {
        self.database.read(|reader| mark(reader, "stored"))
    }

    /// Takes `records`, which are in order, in one commit. It skips those that it has had before.
    /// `prepare` runs only once the guard has admitted the write.
    pub(super) fn append(
        &self,
        records: &[&Record],
        now: u64,
        mut prepare: impl FnMut(&Record) -> Cow<'_, Record>,
    ) -> Result<()> {
        self.database.write(|tx| {
            let stored = mark(tx, "stored")?;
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
                    // First, or the append would bring an expired stream back.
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
            self.make_room(tx)
        })
    }

    /// Deletes what has expired, or is past a limit that has been lowered.
    pub(super) fn sweep(&self, now: u64) -> Result<()> {
        self.database.write(|tx| {
            let streams = Stream::list(tx, &self.settings, None)?.into_iter();
            for mut stream in streams.filter(|stream| stream.is_overdue(now)) {
                stream.trim(tx, now)?;
                stream.save(tx)?;
            }
            usage::trim(tx, &self.settings, now)?;
            self.make_room(tx)
        })
    }

    pub(super) fn survey(&self) -> Result<Survey> {
        self.database.read(|reader| {
            let (mut survey, mut is_over, mut total) = (Survey::default(), false, 0);
            for stream in Stream::list(reader, &self.settings, None)? {
                let (messages, bytes, longest) = survey.kinds.entry(stream.kind).or_default();
                (*messages, *bytes) = (*messages + stream.messages, *bytes + stream.bytes);
                *longest = stream.messages.max(*longest);
                survey.expect(stream.expires_at(), stream.retention.lifetime);
                is_over |= stream.is_overdue(0);
                total += stream.bytes;
            }
            let (rows, lifetime) = (mark(reader, "usage_rows")?, self.settings.usage_retention);
            (survey.kinds).insert(Kind::Usage, (rows, rows * usage::ROW_BYTES, rows));
            survey.expect(usage::expires_at(reader, lifetime)?, lifetime);
            if is_over || total > self.max_bytes || rows > self.settings.max_usage_rows {
                survey.sweep_at = Some(0);
            }
            Ok(survey)
        })
    }

    /// How many messages or rows of each kind a tenant has.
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

    /// Past its size, the largest stream gives up its oldest eighth, and evidence goes last.
    fn make_room(&self, tx: &Transaction<'_>) -> Result<()> {
        let sql = "SELECT coalesce(sum(bytes), 0) FROM streams";
        let mut total: u64 = tx.query_row(sql, [], |row| row.get(0))?;
        if total <= self.max_bytes {
            return Ok(());
        }
        let mut streams = Stream::list(tx, &self.settings, None)?;
        while total > self.max_bytes
            && let Some(largest) = (streams.iter_mut().filter(|stream| stream.messages > 0))
                .max_by_key(|stream| (!stream.kind.is_evidence(), stream.bytes))
        {
            let before = largest.bytes;
            largest.drop_oldest(tx, largest.messages.div_ceil(8))?;
            largest.save(tx)?;
            total -= before - largest.bytes;
        }
        Ok(())
    }
}

pub(super) fn mark(reader: &Reader<'_>, column: &'static str) -> Result<u64> {
    reader.query_row(&format!("SELECT {column} FROM marks"), [], |row| row.get(0))
}
