//! What a caller's closure is given. These types borrow from the call that holds the lease, and
//! hand out neither the connection nor a cursor, so nothing can still be running when it ends.

use std::{
    ops::Deref,
    panic::{self, AssertUnwindSafe},
};

use rusqlite::{CachedStatement, OptionalExtension, Params, Row};

use crate::{
    Error, Result,
    authorizer::Role,
    session::{Session, Step},
    settle,
};

/// One consistent snapshot of the database. SQL that would write is refused.
///
/// A reader has no `execute`:
///
/// ```compile_fail,E0599
/// # let db = awc_sqlite_guard::Database::open_in_memory().unwrap();
/// db.read(|reader| reader.execute("DELETE FROM t", []));
/// ```
#[derive(Debug)]
pub struct Reader<'c> {
    session: &'c Session,
}

impl<'c> Reader<'c> {
    pub(crate) fn new(session: &'c Session) -> Self {
        Self { session }
    }

    /// Prepares one statement, or takes it from the connection's cache.
    pub fn prepare(&self, sql: &str) -> Result<Statement<'_>> {
        let session = self.session;
        session.check_sql(sql)?;
        let prepared = session.conn.prepare_cached(sql);
        let inner = prepared.map_err(|error| session.classify(error))?;
        if session.authorizer.role() == Role::Reader && !inner.readonly() {
            return Err(session.forbidden());
        }
        Ok(Statement { session, inner })
    }

    /// Prepares `sql` and calls [`Statement::query_row`].
    pub fn query_row<T>(
        &self,
        sql: &str,
        params: impl Params,
        map: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.prepare(sql)?.query_row(params, map)
    }

    /// Prepares `sql` and calls [`Statement::query_optional`].
    pub fn query_optional<T>(
        &self,
        sql: &str,
        params: impl Params,
        map: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.prepare(sql)?.query_optional(params, map)
    }

    /// Prepares `sql` and calls [`Statement::query_all`].
    pub fn query_all<T>(
        &self,
        sql: &str,
        params: impl Params,
        map: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.prepare(sql)?.query_all(params, map)
    }
}

/// An admitted write transaction. It commits if its closure returns `Ok`, and otherwise rolls back.
///
/// It has every method of [`Reader`], through which `RETURNING` rows are read. It cannot leave its
/// closure:
///
/// ```compile_fail,E0521
/// # use awc_sqlite_guard::{Database, Error};
/// # let db = Database::open_in_memory().unwrap();
/// let mut kept = None;
/// db.write(|tx| Ok::<_, Error>(kept = Some(tx)));
/// ```
///
/// Nor does it lead to the raw connection:
///
/// ```compile_fail,E0308
/// # use awc_sqlite_guard::{Database, Error, rusqlite::Connection};
/// # let db = Database::open_in_memory().unwrap();
/// db.write(|tx| {
///     let raw: &Connection = tx;
///     Ok::<_, Error>(())
/// });
/// ```
#[derive(Debug)]
pub struct Transaction<'c>(Reader<'c>);

impl<'c> Deref for Transaction<'c> {
    type Target = Reader<'c>;

    fn deref(&self) -> &Reader<'c> {
        &self.0
    }
}

impl<'c> Transaction<'c> {
    pub(crate) fn new(session: &'c Session) -> Self {
        Self(Reader { session })
    }

    pub(crate) fn session(&self) -> &Session {
        self.0.session
    }

    /// Runs one statement and returns the number of rows it changed.
    pub fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.prepare(sql)?.execute(params)
    }

    /// Runs statements separated by semicolons, stopping at the first failure.
    pub fn execute_batch(&self, sql: &str) -> Result<()> {
        self.session().still_open()?;
        self.session().run_all(sql)
    }

    /// The rowid of the latest successful insert on this connection.
    pub fn last_insert_rowid(&self) -> i64 {
        self.session().conn.last_insert_rowid()
    }

    /// Runs `body`, and undoes only its changes if it fails or panics.
    pub fn savepoint<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let session = self.session();
        session.still_open()?;
        session.step(Step::Savepoint)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let value = body(self)?;
            session.still_open()?;
            session.step(Step::Release)?;
            Ok(value)
        }));
        if !matches!(outcome, Ok(Ok(_)))
            && session.still_open().is_ok()
            && session.control("ROLLBACK TO guard; RELEASE guard").is_err()
        {
            session.forbid_commit();
        }
        settle::resume(outcome)
    }
}

/// A prepared statement. It returns to the cache when dropped, and cannot outlive the lease:
///
/// ```compile_fail,E0521
/// # use awc_sqlite_guard::{Database, Error};
/// # let db = Database::open_in_memory().unwrap();
/// let mut kept = None;
/// db.write(|tx| Ok::<_, Error>(kept = Some(tx.prepare("DELETE FROM t")?)));
/// ```
pub struct Statement<'t> {
    session: &'t Session,
    inner: CachedStatement<'t>,
}

impl std::fmt::Debug for Statement<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

impl<'t> Statement<'t> {
    fn run<T>(
        &mut self,
        step: impl FnOnce(&mut CachedStatement<'t>) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.session.still_open()?;
        step(&mut self.inner).map_err(|error| self.session.classify(error))
    }

    /// Runs the statement and returns the number of rows it changed.
    pub fn execute(&mut self, params: impl Params) -> Result<usize> {
        self.run(|inner| inner.execute(params))
    }

    /// Maps the first row. It is an error if there is none.
    pub fn query_row<T>(
        &mut self,
        params: impl Params,
        map: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.run(|inner| inner.query_row(params, map))
    }

    /// Maps the first row, if there is one.
    pub fn query_optional<T>(
        &mut self,
        params: impl Params,
        map: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.run(|inner| inner.query_row(params, map).optional())
    }

    /// Maps and collects every row.
    pub fn query_all<T>(
        &mut self,
        params: impl Params,
        map: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.run(|inner| inner.query_map(params, map)?.collect())
    }

    /// Streams rows to `visit`, until they end or it fails.
    pub fn for_each<E: From<Error>>(
        &mut self,
        params: impl Params,
        mut visit: impl FnMut(&Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.run(|inner| {
            let mut rows = inner.query(params)?;
            while let Some(row) = rows.next()? {
                if let Err(error) = visit(row) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(()))
        })?
    }
}
