//! Feeds each parser seeded damage, bypassing the checksums that would otherwise catch it.

use std::io;

use awc_sys::alloc_meter::assert_peak_heap;
use bytes::Bytes;
use zerocopy::{FromBytes, IntoBytes};

use super::{tar::TarReader, *};

/// A parser may hold a few blocks and buffers, whatever sizes the input claims.
const MAX_HELD_BYTES: usize = 4 << 20;

fn mangle(bytes: &mut [u8], random: &mut Seeded) {
    for _ in 0..=random.below(3) {
        bytes[random.index(bytes.len())] =
            [0, 1, 0x80, 0xff, b'7', b'9', b'/', random.bytes(1)[0]][random.index(8)];
    }
}

fn sample() -> Vec<u8> {
    let mut marked = file("d/e/f", b"content");
    marked.0.xattrs.insert(b"user.a".into(), b"b".into());
    marked.0.attributes.mtime.nanos = 5;
    tar_of([
        marked,
        sparse_file("sparse"),
        special("d/symlink", EntryKind::Symlink(b"target".into())),
        special("link", EntryKind::HardLink(b"d/e/f".into())),
    ])
}

/// Every block of a snapshot with its bytes. The root page comes first.
fn all_blocks(store: &MemoryStore, snapshot: &Snapshot<Objects>) -> Vec<(BlockRef, Bytes)> {
    let fetch = |(block, kind)| (block, store.run(store.objects.block(&block, kind)));
    let blocks = store.run(snapshot.blocks());
    blocks.into_iter().map(fetch).collect()
}

/// Acts as a store that a hostile program wrote: the hashes match, but the contents are false.
struct Forged<'a> {
    blocks: &'a [(BlockRef, Bytes)],
    forged: (BlockRef, Bytes),
}

impl BlockSource for Forged<'_> {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        assert!(block.in_bounds());
        let mut known = iter::once(&self.forged).chain(self.blocks);
        let found = known.find(|(known, _)| known.hash == block.hash);
        found
            .map(|(_, bytes)| bytes.clone())
            .ok_or_else(|| Error::damaged(block, "unknown"))
    }
}

#[test]
fn forged_pages_and_manifests_cause_errors_in_bounded_memory() {
    let wide = (0..3).map(|number| {
        let (mut entry, data) = file(&number.to_string(), b"x");
        entry.xattrs.insert(b"user.wide".into(), vec![0; 64 << 10]);
        (entry, data)
    });
    for (tar, levels) in [(sample(), 0), (tar_of(wide), 1)] {
        let store = MemoryStore::default();
        let snapshot = store.snapshot(&tar);
        assert_eq!(snapshot.manifest().root_level, levels);
        let blocks = all_blocks(&store, &snapshot);
        let mut refused = 0;
        for seed in 0..1500 {
            let mut random = Seeded::new(seed);
            let (root, mut page) = (blocks[0].0, blocks[0].1.to_vec());
            let mut manifest = snapshot.manifest().as_bytes().to_vec();
            match seed % 8 {
                0 => mangle(&mut manifest, &mut random),
                _ => mangle(&mut page, &mut random),
            }
            let manifest = Manifest::read_from_bytes(&manifest).unwrap().encode();
            let source = Forged {
                blocks: &blocks,
                forged: (root, page.into()),
            };
            let read = |forged: Snapshot<_>| {
                let _ = export(&forged, store.runtime.handle(), io::sink(), 1 << 20);
                store.runtime.block_on(async {
                    forged.entries(NodeId::ROOT, seed % 5).await?.next().await?;
                    forged.verify().await
                })
            };
            let outcome = assert_peak_heap(MAX_HELD_BYTES, || {
                Snapshot::open(&manifest, source, Limits::default()).and_then(read)
            });
            refused += u32::from(outcome.is_err());
        }
        assert!(refused > 500, "{refused}");
    }
}

#[test]
fn verify_finds_a_wrong_count_of_records() {
    let store = MemoryStore::default();
    let files = (0..1000).map(|number| file(&number.to_string(), b""));
    let snapshot = store.snapshot(&tar_of(files));
    assert_eq!(snapshot.manifest().root_level, 1);
    let blocks = all_blocks(&store, &snapshot);
    // The root page ends with the count of its last child.
    let mut root = blocks[0].1.to_vec();
    let count = root.len() - size_of::<u64>();
    root[count] ^= 1;
    let source = Forged {
        blocks: &blocks,
        forged: (blocks[0].0, root.into()),
    };
    let forged = Snapshot::open(&snapshot.manifest().encode(), source, Limits::default());
    let forged = forged.unwrap();
    let error = store.runtime.block_on(forged.verify()).unwrap_err();
    assert!(error.to_string().contains("miscounts"), "{error}");
}

#[test]
fn a_frame_cannot_decompress_past_its_stated_size() {
    let store = MemoryStore::default();
    let root = store.snapshot(&sample()).manifest().root;
    let frame = zstd::bulk::compress(&vec![0; 8 << 20], 1).unwrap();
    let error = assert_peak_heap(MAX_HELD_BYTES, || root.decode(&frame)).unwrap_err();
    assert!(error.to_string().contains("does not decompress"), "{error}");
}

#[test]
fn a_damaged_frame_of_a_pack_is_refused_or_gives_the_same_bytes() {
    let store = MemoryStore::default();
    let root = store.snapshot(&sample()).manifest().root;
    let intact = store.objects.frame(&root);
    let (page, mut refused) = (root.decode(&intact).unwrap(), 0);
    for seed in 0..2000 {
        let (mut frame, mut random) = (intact.to_vec(), Seeded::new(seed));
        // The header, which states the sizes, gets half of the damage.
        let end = [12, intact.len()][random.index(2)];
        mangle(&mut frame[..end], &mut random);
        match assert_peak_heap(MAX_HELD_BYTES, || root.decode(&frame)) {
            Ok(bytes) => assert_eq!(bytes, page),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1500, "{refused}");
}

#[test]
fn damaged_tars_cause_errors_in_bounded_memory() {
    let scratch = TempDir::new().unwrap();
    let script =
        "f=$(printf %0120d 0); for at in 1 2 3 4 5 6; do truncate -s ${at}M $f; echo x >>$f; done";
    shell(scratch.path(), script);
    let gnu = |options| {
        let script = format!("tar -c -b1 --sparse --hole-detection=raw {options} .");
        shell(scratch.path(), &script)
    };
    let pax = "--format=pax --sparse-version=0.1";
    for tar in [sample(), gnu("--format=gnu"), gnu(pax)] {
        let mut refused = 0;
        for seed in 0..2000 {
            let (mut tar, mut random) = (tar.clone(), Seeded::new(seed));
            let at = random.index(tar.len() / 512) * 512;
            let record = &mut tar[at..at + 512];
            let is_header = record[257..].starts_with(b"ustar");
            mangle(&mut record[..[32, 160, 512][random.index(3)]], &mut random);
            if is_header {
                let mut header = ::tar::Header::from_byte_slice(record).clone();
                header.set_cksum();
                record.copy_from_slice(header.as_bytes());
            }
            let mut reader = TarReader::new(&tar[..], Limits::default());
            let mut entries = iter::from_fn(|| reader.next().transpose());
            refused += u32::from(assert_peak_heap(MAX_HELD_BYTES, || {
                entries.any(|entry| entry.is_err())
            }));
        }
        assert!(refused > 100, "{refused}");
    }
}
