//! Tests that Debian's kernel sources can be imported from a tar to S3, mounted and built.

mod host {
    use crate::repository::*;
    use awc_tests::{S3, run, tool};

    const SOURCES: &str = "/usr/src/linux-source-6.1.tar.xz";
    const OBJECTS: [&str; 3] = ["kernel/fork.o", "lib/sort.o", "mm/util.o"];

    #[test]
    fn the_kernel_mounts_from_s3_unchanged_and_builds() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let Some(s3) = S3::start(&sandbox) else {
            return;
        };
        let daemon = s3.daemon().config(QUIET).start(&sandbox);
        let tar = sandbox.path().join("linux.tar");
        run(tool("xz")
            .args(["-dc", "-T0", SOURCES])
            .stdout(File::create(&tar).unwrap()));
        let mounted = workspace(&daemon, "default", &tar, "linux");

        // `tar -d` compares content, mode, owner, time and link target. The count rules out extra
        // files.
        run(tool("tar").arg("-df").arg(&tar).arg("-C").arg(&mounted));
        let in_tar = run(tool("tar").arg("-tf").arg(&tar)).lines().count();
        let found = run(tool("find").arg(&mounted).args(["-mindepth", "1"]))
            .lines()
            .count();
        assert!(in_tar == found && found > 80_000, "{in_tar} and {found}");
        fs::remove_file(tar).unwrap();

        let make = [
            "run",
            "linux",
            "--",
            "make",
            "-sj2",
            "-C",
            "linux-source-6.1",
        ];
        run(daemon.client(&make).arg("tinyconfig"));
        run(daemon.client(&make).args(OBJECTS));
        for object in OBJECTS {
            let built = fs::read(mounted.join("linux-source-6.1").join(object)).unwrap();
            assert!(built.starts_with(b"\x7fELF"), "{object}");
        }
    }
}
