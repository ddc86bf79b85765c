//! Reading by cursor. A page merges a book with the queue, so it shows a record at once, and also
//! while the disk is full. The queue is read first: a record leaves it only once it is in the book.

use awc_sqlite_guard::{Error, Result};

use super::{
    Kind, Record, Recorder,
    book::{Book, mark},
    stream::Stream,
};

const PAGE_RECORDS: usize = 256;
/// A page ends with the record that takes it past this.
const PAGE_BYTES: u64 = 64 << 10;

/// Which streams to read.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    /// `None` is all.
    pub tenants: Option<Vec<String>>,
    pub kinds: Vec<Kind>,
}

#[derive(Debug, Default)]
pub(crate) struct Page {
    pub records: Vec<Record>,
    /// The cursor to go on from.
    pub next: u64,
    pub has_more: bool,
    /// Whether records after the cursor have been trimmed or have expired.
    pub missed: bool,
}

impl Selection {
    pub(super) fn has_tenant(&self, tenant: &str) -> bool {
        (self.tenants.as_ref()).is_none_or(|tenants| tenants.iter().any(|own| own == tenant))
    }

    fn has(&self, record: &Record) -> bool {
        self.kinds.contains(&record.kind) && self.has_tenant(&record.tenant)
    }
}

/// Takes records until the page is full. Says whether it is.
fn fill<E>(
    page: &mut Vec<Record>,
    records: impl Iterator<Item = Result<Record, E>>,
) -> Result<bool, E> {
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
    (recorder, book): (&Recorder, Option<&Book>),
    wanted: &Selection,
    after: u64,
    now: u64,
) -> Result<Page> {
    let (queued, end) = {
        let queue = &mut recorder.inbox().queue;
        let queued = queue.after(after).filter(|record| wanted.has(record));
        let queued: Vec<_> = queued.take(PAGE_RECORDS + 1).cloned().collect();
        (queued, queue.mark())
    };
    let (mut page, stored) = match book {
        Some(book) => book.page(wanted, after, now)?,
        None => Default::default(),
    };
    if !page.has_more {
        let rest = queued.iter().filter(|record| record.seq > stored);
        let rest = rest.map(|record| Ok::<_, Error>(Record::clone(record)));
        // If some were stored meanwhile, the queue may have more than was taken from it.
        page.has_more = fill(&mut page.records, rest)? || queued.len() > PAGE_RECORDS;
    }
    let last = page.records.last().map_or(after, |last| last.seq);
    page.next = if page.has_more { last } else { last.max(end) };
    Ok(page)
}

/// The latest that is known of an operation.
pub(super) fn operation(
    (recorder, book): (&Recorder, Option<&Book>),
    id: &str,
    now: u64,
) -> Result<Option<Record>> {
    let is_it =
        |record: &Record| record.kind == Kind::Operation && record.operation.as_deref() == Some(id);
    let queued = (recorder.inbox().queue.after(0))
        .filter(|record| is_it(record))
        .last()
        .cloned();
    match (queued, book) {
        (None, Some(book)) => book.operation(id, now),
        (queued, _) => Ok(queued.as_deref().cloned()),
    }
}

impl Book {
    /// With the last place that the book had taken.
    fn page(&self, wanted: &Selection, after: u64, now: u64) -> Result<(Page, u64)> {
        self.database.read(|reader| {
            let mut streams = Vec::new();
            match &wanted.tenants {
                None => streams = Stream::list(reader, &self.settings, None)?,
                Some(tenants) => {
                    for tenant in tenants {
                        streams.extend(Stream::list(reader, &self.settings, Some(tenant))?);
                    }
                }
            }
            streams.retain(|stream| wanted.kinds.contains(&stream.kind) && stream.last_seq > after);
            streams.sort_by_key(|stream| stream.id);
            streams.dedup_by_key(|stream| stream.id);

            let mut page = Page {
                missed: after < mark(reader, "began")?,
                ..Page::default()
            };
            let mut places: Vec<(u64, &Stream)> = Vec::new();
            for stream in &streams {
                let gone = stream.gone_through(reader, now)?;
                page.missed |= gone > after;
                let before = (places.get(PAGE_RECORDS)).map_or(u64::MAX >> 1, |place| place.0);
                let sql = "SELECT seq FROM messages WHERE stream = ?1 AND seq > ?2 AND seq < ?3
                           ORDER BY seq LIMIT ?4";
                let range = (stream.id, gone.max(after), before, PAGE_RECORDS + 1);
                places.extend(reader.query_all(sql, range, |row| Ok((row.get(0)?, stream)))?);
                places.sort_by_key(|place| place.0);
                places.truncate(PAGE_RECORDS + 1);
            }
            let records = places.iter().map(|(seq, stream)| stream.get(reader, *seq));
            page.has_more = fill(&mut page.records, records)?;
            Ok((page, mark(reader, "stored")?))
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
            match streams.iter().find(|stream| stream.kind == Kind::Operation) {
                Some(index) if index.gone_through(reader, now)? < seq => {
                    index.get(reader, seq).map(Some)
                }
                _ => Ok(None),
            }
        })
    }
}
