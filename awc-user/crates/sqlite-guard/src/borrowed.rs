//! Migrations on a caller's own connection. The guard swaps that connection for an inert one while
//! it works, so that a connection in an unknown state is never handed back.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rusqlite::{
    Connection, FileControl, MAIN_DB,
    hooks::{AuthContext, Authorization},
};

use crate::{
    Error, Migrations, Phase, Policy, Result,
    guard::{DatabaseFile, Guard, Location},
    session::Session,
    settle::{self, Settlement},
    volume,
};

/// SQLite numbers `main` and `temp` first.
const FIRST_ATTACHED: usize = 2;

impl Migrations {
    /// Like [`Database::migrate`](crate::Database::migrate), on a connection that the caller opened.
    ///
    /// Success leaves the connection's hooks, pragmas and timeouts as they were. A connection that
    /// is in a transaction or has a database attached is refused untouched. If a rollback fails,
    /// the connection's authorizer is cleared. After [`Error::ConnectionClosed`] or
    /// [`Error::WriterSettlementUnknown`], `conn` refuses every statement: discard it.
    ///
    /// A connection made by `Connection::from_handle` is not supported, as it cannot be closed.
    pub fn run_on(&self, conn: &mut Connection, policy: &Policy) -> Result<usize> {
        if !conn.is_autocommit() || conn.is_busy() {
            return Err(Error::OpenTransaction);
        }
        if conn.db_name(FIRST_ATTACHED).is_ok() {
            return Err(Error::Forbidden(
                "an attached database is outside the guard; detach it first",
            ));
        }
        let path = PathBuf::from(conn.path().ok_or_else(|| {
            let cause = io::Error::other("the connection's path is not UTF-8; use Database::open");
            Phase::Identity.error(Path::new(""), cause)
        })?);
        let read_only = conn.is_readonly(MAIN_DB)?;
        let unguarded = read_only || path.as_os_str().is_empty();
        let guard = (!unguarded).then(|| guard(conn, &path, policy));
        let guard = guard.transpose()?;

        let mut version = with_borrowed(conn, |session| {
            session.read(|reader| self.version(reader, &path))
        })?;
        while version < self.latest() {
            if read_only {
                return Err(Error::ReadOnly);
            }
            let _lease = guard.as_ref().map(Guard::lease).transpose()?;
            version = with_borrowed(conn, |session| {
                session.transact(guard.as_ref(), |tx| self.advance(tx, &path))
            })?;
        }
        Ok(version)
    }
}

fn guard(conn: &Connection, path: &Path, policy: &Policy) -> Result<Guard> {
    let file = DatabaseFile::new(Location::find(path)?)?;
    // Only SQLite knows which file the caller opened under this name.
    let mut moved = 0;
    conn.file_control(Some(MAIN_DB), FileControl::HasMoved(&mut moved))?;
    if moved != 0 {
        return Err(volume::replaced(path));
    }
    Guard::new(Arc::new(file), policy)
}

fn with_borrowed(
    conn: &mut Connection,
    work: impl FnOnce(&Session) -> Result<usize>,
) -> Result<usize> {
    let mut inert = Connection::open_in_memory()?;
    inert.authorizer(Some(|_: AuthContext<'_>| Authorization::Deny))?;
    let (outcome, settlement) = settle::run(Session::borrow(conn, inert)?, work);
    settle::resume(match settlement {
        Settlement::Clean(session) | Settlement::Poisoned(session) => {
            *conn = session.conn;
            outcome
        }
        Settlement::Closed => outcome.map(|result| {
            let cause = result.err().unwrap_or(Error::RolledBack);
            Err(Error::ConnectionClosed(Box::new(cause)))
        }),
        Settlement::Unknown => outcome.map(|_| Err(Error::WriterSettlementUnknown)),
    })
}
