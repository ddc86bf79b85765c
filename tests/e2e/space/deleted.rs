//! Files that are deleted and still take space.

use super::{FILESYSTEMS, entry, holding, mebibytes, sh, space, volume, watching};
use crate::support::items;
use crate::workspaces::rig::{ALICE, Rig};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, run};
use std::fs;

#[test]
fn a_deleted_log_is_listed_once_with_its_holder_until_it_is_closed() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = FILESYSTEMS.map(|fs| volume(&sandbox, fs));
    let cgroup = sandbox.cgroup("web");
    let script = "exec 3>app.log 4<app.log 5>'kept (deleted)' 6>linked
        head -c 20M /dev/zero >&3; echo x >&5; ln linked other; rm app.log linked";
    let holders = (volumes.each_ref()).map(|volume| holding(&cgroup, volume.path(), script));
    let builder = Daemon::builder().watch(&volumes.each_ref());
    let daemon = builder.tenant("web", &cgroup).start(&sandbox);

    for (volume, holder) in volumes.iter().zip(holders) {
        volume.sync();
        let found = space(&daemon, volume.path());
        assert_eq!(items(&found["deleted_open"]).len(), 1, "{found:#}");
        let log = entry(&found, "deleted_open", volume.path().join("app.log"));
        assert_eq!(log["pid"], holder.id());
        assert_eq!([&log["command"], &log["tenant"]], ["sleep", "web"]);
        // XFS may have preallocated beyond the end of a file that is still open.
        assert!((20..=40).contains(&mebibytes(&log["bytes"])), "{log}");
        let explained = found["walk"]["bytes"].as_u64().unwrap() + log["bytes"].as_u64().unwrap();
        assert_eq!(
            found["unexplained_bytes"],
            found["used_bytes"].as_u64().unwrap() - explained
        );
        let text = run(&mut daemon.client(&["space", volume.name()]));
        assert!(
            text.contains(&format!("{}  sleep    web", holder.id())),
            "{text}"
        );

        drop(holder);
        let found = space(&daemon, volume.path());
        assert!(items(&found["deleted_open"]).is_empty(), "{found:#}");
    }
}

#[test]
fn a_deleted_file_is_found_through_a_mapping_and_through_a_containers_overlay() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, other) = (volume(&sandbox, Fs::Ext4), volume(&sandbox, Fs::Ext4));
    let daemon = watching(&sandbox, &[&volume, &other]);
    let (cgroup, program) = (sandbox.cgroup("box"), volume.path().join("sleep"));
    run(&mut sh(
        volume.path(),
        "cp $(which sleep) .; mkdir upper work merged",
    ));
    let mapper = cgroup.spawn(&mut sh(volume.path(), "exec ./sleep 600"));
    eventually("the program runs", || {
        fs::read_link(format!("/proc/{}/exe", mapper.id())).is_ok_and(|exe| exe == program)
    });
    fs::remove_file(&program).unwrap();

    run(&mut sh(other.path(), "head -c 1M /dev/zero > image"));
    let script = format!(
        "exec unshare -m sh -ec 'mount -t overlay -o lowerdir={},upperdir=$PWD/upper,workdir=$PWD/work none merged
        exec 3>merged/out 4<merged/image; head -c 6M /dev/zero >&3; rm merged/out merged/image
        echo ready; exec sleep 600'",
        other.name()
    );
    let container = holding(&cgroup, volume.path(), &script);

    let found = space(&daemon, volume.path());
    assert_eq!(found["deleted_open_files"], 2, "{found:#}");
    assert_eq!(entry(&found, "deleted_open", &program)["pid"], mapper.id());
    let out = entry(&found, "deleted_open", volume.path().join("merged/out"));
    assert_eq!(
        (mebibytes(&out["bytes"]), &out["pid"]),
        (6, &container.id().into())
    );
    assert_eq!(space(&daemon, other.path())["deleted_open_files"], 0);
}

#[test]
fn a_file_deleted_in_a_workspace_is_on_the_state_volume() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 2048 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let rig = Rig::start(&sandbox, builder, "");
    let workspace = rig.mount(ALICE, "job");
    let script = "exec 3>out 4<notes; head -c 6M /dev/zero >&3; rm out notes; echo; exec sleep 600";
    let _holder = rig.start_sh(ALICE, "job", script);
    let found = space(&rig.daemon, volume.path());
    assert_eq!(found["deleted_open_files"], 1, "{found:#}");
    let out = entry(&found, "deleted_open", workspace.join("out"));
    assert_eq!(
        (mebibytes(&out["bytes"]), &out["tenant"]),
        (6, &"alice".into())
    );

    rig.refused(ALICE, &["space"], 1, "only the operator");
}
