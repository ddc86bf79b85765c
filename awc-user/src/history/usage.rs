//! Usage roll-ups: one row for each tenant and period, with the increase in the tenant's counters.

use std::{array, collections::BTreeMap, time::Duration};

use awc_sqlite_guard::{Reader, Result, Transaction};

use super::{Kind, Record, Recorder, Settings, database::read_mark, millis};
use crate::tenant::OTHER;

/// The approximate size of a row.
pub(super) const ROW_BYTES: u64 = 64;
/// The retention is divided into this many periods, which gives five minutes each for a week.
const PERIODS: u64 = 2016;
/// A smaller increase waits, or each commit of the daemon's would cause another roll-up.
const MIN_INCREASE: u64 = 1 << 20;

/// A tenant's counters, in the order of the table's columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals(pub [u64; 7]);

impl Totals {
    fn plus(self, other: Self) -> Self {
        Self(array::from_fn(|i| self.0[i].saturating_add(other.0[i])))
    }

    fn since(self, before: Self) -> Self {
        Self(array::from_fn(|i| self.0[i].saturating_sub(before.0[i])))
    }
}

pub(crate) type ByTenant = BTreeMap<String, Totals>;

/// The values of each tenant's counters at its last roll-up.
#[derive(Default)]
pub(super) struct RolledUp(pub ByTenant);

impl RolledUp {
    /// Returns how much each tenant's counters have grown since its last roll-up.
    pub(super) fn increases(&self, counters: &ByTenant) -> ByTenant {
        let gain = |(name, now): (&String, &Totals)| {
            let before = self.0.get(name).copied().unwrap_or_default();
            (name.clone(), now.since(before))
        };
        let gains = counters.iter().map(gain);
        (gains.filter(|(_, gain)| *gain != Totals::default())).collect()
    }

    /// Queues a roll-up for each large increase, or with `all` for every increase. An increase that
    /// does not fit in the queue waits for the next call.
    pub(super) fn roll_up(&mut self, recorder: &Recorder, counters: &ByTenant, all: bool) {
        // Accounting moves a retired tenant's counters to `_other`. Move its rolled-up values too,
        // so that its usage is not counted twice.
        let is_retired = |name: &String, _: &mut _| name != OTHER && !counters.contains_key(name);
        let retired = self.0.extract_if(.., is_retired);
        let moved = retired.fold(Totals::default(), |sum, (_, totals)| sum.plus(totals));
        let other = self.0.entry(OTHER.into()).or_default();
        *other = other.plus(moved);

        for (name, gain) in self.increases(counters) {
            let record = Record::new(&name, Kind::Usage, "", "").data(gain.0);
            let is_due = all || gain.0.iter().any(|&amount| amount >= MIN_INCREASE);
            if is_due && recorder.try_record(record).is_ok() {
                self.mark_done(&name, counters);
            }
        }
    }

    /// Marks the tenant's usage so far as rolled up.
    pub(super) fn mark_done(&mut self, tenant: &str, counters: &ByTenant) {
        (self.0).extend(counters.get(tenant).map(|now| (tenant.into(), *now)));
    }
}

pub(super) fn period(settings: &Settings) -> u64 {
    (millis(settings.usage_retention) / PERIODS).max(1)
}

pub(super) fn totals_of(record: &Record) -> Totals {
    Totals(serde_json::from_str(&record.data).unwrap_or_default())
}

pub(super) fn merge(sums: &mut ByTenant, tenant: String, totals: Totals) {
    let sum = sums.entry(tenant).or_default();
    *sum = sum.plus(totals);
}

pub(super) fn add(tx: &Transaction<'_>, settings: &Settings, records: &[&Record]) -> Result<()> {
    let mut upsert = tx.prepare(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE SET
             (dirtied, written, allocated, read, stalled_ms, cached, stored) =
             (dirtied + ?3, written + ?4, allocated + ?5, read + ?6, stalled_ms + ?7, cached + ?8,
              stored + ?9)",
    )?;
    for record in records {
        let until = record.at.next_multiple_of(period(settings));
        let Totals([a, b, c, d, e, f, g]) = totals_of(record);
        upsert.execute((until, &record.tenant, a, b, c, d, e, f, g))?;
    }
    recount(tx)
}

/// Deletes the expired rows, and then the oldest while there are too many.
pub(super) fn trim(tx: &Transaction<'_>, settings: &Settings, now: u64) -> Result<()> {
    let oldest = now.saturating_sub(millis(settings.usage_retention));
    let expired = tx.execute("DELETE FROM usage WHERE until <= ?1", [oldest])? as u64;
    let rows = read_mark(tx, "usage_rows")?.saturating_sub(expired);
    let excess = rows.saturating_sub(settings.max_usage_rows);
    let sql = "DELETE FROM usage WHERE (until, tenant) IN
               (SELECT until, tenant FROM usage ORDER BY until, tenant LIMIT ?1)";
    tx.execute(sql, [excess])?;
    (tx.execute("UPDATE marks SET usage_rows = ?1", [rows - excess])).map(drop)
}

pub(super) fn expires_at(reader: &Reader<'_>, lifetime: Duration) -> Result<Option<u64>> {
    let first: Option<u64> =
        reader.query_row("SELECT min(until) FROM usage", [], |row| row.get(0))?;
    Ok(first.map(|first| first + millis(lifetime)))
}

/// Sums each tenant's usage over the periods that end after `since`.
pub(super) fn sum(reader: &Reader<'_>, since: u64) -> Result<ByTenant> {
    let sql = "SELECT tenant, sum(dirtied), sum(written), sum(allocated), sum(read),
                   sum(stalled_ms), sum(cached), sum(stored)
               FROM usage WHERE until > ?1 GROUP BY tenant";
    let rows = reader.query_all(sql, [since], |row| {
        let mut totals = Totals::default();
        for (column, amount) in (1_usize..).zip(&mut totals.0) {
            *amount = row.get(column)?;
        }
        Ok((row.get(0)?, totals))
    })?;
    Ok(rows.into_iter().collect())
}

pub(super) fn count(reader: &Reader<'_>, tenant: &str) -> Result<u64> {
    let sql = "SELECT count(*) FROM usage WHERE tenant = ?1";
    reader.query_row(sql, [tenant], |row| row.get(0))
}

pub(super) fn delete(tx: &Transaction<'_>, tenant: &str) -> Result<()> {
    tx.execute("DELETE FROM usage WHERE tenant = ?1", [tenant])?;
    recount(tx)
}

fn recount(tx: &Transaction<'_>) -> Result<()> {
    let sql = "UPDATE marks SET usage_rows = (SELECT count(*) FROM usage)";
    tx.execute(sql, []).map(drop)
}
