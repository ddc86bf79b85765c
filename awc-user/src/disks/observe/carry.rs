//! The ledger's totals as one daemon leaves them to the next. They are saved before anybody is shown
//! them, so not even SIGKILL makes a counter go backwards.

use std::{collections::BTreeMap, ffi::OsString, sync::Arc, time::Duration};

use awc_common::Account;
use serde::{Deserialize, Serialize};

use super::{counters::Counters, ledger::Ledger};
use awc_sys::memory::Memo;

#[derive(Serialize, Deserialize)]
struct Saved {
    name: String,
    root: Option<OsString>,
    total: Vec<u64>,
    volumes: BTreeMap<String, Vec<u64>>,
}

pub(super) fn save(ledger: &Ledger, memo: &mut Memo) {
    // The earlier totals stay if this fails, and the next sample tries again.
    drop(memo.save(&encode(ledger)));
}

pub(super) fn encode(ledger: &Ledger) -> Vec<u8> {
    let words = |mut account| Vec::from_iter(fields(&mut account).map(|field| *field));
    let rows = ledger.rows.iter().map(|(name, row)| Saved {
        name: name.to_string(),
        root: row.root.clone().map(Into::into),
        total: words(row.total),
        volumes: (row.volumes.iter())
            .map(|(path, (account, _))| (path.to_string(), words(*account)))
            .collect(),
    });
    serde_json::to_vec(&Vec::from_iter(rows)).unwrap_or_default()
}

/// Adds saved totals to the ledger. What cannot be read adds nothing.
pub(super) fn restore(ledger: &mut Ledger, bytes: &[u8], now: Duration) {
    let account = |words: Vec<u64>| {
        let mut account = Account::default();
        (fields(&mut account).zip(words)).for_each(|(field, word)| *field = word);
        account
    };
    for saved in serde_json::from_slice::<Vec<Saved>>(bytes).unwrap_or_default() {
        let row = ledger.readmit(now, &saved.name, saved.root.map(Into::into));
        let total = account(saved.total);
        row.total.add(&total);
        row.carried.0.add(&total);
        for (path, words) in saved.volumes {
            let own = account(words);
            (row.volumes.entry(Arc::from(&*path)).or_default().0).add(&own);
            row.carried.1.entry(path).or_default().add(&own);
        }
    }
}

/// In the stored order. New ones go at the end.
fn fields(account: &mut Account) -> impl Iterator<Item = &mut u64> {
    let Account {
        dirtied,
        written,
        direct,
        read,
        allocated,
        read_ops,
        write_ops,
        wait_ns,
        latencies,
        rewritten,
        released,
        inodes_created,
        inodes_deleted,
    } = account;
    let sums = [
        dirtied,
        written,
        direct,
        read,
        allocated,
        read_ops,
        write_ops,
        wait_ns,
        rewritten,
        released,
        inodes_created,
        inodes_deleted,
    ];
    (sums.into_iter().chain([&mut latencies.sum_ns])).chain(&mut latencies.counts)
}
