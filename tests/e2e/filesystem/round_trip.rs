//! Tests that everything which a snapshot keeps of a directory survives an import, a mount and an
//! export.

use super::{ALICE, Rig, shell};
use awc_tests::{run, tool};
use rustix::fs::{SeekFrom, XattrFlags, lgetxattr, llistxattr, lsetxattr, seek};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

const TREE: &str = r#"
    mkdir -p a/b empty opaque shared; seq 100000 >a/b/long; : >nothing; echo x >opaque/kept
    echo one >a/linked; ln a/linked linked; ln -s a/b/long link; ln -s /absent dangling
    mkfifo pipe; echo bytes >"$(printf 'not\377utf8\nname')"; echo long >"$(printf '%0255d' 0)"
    truncate -s 3M sparse; seq 9000 | head -c 8192 | dd of=sparse bs=1M seek=1 conv=notrunc
    echo secret >listed; echo id >setuid; echo cap >capable
    chown -hR 1234:5678 a link setuid; chmod 6750 setuid; chmod 1777 shared; chmod 0 nothing
    touch -d @-86400.5 a/b/long; touch -hd @4102444800.123456789 link empty"#;
const CAPABILITY: &str = "security.capability";
const LISTED_USER: u32 = 61_002;

#[derive(Clone, Debug, PartialEq)]
struct Facts {
    mode: u32,
    owner: (u32, u32),
    links: u64,
    mtime: (i64, i64),
    /// A file's bytes or a symlink's target.
    content: String,
    /// The offsets at which each run of data starts and ends, as `SEEK_DATA` and `SEEK_HOLE` give
    /// them.
    edges: Vec<u64>,
    xattrs: BTreeMap<String, Vec<u8>>,
}

#[test]
fn everything_survives_import_mount_and_export() {
    let Some(rig) = Rig::new() else { return };
    let source = rig.dir("source", TREE);
    let set = |path, name, value: &[u8]| {
        lsetxattr(source.join(path), name, value, XattrFlags::empty()).unwrap();
    };
    set("a/linked", "user.binary", b"\0\xff\n=");
    set("a", "user.empty", b"");
    set("opaque", "user.overlay.opaque", b"y");
    set("opaque", "user.overlay.redirect", b"/a");
    set("listed", "system.posix_acl_access", &acl());
    set("shared", "system.posix_acl_default", &acl());
    // This encodes file capabilities: version 2, the effective flag, and CAP_NET_RAW permitted.
    let net_raw = [0x0200_0001_u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes);
    set("capable", CAPABILITY, net_raw.as_flattened());
    let kept = describe(&source);
    set("opaque", "trusted.overlay.redirect", b"/a");
    rig.import(&source);

    let mut shown = kept.clone();
    for facts in shown.values_mut() {
        facts.owner = (ALICE, ALICE);
        facts.xattrs.remove(CAPABILITY);
    }
    let workspace = rig.mount();
    assert_same(&describe(&workspace), &shown);
    let blocks = fs::metadata(workspace.join("sparse")).unwrap().blocks();
    assert_eq!(blocks, 16);

    // With an ACL, the mode's group bits hold the ACL's mask. They must not give the group access.
    let can_read = |uid, gid| {
        let mut cat = shell(&workspace, r#"exec setpriv --clear-groups "$@" cat listed"#);
        cat.args(["sh", &format!("--reuid={uid}"), &format!("--regid={gid}")]);
        cat.output().unwrap().status.success()
    };
    assert!(can_read(LISTED_USER, LISTED_USER));
    assert!(!can_read(LISTED_USER + 1, ALICE));

    let change = "echo two >>linked; chmod 700 capable; touch opaque/new; cat a/linked; ls opaque";
    let changed = run(shell(&workspace, change).uid(ALICE).gid(ALICE));
    assert_eq!(changed, "one\ntwo\nkept\nnew\n");
    assert_eq!(xattrs(&workspace.join("capable")), BTreeMap::new());

    let tar = rig.volume.path().join("base.tar");
    let output = tar.to_str().unwrap();
    rig.daemon
        .awc(&["--tenant", "alice", "export", "base", "-o", output]);
    let extracted = rig.dir("extracted", "");
    run(tool("tar")
        .args(["--xattrs", "--xattrs-include=*", "-xpf", output, "-C"])
        .arg(&extracted));
    assert_same(&describe(&extracted), &kept);
}

/// Encodes a POSIX ACL that lets the owner read and write, lets `LISTED_USER` read, and allows the
/// group and others nothing.
fn acl() -> Vec<u8> {
    let none = u32::MAX;
    let entries = [
        (0x01_u32, 6_u32, none),
        (0x02, 4, LISTED_USER),
        (0x04, 0, none),
        (0x10, 4, none),
        (0x20, 0, none),
    ];
    let words = entries.map(|(tag, rights, id)| [tag | rights << 16, id]);
    let words = [&[2], words.as_flattened()].concat();
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[track_caller]
fn assert_same(found: &BTreeMap<PathBuf, Facts>, expected: &BTreeMap<PathBuf, Facts>) {
    assert_eq!(
        Vec::from_iter(found.keys()),
        Vec::from_iter(expected.keys())
    );
    for (path, facts) in found {
        assert_eq!(facts, &expected[path], "{path:?}");
    }
}

fn describe(root: &Path) -> BTreeMap<PathBuf, Facts> {
    let (mut tree, mut queue) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = queue.pop() {
        let meta = fs::symlink_metadata(&path).unwrap();
        let (mut content, mut edges) = (String::new(), Vec::new());
        if meta.is_dir() {
            let entries = fs::read_dir(&path).unwrap();
            queue.extend(entries.map(|entry| entry.unwrap().path()));
        } else if meta.is_symlink() {
            content = fs::read_link(&path).unwrap().display().to_string();
        } else if meta.is_file() {
            let (file, mut at) = (File::open(&path).unwrap(), 0);
            while let Ok(data) = seek(&file, SeekFrom::Data(at)) {
                at = seek(&file, SeekFrom::Hole(data)).unwrap();
                edges.extend([data, at]);
            }
            content = fs::read_to_string(&path).unwrap();
        }
        let facts = Facts {
            mode: meta.mode(),
            owner: (meta.uid(), meta.gid()),
            // Directories' link counts are not compared, because overlayfs gives a merged one a
            // count of 1.
            links: if meta.is_dir() { 0 } else { meta.nlink() },
            mtime: (meta.mtime(), meta.mtime_nsec()),
            content,
            edges,
            xattrs: xattrs(&path),
        };
        tree.insert(path.strip_prefix(root).unwrap().to_owned(), facts);
    }
    tree
}

fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let length = llistxattr(path, &mut names).unwrap();
    let names = str::from_utf8(&names[..length]).unwrap();
    let read = |name: &str| {
        let length = lgetxattr(path, name, &mut value).unwrap();
        (name.to_owned(), value[..length].to_vec())
    };
    names.split_terminator('\0').map(read).collect()
}
