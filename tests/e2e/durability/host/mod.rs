//! Tests of durability that run on the host, and the helpers that they share.

mod changes;
mod lost_objects;
mod other_store;
mod slow_store;

use crate::workspaces::rig::{ALICE, Rig};
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

/// Returns the paths of alice's objects in the default store's directory `kind`, such as `packs`.
fn objects(rig: &Rig<'_>, kind: &str) -> BTreeSet<PathBuf> {
    let directory = rig
        .daemon
        .state_dir()
        .join("store/tenants/alice")
        .join(kind);
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[track_caller]
fn checkpoint(rig: &Rig<'_>, workspace: &str) -> String {
    let receipt = rig.awc(ALICE, &["checkpoint", workspace]);
    receipt["snapshot"].as_str().unwrap().into()
}

/// Restarts the daemon with its cache deleted, so that every read reaches the store.
fn reboot_with_no_cache(rig: &mut Rig<'_>) {
    rig.daemon.shut_down();
    fs::remove_dir_all(rig.daemon.state_dir().join("cache")).unwrap();
    rig.daemon.restart();
}
