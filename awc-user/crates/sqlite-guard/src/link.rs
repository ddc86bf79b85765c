//! One raw connection and the rules on it. The connection never leaves this crate.

use std::cell::Cell;

use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::{Batch, Connection, ErrorCode};

use crate::guard::Guard;
use crate::rules::{Role, Rules};
use crate::{Error, Reader, Result, Transaction};

/// The guard's statements that run on every call, and so are cached.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    BeginRead,
    BeginWrite,
    Commit,
    Savepoint,
    Release,
}

/// Ends each [`Step`]'s text. The cache is keyed by text and a hit skips the authorizer, so a caller's
/// SQL may not end with this.
const OWN: &str = "--guard";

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
pub(crate) struct Link {
    pub(crate) conn: Connection,
    pub(crate) rules: Rules,
    /// Carries the rules for a caller's connection, whose own authorizer could not be put back once
    /// replaced. Statements are shown to this empty database before they run on the real one.
    pub(crate) examiner: Option<Connection>,
    query_only: Cell<bool>,
    doomed: Cell<bool>,
}

fn denied(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::AuthorizationForStatementDenied)
}

impl Link {
    pub(crate) fn own(mut conn: Connection) -> Result<Self> {
        let rules = Rules::default();
        rules.install(&mut conn)?;
        conn.set_prepared_statement_cache_capacity(128);
        Ok(Self {
            conn,
            rules,
            examiner: None,
            query_only: Cell::new(false),
            doomed: Cell::new(false),
        })
    }

    /// Takes over a caller's connection, changing nothing on it, and leaves `stand_in` in its place.
    pub(crate) fn borrow(conn: &mut Connection, stand_in: Connection) -> Result<Self> {
        let mut link = Self::own(Connection::open_in_memory()?)?;
        let real = std::mem::replace(conn, stand_in);
        link.examiner = Some(std::mem::replace(&mut link.conn, real));
        Ok(link)
    }

    pub(crate) fn step(&self, step: Step) -> Result<()> {
        self.rules.as_role(Role::Guard, || {
            self.conn.prepare_cached(step.sql())?.raw_execute()
        })?;
        Ok(())
    }

    /// Runs the guard's rarer SQL, uncached.
    pub(crate) fn control(&self, sql: &str) -> Result<()> {
        Ok(self
            .rules
            .as_role(Role::Guard, || self.conn.execute_batch(sql))?)
    }

    pub(crate) fn set_query_only(&self, on: bool) -> Result<()> {
        // Setting it expires every prepared statement, so do it only on a change.
        if self.query_only.get() != on {
            self.control(if on {
                "PRAGMA query_only = ON"
            } else {
                "PRAGMA query_only = OFF"
            })?;
            self.query_only.set(on);
        }
        Ok(())
    }

    pub(crate) fn forbidden(&self) -> Error {
        Error::Forbidden(self.rules.role().rule())
    }

    pub(crate) fn classify(&self, error: rusqlite::Error) -> Error {
        if denied(&error) {
            self.forbidden()
        } else {
            error.into()
        }
    }

    pub(crate) fn examine(&self, sql: &str) -> Result<()> {
        if sql.trim_end().ends_with(OWN) {
            return Err(self.forbidden());
        }
        match self.examiner.as_ref().map(|examiner| examiner.prepare(sql)) {
            Some(Err(error)) if denied(&error) => Err(self.forbidden()),
            _ => Ok(()),
        }
    }

    /// SQLite ends a transaction by itself on some errors. Later statements would each commit alone.
    pub(crate) fn still_open(&self) -> Result<()> {
        if self.conn.is_autocommit() || self.doomed.get() {
            Err(Error::RolledBack)
        } else {
            Ok(())
        }
    }

    /// Keeps the transaction from committing, when part of it could not be undone.
    pub(crate) fn doom(&self) {
        self.doomed.set(true);
    }

    fn begin(&self, step: Step) -> Result<()> {
        self.doomed.set(false);
        self.step(step)
    }

    pub(crate) fn run_all(&self, sql: &str) -> Result<()> {
        let mut batch = Batch::new(&self.conn, sql);
        while let Some(mut statement) = batch.next().map_err(|error| self.classify(error))? {
            if self.examiner.is_some() {
                self.examine(&statement.expanded_sql().ok_or_else(|| self.forbidden())?)?;
            }
            let mut rows = statement.query([])?;
            while rows.next().map_err(|error| self.classify(error))?.is_some() {}
        }
        Ok(())
    }

    /// A failure leaves the snapshot open for settlement to end.
    pub(crate) fn read<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Reader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(Step::BeginRead)?;
        let value = self
            .rules
            .as_role(Role::Reader, || body(&Reader::new(self)))?;
        // Not ROLLBACK, which would call a caller's rollback hook.
        if !self.conn.is_autocommit() {
            self.step(Step::Commit)?;
        }
        Ok(value)
    }

    /// Samples only once SQLite's write lock is held: the wait for it can be long.
    /// A failure leaves the transaction open for settlement to roll back.
    pub(crate) fn transact<T, E: From<Error>>(
        &self,
        guard: Option<&Guard>,
        body: impl FnOnce(&Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(Step::BeginWrite)?;
        guard.map_or(Ok(()), |guard| guard.admit(0))?;
        let value = self
            .rules
            .as_role(Role::Transaction, || body(&Transaction::new(self)))?;
        self.still_open()?;
        self.step(Step::Commit)?;
        Ok(value)
    }

    pub(crate) fn script(&self, sql: &str) -> Result<()> {
        let mut outcome = self.rules.as_role(Role::Script, || self.run_all(sql));
        if !self.conn.is_autocommit() {
            outcome = outcome.and(Err(Error::OpenTransaction));
            outcome = outcome.and(self.control("ROLLBACK"));
        }
        // A script that rebuilds a table turns these off, and may fail before it turns them on.
        outcome.and(self.control("PRAGMA foreign_keys = ON"))
    }
}
