//! Which SQL a caller may prepare. SQLite's own parser applies the rules, through its authorizer,
//! so comments, case and table-valued pragmas cannot hide a statement from them.

use std::sync::{Arc, Mutex};

use rusqlite::{
    Connection, ffi,
    hooks::{AuthAction, AuthContext, Authorization},
};

use crate::semaphore::lock;

/// Pragmas whose argument only names what to inspect.
const READ_ONLY: &[&str] = &[
    "foreign_key_check",
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
    "quick_check",
    "table_info",
    "table_list",
    "table_xinfo",
];
/// Pragmas that act even without an argument.
const ACTIVE_WITHOUT_ARGUMENT: &[&str] = &["incremental_vacuum", "optimize", "wal_checkpoint"];
/// Pragmas whose effect ends with the transaction, or rolls back with it.
const TRANSACTIONAL: &[&str] = &[
    "application_id",
    "defer_foreign_keys",
    "incremental_vacuum",
    "optimize",
    "user_version",
];
/// Pragmas that tune the write connection and leave locking, journalling and durability alone.
const TUNING: &[&str] = &[
    "auto_vacuum",
    "cache_size",
    "foreign_keys",
    "max_page_count",
    "page_size",
];

/// Whose SQL is running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Guard,
    Reader,
    Transaction,
    Script,
}

impl Role {
    fn allows(self, action: AuthAction<'_>) -> bool {
        match action {
            _ if self == Self::Guard => true,
            // VACUUM attaches its target, so this stops it too, with or without INTO.
            AuthAction::Attach { .. }
            | AuthAction::Detach { .. }
            | AuthAction::Unknown {
                code: ffi::SQLITE_ATTACH | ffi::SQLITE_DETACH,
                ..
            } => false,
            AuthAction::Transaction { .. } | AuthAction::Savepoint { .. } => self == Self::Script,
            AuthAction::Pragma {
                pragma_name,
                pragma_value,
            } => {
                let among =
                    |names: &[&str]| names.iter().any(|n| n.eq_ignore_ascii_case(pragma_name));
                (pragma_value.is_none() && !among(ACTIVE_WITHOUT_ARGUMENT))
                    || among(READ_ONLY)
                    || (self != Self::Reader && among(TRANSACTIONAL))
                    || (self == Self::Script && among(TUNING))
            }
            // A reader's writes are refused after preparing and by `query_only`, not here: virtual
            // tables prepare writes of their own merely on being opened.
            _ => true,
        }
    }

    pub(crate) fn rule(self) -> &'static str {
        match self {
            Self::Guard => "the connection's own authorizer denied it",
            Self::Reader => {
                "a reader cannot write, attach, change a PRAGMA or end its snapshot; use write"
            }
            Self::Transaction => {
                "a transaction cannot contain BEGIN, COMMIT, ROLLBACK, SAVEPOINT, ATTACH or a PRAGMA \
                 that outlasts it; return from the closure, or use savepoint or execute_script"
            }
            Self::Script => {
                "a script cannot attach, vacuum, checkpoint, or change locking or journalling; use \
                 vacuum, checkpointer or set_journal_mode"
            }
        }
    }
}

/// The role in force on one connection.
#[derive(Clone, Debug, Default)]
pub(crate) struct Authorizer(Arc<Mutex<Role>>);

impl Authorizer {
    pub(crate) fn install(&self, conn: &mut Connection) -> rusqlite::Result<()> {
        let authorizer = self.clone();
        conn.authorizer(Some(move |context: AuthContext<'_>| {
            if authorizer.role().allows(context.action) {
                Authorization::Allow
            } else {
                Authorization::Deny
            }
        }))
    }

    pub(crate) fn role(&self) -> Role {
        *lock(&self.0)
    }

    pub(crate) fn as_role<T>(&self, role: Role, work: impl FnOnce() -> T) -> T {
        struct Restore<'r>(&'r Authorizer, Role);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                *lock(&self.0.0) = self.1;
            }
        }
        let _restore = Restore(self, std::mem::replace(&mut *lock(&self.0), role));
        work()
    }
}
