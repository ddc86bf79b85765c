//! Segments, the order of eviction, and `max_bytes`.

use std::{fs::File, io::Read, os::unix::fs::PermissionsExt};

use super::{super::tenants::OpenFileGuard, *};

#[tokio::test]
async fn a_pass_is_one_hit_in_any_order_and_a_prefetch_is_none() {
    let fixture = Fixture::holding(4);
    let ((_cache, a), [one]) = (fixture.open().await, stored());
    a.warm(&one, || one.fetch()).await.unwrap();
    for piece in (0..64).map(|n| n * 37 % 64) {
        let range = piece * 1024..(piece + 1) * 1024;
        a.read(&one, range, || one.fetch()).await.unwrap();
    }
    assert_eq!(one.segment(&a), Some(Segment::OneHit));
    one.read(&a).await;
    assert_eq!((one.segment(&a), one.fetches()), (Some(Segment::Hot), 1));
}

#[tokio::test]
async fn a_loop_over_two_small_files_makes_their_object_hot() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one]) = (fixture.open().await, stored());
    for start in [0, 100, 200, 900, 700, 900, 700] {
        let range = start..start + 10;
        a.read(&one, range, || one.fetch()).await.unwrap();
    }
    cache.flush().await;
    assert_eq!(one.segment(&a), Some(Segment::Hot));
}

#[tokio::test]
async fn eviction_takes_one_hit_then_hot_then_metadata_oldest_first() {
    let fixture = Fixture::holding(4);
    let ((_cache, a), [newer, older, once]) = (fixture.open().await, stored());
    let metadata = TestObject::new(9, SIZE, Kind::Metadata);
    for object in [&metadata, &newer, &older, &older, &newer, &once] {
        object.read(&a).await;
    }
    let order = [&once, &older, &newer, &metadata];
    for gone in 1..=4 {
        let metadata = TestObject::new(10 + gone, SIZE, Kind::Metadata);
        metadata.read(&a).await;
        let is_evicted = order.map(|object| object.segment(&a).is_none());
        assert_eq!(is_evicted, [0, 1, 2, 3].map(|n| n < gone));
    }
}

#[tokio::test]
async fn a_scan_run_twice_does_not_flush_what_another_tenant_reuses() {
    let fixture = Fixture::holding(6);
    let ((cache, a), reused) = (fixture.open().await, stored::<4>());
    for object in reused.iter().chain(&reused) {
        object.read(&a).await;
    }
    let scanner = named(&cache, "b");
    for seed in (100..130).chain(100..130) {
        content(seed).read(&scanner).await;
    }
    assert_eq!(status(&a).segment(Segment::Hot).objects, 4);
    assert_eq!(status(&scanner).counters.evicted.objects, 58);
}

#[tokio::test]
async fn an_evicted_object_stays_readable_and_counted_until_it_is_closed() {
    let fixture = Fixture::holding(1);
    let ((cache, a), [one, two]) = (fixture.open().await, stored());
    one.read(&a).await;
    let guard = OpenFileGuard::new(&a.tenant, one.hash);
    let mut file = File::open(one.path(&a)).unwrap();
    assert_eq!(reclaim_all(&cache).await, Usage::one(BYTES));
    two.read(&a).await;
    assert_eq!(one.segment(&a), None);
    assert_eq!(two.segment(&a), None);
    assert_eq!(status(&a).closing_bytes, BYTES);

    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == one.bytes);
    drop((file, guard));
    two.read(&a).await;
    assert_eq!(two.segment(&a), Some(Segment::OneHit));
    assert_eq!(status(&a).closing_bytes, 0);
}

#[tokio::test]
async fn an_object_that_cannot_fit_is_served_and_evicts_nothing() {
    let fixture = Fixture::holding(2);
    let ((_cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    let large = TestObject::new(1, 3 * SIZE, Kind::Content);
    large.read(&a).await;
    assert_eq!(one.segment(&a), Some(Segment::OneHit));
    assert_eq!(status(&a).counters.not_cached, 1);
    let refused = a.warm(&large, || large.fetch()).await.unwrap_err();
    assert_eq!(refused.limit().unwrap().key, "cache.max_bytes");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn thirty_two_readers_never_push_it_past_max_bytes() {
    let mut fixture = Fixture::holding(16);
    fixture.settings.memory_bytes = 4 * BYTES;
    let (cache, _) = fixture.open().await;
    let mut readers = spawn_readers(&cache);
    while !readers.is_empty() {
        // A walk of the directory is not atomic, so installs are stopped while it runs.
        let stalled = stall(&cache);
        assert!(fixture.allocated() <= fixture.settings.max_bytes);
        drop(stalled);
        let next = tokio::time::timeout(Duration::from_millis(2), readers.join_next());
        if let Ok(Some(ended)) = next.await {
            ended.unwrap();
        }
    }
    cache.flush().await;
    let top = files::allocated_at(&fixture.dir.join("objects"));
    assert_eq!(cache.status().allocated_bytes() + top, fixture.allocated());
    for tenant in cache.status().tenants {
        assert!(tenant.counters.evicted.objects > 50);
    }
}

#[tokio::test]
async fn only_the_owner_can_reach_the_files() {
    let fixture = Fixture::holding(2);
    fs::create_dir(&fixture.dir).unwrap();
    let ((_cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    a.pin("base", &[one.object]).await.unwrap();
    let mut paths = vec![fixture.dir.clone()];
    paths.extend(walk(&fixture.dir.join("objects")));
    paths.extend(walk(&fixture.dir.join("pins")));
    let shared_bits = |path: &PathBuf| path.metadata().unwrap().permissions().mode() & 0o077;
    assert_eq!(Vec::from_iter(paths.iter().map(shared_bits)), [0; 7]);
}

#[tokio::test]
async fn an_object_reclaimed_in_the_middle_of_a_pass_comes_back_hot() {
    let fixture = Fixture::holding(2);
    let ((cache, a), [one]) = (fixture.open().await, stored());
    for (range, segment) in [(0..9, Segment::OneHit), (9..18, Segment::Hot)] {
        reclaim_all(&cache).await;
        a.read(&one, range, || one.fetch()).await.unwrap();
        cache.flush().await;
        assert_eq!(one.segment(&a), Some(segment));
    }
}
