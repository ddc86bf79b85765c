//! Compares edits of a tree with the same edits of a plain map.

use std::collections::{BTreeMap, HashSet};

use super::*;
use crate::{
    edit::{Edits, rewrite},
    packer::Packer,
};

#[test]
fn an_edited_tree_equals_an_edited_map_and_shares_the_other_pages() {
    let (store, mut random) = (MemoryStore::default(), Seeded::new(5));
    let runtime = store.runtime.handle();
    let mut snapshot = store.snapshot(&tar_of([file("a", b"a")]));
    let read = |snapshot: &Snapshot<Objects>, skip| {
        let (mut records, mut pages) = (BTreeMap::new(), HashSet::new());
        let mut cursor = runtime.block_on(snapshot.scan(Vec::new())).unwrap();
        runtime.block_on(cursor.skip(skip)).unwrap();
        while let Some(record) = runtime.block_on(cursor.next()).unwrap() {
            records.insert(record.key.to_vec(), record.value.to_vec());
            pages.insert(record.page);
        }
        (records, pages)
    };
    let (mut model, mut pages) = read(&snapshot, 0);
    let mut highest = 0;
    let rounds = iter::zip([3, 9000, 1, 300, 1, 0, 50], [0, 0, 1, 4000, 0, 5000, 0]);
    for (puts, deletes) in rounds {
        let mut edits = Edits::new();
        let from = random.index(model.len().saturating_sub(deletes).max(1));
        let deleted = model.keys().skip(from).take(deletes);
        edits.extend(deleted.map(|key| (key.clone(), None)));
        edits.extend((0..puts).map(|_| (random.bytes(900), Some(random.bytes(9)))));
        for (key, value) in edits.clone() {
            model.remove(&key);
            model.extend(value.map(|value| (key, value)));
        }
        let (count, mut packer) = (edits.len(), Packer::new(store.sink()));
        let (root, level) = rewrite(&snapshot, edits, &mut packer, runtime).unwrap();
        let sink = packer.finish().unwrap();
        let manifest = Manifest::new(root, level, sink.upload_id(), snapshot.manifest().stats);
        snapshot = store.open(sink.publish(manifest.encode()).unwrap().0);

        let (records, now) = read(&snapshot, 0);
        assert!(records == model);
        assert!(now.difference(&pages).count() <= 2 * count);
        let skip = model.len() / 2;
        let (rest, _) = read(&snapshot, skip as u64);
        assert!(rest.keys().eq(model.keys().skip(skip)));
        (pages, highest) = (now, highest.max(level));
    }
    assert_eq!(highest, 2);
}
