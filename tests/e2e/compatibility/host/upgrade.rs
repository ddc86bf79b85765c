//! Replaces the last release's daemon with this one while a workspace is in use.

use super::tree::{self, EDIT_BASE, MAKE_BASE, sh};
use crate::workspaces::rig::{ALICE, Rig, path, read, text};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, run, skip, tool};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::Signal;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

const PROGRAMS: [&str; 2] = ["awcd", "awc"];

/// Keeps two files open, and reads a third past the kernel's cache until the file `stop` exists.
const READER: &str = "set -e
    exec 3<dir/inner/kept 4>>appended
    sum=$(cksum <large); echo started
    until [ -e stop ]; do
        dd if=large iflag=nocache count=0 status=none
        [ \"$(cksum <large)\" = \"$sum\" ]
        echo >>passes
    done
    cat <&3 >&4";

#[test]
fn a_workspace_in_use_survives_an_upgrade_from_the_last_release() {
    let Some(released) = env::var_os("AWC_TEST_RELEASED_PROGRAMS").map(PathBuf::from) else {
        return skip(
            "needs the last release's programs, which `cargo xtask test` builds if the checkout has its git history",
        );
    };
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        upgrade(&sandbox, &released, signal);
    }
}

fn upgrade(sandbox: &Sandbox, released: &Path, signal: Signal) {
    let installed = PROGRAMS.map(|name| PathBuf::from(sandbox.program(name).get_program()));
    for (name, program) in PROGRAMS.iter().zip(&installed) {
        let none = None::<&str>;
        mount(
            Some(&released.join(name)),
            program,
            none,
            MsFlags::MS_BIND,
            none,
        )
        .unwrap();
    }
    let volume = Volume::new(sandbox, Fs::Ext4, 256 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("state"));
    // The cache is too small for the file that is read, so each daemon has to fetch it.
    let mut rig = Rig::start(
        sandbox,
        builder.config(&format!("cache.max_bytes = {MIB}")),
        "",
    );
    assert!(runs(&rig.daemon, &released.join("awcd")));

    let source = sandbox.new_dir("source");
    sh(0, &source, MAKE_BASE);
    rig.awc(ALICE, &["import", text(&source), "--name=tree"]);
    let root = path(&rig.awc(ALICE, &["mount", "tree", "--name=job"]));
    sh(ALICE, &root, EDIT_BASE);
    let before = tree::describe(&root);
    let generation = rig.awc(ALICE, &["lease", "show", "job"])["generation"].take();
    let (mut reader, _) = rig.start_sh(ALICE, "job", READER);
    let mut wait_for_two_passes = || {
        let passes = || fs::metadata(root.join("passes")).map_or(0, |stat| stat.len());
        let wanted = passes() + 2;
        eventually("the reader goes on", || {
            assert_eq!(reader.exited(), None);
            passes() >= wanted
        });
    };
    wait_for_two_passes();

    for program in &installed {
        umount2(program, MntFlags::MNT_DETACH).unwrap();
    }
    rig.daemon.signal(signal);
    rig.daemon.wait();
    rig.daemon.restart();
    assert!(runs(&rig.daemon, &installed[0]) && !runs(&rig.daemon, &released.join("awcd")));
    wait_for_two_passes();
    sh(ALICE, &root, "touch -r appended stop");
    assert!(reader.wait().success());

    let appended = "appended of the snapshot\nmore\ndir/inner/kept of the snapshot\n";
    assert_eq!(read(root.join("appended")), appended);
    sh(
        ALICE,
        &root,
        "truncate -s 30 appended; touch -r stop appended; rm stop passes",
    );
    // Remounting makes the kernel forget its dentries, so the new daemon has to find each file.
    let lower = rig.daemon.state_dir().join("lowers/alice");
    for (mount, options) in [(&root, "remount"), (&lower, "remount,ro")] {
        run(tool("mount").args(["-i", "-o", options]).arg(mount));
    }
    tree::assert_holds(&root, &before);
    assert_eq!(
        rig.awc(ALICE, &["lease", "show", "job"])["generation"],
        generation
    );
    rig.awc(ALICE, &["checkpoint", "job", "--name=upgraded"]);
    rig.awc(ALICE, &["verify", "upgraded"]);
    tree::assert_holds(
        &path(&rig.awc(ALICE, &["mount", "upgraded", "--name=fork"])),
        &before,
    );
    rig.awc(ALICE, &["rm", "job"]);
}

fn runs(daemon: &Daemon, program: &Path) -> bool {
    let identity = |path: &Path| {
        fs::metadata(path)
            .map(|stat| (stat.dev(), stat.ino()))
            .unwrap()
    };
    identity(format!("/proc/{}/exe", daemon.id()).as_ref()) == identity(program)
}
