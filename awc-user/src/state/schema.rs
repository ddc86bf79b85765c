//! The state database's schema. A migration's position is its version, so only ever append.

use awc_sqlite_guard::Migrations;

pub(super) fn migrations() -> Migrations {
    Migrations::new().sql(
        "idempotency keys",
        "CREATE TABLE idempotency_keys (
             tenant_id TEXT NOT NULL,
             principal_id TEXT NOT NULL,
             operation TEXT NOT NULL,
             key TEXT NOT NULL,
             request_hash BLOB NOT NULL,
             response_blob BLOB,
             state TEXT NOT NULL CHECK (state IN ('running', 'done')),
             expires_at INTEGER NOT NULL, -- milliseconds since 1970
             PRIMARY KEY (tenant_id, principal_id, operation, key)
         ) STRICT;
         CREATE INDEX idempotency_keys_by_expiry ON idempotency_keys (expires_at);",
    )
}
