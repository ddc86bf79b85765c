//! The table of idempotency keys. Only one daemon has the database, so a row that says `running`
//! while that daemon is not running it was left by a crash, and the next retry takes it over.

use std::time::{Duration, SystemTime};

use awc_sqlite_guard::{Database, Error, Result, Transaction};

use crate::{fault, tenant::TenantId};

const MATCHES: &str = "tenant_id = ?1 AND principal_id = ?2 AND operation = ?3 AND key = ?4";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub tenant: TenantId,
    pub principal: String,
    pub operation: String,
    pub key: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub request_hash: [u8; 32],
    /// Absent until the operation has succeeded.
    pub response: Option<Vec<u8>>,
}

/// Keys that have not expired.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub all: u64,
    pub tenant: u64,
}

impl Key {
    fn columns(&self) -> (&str, &str, &str, &str) {
        let tenant = self.tenant.as_str();
        (tenant, &self.principal, &self.operation, &self.key)
    }
}

/// Milliseconds since 1970, `later` from now.
fn time(later: Duration) -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + later;
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

fn now() -> i64 {
    time(Duration::ZERO)
}

/// It only reads, so a result can be replayed on a full volume.
pub(crate) fn find(database: &Database, key: &Key) -> Result<Option<Record>> {
    let (tenant, principal, operation, key) = key.columns();
    let sql = format!(
        "SELECT request_hash, response_blob FROM idempotency_keys WHERE {MATCHES} AND expires_at > ?5"
    );
    database.read(|reader| {
        let found =
            reader.query_optional(&sql, (tenant, principal, operation, key, now()), |row| {
                Ok(Record {
                    request_hash: row.get(0)?,
                    response: row.get(1)?,
                })
            })?;
        fault::point("reading-key").map_err(Error::aborted)?;
        Ok(found)
    })
}

/// Stores a new key, unless `check` refuses the counts that it would be added to.
pub(crate) fn begin<E>(
    database: &Database,
    (key, record): (&Key, &Record),
    retention: Duration,
    check: impl FnOnce(Counts) -> Result<(), E>,
) -> Result<Result<(), E>> {
    database.write(|tx| {
        delete_expired(tx)?;
        let all = tx.query_row("SELECT count(*) FROM idempotency_keys", [], |row| {
            row.get(0)
        })?;
        let own = "SELECT count(*) FROM idempotency_keys WHERE tenant_id = ?1";
        let tenant = tx.query_row(own, [key.tenant.as_str()], |row| row.get(0))?;
        let verdict = check(Counts { all, tenant });
        if verdict.is_ok() {
            put(tx, key, record, retention)?;
        }
        Ok(verdict)
    })
}

/// The retention counts from here, however long the operation took.
pub(crate) fn finish(
    database: &Database,
    (key, record): (&Key, &Record),
    retention: Duration,
) -> Result<()> {
    database.write(|tx| put(tx, key, record, retention))
}

pub(crate) fn forget(database: &Database, key: &Key) -> Result<()> {
    let sql = format!("DELETE FROM idempotency_keys WHERE {MATCHES}");
    database.write(|tx| tx.execute(&sql, key.columns()).map(drop))
}

/// Returns whether any had expired. It writes only then, and an idle daemon leaves the disk alone.
pub(crate) fn sweep(database: &Database) -> Result<bool> {
    let any = "SELECT 1 FROM idempotency_keys WHERE expires_at <= ?1 LIMIT 1";
    match database.read(|reader| reader.query_optional(any, [now()], |_| Ok(())))? {
        Some(()) => database.write(delete_expired).map(|()| true),
        None => Ok(false),
    }
}

/// How many keys each tenant has stored.
pub(crate) fn count(database: &Database) -> Result<Vec<(String, u64)>> {
    let sql = "SELECT tenant_id, count(*) FROM idempotency_keys GROUP BY tenant_id";
    database.read(|reader| reader.query_all(sql, [], |row| Ok((row.get(0)?, row.get(1)?))))
}

fn delete_expired(tx: &Transaction<'_>) -> Result<()> {
    (tx.execute(
        "DELETE FROM idempotency_keys WHERE expires_at <= ?1",
        [now()],
    ))
    .map(drop)
}

fn put(tx: &Transaction<'_>, key: &Key, record: &Record, retention: Duration) -> Result<()> {
    let (tenant, principal, operation, key) = key.columns();
    let Record {
        request_hash,
        response,
    } = record;
    let state = if response.is_some() {
        "done"
    } else {
        "running"
    };
    let expires_at = time(retention);
    tx.execute(
        "REPLACE INTO idempotency_keys VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
        (
            tenant,
            principal,
            operation,
            key,
            request_hash,
            response,
            state,
            expires_at,
        ),
    )
    .map(drop)
}

/// How many keys one tenant has. Unless it is a dry run, they are deleted.
pub(crate) fn forget_tenant(database: &Database, tenant: &TenantId, dry_run: bool) -> Result<u64> {
    let (count, tenant) = (
        "SELECT count(*) FROM idempotency_keys WHERE tenant_id = ?1",
        [tenant.as_str()],
    );
    let count = database.read(|reader| reader.query_row(count, tenant, |row| row.get(0)))?;
    if count > 0 && !dry_run {
        database
            .write(|tx| tx.execute("DELETE FROM idempotency_keys WHERE tenant_id = ?1", tenant))?;
    }
    Ok(count)
}
