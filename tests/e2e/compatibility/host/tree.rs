//! Describes a mounted tree, and compares one with its description.

use crate::workspaces::rig::text;
use awc_tests::{run, tool};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

/// By path, all that a workspace keeps about each file.
pub(super) type Tree = BTreeMap<String, String>;

/// Makes a tree with each kind of node. Its content needs several blocks and its metadata several pages.
pub(super) const MAKE_BASE: &str = r#"
    mkdir -p dir/inner moved-dir replaced-dir many
    for name in appended renamed deleted linked chmodded twin dir/inner/kept moved-dir/file replaced-dir/file; do
        echo "$name of the snapshot" >$name
    done
    ln twin dir/twin; ln -s dir/inner/kept symlink; mkfifo fifo
    for n in $(seq 25); do yes $n | head -c 100000; done >large
    truncate -s 2M sparse; echo end >>sparse
    seq -f 'many/%0200g' 260 | xargs touch"#;

/// Changes that tree in each way that overlayfs records differently.
pub(super) const EDIT_BASE: &str = r#"
    echo more >>appended; mv renamed dir/new-name; rm deleted; chmod 600 chmodded
    ln linked dir/new-link; echo 'through one name' >>twin
    mv moved-dir dir/moved; rm -r replaced-dir; mkdir replaced-dir; echo new >replaced-dir/other
    echo new >new; ln new new-twin; ln -s new new-symlink
    python3 -c 'import os; os.setxattr("new", "user.note", b"a\0b")'"#;

#[track_caller]
pub(super) fn sh(uid: u32, dir: &Path, script: &str) {
    let mut sh = tool("sh");
    run(sh
        .args(["-ec", script])
        .current_dir(dir)
        .env("PATH", "/usr/bin:/bin")
        .uid(uid)
        .gid(uid));
}

pub(super) fn describe(root: &Path) -> Tree {
    let paths = run(tool("find").args([text(root), "-mindepth", "1", "-printf", "%P\n"]));
    paths
        .lines()
        .map(|path| (path.to_owned(), describe_file(&root.join(path))))
        .collect()
}

/// Reads each file twice by its name before anything is listed. A listing, or a first read, can
/// leave what the next access needs in the kernel's caches and so hide a fault.
#[track_caller]
pub(super) fn assert_holds(root: &Path, expected: &Tree) {
    assert!(!expected.is_empty());
    for (path, description) in expected.iter().chain(expected) {
        assert_eq!(
            &describe_file(&root.join(path)),
            description,
            "{path} in {}",
            root.display()
        );
    }
    assert_eq!(&describe(root), expected, "in {}", root.display());
}

fn describe_file(path: &Path) -> String {
    try_describe_file(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn try_describe_file(path: &Path) -> std::io::Result<String> {
    let stat = fs::symlink_metadata(path)?;
    let mut description = format!(
        "mode {:o}, owner {}:{}",
        stat.mode(),
        stat.uid(),
        stat.gid()
    );
    if !stat.is_dir() {
        let (seconds, nanos) = (stat.mtime(), stat.mtime_nsec());
        description += &format!(
            ", {} links, {} bytes, mtime {seconds}.{nanos:09}",
            stat.nlink(),
            stat.len()
        );
    }
    if stat.is_symlink() {
        description += &format!(", target {}", fs::read_link(path)?.display());
    } else if stat.is_file() {
        let mut note = [0; 16];
        let note = rustix::fs::getxattr(path, "user.note", &mut note)
            .map(|length| note[..length].to_vec());
        description += &format!(
            ", hash {}, note {:?}",
            blake3::hash(&fs::read(path)?),
            note.ok()
        );
    }
    Ok(description)
}
