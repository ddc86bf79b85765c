//! One raw SQLite connection with its authorizer. The connection never leaves this crate.

use std::cell::Cell;

use rusqlite::{Batch, Connection, ErrorCode, fallible_iterator::FallibleIterator};

use crate::{
    Error, Reader, Result, Transaction,
    authorizer::{Authorizer, Role},
    guard::Guard,
};

/// The guard's statements that run on every call, and so are cached.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    BeginRead,
    BeginWrite,
    Commit,
    Savepoint,
    Release,
}

/// The end of each [`Step`]'s text. The statement cache is keyed by text and a hit skips the
/// authorizer, so a caller's SQL may not end with this.
const GUARD_SUFFIX: &str = "--guard";

impl Step {
    fn sql(self) -> &'static str {
        match self {
            Self::BeginRead => "BEGIN --guard",
            Self::BeginWrite => "BEGIN IMMEDIATE --guard",
            Self::Commit => "COMMIT --guard",
            Self::Savepoint => "SAVEPOINT guard --guard",
            Self::Release => "RELEASE guard --guard",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) conn: Connection,
    pub(crate) authorizer: Authorizer,
    /// Carries the authorizer for a caller's connection, whose own could not be put back once it
    /// was replaced. Each statement is prepared on this empty database before it runs on the real
    /// one.
    pub(crate) sql_checker: Option<Connection>,
    query_only: Cell<bool>,
    must_roll_back: Cell<bool>,
}

fn denied(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::AuthorizationForStatementDenied)
}

impl Session {
    pub(crate) fn own(mut conn: Connection) -> Result<Self> {
        let authorizer = Authorizer::default();
        authorizer.install(&mut conn)?;
        conn.set_prepared_statement_cache_capacity(128);
        Ok(Self {
            conn,
            authorizer,
            sql_checker: None,
            query_only: Cell::new(false),
            must_roll_back: Cell::new(false),
        })
    }

    /// Takes over a caller's connection, changing nothing on it, and leaves `stand_in` in its place.
    pub(crate) fn borrow(conn: &mut Connection, stand_in: Connection) -> Result<Self> {
        let mut session = Self::own(Connection::open_in_memory()?)?;
        let real = std::mem::replace(conn, stand_in);
        session.sql_checker = Some(std::mem::replace(&mut session.conn, real));
        Ok(session)
    }

    pub(crate) fn step(&self, step: Step) -> Result<()> {
        self.authorizer.as_role(Role::Guard, || {
            self.conn.prepare_cached(step.sql())?.raw_execute()
        })?;
        Ok(())
    }

    /// Runs the guard's rarer SQL, uncached.
    pub(crate) fn control(&self, sql: &str) -> Result<()> {
        let execute = || self.conn.execute_batch(sql);
        Ok(self.authorizer.as_role(Role::Guard, execute)?)
    }

    pub(crate) fn set_query_only(&self, on: bool) -> Result<()> {
        // Setting the pragma expires every prepared statement, so it is set only on a change.
        if self.query_only.get() != on {
            let (enable, disable) = ("PRAGMA query_only = ON", "PRAGMA query_only = OFF");
            self.control(if on { enable } else { disable })?;
            self.query_only.set(on);
        }
        Ok(())
    }

    pub(crate) fn forbidden(&self) -> Error {
        Error::Forbidden(self.authorizer.role().rule())
    }

    pub(crate) fn classify(&self, error: rusqlite::Error) -> Error {
        if denied(&error) {
            self.forbidden()
        } else {
            error.into()
        }
    }

    pub(crate) fn check_sql(&self, sql: &str) -> Result<()> {
        if sql.trim_end().ends_with(GUARD_SUFFIX) {
            return Err(self.forbidden());
        }
        match self.sql_checker.as_ref().map(|conn| conn.prepare(sql)) {
            Some(Err(error)) if denied(&error) => Err(self.forbidden()),
            _ => Ok(()),
        }
    }

    /// Fails if SQLite has rolled back by itself, after which each statement would commit alone.
    pub(crate) fn still_open(&self) -> Result<()> {
        if self.conn.is_autocommit() || self.must_roll_back.get() {
            Err(Error::RolledBack)
        } else {
            Ok(())
        }
    }

    /// Keeps the transaction from committing, when part of it could not be undone.
    pub(crate) fn forbid_commit(&self) {
        self.must_roll_back.set(true);
    }

    fn begin(&self, step: Step) -> Result<()> {
        self.must_roll_back.set(false);
        self.step(step)
    }

    pub(crate) fn run_all(&self, sql: &str) -> Result<()> {
        let mut batch = Batch::new(&self.conn, sql);
        while let Some(mut statement) = batch.next().map_err(|error| self.classify(error))? {
            if self.sql_checker.is_some() {
                self.check_sql(&statement.expanded_sql().ok_or_else(|| self.forbidden())?)?;
            }
            let mut rows = statement.query([])?;
            while rows.next().map_err(|error| self.classify(error))?.is_some() {}
        }
        Ok(())
    }

    /// A failure leaves the read transaction open, for [`settle`](crate::settle) to end.
    pub(crate) fn read<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Reader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(Step::BeginRead)?;
        let read = || body(&Reader::new(self));
        let value = self.authorizer.as_role(Role::Reader, read)?;
        // Not ROLLBACK, which would call a caller's rollback hook.
        if !self.conn.is_autocommit() {
            self.step(Step::Commit)?;
        }
        Ok(value)
    }

    /// Samples free space only once SQLite's write lock is held, as the wait for it can be long. A
    /// failure leaves the transaction open, for [`settle`](crate::settle) to roll back.
    pub(crate) fn transact<T, E: From<Error>>(
        &self,
        guard: Option<&Guard>,
        body: impl FnOnce(&Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(Step::BeginWrite)?;
        guard.map_or(Ok(()), |guard| guard.admit(0))?;
        let write = || body(&Transaction::new(self));
        let value = self.authorizer.as_role(Role::Transaction, write)?;
        self.still_open()?;
        self.step(Step::Commit)?;
        Ok(value)
    }

    pub(crate) fn script(&self, sql: &str) -> Result<()> {
        let mut outcome = self.authorizer.as_role(Role::Script, || self.run_all(sql));
        if !self.conn.is_autocommit() {
            outcome = outcome.and(Err(Error::OpenTransaction));
            outcome = outcome.and(self.control("ROLLBACK"));
        }
        // A script that rebuilds a table turns foreign keys off, and may fail before it turns them
        // on.
        outcome.and(self.control("PRAGMA foreign_keys = ON"))
    }
}
