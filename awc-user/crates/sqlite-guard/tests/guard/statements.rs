//! SQL that would go around the guard.

use assert_matches::assert_matches;
use awc_sqlite_guard::{Database, Error, Reader, Result};

use crate::{LONG_MS, Site, insert, number, rows, with_table};

fn each_kind(check: impl Fn(&Site, &Database)) {
    for readers in [Some(2), Some(0), None] {
        let site = Site::new();
        let db = with_table(readers.map_or_else(Database::open_in_memory, |count| {
            awc_sqlite_guard::Options::new()
                .readers(count)
                .open(site.path(), &site.policy(0, LONG_MS))
        }));
        check(&site, &db);
        assert!(!site.join("escape").exists());
    }
}

fn run(reader: &Reader<'_>, sql: &str) -> Result<usize> {
    reader.query_all(sql, [], |_| Ok(())).map(|rows| rows.len())
}

fn never_allowed(site: &Site) -> Vec<String> {
    let escape = site.join("escape");
    let mut statements = vec![
        format!("ATTACH {escape:?} AS e"),
        format!("ATTACH '' || {escape:?} AS e"),
    ];
    statements
        .iter_mut()
        .for_each(|sql| *sql = sql.replace('"', "'"));
    statements.extend(
        [
            "PRAGMA journal_mode = OFF",
            "/* */ pRaGmA main.\"JOURNAL_MODE\"(delete)",
            "PRAGMA query_only = OFF",
            "EXPLAIN PRAGMA query_only = OFF",
            "SELECT 1; PRAGMA writable_schema = ON",
            "PRAGMA locking_mode = EXCLUSIVE",
            "PRAGMA wal_checkpoint",
            "PRAGMA wal_autocheckpoint = 0",
        ]
        .map(String::from),
    );
    statements
}

const TRANSACTION_CONTROL: [&str; 7] = [
    "COMMIT",
    "end",
    // The text under which the guard caches its own COMMIT.
    "COMMIT --guard\n",
    "ROLLBACK",
    "BEGIN",
    "SAVEPOINT s",
    "RELEASE guard",
];

fn vacuums(site: &Site) -> [String; 2] {
    [
        "VACUUM".into(),
        format!("VACUUM INTO '{}'", site.join("escape").display()),
    ]
}

#[test]
fn a_reader_cannot_write() {
    each_kind(|site, db| {
        // These now sit, already authorized, in the write connection's cache.
        let cached = ["INSERT INTO t VALUES (1)", "PRAGMA user_version = 7"];
        db.write(|tx| {
            cached
                .iter()
                .try_for_each(|sql| tx.execute(sql, []).map(drop))
        })
        .unwrap();
        let writes = [
            "WITH v AS (SELECT 1) INSERT INTO t SELECT * FROM v RETURNING x",
            "DROP TABLE t",
            "CREATE TEMP TABLE u (x)",
            "ANALYZE",
            "PRAGMA incremental_vacuum",
            "SELECT * FROM pragma_optimize",
        ];
        let fixed = cached.into_iter().chain(writes);
        let fixed = fixed.chain(TRANSACTION_CONTROL).map(String::from);
        for sql in fixed.chain(never_allowed(site)).chain(vacuums(site)) {
            let outcome = db.read(|reader| run(reader, &sql));
            assert_matches!(outcome, Err(Error::Forbidden(_)), "{sql}");
        }
        assert_eq!((rows(db), number(db, "PRAGMA user_version")), (1, 7));
        let read = db.read(|reader| run(reader, "PRAGMA table_info(t)"));
        assert_eq!(read.unwrap(), 1);
    });
}

#[test]
fn a_reader_can_search_virtual_tables_but_not_write_through_them() {
    each_kind(|_, db| {
        db.execute_script(
            "CREATE VIRTUAL TABLE words USING fts4; CREATE VIRTUAL TABLE boxes USING rtree(id, a, b);
             INSERT INTO words VALUES ('one'); INSERT INTO words VALUES ('two')",
        )
        .unwrap();
        let found = number(db, "SELECT count(*) FROM words WHERE words MATCH 'one'");
        assert_eq!(found, 1);
        assert_eq!(number(db, "SELECT count(*) FROM boxes"), 0);
        let optimize = "SELECT optimize(words) FROM words LIMIT 1";
        assert!(db.read(|reader| run(reader, optimize)).is_err());
        assert_eq!(number(db, "SELECT count(*) FROM words_segdir"), 2);
    });
}

#[test]
fn a_transaction_cannot_end_itself_or_reach_outside() {
    each_kind(|site, db| {
        db.execute_script("BEGIN; COMMIT").unwrap();
        let control = TRANSACTION_CONTROL
            .into_iter()
            .chain(["PRAGMA foreign_keys = OFF"]);
        let control = control.map(String::from);
        for sql in control.chain(never_allowed(site)) {
            let single = db.write(|tx| insert(tx).and_then(|_| run(tx, &sql)));
            assert_matches!(single, Err(Error::Forbidden(_)), "{sql}");
            let batch =
                db.write(|tx| tx.execute_batch(&format!("INSERT INTO t VALUES (1); {sql}")));
            assert_matches!(batch, Err(Error::Forbidden(_)), "{sql}");
        }
        for sql in vacuums(site) {
            assert!(db.write(|tx| tx.execute(&sql, [])).is_err());
        }
        assert_eq!(rows(db), 0);
    });
}

#[test]
fn a_script_cannot_reach_outside() {
    each_kind(|site, db| {
        for sql in never_allowed(site).into_iter().chain(vacuums(site)) {
            assert_matches!(db.execute_script(&sql), Err(Error::Forbidden(_)), "{sql}");
        }
    });
}

#[test]
fn a_script_commits_as_it_goes_and_leaves_nothing_behind() {
    each_kind(|_, db| {
        let script = "\u{feff}PRAGMA foreign_keys = OFF;\r\nINSERT INTO t VALUES (1);\r\nBEGIN; DELETE FROM t; -- end";
        assert_matches!(db.execute_script(script), Err(Error::OpenTransaction));
        assert_eq!(rows(db), 1);
        let pragma = "PRAGMA foreign_keys";
        let read = db.write(|tx| tx.query_row(pragma, [], |row| row.get::<_, bool>(0)));
        assert!(read.unwrap());
    });
}
