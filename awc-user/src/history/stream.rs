//! One tenant's messages of one kind. Messages leave only from the old end, and the stream
//! remembers the last that did, so that a cursor can be told that it fell behind.

use awc_sqlite_guard::{Reader, Result, Transaction, rusqlite::Row};

use super::{Kind, Record, Settings, record::millis, settings::Retention};

const COLUMNS: &str = "id, tenant, kind, messages, bytes, first_at, last_at, last_seq, cut_seq";

#[derive(Clone, Debug)]
pub(super) struct Stream {
    pub id: i64,
    pub tenant: String,
    pub kind: Kind,
    pub messages: u64,
    pub bytes: u64,
    first_at: u64,
    last_at: u64,
    pub last_seq: u64,
    pub cut_seq: u64,
    pub retention: Retention,
}

impl Stream {
    /// Those of one tenant, or of all.
    pub(super) fn list(
        reader: &Reader<'_>,
        settings: &Settings,
        tenant: Option<&str>,
    ) -> Result<Vec<Self>> {
        let read = |row: &Row<'_>| {
            let (tenant, label): (String, String) = (row.get(1)?, row.get(2)?);
            let Some(kind) = Kind::of_label(&label) else {
                return Ok(None);
            };
            Ok(Some(Self {
                id: row.get(0)?,
                retention: settings.retention(&tenant, kind),
                tenant,
                kind,
                messages: row.get(3)?,
                bytes: row.get(4)?,
                first_at: row.get(5)?,
                last_at: row.get(6)?,
                last_seq: row.get(7)?,
                cut_seq: row.get(8)?,
            }))
        };
        let all = format!("SELECT {COLUMNS} FROM streams");
        let rows = match tenant {
            Some(tenant) => reader.query_all(&format!("{all} WHERE tenant = ?1"), [tenant], read),
            None => reader.query_all(&all, [], read),
        };
        Ok(rows?.into_iter().flatten().collect())
    }

    pub(super) fn create(tx: &Transaction<'_>, tenant: &str, kind: Kind) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO streams (tenant, kind) VALUES (?1, ?2)";
        tx.execute(sql, [tenant, kind.label()]).map(drop)
    }

    /// When something in it next expires.
    pub(super) fn expires_at(&self) -> Option<u64> {
        let from = match self.retention.is_refreshed {
            true => self.last_at,
            false => self.first_at,
        };
        (self.messages > 0).then(|| from + millis(self.retention.lifetime))
    }

    /// The last place that is gone by `now`, whether or not its row has been deleted yet.
    pub(super) fn gone_through(&self, reader: &Reader<'_>, now: u64) -> Result<u64> {
        if self.expires_at().is_none_or(|at| at > now) {
            return Ok(self.cut_seq);
        }
        let oldest = now - millis(self.retention.lifetime);
        if self.last_at <= oldest {
            return Ok(self.last_seq);
        }
        let sql = "SELECT coalesce(max(seq), ?3) FROM messages WHERE stream = ?1 AND seq <
                   (SELECT seq FROM messages WHERE stream = ?1 AND at > ?2 ORDER BY seq LIMIT 1)";
        reader.query_row(sql, (self.id, oldest, self.cut_seq), |row| row.get(0))
    }

    /// The row is out of date until [`save`](Self::save).
    pub(super) fn append(&mut self, tx: &Transaction<'_>, record: &Record) -> Result<()> {
        let bytes = record.bytes();
        tx.execute(
            "INSERT INTO messages VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)",
            (
                self.id,
                record.seq,
                record.at,
                bytes,
                (record.operation.as_ref()).filter(|_| self.kind == Kind::Operation),
                &record.operation,
                &record.action,
                &record.message,
                &record.data,
                record.payload_bytes,
                &record.spill,
                &record.payload,
            ),
        )?;
        if self.messages == 0 {
            self.first_at = record.at;
        }
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + bytes);
        (self.last_at, self.last_seq) = (record.at, record.seq);
        Ok(())
    }

    /// Whether [`trim`](Self::trim) has anything to delete.
    pub(super) fn is_overdue(&self, now: u64) -> bool {
        self.messages > self.retention.max_messages || self.expires_at().is_some_and(|at| at <= now)
    }

    /// Deletes what its retention does not cover.
    pub(super) fn trim(&mut self, tx: &Transaction<'_>, now: u64) -> Result<()> {
        self.cut(tx, self.gone_through(tx, now)?)?;
        let excess = self.messages.saturating_sub(self.retention.max_messages);
        self.drop_oldest(tx, excess)
    }

    pub(super) fn drop_oldest(&mut self, tx: &Transaction<'_>, count: u64) -> Result<()> {
        let Some(skipped) = count.checked_sub(1) else {
            return Ok(());
        };
        let sql = "SELECT seq FROM messages WHERE stream = ?1 ORDER BY seq LIMIT 1 OFFSET ?2";
        self.cut(tx, tx.query_row(sql, (self.id, skipped), |row| row.get(0))?)
    }

    pub(super) fn save(&self, tx: &Transaction<'_>) -> Result<()> {
        // These are named after cgroups, of which there is no end.
        if self.messages == 0 && self.kind == Kind::Incident {
            return self.delete(tx);
        }
        tx.execute(
            "UPDATE streams SET (messages, bytes, first_at, last_at, last_seq, cut_seq)
                 = (?2, ?3, ?4, ?5, ?6, ?7) WHERE id = ?1",
            (
                self.id,
                self.messages,
                self.bytes,
                self.first_at,
                self.last_at,
                self.last_seq,
                self.cut_seq,
            ),
        )
        .map(drop)
    }

    pub(super) fn delete(&self, tx: &Transaction<'_>) -> Result<()> {
        tx.execute("DELETE FROM messages WHERE stream = ?1", [self.id])?;
        (tx.execute("DELETE FROM streams WHERE id = ?1", [self.id])).map(drop)
    }

    pub(super) fn get(&self, reader: &Reader<'_>, seq: u64) -> Result<Record> {
        let sql = "SELECT at, operation, action, message, data, payload, payload_bytes, spill
                   FROM messages WHERE stream = ?1 AND seq = ?2";
        reader.query_row(sql, (self.id, seq), |row| {
            Ok(Record {
                seq,
                at: row.get(0)?,
                tenant: self.tenant.clone(),
                kind: self.kind,
                operation: row.get(1)?,
                action: row.get(2)?,
                message: row.get(3)?,
                data: row.get(4)?,
                payload: row.get(5)?,
                payload_bytes: row.get(6)?,
                spill: row.get(7)?,
            })
        })
    }

    fn cut(&mut self, tx: &Transaction<'_>, through: u64) -> Result<()> {
        if through <= self.cut_seq {
            return Ok(());
        }
        let sql = "DELETE FROM messages WHERE stream = ?1 AND seq <= ?2 RETURNING bytes";
        let sizes: Vec<u64> = tx.query_all(sql, (self.id, through), |row| row.get(0))?;
        self.messages -= sizes.len() as u64;
        self.bytes -= sizes.iter().sum::<u64>();
        self.cut_seq = through;
        let sql = "SELECT at FROM messages WHERE stream = ?1 ORDER BY seq LIMIT 1";
        self.first_at = (tx.query_optional(sql, [self.id], |row| row.get(0))?).unwrap_or(0);
        Ok(())
    }
}
