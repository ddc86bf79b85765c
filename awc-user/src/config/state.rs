//! `[state]`: the guard on the daemon's own database.

use std::path::Path;

use super::{
    section::{Invalid, Section},
    values::Size,
};
use crate::state::Settings;

pub(super) fn read(section: &Section<'_>, state_dir: &Path) -> Result<Settings, Invalid> {
    let reserve = section.optional("disk_reserve_bytes")?;
    let deadline = section.optional::<u64>("disk_guard_deadline_ms")?;
    let guard = awc_sqlite_guard::Settings::new()
        .disk_reserve_bytes(reserve.map(|Size(bytes)| bytes))
        .disk_guard_deadline_ms(deadline)
        .lock_dir(state_dir.join("locks"));
    // The environment is checked here too, and the guard's message names the variable at fault.
    guard.resolve().map_err(|error| {
        let is_deadline = error.to_string().to_lowercase().contains("deadline");
        match is_deadline {
            true => section.invalid("disk_guard_deadline_ms", error),
            false => section.invalid("disk_reserve_bytes", error),
        }
    })?;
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
