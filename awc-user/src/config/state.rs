//! Reads `[state]`, the settings of the SQLite guard on the state database.

use std::path::Path;

use super::{Invalid, Section};
use crate::state::Settings;

pub(super) fn read(section: &Section<'_>, state_dir: &Path) -> Result<Settings, Invalid> {
    let reserve = section.optional_size("disk_reserve_bytes")?;
    let deadline = section.optional::<u64>("disk_guard_deadline_ms")?;
    let guard = awc_sqlite_guard::Settings::new()
        .disk_reserve_bytes(reserve)
        .disk_guard_deadline_ms(deadline)
        .lock_dir(state_dir.join("locks"));
    // This checks the guard's environment variables too, and its message names the one at fault.
    if let Err(error) = guard.resolve() {
        let key = match error.to_string().to_lowercase().contains("deadline") {
            true => "disk_guard_deadline_ms",
            false => "disk_reserve_bytes",
        };
        return Err(section.invalid(key, error));
    }
    let least = 64 << 10;
    let wal_max_bytes = section.size("wal_max_bytes", 256 << 20, least..=1 << 40)?;
    let target = wal_max_bytes.min(4 << 20);
    Ok(Settings {
        path: state_dir.join("db/state.db"),
        guard,
        wal_target_bytes: section.size("wal_target_bytes", target, least..=wal_max_bytes)?,
        wal_max_bytes,
    })
}
