//! Tests workspaces with real programs: git, and the filesystem testers fsx and pjdfstest.

use super::{ALICE, Rig, shell};
use awc_tests::{run, tool};
use nix::mount::{MsFlags, mount};
use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{fs, thread};

const FSX: &str = "[weights]
close_open = 1
invalidate = 1
fsync = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1";

const PJDFSTEST: &str = r#"[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.05
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"], ["bin", "bin"]]"#;

#[test]
fn a_git_checkout_is_clean_and_takes_a_commit() {
    let Some(rig) = Rig::new() else { return };
    let setup = "export HOME=/nonexistent XDG_CONFIG_HOME=
        commit() { git -c user.name=A -c user.email=a@example.invalid commit -qam $1; }";
    let checkout = "git init -q; mkdir src; seq 50000 >src/a; echo 'exit' >run; chmod +x run
        ln -s src/a link; git add .; commit first; git gc -q";
    rig.import(&rig.dir("source", &format!("{setup}\n{checkout}")));

    let workspace = rig.mount();
    let git = |script| {
        let mut sh = shell(&workspace, &format!("{setup}\n{script}"));
        run(sh.uid(ALICE).gid(ALICE))
    };
    assert_eq!(git("git status --porcelain"), "");
    assert_eq!(git("echo >>src/a; git status --porcelain"), " M src/a\n");
    let after = "git mv src lib; commit second; git gc -q; git fsck; git status --porcelain";
    assert_eq!(git(after), "");
}

#[test]
fn fsx_passes() {
    let Some(rig) = Rig::new() else { return };
    rig.import(&rig.dir("source", "seq 50000 >file"));
    let scratch = rig.sandbox.new_dir("fsx");
    fs::write(scratch.join("fsx.toml"), FSX).unwrap();
    let report = run(tool("fsx")
        .args(["-N", "2000", "-S", "1", "-f", "fsx.toml", "-P", "."])
        .arg(rig.mount().join("file"))
        .current_dir(scratch));
    assert!(report.contains("A-OK"), "{report}");
}

#[test]
fn pjdfstest_fails_nothing_that_plain_overlayfs_passes() {
    let Some(rig) = Rig::new() else { return };
    // pjdfstest acts as several users, who could not reach a tenant's default mount point.
    let ours = rig.sandbox.new_dir("ours");
    let source = rig.dir("source", "");
    let [source, at] = [&source, &ours].map(|path| path.to_str().unwrap());
    rig.daemon.awc(&["import", source, "--name", "base"]);
    rig.daemon
        .awc(&["mount", "base", "--name", "w", "--at", at]);
    let plain = plain_overlay(&rig);

    let config = rig.sandbox.path().join("pjdfstest.toml");
    fs::write(&config, PJDFSTEST).unwrap();
    let (ours, plain) = thread::scope(|scope| {
        let plain = scope.spawn(|| passes(&config, &plain));
        (passes(&config, &ours), plain.join().unwrap())
    });
    assert!(plain.len() > 300, "only {} tests passed", plain.len());
    assert_eq!(Vec::from_iter(plain.difference(&ours)), [""; 0]);
}

fn plain_overlay(rig: &Rig) -> PathBuf {
    let layers = rig.dir("layers", "mkdir lower upper work");
    let options = format!(
        "lowerdir={0}/lower,upperdir={0}/upper,workdir={0}/work",
        layers.display()
    );
    let (path, overlay) = (rig.sandbox.new_dir("plain"), Some("overlay"));
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(overlay, &path, overlay, flags, Some(&*options)).unwrap();
    path
}

fn passes(config: &Path, dir: &Path) -> BTreeSet<String> {
    let mut suite = tool("pjdfstest");
    suite.arg("-c").arg(config).arg("-p").arg(dir);
    let output = suite.env("NO_COLOR", "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("Summary"), "{output:?}");
    let passed = report.lines().filter_map(|line| line.strip_suffix(" ok"));
    passed.map(|name| name.trim().to_owned()).collect()
}
