//! Tests how a volume's pressure level affects the cache and a local store.

use super::patterns::dense::{read, tree};
use super::*;
use awc_tests::{Fs, Volume, eventually};

const RESERVE: u64 = 12 * MIB;

fn on_volume(sandbox: &Sandbox, volume: &Volume, toml: &str) -> Daemon {
    let config = format!("{QUIET}\ncache.min_free_bytes = {RESERVE}\n{toml}");
    Daemon::builder()
        .state_dir(volume.path().join("state"))
        .ignore_stall()
        .config(&config)
        .start(sandbox)
}

#[track_caller]
fn reach(daemon: &Daemon, level: &str) -> Value {
    awc_tests::eventually_some(level, || {
        let volume = daemon.awc(&["status"])["volumes"][0].take();
        (volume["state"] == level).then_some(volume)
    })
}

#[test]
fn the_cache_gives_way_level_by_level() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 128 * MIB);
    let daemon = on_volume(&sandbox, &volume, "");
    let mounted = workspace(&daemon, "default", &tree(&sandbox, 0..8, 2), "base");
    import(&daemon, &tree(&sandbox, [10], 2), "kept");
    import(&daemon, &tree(&sandbox, [11], 16), "spare");
    daemon.awc(&["cache", "pin", "kept"]);
    daemon.awc(&["prefetch", "spare"]);
    (0..2).for_each(|_| read(&mounted, 0, 2).unwrap());
    let segment = |name| cache_figure(&daemon, "default", &format!("/segments/{name}"));
    eventually("the reused file is hot", || segment("hot") >= 2 * MIB);
    let pinned = segment("pinned");
    eventually("status knows what eviction can free", || {
        let unpinned = segment("one_hit") + segment("hot") + segment("metadata");
        unpinned > 18 * MIB && reach(&daemon, "NORMAL")["reclaimable_bytes"] == unpinned
    });

    // At level 1, the daemon evicts only enough to leave that level.
    let before = segment("one_hit");
    // Take the space in one step, because `fill_to` would also take what eviction frees.
    let taken = (volume.free_bytes() - (3 * RESERVE - 4 * MIB)).cast_signed();
    let hog = File::create(volume.path().join("hog")).unwrap();
    nix::fcntl::posix_fallocate(hog, 0, taken).unwrap();
    eventually("eviction clears level 1", || {
        volume.free_bytes() > 3 * RESERVE + 3 * RESERVE / 20
    });
    reach(&daemon, "NORMAL");
    assert!((5 * MIB..9 * MIB).contains(&(before - segment("one_hit"))));

    // To reach level 2, first make the daemon evict everything that is not in use.
    volume.fill_to(3 * RESERVE - 16 * MIB);
    eventually("one-hit objects are gone", || segment("one_hit") == 0);
    volume.fill_to(2 * RESERVE - 2 * MIB);
    reach(&daemon, "PREFETCH_DISABLED");
    let error = failure(&mut daemon.client(&["prefetch", "spare"]), 75);
    assert_eq!(error["key"], "pressure.prefetch_disabled_free_bytes");
    assert_eq!(error["value"], 2 * RESERVE);
    let misses = cache_figure(&daemon, "default", "/misses");
    read(&mounted, 0, 2).unwrap();
    assert_eq!(cache_figure(&daemon, "default", "/misses"), misses);
    read(&mounted, 3, 2).unwrap();

    let kept = mount(&daemon, "default", "kept");
    eventually("nothing is left to reclaim", || {
        volume.fill_to(0);
        let now = daemon.volume(text(volume.path()));
        now["state"] == "EMERGENCY" && now["reclaimable_bytes"] == 0 && volume.free_bytes() < MIB
    });
    assert_eio(read(&mounted, 6, 2));
    read(&kept, 10, 2).unwrap();
    assert_eq!(segment("pinned"), pinned);
    daemon.awc(&[
        "export",
        "base",
        "-o",
        text(&sandbox.path().join("way-out.tar")),
    ]);
    daemon.awc(&["cache", "unpin", "kept"]);
    eventually("what was pinned is evicted", || {
        segment("pinned") + segment("hot") == 0
    });

    fs::remove_file(volume.path().join("hog")).unwrap();
    volume.fill_to(5 * RESERVE);
    reach(&daemon, "NORMAL");
    read(&mounted, 6, 2).unwrap();
    daemon.awc(&["prefetch", "spare"]);
}

#[test]
fn an_import_stops_at_the_reserve_as_it_streams() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 128 * MIB);
    let daemon = on_volume(
        &sandbox,
        &volume,
        "pressure.checkpoint_reserve_bytes = \"48MiB\"",
    );
    volume.fill_to(60 * MIB);
    let source = noise(&sandbox, 32);
    let error = failure(
        &mut daemon.client(&["import", text(&source), "--name", "big"]),
        75,
    );
    assert_eq!(error["key"], "pressure.checkpoint_reserve_bytes");
    assert_eq!(
        (&error["reserve_bytes"], &error["level"]),
        (&(48 * MIB).into(), &"NORMAL".into())
    );
    assert!(error["free_bytes"].as_u64().unwrap() <= 48 * MIB);
    assert!(
        cache_figure(&daemon, "default", "/store_written_bytes") > 0,
        "it never began"
    );
    assert_eq!(stored(&daemon), Vec::<PathBuf>::new());
}

#[test]
fn a_store_on_another_volume_follows_that_volumes_level() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let path = text(volume.path());
    let config = format!(
        "store.url = \"file://{path}/store\"\npressure.checkpoint_reserve_bytes = 1\n[[volumes]]\npath = \"{path}\"\nmin_free_bytes = {RESERVE}"
    );
    let daemon = Daemon::builder()
        .config(QUIET)
        .ignore_stall()
        .config(&config)
        .start(&sandbox);
    let source = tree(&sandbox, [1], 1);
    volume.fill_to(RESERVE - MIB);
    eventually("level 3", || {
        daemon.awc(&["status"])["state"] == "NEW_MOUNTS_DISABLED"
    });
    let error = failure(
        &mut daemon.client(&["import", text(&source), "--name", "base"]),
        75,
    );
    assert_eq!(error["level"], "NEW_MOUNTS_DISABLED");
    volume.fill_to(4 * RESERVE);
    eventually("level 0", || daemon.awc(&["status"])["state"] == "NORMAL");
    import(&daemon, &source, "base");
}

#[test]
fn the_store_and_the_cache_open_once_a_full_volume_has_room() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    volume.fill_to(0);
    let daemon = on_volume(&sandbox, &volume, "");
    reach(&daemon, "EMERGENCY");
    volume.fill_to(4 * RESERVE);
    reach(&daemon, "NORMAL");
    read(
        &workspace(&daemon, "default", &tree(&sandbox, [1], 1), "base"),
        1,
        1,
    )
    .unwrap();
    eventually("it is cached", || {
        cache_figure(&daemon, "default", "/segments/one_hit") >= MIB
    });
}
