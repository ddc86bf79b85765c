//! How reads share a fetch, and how they are cancelled, retried and refused.

use std::future::pending;

use tokio::{
    sync::Notify,
    time::{Instant, pause, sleep},
};

use super::*;

const MOMENT: Duration = Duration::from_millis(1);

fn hang() -> impl crate::storage::cache::read::FetchAttempt {
    pending()
}

/// Runs `future` until it waits.
async fn begin<F: Future>(future: F) -> std::pin::Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(tokio::time::timeout(MOMENT, &mut future).await.is_err());
    future
}

#[tokio::test]
async fn a_read_goes_to_memory_then_disk_then_the_store_of_its_own_tenant() {
    let mut fixture = Fixture::holding(4);
    fixture.settings.memory_bytes = BYTES;
    let ((cache, a), [one, two]) = (fixture.open().await, stored());
    assert_eq!(a.read_now(&one, 0..1), None);
    one.read(&a).await;
    assert_eq!(a.read_now(&one, 7..99).unwrap(), one.bytes[7..99]);
    two.read(&a).await;
    assert_eq!(a.read_now(&one, 0..1), None);
    one.read(&a).await;
    let expected = Counters {
        memory_hits: 1,
        disk_hits: 1,
        misses: 2,
        fetched: Usage {
            objects: 2,
            bytes: 2 * BYTES,
        },
        written_bytes: 2 * BYTES,
        ..Counters::default()
    };
    assert_eq!((status(&a).counters, one.fetches()), (expected, 1));

    one.read(&named(&cache, "b")).await;
    assert_eq!(one.fetches(), 2);
    let path = fixture.dir.join("objects/b").join(one.name().to_string());
    assert!(path.exists());
}

#[tokio::test]
async fn memory_is_taken_from_the_largest_holder_and_let_go_when_idle() {
    let mut fixture = Fixture::holding(16);
    fixture.settings.memory_bytes = 4 * BYTES;
    let (cache, a) = fixture.open().await;
    let b = named(&cache, "b");
    content(99).read(&b).await;
    for object in stored::<8>() {
        object.read(&a).await;
    }
    let in_memory = (status(&a).memory_bytes, status(&b).memory_bytes);
    assert_eq!(in_memory, (3 * BYTES, BYTES));
    a.tenant.drop_from_memory_before(entry::now() + 1);
    assert_eq!(status(&a).memory_bytes, 0);
}

#[tokio::test]
async fn misses_share_one_fetch_which_outlives_its_leader_and_its_waiters() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one], gate) = (fixture.open().await, stored(), Notify::new());
    let gated = || async {
        let bytes = one.fetch();
        gate.notified().await;
        bytes.await
    };
    let leader = begin(a.read(&one, 0..1, hang)).await;
    let quitter = begin(a.read(&one, 1..2, gated)).await;
    let next_leader = begin(a.read(&one, 2..3, gated)).await;
    let follower = begin(a.read(&one, 3..4, gated)).await;
    let counters = cache.limiter.counters();
    assert_eq!(counters.in_flight, 1);
    assert_eq!(counters.queued, 0);
    assert_eq!(one.fetches(), 0);
    drop((quitter, leader));
    gate.notify_one();
    let (follower, next_leader) = tokio::join!(follower, next_leader);
    let read = [next_leader.unwrap(), follower.unwrap()].concat();
    assert_eq!(read, one.bytes[2..4]);
    assert_eq!((one.fetches(), cache.limiter.counters().in_flight), (1, 0));
}

#[tokio::test]
async fn an_outage_is_waited_out_and_fails_only_at_the_deadline() {
    let fixture = Fixture::holding(4);
    let ((_cache, a), [one, two]) = (fixture.open().await, stored());
    pause();
    let start = Instant::now();
    let down = || ready(Err(FetchError::Transient("503".into())));
    let recovering = || match start.elapsed().as_secs() {
        ..30 => down(),
        _ => one.fetch(),
    };
    assert!(a.read(&one, one.whole(), recovering).await.unwrap() == one.bytes);

    let follower = async {
        sleep(Duration::from_secs(10)).await;
        a.read(&two, 0..1, down).await
    };
    let (first, second) = tokio::join!(a.read(&two, 0..1, down), follower);
    for error in [first.unwrap_err(), second.unwrap_err()] {
        let is_on_time =
            matches!(error, Error::Deadline { waited, .. } if waited.as_millis() / 100 == 600);
        assert!(is_on_time, "{error}");
        assert!(error.to_string().ends_with("503"), "{error}");
    }
    let hung = a.prefetch(&two, hang).await;
    assert!(matches!(hung, Err(Error::Deadline { .. })));
}

#[tokio::test]
async fn saturation_is_retried_and_prefetch_is_not() {
    let mut fixture = Fixture::holding(4);
    fixture.limits.max_remote_fetches = 1;
    fixture.limits.max_queued_misses = 0;
    let ((cache, a), [one, two]) = (fixture.open().await, stored());
    let blocker = begin(a.read(&one, 0..1, hang)).await;
    let refused = a.prefetch(&two, || two.fetch()).await.unwrap_err();
    assert_eq!(refused.limit().unwrap().key, "cache.max_remote_fetches");
    let read = begin(two.try_read(&a)).await;
    assert!(cache.limiter.counters().queued_refused > 0);
    drop(blocker);
    read.await.unwrap();
}

#[tokio::test]
async fn a_failed_prefetch_does_not_fail_the_read_that_joined_it() {
    let fixture = Fixture::holding(4);
    let ((_cache, a), [one], gate) = (fixture.open().await, stored(), Notify::new());
    let failing = || async {
        gate.notified().await;
        Err(FetchError::Transient("reset".into()))
    };
    let prefetch = begin(a.prefetch(&one, failing)).await;
    let read = begin(one.try_read(&a)).await;
    a.prefetch(&one, hang).await.unwrap();
    gate.notify_one();
    assert!(matches!(prefetch.await, Err(Error::Transient { .. })));
    read.await.unwrap();
}

#[tokio::test]
async fn wrong_bytes_from_the_store_are_neither_served_nor_kept() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [one, other]) = (fixture.open().await, stored());
    let error = a.read(&one, 0..1, || other.fetch()).await.unwrap_err();
    let is_corrupt = matches!(error, Error::Corrupt { .. });
    assert!(is_corrupt && error.to_string().contains(&one.name().to_string()));
    let missing = || ready(Err(FetchError::Permanent("404".into())));
    let gone = a.read(&one, 0..1, missing).await;
    assert!(matches!(gone, Err(Error::Permanent { .. })));
    cache.flush().await;
    let failed_reads = status(&a).counters.failed_reads;
    assert_eq!(other.fetches(), 2);
    assert_eq!(fixture.allocated(), 0);
    assert_eq!(failed_reads, 2);
    one.read(&a).await;
}

#[tokio::test]
async fn a_false_size_or_range_is_refused_and_harms_nothing() {
    let mut fixture = Fixture::holding(4);
    fixture.settings.memory_bytes = BYTES;
    let ((cache, a), [one]) = (fixture.open().await, stored());
    one.read(&a).await;
    let sized = |size| Object { size, ..one.object };
    let fetch = || one.fetch();
    let past_the_end = a.read(&one, 1..SIZE + 1, fetch).await;
    assert!(matches!(past_the_end, Err(Error::OutOfRange { .. })));
    let huge = a.read(&sized(u32::MAX), 0..1, fetch).await;
    assert!(matches!(huge, Err(Error::TooLarge { .. })));
    let longer = a.read(&sized(SIZE + 9), SIZE..SIZE + 9, fetch).await;
    assert!(matches!(longer, Err(Error::Corrupt { .. })));
    cache.flush().await;
    assert_eq!(one.segment(&a), Some(Segment::OneHit));
    TestObject::new(0, 0, Kind::Content).read(&a).await;
}

#[tokio::test]
async fn pressure_stops_prefetch_and_then_cold_reads_but_never_warm_ones() {
    let fixture = Fixture::holding(16);
    let ((cache, a), [warm]) = (fixture.open().await, stored());
    warm.read(&a).await;
    for (level, seed) in Level::ALL.into_iter().zip(1..) {
        cache.set_pressure(at_level(level));
        let (ahead, cold) = (content(seed), content(seed + 10));
        let prefetched = a.prefetch(&ahead, || ahead.fetch()).await;
        assert_eq!(prefetched.is_ok(), level.number() < 2);
        assert_eq!(cold.try_read(&a).await.is_ok(), level.number() < 5);
        assert_eq!(ahead.fetches() == 1, level.number() < 2);
        assert_eq!(cold.fetches() == 1, level.number() < 5);
        warm.read(&a).await;
    }
    let refused = status(&a).counters.pressure_refused;
    assert_eq!((warm.fetches(), refused), (1, 5));
}

#[tokio::test]
async fn reads_go_on_while_an_install_is_stuck() {
    let fixture = Fixture::holding(4);
    let ((cache, a), [warm, cold]) = (fixture.open().await, stored());
    warm.read(&a).await;
    let stalled = stall(&cache);
    for object in [&warm, &cold, &cold] {
        object.try_read(&a).await.unwrap();
    }
    assert_eq!(warm.fetches(), 1);
    assert_eq!(cold.fetches(), 1);
    assert_eq!(cold.segment(&a), None);
    drop(stalled);
    cache.flush().await;
    assert_eq!(cold.segment(&a), Some(Segment::Hot));
}

#[tokio::test]
async fn the_backlog_of_a_stuck_disk_is_bounded() {
    let fixture = Fixture::holding(1024);
    let (cache, a) = fixture.open().await;
    let _stalled = stall(&cache);
    pause();
    for seed in 0..3 {
        let large = TestObject::new(seed, 8 << 20, Kind::Content);
        large.try_read(&a).await.unwrap();
    }
    assert_eq!(a.tenant.lock().pending_installs.len(), 2);
    assert_eq!(status(&a).counters.not_cached, 1);
}
