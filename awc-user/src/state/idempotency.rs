//! The table of idempotency keys. Only one daemon has the database open, so a `running` row for a
//! request that this daemon is not running was left by a crash, and the next retry takes it over.

use std::time::{Duration, SystemTime};

use awc_sqlite_guard::{Database, Error, Result, Transaction};

use crate::{fault, tenant::TenantId};

const IS_KEY: &str = "tenant_id = ?1 AND principal_id = ?2 AND operation = ?3 AND key = ?4";
const COUNT_OF_TENANT: &str = "SELECT count(*) FROM idempotency_keys WHERE tenant_id = ?1";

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
    /// `None` until the operation has succeeded.
    pub response: Option<Vec<u8>>,
}

/// The number of unexpired keys of all tenants, and of one.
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

/// Returns the time `later` from now, in milliseconds since 1970.
fn millis_from_now(later: Duration) -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + later;
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}

fn now() -> i64 {
    millis_from_now(Duration::ZERO)
}

/// This only reads, so a stored response can be replayed on a full volume.
pub(crate) fn find(database: &Database, key: &Key) -> Result<Option<Record>> {
    let (tenant, principal, operation, key) = key.columns();
    let select = "SELECT request_hash, response_blob FROM idempotency_keys";
    let sql = format!("{select} WHERE {IS_KEY} AND expires_at > ?5");
    database.read(|reader| {
        let matching = (tenant, principal, operation, key, now());
        let found = reader.query_optional(&sql, matching, |row| {
            Ok(Record {
                request_hash: row.get(0)?,
                response: row.get(1)?,
            })
        })?;
        fault::point("reading-key").map_err(Error::aborted)?;
        Ok(found)
    })
}

/// Stores a new key, unless `check` refuses it given the numbers of keys already stored.
pub(crate) fn begin<E>(
    database: &Database,
    (key, record): (&Key, &Record),
    retention: Duration,
    check: impl FnOnce(Counts) -> Result<(), E>,
) -> Result<Result<(), E>> {
    database.write(|tx| {
        delete_expired(tx)?;
        let all = "SELECT count(*) FROM idempotency_keys";
        let all = tx.query_row(all, [], |row| row.get(0))?;
        let tenant = tx.query_row(COUNT_OF_TENANT, [key.tenant.as_str()], |row| row.get(0))?;
        let verdict = check(Counts { all, tenant });
        if verdict.is_ok() {
            put(tx, key, record, retention)?;
        }
        Ok(verdict)
    })
}

/// Stores the response. The retention starts again now, however long the operation took.
pub(crate) fn finish(
    database: &Database,
    (key, record): (&Key, &Record),
    retention: Duration,
) -> Result<()> {
    database.write(|tx| put(tx, key, record, retention))
}

pub(crate) fn forget(database: &Database, key: &Key) -> Result<()> {
    let sql = format!("DELETE FROM idempotency_keys WHERE {IS_KEY}");
    database.write(|tx| tx.execute(&sql, key.columns()).map(drop))
}

/// Deletes expired keys, and returns whether there were any. If there are none it only reads, so
/// that an idle daemon does not write to the disk.
pub(crate) fn sweep(database: &Database) -> Result<bool> {
    let any = "SELECT 1 FROM idempotency_keys WHERE expires_at <= ?1 LIMIT 1";
    match database.read(|reader| reader.query_optional(any, [now()], |_| Ok(())))? {
        Some(()) => database.write(delete_expired).map(|()| true),
        None => Ok(false),
    }
}

/// Counts each tenant's keys.
pub(crate) fn count(database: &Database) -> Result<Vec<(String, u64)>> {
    let sql = "SELECT tenant_id, count(*) FROM idempotency_keys GROUP BY tenant_id";
    database.read(|reader| reader.query_all(sql, [], |row| Ok((row.get(0)?, row.get(1)?))))
}

fn delete_expired(tx: &Transaction<'_>) -> Result<()> {
    let sql = "DELETE FROM idempotency_keys WHERE expires_at <= ?1";
    tx.execute(sql, [now()]).map(drop)
}

fn put(tx: &Transaction<'_>, key: &Key, record: &Record, retention: Duration) -> Result<()> {
    let (tenant, principal, operation, key) = key.columns();
    let (hash, body) = (&record.request_hash, &record.response);
    let state = if body.is_some() { "done" } else { "running" };
    let until = millis_from_now(retention);
    let sql = "REPLACE INTO idempotency_keys VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)";
    let row = (tenant, principal, operation, key, hash, body, state, until);
    tx.execute(sql, row).map(drop)
}

/// Deletes a tenant's keys, unless this is a dry run, and returns their number.
pub(crate) fn forget_tenant(database: &Database, tenant: &TenantId, dry_run: bool) -> Result<u64> {
    let tenant = [tenant.as_str()];
    let count = database.read(|db| db.query_row(COUNT_OF_TENANT, tenant, |row| row.get(0)))?;
    if count > 0 && !dry_run {
        let sql = "DELETE FROM idempotency_keys WHERE tenant_id = ?1";
        database.write(|tx| tx.execute(sql, tenant))?;
    }
    Ok(count)
}
