//! The schema that `events.db` and `audit.db` share. A migration's position is its version, so only
//! ever append. The SQL is stored as written; "place" in it means a sequence number.

use awc_sqlite_guard::Migrations;

pub(super) fn migrations() -> Migrations {
    Migrations::new().sql(
        "streams and usage",
        "CREATE TABLE marks (
             began INTEGER NOT NULL, -- the place before which this database knows nothing
             stored INTEGER NOT NULL, -- the last place that it has taken
             usage_rows INTEGER NOT NULL
         ) STRICT;
         INSERT INTO marks VALUES (0, 0, 0);
         CREATE TABLE streams (
             id INTEGER PRIMARY KEY,
             tenant TEXT NOT NULL,
             kind TEXT NOT NULL,
             messages INTEGER NOT NULL DEFAULT 0,
             bytes INTEGER NOT NULL DEFAULT 0,
             first_at INTEGER NOT NULL DEFAULT 0, -- times are milliseconds since 1970
             last_at INTEGER NOT NULL DEFAULT 0,
             last_seq INTEGER NOT NULL DEFAULT 0,
             cut_seq INTEGER NOT NULL DEFAULT 0, -- the last place that was trimmed or expired
             UNIQUE (tenant, kind)
         ) STRICT;
         CREATE TABLE messages (
             stream INTEGER NOT NULL,
             seq INTEGER NOT NULL,
             at INTEGER NOT NULL,
             bytes INTEGER NOT NULL,
             indexed TEXT, -- the operation again, in the streams that are its index
             operation TEXT,
             action TEXT NOT NULL,
             message TEXT NOT NULL,
             data TEXT NOT NULL,
             payload_bytes INTEGER NOT NULL,
             spill TEXT,
             payload TEXT,
             PRIMARY KEY (stream, seq)
         ) STRICT, WITHOUT ROWID;
         CREATE INDEX messages_by_operation ON messages (indexed) WHERE indexed IS NOT NULL;
         CREATE TABLE usage (
             until INTEGER NOT NULL, -- the end of the period
             tenant TEXT NOT NULL,
             dirtied INTEGER NOT NULL,
             written INTEGER NOT NULL,
             allocated INTEGER NOT NULL,
             read INTEGER NOT NULL,
             stalled_ms INTEGER NOT NULL,
             cached INTEGER NOT NULL,
             stored INTEGER NOT NULL,
             PRIMARY KEY (until, tenant)
         ) STRICT, WITHOUT ROWID;",
    )
}
