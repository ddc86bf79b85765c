//! Workloads for the restart tests: loops that run in one of alice's workspaces and check their own
//! results until they are told to stop.

use crate::workspaces::rig::{ALICE, Rig, path, read, text};
use awc_tests::{Process, run, tool};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const TREE: &str = r#"
    mkdir data src unread
    for n in 1 2 3 4; do head -c 1500k /dev/urandom >data/$n; done
    cksum data/* >sums
    for n in 1 2 3 4 5 6; do
        echo "int part$n(void) { return $n * $n; }" >src/part$n.c
        echo "int part$n(void);" >>src/parts.h
    done
    printf '%s\n' '#include "parts.h"' 'int main(void) {' \
        'return part1() + part2() + part3() + part4() + part5() + part6() != 91; }' >src/main.c
    for n in $(seq 100); do echo $n >unread/$n; done
    ln -s ../data/1 src/link; ln -s nowhere unread/link; ln unread/1 unread/twin"#;

/// Checks the data files against their checksums, after dropping them from the page cache.
pub(super) const CHECKSUMS: &str = "
    for file in data/*; do dd if=$file iflag=nocache count=0 status=none; done
    cksum data/* | cmp - sums";
pub(super) const BUILD: &str = "
    rm -rf out; mkdir out; cd out
    for file in ../src/*.c; do cc -pipe -c $file; done
    cc *.o -o program; ./program; cd ..";

pub(super) struct Work {
    workspace: PathBuf,
    source: PathBuf,
    stop: PathBuf,
    /// Each loop's process, and the file that receives its stderr.
    loops: Vec<(Process, PathBuf)>,
    /// A file that is opened before the first restart, and first read after the last.
    unread: File,
    /// The listing of `src`, with inode numbers, from before the first restart.
    seen: Vec<String>,
}

impl Work {
    pub(super) fn start(rig: &Rig<'_>, scripts: &[&str]) -> Self {
        let (source, dir) = (rig.sandbox.new_dir("source"), rig.sandbox.new_dir("work"));
        run(tool("sh").args(["-ec", TREE]).current_dir(&source));
        // The xattrs are added in a tar, because the source may be on a tmpfs that has no user
        // xattrs.
        let (tar, marks) = (
            dir.join("tar"),
            format!("--pax-option=SCHILY.xattr.{MARK}:=kept"),
        );
        let mut pack = tool("tar");
        pack.args(["--format=pax", &marks, "-cf", text(&tar), "."]);
        run(pack.current_dir(&source));
        rig.awc(ALICE, &["import", text(&tar), "--name=work"]);
        let workspace = path(&rig.awc(ALICE, &["mount", "work", "--name=job"]));

        let stop = dir.join("stop");
        let start = |(number, script)| {
            let errors = dir.join(format!("errors{number}"));
            // One more pass runs after the stop file appears, so a whole pass follows the last
            // restart.
            let whole = format!(
                "pass() {{ {script}\n}}; echo; until [ -e {} ]; do pass; done; pass",
                stop.display()
            );
            let mut command = rig.command(ALICE, &["run", "job", "--", "sh", "-ec", &whole]);
            command.stdout(std::process::Stdio::piped());
            let mut process = Process::spawn(command.stderr(File::create(&errors).unwrap()));
            process.first_line();
            (process, errors)
        };
        Self {
            loops: scripts.iter().enumerate().map(start).collect(),
            unread: File::open(workspace.join("unread/77")).unwrap(),
            seen: describe(&workspace.join("src"), true),
            workspace,
            source,
            stop,
        }
    }

    pub(super) fn finish(self) {
        fs::write(&self.stop, "").unwrap();
        for (mut process, errors) in self.loops {
            let status = process.wait();
            assert_eq!((status.code(), &*read(errors)), (Some(0), ""));
        }
        assert_eq!(std::io::read_to_string(self.unread).unwrap(), "77\n");
        assert_eq!(describe(&self.workspace.join("src"), true), self.seen);
        for dir in ["data", "src", "unread"] {
            let (ours, original) = (self.workspace.join(dir), self.source.join(dir));
            assert_eq!(describe(&ours, false), describe(&original, false));
        }
        for file in ["src/main.c", "unread/5"] {
            let mut value = [0; 16];
            let length = rustix::fs::getxattr(self.workspace.join(file), MARK, &mut value).unwrap();
            assert_eq!(&value[..length], b"kept");
        }
    }
}

const MARK: &str = "user.mark";

fn describe(dir: &Path, with_inodes: bool) -> Vec<String> {
    let inode = if with_inodes { "%D %i" } else { "" };
    let format = format!("%p %y %m %n %s %T@ %l {inode}\n");
    let mut find = tool("find");
    find.args(["-mindepth", "1", "-printf", &format]);
    let mut lines = Vec::from_iter(run(find.current_dir(dir)).lines().map(String::from));
    lines.sort();
    lines
}
