//! Tests checkpoints, and the other commands that read a workspace: `export`, `diff` and `log`.

mod host;
pub(crate) mod tree;

use super::rig::{ALICE, Rig, path};
use awc_tests::{Daemon, DaemonBuilder, Fs, MIB, Sandbox, Volume};
use serde_json::Value;
use std::path::PathBuf;

/// Configures a daemon with its state on ext4, where a checkpoint trusts ctimes to show changes.
fn on_disk(sandbox: &Sandbox) -> (Volume, DaemonBuilder) {
    let volume = Volume::new(sandbox, Fs::Ext4, 512 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    (volume, builder)
}

impl Rig<'_> {
    /// Mounts the snapshot that one of alice's checkpoints made, as a new workspace.
    #[track_caller]
    fn fork(&self, receipt: &Value) -> PathBuf {
        let id = receipt["snapshot"].as_str().unwrap();
        path(&self.awc(ALICE, &["mount", id, "--name", &id[..16]]))
    }

    #[track_caller]
    fn has_unsaved(&self, name: &str) -> bool {
        self.wait_for(name, |_| true)["changed"] == true
    }

    #[track_caller]
    pub(crate) fn log(&self, of: &str) -> Vec<Value> {
        let log = self.awc(ALICE, &["log", of]);
        let snapshots = log["snapshots"].as_array().unwrap().iter();
        snapshots.map(|entry| entry["snapshot"].clone()).collect()
    }
}

#[test]
fn a_checkpoint_equals_the_workspace_and_lets_it_be_removed() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    let live = rig.mount(ALICE, "job");
    rig.sh(
        ALICE,
        "job",
        "echo more >> link; rm link notes; mv src lib; echo new > new",
    );
    rig.refused(ALICE, &["rm", "job"], 1, "awc checkpoint job");

    let saved = rig.awc(ALICE, &["checkpoint", "job"]);
    assert_eq!(saved["point_in_time"], true);
    let fork = rig.fork(&saved);
    assert_eq!(super::rig::read(fork.join("lib/link")), "linkedmore\n");
    assert_eq!(tree::describe(&fork, true), tree::describe(&live, true));
    assert_eq!(rig.awc(ALICE, &["rm", "job"])["discarded"], false);
}
