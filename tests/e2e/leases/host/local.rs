//! Tests resuming workspaces and the grace period of unmounted uppers, with a directory as the
//! store.

use crate::leases::{
    import, lease, listed, mount, read, refused, snapshot, start, start_on, write,
};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use std::fs;

#[test]
fn resuming_keeps_unsaved_changes_and_drops_saved_ones() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let store = sandbox.new_dir("store");
    let [a, b] = [(); 2].map(|()| start_on(&sandbox, &store, ""));
    let upper = a.state_dir().join("workspaces/default/job/upper");
    import(&sandbox, &a, "base");
    write(&mount(&a, &["base", "--name=job"]), "work", "first");
    let head = snapshot(&a.awc(&["checkpoint", "job"]));
    a.awc(&["unmount", "job"]);
    let job = mount(&a, &["--name=job"]);
    assert_eq!(listed(&a, "job")["snapshot"], head);
    assert_eq!(fs::read_dir(&upper).unwrap().count(), 0);
    assert_eq!(read(&job, "work"), "first");

    // Host `a` can still resume its unsaved changes after `b` has mounted the workspace without a
    // checkpoint.
    write(&job, "work", "unsaved");
    assert_eq!(
        read(&mount(&b, &["--name=job", "--read-only"]), "work"),
        "first"
    );
    b.awc(&["unmount", "job"]);
    a.awc(&["unmount", "job"]);
    mount(&b, &["--name=job"]);
    refused(&a, &["mount", "--name=job"], "is in use on");
    b.awc(&["unmount", "job"]);
    assert_eq!(read(&mount(&a, &["--name=job"]), "work"), "unsaved");
    a.awc(&["unmount", "job"]);

    write(&mount(&b, &["--name=job"]), "work", "b's");
    b.awc(&["checkpoint", "job"]);
    b.awc(&["unmount", "job"]);
    refused(&a, &["mount", "--name=job"], "--save-as");
    assert_eq!(read(&upper, "work"), "unsaved");
    a.awc(&["checkpoint", "job", "--save-as=mine"]);
    assert_eq!(read(&mount(&a, &["--name=job"]), "work"), "b's");
    assert_eq!(
        read(&mount(&b, &["mine", "--name=mine"]), "work"),
        "unsaved"
    );
}

#[test]
fn the_grace_deletes_only_what_the_store_still_has() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let a = start(
        &sandbox,
        Daemon::builder(),
        "checkpoint.preserve_local_grace_seconds = 1",
    );
    import(&sandbox, &a, "base");
    let names = ["aside", "changed", "orphan", "saved"];
    let [aside, changed, orphan, _] = names.map(|name| {
        let path = mount(&a, &["base", "--name", name]);
        write(&path, "work", name);
        a.awc(&["checkpoint", name]);
        path
    });
    write(&changed, "more", "unsaved");
    write(&aside, "more", "not in the head");
    a.awc(&["checkpoint", "aside", "--save-as=kept"]);
    write(&orphan, "more", "later");
    a.awc(&["checkpoint", "orphan", "--save-as=gone"]);
    a.awc(&["snapshot", "rm", "gone"]);
    names
        .iter()
        .for_each(|name| drop(a.awc(&["unmount", name])));

    eventually("the last one's upper is deleted", || {
        listed(&a, "saved").is_null()
    });
    refused(&a, &["rm", "orphan"], "--discard");
    assert_eq!(read(&mount(&a, &["--name=saved"]), "work"), "saved");
    assert_eq!(read(&mount(&a, &["--name=changed"]), "more"), "unsaved");
    assert_eq!(read(&mount(&a, &["--name=orphan"]), "more"), "later");
    assert_eq!(
        read(&mount(&a, &["--name=aside"]), "more"),
        "not in the head"
    );

    // With its name removed, the snapshot is kept only because it is the workspace's head. `rm`
    // would end that, and so lose the changes.
    a.awc(&["checkpoint", "changed", "--name=head"]);
    a.awc(&["snapshot", "rm", "head"]);
    refused(&a, &["rm", "changed"], "--discard");
}

#[test]
fn what_a_full_store_could_not_take_is_made_up_for_after_a_restart() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let mut a = start_on(&sandbox, volume.path(), "");
    import(&sandbox, &a, "base");
    mount(&a, &["base", "--name=kept"]);
    mount(&a, &["base", "--name=gone"]);
    volume.fill_to(0);
    a.awc(&["unmount", "kept"]);
    a.awc(&["rm", "gone"]);
    assert_eq!(a.awc(&["lease"])["leases"].as_array().unwrap().len(), 2);
    assert_eq!(lease(&a, "kept")["state"], "ACTIVE");

    a.restart();
    volume.fill_to(32 * MIB);
    eventually("the lease is released", || {
        lease(&a, "kept")["state"] == "RELEASED"
    });
    let pins = volume.path().join("tenants/default/pins");
    eventually("one pin is left", || {
        fs::read_dir(&pins).unwrap().count() == 1
    });
    refused(&a, &["lease", "show", "gone"], "no workspace gone");
}

#[test]
fn a_lease_that_could_not_be_renewed_in_time_stops_the_start() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    for (toml, key) in [
        ("lease.expiry_seconds = 30", "lease.expiry_seconds"),
        (
            "lease.renew_interval_seconds = 90",
            "lease.renew_interval_seconds",
        ),
        (
            "lease.disconnected_grace_seconds = 0",
            "lease.disconnected_grace_seconds",
        ),
    ] {
        let mut daemon = Daemon::builder().config(toml).spawn(&sandbox);
        assert!(!daemon.wait().success());
        assert!(daemon.log().contains(key), "{}", daemon.log());
    }
}
