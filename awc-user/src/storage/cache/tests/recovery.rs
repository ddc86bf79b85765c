//! Damage, crashes and restarts, with and without SQLite.

use super::{
    super::entry::{IN_USE, SECOND},
    *,
};
use crate::state::database_options;

fn states(fixture: &Fixture) -> Vec<String> {
    let path = fixture.dir.join("index.db");
    let database = database_options().open_read_only(path).unwrap();
    let query = "SELECT state FROM objects ORDER BY state";
    let states = database.read(|reader| reader.query_all(query, [], |row| row.get(0)));
    states.unwrap()
}

#[tokio::test]
async fn a_damaged_file_is_quarantined_fetched_again_and_later_removed() {
    let fixture = Fixture::holding(8);
    let ((cache, a), objects) = (fixture.open().await, stored::<3>());
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[40_000] ^= 1,
        Vec::clear,
        |bytes| bytes.push(0),
    ];
    for (object, damage) in objects.iter().zip(damages) {
        object.read(&a).await;
        let mut bytes = object.bytes.to_vec();
        damage(&mut bytes);
        fs::write(object.path(&a), &bytes).unwrap();
        object.read(&a).await;
        object.read(&a).await;
        assert_eq!(object.fetches(), 2);
        assert!(fs::read(object.path(&a).with_extension("corrupt")).unwrap() == bytes);
    }
    DiskWriter::of(&cache.shared).compact(entry::now());
    assert_eq!(status(&a).counters.corrupt, 3);
    assert_eq!(status(&a).quarantined_bytes, 3 * BYTES);
    DiskWriter::of(&cache.shared).compact(entry::now() + 3601 * SECOND);
    let paths = walk(&fixture.dir.join("objects/a"));
    assert_eq!((status(&a).quarantined_bytes, paths.len()), (0, 4));
}

#[tokio::test]
async fn what_compresses_is_kept_as_its_frame_and_checked_like_the_rest() {
    let fixture = Fixture::holding(4);
    let ((cache, a), mut text) = (fixture.open().await, content(0));
    text.bytes = text.bytes[..64].repeat(SIZE as usize / 64).into();
    text.object.hash = blake3::hash(&text.bytes).into();
    text.read(&a).await;
    text.read(&a).await;
    let frame = fs::read(text.path(&a)).unwrap();
    assert!(frame.len() < 200 && text.fetches() == 1);
    assert_eq!(status(&a).counters.written_bytes, frame.len() as u64);

    let shorter = Object {
        size: 9,
        ..text.object
    };
    assert!(a.read(&shorter, 0..1, || text.fetch()).await.is_err());
    cache.flush().await;
    assert_eq!(status(&a).counters.corrupt, 0);
    for (count, at) in (1..).zip([0, 5, 40]) {
        let mut flipped = frame.clone();
        flipped[at] ^= 1;
        fs::write(text.path(&a), flipped).unwrap();
        text.read(&a).await;
        assert_eq!(status(&a).counters.corrupt, count);
    }
}

#[tokio::test]
async fn files_deleted_from_outside_are_fetched_and_cached_again() {
    let fixture = Fixture::holding(4);
    let ((_cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    fs::remove_dir_all(fixture.dir.join("objects")).unwrap();
    one.read(&a).await;
    one.read(&a).await;
    assert_eq!((one.fetches(), status(&a).counters.corrupt), (2, 0));
}

#[tokio::test]
async fn a_restart_reconciles_the_index_with_what_a_crash_left() {
    let fixture = Fixture::holding(8);
    let ((cache, a), [hot, lost, unrecorded, partial, torn]) = (fixture.open().await, stored());
    for object in [&hot, &hot, &lost] {
        object.read(&a).await;
    }
    let [lost_at, unrecorded_at, partial_at, torn_at] =
        [&lost, &unrecorded, &partial, &torn].map(|object| object.path(&a));
    close(cache, a).await;
    fs::remove_file(lost_at).unwrap();
    fs::write(unrecorded_at, &unrecorded.bytes).unwrap();
    fs::write(partial_at.with_extension("part"), &partial.bytes[..999]).unwrap();
    fs::write(torn_at, vec![0; SIZE as usize]).unwrap();

    let (_cache, a) = fixture.open().await;
    assert!(!partial_at.with_extension("part").exists());
    assert_eq!(hot.segment(&a), Some(Segment::Hot));
    assert_eq!(states(&fixture).len(), 3);
    let all = [hot, lost, unrecorded, partial, torn];
    for object in &all {
        object.read(&a).await;
    }
    assert_eq!(all.map(|object| object.fetches()), [1, 2, 0, 1, 1]);
}

#[tokio::test]
async fn reads_do_not_wait_for_reconciliation() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [warm, cold]) = (fixture.open().await, stored());
    warm.read(&a).await;
    close(cache, a).await;
    // Reconciliation stops at a pin that is a FIFO until someone writes to it.
    let fifo = fixture.dir.join("pins/a/fifo");
    files::create_dir(fifo.parent().unwrap()).unwrap();
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();

    let cache = fixture.start();
    let a = named(&cache, "a");
    warm.try_read(&a).await.unwrap();
    cold.try_read(&a).await.unwrap();
    assert!(!cache.status().reconciled && !cold.path(&a).exists());
    fs::write(&fifo, "").unwrap();
    cache.flush().await;
    assert_eq!(warm.fetches(), 1);
    assert_eq!(cold.segment(&a), Some(Segment::OneHit));
}

#[tokio::test]
async fn a_lower_limit_at_restart_evicts_in_the_saved_order() {
    let mut fixture = Fixture::holding(4);
    let ((cache, a), objects) = (fixture.open().await, stored::<3>());
    for object in objects.iter().chain(&objects).chain(&objects[..1]) {
        object.read(&a).await;
    }
    close(cache, a).await;
    fixture.settings.max_bytes -= 3 * BYTES;
    let (_cache, a) = fixture.open().await;
    let segments = objects.map(|object| object.segment(&a));
    assert_eq!(segments, [Some(Segment::Hot), None, None]);
}

#[tokio::test]
async fn eviction_leaves_a_tombstone_until_compaction() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    reclaim_all(&cache).await;
    cache.flush().await;
    assert_eq!(states(&fixture), ["Evicted"]);
    for (later, tombstones) in [(0, 1), (IN_USE, 0)] {
        DiskWriter::of(&cache.shared).compact(entry::now() + later);
        assert_eq!(status(&a).tombstones, tombstones);
    }
    close(cache, a).await;
    let _open = fixture.open().await;
    assert_eq!(states(&fixture), [""; 0]);
}

#[tokio::test]
async fn reads_eviction_and_pins_work_without_sqlite() {
    let faults: [fn(&mut Fixture); 2] = [
        |fixture| fixture.sqlite_reserve = u64::MAX / 2,
        |fixture| {
            fs::remove_file(fixture.dir.join("index.db")).unwrap();
            fs::create_dir(fixture.dir.join("index.db")).unwrap();
        },
    ];
    for fault in faults {
        let mut fixture = Fixture::holding(2);
        let ((cache, a), [pinned, warm, cold]) = (fixture.open().await, stored());
        a.pin("base", &[*pinned]).await.unwrap();
        pinned.read(&a).await;
        warm.read(&a).await;
        close(cache, a).await;
        fault(&mut fixture);

        let (cache, a) = fixture.open().await;
        assert!(cache.status().index_error.is_some());
        warm.read(&a).await;
        cold.read(&a).await;
        assert_eq!((warm.fetches(), warm.segment(&a)), (1, None));
        assert_eq!(reclaim_all(&cache).await.objects, 1);
        assert_eq!(pinned.segment(&a), Some(Segment::Pinned));
    }
}

#[tokio::test]
async fn a_ruined_index_is_rebuilt_from_the_files() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    close(cache, a).await;
    files::remove(&fixture.dir.join("index.db-wal")).unwrap();
    fs::write(fixture.dir.join("index.db"), &one.bytes).unwrap();
    let (cache, _) = fixture.open().await;
    assert_eq!(cache.status().index_error, None);
    assert_eq!(states(&fixture), ["Present"]);
}

#[tokio::test]
async fn nothing_is_installed_beside_files_that_cannot_be_counted() {
    let fixture = Fixture::holding(4);
    files::create_dir(&fixture.dir.join("objects/a/stray")).unwrap();
    let ((cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    let error = cache.status().scan_error.unwrap();
    assert!(error.contains("objects/a/stray"));
    assert_eq!(one.segment(&a), None);
}
