//! Ends whatever transaction a piece of work left open, after an error or a panic too.
//! Callers keep the lease until this returns.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use rusqlite::ErrorCode;
use rusqlite::hooks::{AuthContext, Authorization};

use crate::link::Link;

pub(crate) enum Settlement {
    /// In autocommit and fit for reuse.
    Clean(Link),
    /// In autocommit, but only after its authorizer was cleared.
    Poisoned(Link),
    /// Closed, which rolled back.
    Closed,
    /// Still in its transaction and impossible to close. It is never used again.
    Unknown,
}

/// The caller records the settlement, then passes the outcome to [`resume`].
pub(crate) fn run<T>(link: Link, work: impl FnOnce(&Link) -> T) -> (thread::Result<T>, Settlement) {
    let _span = tracing::error_span!("sqlite", path = link.conn.path()).entered();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&link)));
    (outcome, settle(link))
}

pub(crate) fn resume<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

fn settle(mut link: Link) -> Settlement {
    if roll_back(&link) {
        return Settlement::Clean(link);
    }
    if let Err(error) = link
        .conn
        .authorizer(None::<fn(AuthContext<'_>) -> Authorization>)
    {
        tracing::warn!(%error, "cannot clear the authorizer");
    }
    if roll_back(&link) {
        return Settlement::Poisoned(link);
    }
    match link.conn.close() {
        Ok(()) => Settlement::Closed,
        // An unfinalized statement keeps the handle alive, and with it any transaction.
        Err((conn, error))
            if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                && conn.is_autocommit() =>
        {
            Settlement::Closed
        }
        Err((_, error)) => {
            tracing::error!(%error, "cannot end the transaction; retiring its connection");
            Settlement::Unknown
        }
    }
}

/// Believes the connection's state, not ROLLBACK's result.
fn roll_back(link: &Link) -> bool {
    if !link.conn.is_autocommit()
        && let Err(error) = link.control("ROLLBACK")
    {
        tracing::warn!(%error, "ROLLBACK failed");
    }
    link.conn.is_autocommit()
}
