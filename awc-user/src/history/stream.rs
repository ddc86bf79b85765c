//! A stream: one tenant's records of one kind, which the SQL calls messages. Only the oldest are
//! ever deleted, and `cut_seq` is the last that was, so a reader can be told that it missed some.

use awc_sqlite_guard::{Reader, Result, Transaction, rusqlite::Row};

use super::{Kind, Record, Settings, millis, settings::Retention};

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
    cut_seq: u64,
    pub retention: Retention,
}

impl Stream {
    /// Lists the streams of one tenant, or of all.
    pub(super) fn list(
        reader: &Reader<'_>,
        settings: &Settings,
        tenant: Option<&str>,
    ) -> Result<Vec<Self>> {
        let read = |row: &Row<'_>| {
            let (tenant, label): (String, String) = (row.get(1)?, row.get(2)?);
            let Some(kind) = Kind::from_label(&label) else {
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

    /// Returns when the stream's next record expires.
    pub(super) fn expires_at(&self) -> Option<u64> {
        let from = match self.retention.expires_when_idle {
            true => self.last_at,
            false => self.first_at,
        };
        (self.messages > 0).then(|| from + millis(self.retention.lifetime))
    }

    /// Returns the last sequence number that is trimmed or expired by `now`, deleted yet or not.
    pub(super) fn last_expired_seq(&self, reader: &Reader<'_>, now: u64) -> Result<u64> {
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

    /// The stream's own row is out of date until [`save`](Self::save) is called.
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
    pub(super) fn needs_trim(&self, now: u64) -> bool {
        self.messages > self.retention.max_messages || self.expires_at().is_some_and(|at| at <= now)
    }

    /// Deletes the expired records, and then the oldest while there are too many.
    pub(super) fn trim(&mut self, tx: &Transaction<'_>, now: u64) -> Result<()> {
        self.delete_through(tx, self.last_expired_seq(tx, now)?)?;
        let excess = self.messages.saturating_sub(self.retention.max_messages);
        self.delete_oldest(tx, excess)
    }

    pub(super) fn delete_oldest(&mut self, tx: &Transaction<'_>, count: u64) -> Result<()> {
        let Some(skipped) = count.checked_sub(1) else {
            return Ok(());
        };
        let sql = "SELECT seq FROM messages WHERE stream = ?1 ORDER BY seq LIMIT 1 OFFSET ?2";
        self.delete_through(tx, tx.query_row(sql, (self.id, skipped), |row| row.get(0))?)
    }

    pub(super) fn save(&self, tx: &Transaction<'_>) -> Result<()> {
        // Tenants with incident streams are named after cgroups, so empty streams would pile up.
        if self.messages == 0 && self.kind == Kind::Incident {
            return self.delete(tx);
        }
        let sql = "UPDATE streams SET (messages, bytes, first_at, last_at, last_seq, cut_seq)
                   = (?2, ?3, ?4, ?5, ?6, ?7) WHERE id = ?1";
        let (first_at, last_at, last_seq) = (self.first_at, self.last_at, self.last_seq);
        let (id, messages, bytes, cut_seq) = (self.id, self.messages, self.bytes, self.cut_seq);
        let row = (id, messages, bytes, first_at, last_at, last_seq, cut_seq);
        tx.execute(sql, row).map(drop)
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

    fn delete_through(&mut self, tx: &Transaction<'_>, through: u64) -> Result<()> {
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
