//! Reads records by cursor. A page merges a database with the queue, so a record is visible at
//! once, even on a full disk. The queue is read first, because a record leaves it only once stored.

use awc_sqlite_guard::Result;

use super::{
    Kind, Record, Recorder,
    database::{RecordDb, read_mark},
    stream::Stream,
};

const PAGE_RECORDS: usize = 256;
/// A page ends with the record that takes it past this size.
const PAGE_BYTES: u64 = 64 << 10;

/// Which streams to read.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// `None` selects every tenant.
    pub tenants: Option<Vec<String>>,
    pub kinds: Vec<Kind>,
}

#[derive(Debug, Default)]
pub(crate) struct Page {
    pub records: Vec<Record>,
    /// The cursor for the next page.
    pub next: u64,
    pub has_more: bool,
    /// Whether records after the cursor have been trimmed or have expired.
    pub missed: bool,
}

impl Selection {
    fn matches(&self, record: &Record) -> bool {
        let has_tenant = |tenants: &Vec<String>| tenants.contains(&record.tenant);
        self.kinds.contains(&record.kind) && self.tenants.as_ref().is_none_or(has_tenant)
    }
}

/// Adds records to the page until it is full. Returns whether any record was left over.
fn fill(page: &mut Vec<Record>, records: impl Iterator<Item = Result<Record>>) -> Result<bool> {
    let mut bytes: u64 = page.iter().map(Record::bytes).sum();
    for record in records {
        if page.len() == PAGE_RECORDS || bytes > PAGE_BYTES {
            return Ok(true);
        }
        let record = record?;
        bytes += record.bytes();
        page.push(record);
    }
    Ok(false)
}

pub(super) fn page(
    recorder: &Recorder,
    db: Option<&RecordDb>,
    wanted: &Selection,
    after: u64,
    now: u64,
) -> Result<Page> {
    let mut state = recorder.lock();
    let queued = state.queue.after(after).filter(|one| wanted.matches(one));
    let queued: Vec<_> = queued.take(PAGE_RECORDS + 1).cloned().collect();
    let end = state.queue.next_seq();
    drop(state);
    let (mut page, stored) = match db {
        Some(db) => db.page(wanted, after, now)?,
        None => Default::default(),
    };
    if !page.has_more {
        let rest = queued.iter().filter(|record| record.seq > stored);
        let rest = rest.map(|record| Ok(Record::clone(record)));
        // Records that were stored meanwhile are skipped, so the page can have room left although
        // the queue has more records than were copied from it.
        page.has_more = fill(&mut page.records, rest)? || queued.len() > PAGE_RECORDS;
    }
    let last = page.records.last().map_or(after, |last| last.seq);
    page.next = if page.has_more { last } else { last.max(end) };
    Ok(page)
}

/// Returns the operation's latest record in the operation index.
pub(super) fn operation(
    recorder: &Recorder,
    db: Option<&RecordDb>,
    id: &str,
    now: u64,
) -> Result<Option<Record>> {
    let state = recorder.lock();
    let index = (state.queue.after(0)).filter(|one| one.kind == Kind::Operation);
    let own = index.filter(|one| one.operation.as_deref() == Some(id));
    let queued = own.last().cloned();
    drop(state);
    match (queued, db) {
        (None, Some(db)) => db.operation(id, now),
        (queued, _) => Ok(queued.as_deref().cloned()),
    }
}

impl RecordDb {
    /// Also returns the sequence number of the last record in the database.
    fn page(&self, wanted: &Selection, after: u64, now: u64) -> Result<(Page, u64)> {
        self.database.read(|reader| {
            let tenants = match &wanted.tenants {
                Some(tenants) => tenants.iter().map(|name| Some(&**name)).collect(),
                None => vec![None],
            };
            let mut streams = Vec::new();
            for tenant in tenants {
                streams.extend(Stream::list(reader, &self.settings, tenant)?);
            }
            streams.retain(|stream| wanted.kinds.contains(&stream.kind) && stream.last_seq > after);
            streams.sort_by_key(|stream| stream.id);
            streams.dedup_by_key(|stream| stream.id);

            let mut page = Page {
                missed: after < read_mark(reader, "began")?,
                ..Page::default()
            };
            let mut seqs: Vec<(u64, &Stream)> = Vec::new();
            for stream in &streams {
                let expired = stream.last_expired_seq(reader, now)?;
                page.missed |= expired > after;
                let before = (seqs.get(PAGE_RECORDS)).map_or(u64::MAX >> 1, |&(seq, _)| seq);
                let sql = "SELECT seq FROM messages WHERE stream = ?1 AND seq > ?2 AND seq < ?3
                           ORDER BY seq LIMIT ?4";
                let range = (stream.id, expired.max(after), before, PAGE_RECORDS + 1);
                seqs.extend(reader.query_all(sql, range, |row| Ok((row.get(0)?, stream)))?);
                seqs.sort_by_key(|&(seq, _)| seq);
                seqs.truncate(PAGE_RECORDS + 1);
            }
            let records = seqs.iter().map(|(seq, stream)| stream.get(reader, *seq));
            page.has_more = fill(&mut page.records, records)?;
            Ok((page, read_mark(reader, "stored")?))
        })
    }

    fn operation(&self, id: &str, now: u64) -> Result<Option<Record>> {
        self.database.read(|reader| {
            let sql = "SELECT tenant, seq FROM messages JOIN streams ON id = stream
                       WHERE indexed = ?1 ORDER BY seq DESC LIMIT 1";
            let found = reader.query_optional(sql, [id], |row| Ok((row.get(0)?, row.get(1)?)))?;
            let Some((tenant, seq)): Option<(String, u64)> = found else {
                return Ok(None);
            };
            let streams = Stream::list(reader, &self.settings, Some(&tenant))?;
            let Some(index) = streams.iter().find(|stream| stream.kind == Kind::Operation) else {
                return Ok(None);
            };
            let is_live = index.last_expired_seq(reader, now)? < seq;
            is_live.then(|| index.get(reader, seq)).transpose()
        })
    }
}
