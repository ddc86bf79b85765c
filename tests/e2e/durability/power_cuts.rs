//! Tests that a workspace survives a power cut right after a checkpoint, with no sync by the tenant
//! or the test.

use crate::workspaces::checkpoints::tree::describe;
use crate::workspaces::rig::{ALICE, Rig};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume};

/// Scripts that run in turn in one workspace. A checkpoint and a power cut follow each.
const CHANGES: [&str; 4] = [
    "head -c 3M /dev/urandom >big; mkdir -p a/b; echo new >a/b/new; echo more >>link; rm notes
     ln -s big pointer",
    "head -c 1M /dev/urandom | dd of=big conv=notrunc status=none; mv src/main.c a/moved.c; mv src a/lib",
    "chmod 700 a/b; rm link",
    "touch -h -d 2001-01-01 pointer",
];

fn a_power_cut_keeps_what_was_checkpointed(fs: Fs) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, fs, 512 * MIB);
    // The store is on another filesystem, so that its syncs do not commit the state volume's
    // journal.
    let store = format!(
        "store.url = \"file://{}\"",
        sandbox.new_dir("store").display()
    );
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let mut rig = Rig::start(&sandbox, builder.config(&store), "");
    let root = rig.mount(ALICE, "job");
    for change in CHANGES {
        // With a checkpoint before the change, the one after it syncs only what the change touched.
        rig.awc(ALICE, &["checkpoint", "job"]);
        rig.sh(ALICE, "job", change);
        let saved = describe(&root, true);
        rig.awc(ALICE, &["checkpoint", "job"]);
        rig.daemon.cut_power(&volume);
        rig.daemon.restart();
        rig.wait_for_state("job", "mounted");
        assert_eq!(describe(&root, true), saved, "after {change}");
    }
    assert_eq!(rig.awc(ALICE, &["rm", "job"])["discarded"], false);
}

#[test]
fn on_ext4_a_power_cut_keeps_what_was_checkpointed() {
    a_power_cut_keeps_what_was_checkpointed(Fs::Ext4);
}

mod host {
    use super::*;
    use awc_tests::{eventually, run, tool};

    #[test]
    fn on_xfs_a_power_cut_keeps_what_was_checkpointed() {
        a_power_cut_keeps_what_was_checkpointed(Fs::Xfs);
    }

    #[test]
    fn on_btrfs_a_power_cut_keeps_what_was_checkpointed() {
        a_power_cut_keeps_what_was_checkpointed(Fs::Btrfs);
    }

    #[test]
    fn the_daemon_asks_for_notreelog_on_a_btrfs_state_volume_until_it_has_it() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, Fs::Btrfs, 512 * MIB);
        let builder = Daemon::builder().state_dir(volume.path().join("awc"));
        let daemon = builder.watch(&[]).start(&sandbox);
        let asks = || {
            daemon.awc(&["status"])["warnings"]
                .to_string()
                .contains("notreelog")
        };
        eventually("the daemon warns", asks);
        run(tool("mount")
            .args(["-o", "remount,notreelog"])
            .arg(volume.path()));
        eventually("the warning ends", || !asks());
    }
}
