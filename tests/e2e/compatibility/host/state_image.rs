//! Has a release's programs write a state directory and a store, and keeps the ext4 volume that
//! holds them as a compressed image. A tar would not do: overlayfs's index refers to inodes.
//!
//! Beside `state/`, the volume has the config, and `expected.json` with what that release showed.

use super::tree::{self, EDIT_BASE, MAKE_BASE, sh};
use crate::manual::pages::checkout;
use crate::workspaces::rig::{ALICE, path, read, text};
use awc_tests::{Daemon, Fs, LoopDevice, MIB, Sandbox, Volume, eventually, run, tool};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};

const VOLUME_BYTES: u64 = 256 * MIB;
const NONE: Option<&str> = None;

/// The image is opened years after it was made, so its history is kept for the longest time allowed.
const CONFIG: &str = r#"
audit.retention = "3650d"
history.idle_expiry = "3650d"
cache.learned_prefetch = true
cache.max_bytes = "64MiB"

[[tenants]]
name = "alice"
uids = [61001]
max_store_bytes = "1GiB"
api_rate_per_second = 1000
api_burst = 1000
max_mount_rate_per_second = 100
max_mount_burst = 100
"#;

/// Changes that are safe to retry. A later daemon must answer them as the first did.
pub(super) const REQUESTS_WITH_KEYS: [&str; 2] = [
    "checkpoint continued --name=first --idempotency-key=checkpoint-key",
    "note hello --idempotency-key=note-key",
];
/// Commands whose answers a later daemon must still give, with the fields that time does not change.
const QUERIES: [(&str, &str, &[&str]); 7] = [
    (
        "ls",
        "workspaces",
        &[
            "name",
            "id",
            "state",
            "read_only",
            "snapshot",
            "uid",
            "created_at",
        ],
    ),
    (
        "ls",
        "snapshots",
        &["name", "snapshot", "objects", "bytes", "created_at"],
    ),
    ("lease show", "leases", &["workspace", "head"]),
    ("log continued", "snapshots", &[]),
    ("cache status", "tenants", &["pins"]),
    ("events", "events", &[]),
    ("audit", "records", &[]),
];

/// Runs `awc` as root, for alice.
#[track_caller]
pub(super) fn awc(daemon: &Daemon, line: &str) -> Value {
    daemon.awc(&Vec::from_iter(
        ["--tenant=alice"].into_iter().chain(line.split(' ')),
    ))
}

/// Starts a daemon on the volume's state and config. Leases hold the host's name, so it gets its own.
pub(super) fn start(sandbox: &Sandbox, volume: &Path) -> Daemon {
    let builder = Daemon::builder().through(|awcd| {
        let mut unshare = tool("unshare");
        unshare.args([
            "--uts",
            "sh",
            "-ec",
            r#"hostname recorded-host; exec "$@""#,
            "sh",
        ]);
        unshare.arg(awcd.get_program()).args(awcd.get_args());
        unshare
    });
    let builder = builder
        .state_dir(volume.join("state"))
        .watch(&[])
        .ignore_stall();
    builder
        .config(&read(volume.join("config.toml")))
        .start(sandbox)
}

pub(super) fn write(sandbox: &Sandbox, image: &Path) {
    let volume = Volume::new(sandbox, Fs::Ext4, VOLUME_BYTES);
    fs::write(volume.path().join("config.toml"), CONFIG).unwrap();
    let mut daemon = start(sandbox, volume.path());
    let expected = use_daemon(sandbox, &daemon);
    fs::write(volume.path().join("expected.json"), expected.to_string()).unwrap();
    daemon.shut_down();
    // No setting keeps a key for more than a year. This is all that the release did not write itself.
    let ten_more_years = "UPDATE idempotency_keys SET expires_at = expires_at + 3650 * 86400000";
    run(tool("sqlite3")
        .arg(daemon.state_dir().join("db/state.db"))
        .arg(ten_more_years));
    eventually("nothing writes to the volume", || {
        mount(
            NONE,
            volume.path(),
            NONE,
            MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY,
            NONE,
        )
        .is_ok()
    });

    let plain = sandbox.path().join("state.ext4");
    let copy = r#"dd if="$0" of="$1" bs=1M iflag=direct conv=sparse status=none"#;
    run(tool("sh")
        .args(["-ec", copy])
        .args([volume.device().path(), &plain]));
    let host_name = read("/proc/sys/kernel/hostname");
    for private in [text(checkout()), host_name.trim()] {
        let found = tool("grep")
            .args(["-qaFw", private])
            .arg(&plain)
            .status()
            .unwrap();
        assert_eq!(found.code(), Some(1), "the image holds {private}");
    }
    run(tool("zstd")
        .args(["-qf", "-15", "--long", text(&plain), "-o"])
        .arg(image));
}

/// Mounts a copy of the image. The mount lasts as long as the sandbox.
pub(super) fn mount_copy(sandbox: &Sandbox, image: &Path) -> PathBuf {
    let (device, volume) = (
        LoopDevice::new(sandbox, VOLUME_BYTES),
        sandbox.new_dir("volume"),
    );
    let copy = r#"zstd -dc "$0" | dd of="$1" bs=64k iflag=fullblock conv=sparse,fsync status=none"#;
    run(tool("sh").args(["-ec", copy]).args([image, device.path()]));
    mount(
        Some(device.path()),
        &volume,
        Some("ext4"),
        MsFlags::empty(),
        NONE,
    )
    .unwrap();
    volume
}

/// Leaves a workspace in each state that one can be in, and returns what the daemon then shows.
fn use_daemon(sandbox: &Sandbox, daemon: &Daemon) -> Value {
    let source = sandbox.new_dir("base");
    sh(0, &source, MAKE_BASE);
    for name in ["base", "removed"] {
        awc(daemon, &format!("import {} --name={name}", text(&source)));
    }
    let mut expected = json!({});
    let mount = |arguments: &str| path(&awc(daemon, &format!("mount {arguments}")));
    let mut workspaces = vec![("read-only", mount("base --name=read-only --read-only"))];
    expected["snapshots"]["base"] = json!(tree::describe(&workspaces[0].1));
    for name in [
        "unsaved",
        "continued",
        "saved-unmounted",
        "unsaved-unmounted",
        "revoked",
        "on-removed",
    ] {
        let snapshot = if name == "on-removed" {
            "removed"
        } else {
            "base"
        };
        let root = mount(&format!("{snapshot} --name={name}"));
        sh(ALICE, &root, EDIT_BASE);
        workspaces.push((name, root));
    }

    let (_, continued) = workspaces
        .iter()
        .find(|(name, _)| *name == "continued")
        .unwrap();
    expected["snapshots"]["first"] = json!(tree::describe(continued));
    for request in REQUESTS_WITH_KEYS {
        expected["replies"][request] = awc(daemon, request);
    }
    sh(
        ALICE,
        continued,
        "echo later >>appended; rm new-twin; echo later >later",
    );
    for (name, root) in &workspaces {
        expected["workspaces"][name] = json!(tree::describe(root));
    }
    for command in [
        "checkpoint saved-unmounted",
        "unmount saved-unmounted",
        "unmount unsaved-unmounted",
        "lease revoke revoked",
        "snapshot rm removed",
        "cache pin base dir",
    ] {
        awc(daemon, command);
    }

    for (command, list, fields) in QUERIES {
        let mut rows = awc(daemon, command)[list].take();
        assert!(rows[0].is_object(), "`awc {command}` has no {list}");
        for row in rows
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .filter(|_| !fields.is_empty())
        {
            row.as_object_mut()
                .unwrap()
                .retain(|field, _| fields.contains(&field.as_str()));
        }
        expected["answers"][command][list] = rows;
    }
    expected
}
