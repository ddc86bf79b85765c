//! Settles a connection: ends any transaction that a piece of work left open, also after an error
//! or a panic. Callers keep the lease until the connection is settled.

use std::{
    panic::{self, AssertUnwindSafe},
    thread,
};

use rusqlite::{
    ErrorCode,
    hooks::{AuthContext, Authorization},
};

use crate::session::Session;

pub(crate) enum Settlement {
    /// The connection is in autocommit mode, and fit for reuse.
    Clean(Session),
    /// The connection is in autocommit mode, but only because its authorizer was cleared.
    Poisoned(Session),
    /// The connection was closed, which rolled the transaction back.
    Closed,
    /// The connection is still in its transaction and cannot be closed. It is never used again.
    Unknown,
}

/// Runs `work` and settles. The caller acts on the settlement, then gives the outcome to
/// [`resume`].
pub(crate) fn run<T>(
    session: Session,
    work: impl FnOnce(&Session) -> T,
) -> (thread::Result<T>, Settlement) {
    let _span = tracing::error_span!("sqlite", path = session.conn.path()).entered();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&session)));
    (outcome, settle(session))
}

pub(crate) fn resume<T>(outcome: thread::Result<T>) -> T {
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

fn settle(mut session: Session) -> Settlement {
    if roll_back(&session) {
        return Settlement::Clean(session);
    }
    let no_authorizer = None::<fn(AuthContext<'_>) -> Authorization>;
    if let Err(error) = session.conn.authorizer(no_authorizer) {
        tracing::warn!(%error, "cannot clear the authorizer");
    }
    if roll_back(&session) {
        return Settlement::Poisoned(session);
    }
    match session.conn.close() {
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

/// Returns whether the transaction is over, judging by the connection's state and not by ROLLBACK.
fn roll_back(session: &Session) -> bool {
    if !session.conn.is_autocommit()
        && let Err(error) = session.control("ROLLBACK")
    {
        tracing::warn!(%error, "ROLLBACK failed");
    }
    session.conn.is_autocommit()
}
