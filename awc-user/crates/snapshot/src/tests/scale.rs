//! Costs, counted in blocks and bytes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::*;

struct Counting(TenantStore, AtomicUsize);

impl BlockSource for Counting {
    async fn block(&self, block: &BlockRef, kind: BlockKind) -> Result<Bytes, Error> {
        self.1.fetch_add(1, Relaxed);
        self.0.block(block, kind).await
    }
}

#[test]
fn a_large_directory_is_searched_and_resumed_in_a_few_blocks() {
    let fixture = Fixture::new();
    // Long names make a tree of three levels from few entries.
    let name = |number: u64| format!("{number:0250}");
    let id = fixture
        .snapshot(&tar_of((0..70_000).map(|number| file(&name(number), b""))))
        .id();
    let manifest = fixture
        .runtime
        .block_on(fixture.store.manifest(id))
        .unwrap();
    let source = Counting(fixture.store.clone(), AtomicUsize::new(0));
    let snapshot = Snapshot::open(&manifest, source, Limits::default()).unwrap();
    assert_eq!(
        (
            snapshot.manifest().root_level,
            snapshot.source.1.load(Relaxed)
        ),
        (2, 0)
    );
    // Spawning proves that the reader's futures are `Send`.
    let task = fixture.runtime.spawn(async move {
        for number in (0..70_000).step_by(997).chain([69_999]) {
            let node = snapshot
                .lookup(NodeId::ROOT, name(number).as_bytes())
                .await
                .unwrap()
                .unwrap();
            assert_eq!(snapshot.source.1.swap(0, Relaxed), 6);
            let mut entries = snapshot.entries(NodeId::ROOT, number).await.unwrap();
            let entry = entries.next().await.unwrap().unwrap();
            assert_eq!((entry.id, entry.name), (node.id, name(number).into()));
            assert!(snapshot.source.1.swap(0, Relaxed) <= 5);
        }
        for skip in [70_000, 70_001, 170_000, u64::MAX] {
            assert!(
                snapshot
                    .entries(NodeId::ROOT, skip)
                    .await
                    .unwrap()
                    .next()
                    .await
                    .unwrap()
                    .is_none()
            );
        }
        assert_eq!(snapshot.lookup(NodeId::ROOT, b"0").await.unwrap(), None);
    });
    fixture.runtime.block_on(task).unwrap();
}

#[test]
fn an_insertion_leaves_the_other_chunks_of_a_file_unchanged() {
    let fixture = Fixture::new();
    let old = Seeded::new(1).bytes(12 << 20);
    let new = [&old[..1000], b"inserted", &old[1000..]].concat();
    fixture.snapshot(&tar_of([file("old", &old), file("new", &new)]));
    assert!(fixture.stored_bytes() < 13 << 20);
}

#[test]
fn a_subtree_needs_only_its_own_blocks_and_small_files_share_them() {
    let fixture = Fixture::new();
    let mut random = Seeded::new(2);
    let files = (0..400).map(|number| {
        file(
            &format!("{}/{number:03}", number / 100),
            &random.bytes(10_400),
        )
    });
    let snapshot = fixture.snapshot(&tar_of(files));
    let blocks = |path: &[u8]| {
        let top = fixture
            .runtime
            .block_on(snapshot.find(path))
            .unwrap()
            .unwrap();
        fixture
            .runtime
            .block_on(snapshot.content_blocks(top))
            .unwrap()
    };
    let all = blocks(b"");
    assert_eq!(all.len(), 4);
    assert!(
        all.windows(2)
            .all(|pair| pair[0].range().end == pair[1].range().start)
    );
    assert_eq!(blocks(b"2"), all[2..3]);
}
