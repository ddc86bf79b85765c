//! Tests that the daemon evicts from the cache to make room for a checkpoint, a mount or an import
//! before it refuses one. Filling the cache takes minutes under emulation, so these tests do not
//! run in the QEMU guest.

mod host {
    use crate::repository::patterns::dense::{read, tree};
    use crate::repository::*;
    use awc_tests::{Fs, Volume, eventually, eventually_some};

    const RESERVE: u64 = 32 * MIB;
    const CACHED_MIB: u64 = 24;

    /// Returns a daemon with [`CACHED_MIB`] MiB of hot data in its cache, and the path of its
    /// workspace `job`. The pressure ladder evicts none of that data while free space is above the
    /// reserve.
    fn with_hot_cache(sandbox: &Sandbox, volume: &Volume, toml: &str) -> (Daemon, PathBuf) {
        let daemon = Daemon::builder()
            .state_dir(volume.path().join("state"))
            .ignore_stall()
            .config(&format!(
                "{QUIET}\n{ON_DEMAND}\ncache.min_free_bytes = {RESERVE}\n{toml}"
            ))
            .start(sandbox);
        let job = workspace(&daemon, "default", &tree(sandbox, [1], CACHED_MIB), "job");
        eventually("the file is cached as hot", || {
            read(&job, 1, CACHED_MIB).unwrap();
            hot_bytes(&daemon) >= CACHED_MIB * MIB
        });
        (daemon, job)
    }

    fn hot_bytes(daemon: &Daemon) -> u64 {
        cache_figure(daemon, "default", "/segments/hot")
    }

    fn leave_free(volume: &Volume, bytes: u64) {
        volume.sync();
        assert!(volume.fill_to(bytes).abs_diff(bytes) < MIB);
    }

    fn check_a_checkpoint(fs: Fs, mib: u64) {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, fs, mib * MIB);
        let (daemon, job) = with_hot_cache(&sandbox, &volume, "");
        fs::copy(noise(&sandbox, 8).join("noise"), job.join("new")).unwrap();
        leave_free(&volume, RESERVE + 2 * MIB);
        daemon.awc(&["checkpoint", "job"]);
        assert!(volume.free_bytes() > RESERVE);
        let left = hot_bytes(&daemon);
        assert!((4 * MIB..20 * MIB).contains(&left), "{left}");
        read(&job, 1, CACHED_MIB).unwrap();
    }

    #[test]
    fn a_checkpoint_evicts_on_ext4() {
        check_a_checkpoint(Fs::Ext4, 192);
    }

    #[test]
    fn a_checkpoint_evicts_on_xfs() {
        check_a_checkpoint(Fs::Xfs, 320);
    }

    #[test]
    fn a_checkpoint_evicts_on_btrfs() {
        check_a_checkpoint(Fs::Btrfs, 384);
    }

    #[test]
    fn mounts_and_imports_evict_only_if_that_makes_room() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, Fs::Ext4, 192 * MIB);
        let toml = "pressure.checkpoint_reserve_bytes = \"64MiB\"";
        let (daemon, _) = with_hot_cache(&sandbox, &volume, toml);
        let (mount, before) = (["mount", "job", "--name=second"], hot_bytes(&daemon));

        leave_free(&volume, 36 * MIB);
        let error = failure(&mut daemon.client(&mount), 75);
        let reported = error["free_bytes"].as_u64().unwrap();
        assert!(reported.abs_diff(volume.free_bytes()) < MIB, "{error}");
        assert_eq!(hot_bytes(&daemon), before);

        leave_free(&volume, 60 * MIB);
        daemon.awc(&mount);
        let after_mount = hot_bytes(&daemon);
        assert!((3 * MIB..7 * MIB).contains(&(before - after_mount)));
        import(&daemon, &noise(&sandbox, 4), "more");
        assert!(hot_bytes(&daemon) < after_mount);
    }

    #[test]
    fn a_level_that_only_the_cache_holds_up_refuses_nothing() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        for shortage in ["free_bytes", "free_inodes"] {
            let volume = Volume::builder(Fs::Ext4, 192 * MIB)
                .mkfs_options(&["-N256"])
                .mount(&sandbox);
            let toml = "pressure.new_mounts_disabled_free_inodes = 100";
            let (daemon, _) = with_hot_cache(&sandbox, &volume, toml);
            let free_inodes = || {
                nix::sys::statvfs::statvfs(volume.path())
                    .unwrap()
                    .files_available()
            };
            if shortage == "free_bytes" {
                // Eviction stops once the reserve is back, which is too soon for the level to fall.
                let taken = (volume.free_bytes() - (RESERVE - 2 * MIB)).cast_signed();
                let hog = File::create(volume.path().join("hog")).unwrap();
                nix::fcntl::posix_fallocate(hog, 0, taken).unwrap();
            } else {
                for number in 98..free_inodes() {
                    File::create(volume.path().join(number.to_string())).unwrap();
                }
            }
            let cause = eventually_some("level 3", || {
                let mut now = daemon.volume(volume.name());
                (now["state"] == "NEW_MOUNTS_DISABLED").then(|| now["cause"].take())
            });
            assert!(cause.to_string().contains(shortage), "{cause}");
            daemon.awc(&["mount", "job", "--name=second"]);
            assert!(hot_bytes(&daemon) > 0);
        }
    }

    #[test]
    fn a_store_on_another_volume_takes_nothing_from_the_cache() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let [volume, other] = [192, 64].map(|mib| Volume::new(&sandbox, Fs::Ext4, mib * MIB));
        let toml = format!(
            "store.url = \"file://{}/store\"\npressure.checkpoint_reserve_bytes = \"8MiB\"",
            other.name()
        );
        let (daemon, _) = with_hot_cache(&sandbox, &volume, &toml);
        let before = hot_bytes(&daemon);
        leave_free(&other, 9 * MIB);
        leave_free(&volume, RESERVE + 2 * MIB);
        let source = noise(&sandbox, 4);
        let error = failure(
            &mut daemon.client(&["import", text(&source), "--name=more"]),
            75,
        );
        assert_eq!(error["key"], "pressure.checkpoint_reserve_bytes");
        assert_eq!(hot_bytes(&daemon), before);
    }
}
