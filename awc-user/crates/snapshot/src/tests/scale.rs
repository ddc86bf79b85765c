//! Checks what reads and writes cost, counted in blocks and bytes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::*;

struct Counting(Objects, AtomicUsize);

impl BlockSource for Counting {
    async fn block(&self, block: &BlockRef, kind: BlockKind) -> Result<Bytes, Error> {
        self.1.fetch_add(1, Relaxed);
        self.0.block(block, kind).await
    }
}

#[test]
fn a_large_directory_is_searched_and_resumed_in_a_few_blocks() {
    let store = MemoryStore::default();
    // Long names make a tree of three levels from few entries.
    let name = |number: u64| format!("{number:0250}");
    let tar = tar_of((0..70_000).map(|number| file(&name(number), b"")));
    let manifest = store.objects.get(store.snapshot(&tar).id());
    let source = Counting(store.objects.clone(), AtomicUsize::new(0));
    let snapshot = Snapshot::open(&manifest, source, Limits::default()).unwrap();
    assert_eq!(snapshot.manifest().root_level, 2);
    assert_eq!(snapshot.source.1.load(Relaxed), 0);
    // Spawning proves that the reader's futures are `Send`.
    let task = store.runtime.spawn(async move {
        for number in (0..70_000).step_by(997).chain([69_999]) {
            let node = snapshot.lookup(NodeId::ROOT, name(number).as_bytes()).await;
            let node = node.unwrap().unwrap();
            assert_eq!(snapshot.source.1.swap(0, Relaxed), 6);
            let mut entries = snapshot.entries(NodeId::ROOT, number).await.unwrap();
            let entry = entries.next().await.unwrap().unwrap();
            assert_eq!((entry.id, entry.name), (node.id, name(number).into()));
            assert!(snapshot.source.1.swap(0, Relaxed) <= 5);
        }
        for skip in [70_000, 70_001, 170_000, u64::MAX] {
            let mut entries = snapshot.entries(NodeId::ROOT, skip).await.unwrap();
            assert!(entries.next().await.unwrap().is_none());
        }
        assert_eq!(snapshot.lookup(NodeId::ROOT, b"0").await.unwrap(), None);
    });
    store.runtime.block_on(task).unwrap();
}

#[test]
fn an_insertion_leaves_the_other_chunks_of_a_file_unchanged() {
    let store = MemoryStore::default();
    let old = Seeded::new(1).bytes(12 << 20);
    let new = [&old[..1000], b"inserted", &old[1000..]].concat();
    store.snapshot(&tar_of([file("old", &old), file("new", &new)]));
    assert!(store.objects.stored_bytes() < 13 << 20);
}

#[test]
fn a_subtree_needs_only_its_own_blocks_and_small_files_share_them() {
    let store = MemoryStore::default();
    let mut random = Seeded::new(2);
    let path = |number: u32| format!("{}/{number:03}", number / 100);
    let files = (0..400).map(|number| file(&path(number), &random.bytes(10_400)));
    let snapshot = store.snapshot(&tar_of(files));
    let blocks = |path: &[u8]| {
        let top = store.run(snapshot.find(path)).unwrap();
        store.run(snapshot.content_blocks(top))
    };
    let all = blocks(b"");
    assert_eq!(all.len(), 4);
    let is_adjacent = |pair: &[BlockRef]| pair[0].range().end == pair[1].range().start;
    assert!(all.windows(2).all(is_adjacent));
    assert_eq!(blocks(b"2"), all[2..3]);
}
