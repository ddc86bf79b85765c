//! Seeded damage, thrown at each parser past the checksums that would otherwise stop it.

use std::{fs, io};

use bytes::Bytes;
use zerocopy::{FromBytes, IntoBytes};

use super::{tar::TarReader, *};
use awc_sys::meter::within;

/// A few blocks and buffers, whatever sizes the input claims.
const MOST_BYTES: usize = 4 << 20;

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
    let sparse = EntryKind::File {
        size: 9000,
        regions: vec![0..512, 1024..1536],
    };
    tar_of([
        marked,
        (special("sparse", sparse).0, vec![1; 1024]),
        special("d/symlink", EntryKind::Symlink(b"target".into())),
        special("link", EntryKind::HardLink(b"d/e/f".into())),
    ])
}

#[test]
fn flipped_bytes_in_the_store_name_their_object() {
    let fixture = Fixture::new();
    let id = fixture
        .snapshot(&tar_of([file("f", &Seeded::new(0).bytes(5000))]))
        .id();
    for directory in ["packs", "snapshots", "names"] {
        let directory = fixture
            .scratch
            .path()
            .join("store/tenants/t")
            .join(directory);
        let object = fs::read_dir(directory).unwrap().next().unwrap().unwrap();
        let intact = fs::read(object.path()).unwrap();
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        for damaged in [&flipped, &intact[..intact.len() - 1]] {
            fs::write(object.path(), damaged).unwrap();
            let verified = fixture.runtime.block_on(async {
                assert_eq!(fixture.store.resolve("base").await?, id);
                let manifest = fixture.store.manifest(id).await?;
                Snapshot::open(&manifest, fixture.store.clone(), Limits::default())?
                    .verify()
                    .await
            });
            let error = verified.unwrap_err().to_string();
            assert!(
                error.contains(object.file_name().to_str().unwrap()) && error.contains("damaged"),
                "{error}"
            );
        }
        fs::write(object.path(), intact).unwrap();
    }
}

/// Stands for a store whose writer was hostile: the hashes hold and the contents lie.
struct Forged<'a> {
    blocks: &'a [(BlockRef, Bytes)],
    forged: (BlockRef, Bytes),
}

impl BlockSource for Forged<'_> {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        assert!(block.in_bounds());
        let found = [&self.forged]
            .into_iter()
            .chain(self.blocks)
            .find(|(known, _)| known.hash == block.hash);
        found
            .map(|(_, bytes)| bytes.clone())
            .ok_or_else(|| Error::damaged(block, "unknown"))
    }
}

#[test]
fn forged_pages_and_manifests_cause_errors_in_bounded_memory() {
    let wide = (0..3).map(|number| {
        let mut entry = file(&number.to_string(), b"x");
        entry
            .0
            .xattrs
            .insert(b"user.wide".into(), vec![0; 64 << 10]);
        entry
    });
    for (tar, levels) in [(sample(), 0), (tar_of(wide), 1)] {
        let fixture = Fixture::new();
        let snapshot = fixture.snapshot(&tar);
        assert_eq!(snapshot.manifest().root_level, levels);
        let fetch = |(block, _): (BlockRef, _)| {
            (
                block,
                fixture
                    .runtime
                    .block_on(block.fetch(&fixture.store))
                    .unwrap(),
            )
        };
        let blocks: Vec<_> = fixture
            .runtime
            .block_on(snapshot.blocks())
            .unwrap()
            .into_iter()
            .map(fetch)
            .collect();
        let mut refused = 0;
        for seed in 0..1500 {
            let mut random = Seeded::new(seed);
            let (root, mut page) = (blocks[0].0, blocks[0].1.to_vec());
            let mut manifest = snapshot.manifest().as_bytes().to_vec();
            mangle(
                if seed % 8 == 0 {
                    &mut manifest
                } else {
                    &mut page
                },
                &mut random,
            );
            let manifest = Manifest::read_from_bytes(&manifest).unwrap().encode();
            let source = Forged {
                blocks: &blocks,
                forged: (root, page.into()),
            };
            let read = |forged: Snapshot<_>| {
                let _ = export(&forged, fixture.runtime.handle(), io::sink(), 1 << 20);
                fixture.runtime.block_on(async {
                    forged.entries(NodeId::ROOT, seed % 5).await?.next().await?;
                    forged.verify().await
                })
            };
            let outcome = within(MOST_BYTES, || {
                Snapshot::open(&manifest, source, Limits::default()).and_then(read)
            });
            refused += u32::from(outcome.is_err());
        }
        assert!(refused > 500, "{refused}");
    }
}

#[test]
fn verify_finds_a_wrong_count_of_records() {
    let fixture = Fixture::new();
    let files = (0..1000).map(|number| file(&number.to_string(), b""));
    let snapshot = fixture.snapshot(&tar_of(files));
    assert_eq!(snapshot.manifest().root_level, 1);
    let error = fixture.runtime.block_on(async {
        let mut blocks = Vec::new();
        for (block, _) in snapshot.blocks().await.unwrap() {
            blocks.push((block, block.fetch(&fixture.store).await.unwrap()));
        }
        // The root page ends with the count of its last child.
        let mut root = blocks[0].1.to_vec();
        let count = root.len() - size_of::<u64>();
        root[count] ^= 1;
        let source = Forged {
            blocks: &blocks,
            forged: (blocks[0].0, root.into()),
        };
        let forged = Snapshot::open(&snapshot.manifest().encode(), source, Limits::default());
        forged.unwrap().verify().await.unwrap_err()
    });
    assert!(error.to_string().contains("miscounts"), "{error}");
}

#[test]
fn a_frame_cannot_decompress_past_its_stated_size() {
    let fixture = Fixture::new();
    let root = fixture.snapshot(&sample()).manifest().root;
    let frame = zstd::bulk::compress(&vec![0; 8 << 20], 1).unwrap();
    let error = within(MOST_BYTES, || root.decode(&frame)).unwrap_err();
    assert!(error.to_string().contains("does not decompress"), "{error}");
}

#[test]
fn a_damaged_frame_of_a_pack_is_refused_or_gives_the_same_bytes() {
    let fixture = Fixture::new();
    let root = fixture.snapshot(&sample()).manifest().root;
    let read = fixture.store.read_pack(root.pack(), root.range());
    let intact = fixture.runtime.block_on(read).unwrap();
    let (page, mut refused) = (root.decode(&intact).unwrap(), 0);
    for seed in 0..2000 {
        let (mut frame, mut random) = (intact.to_vec(), Seeded::new(seed));
        // The header, which states the sizes, gets half of the damage.
        mangle(
            &mut frame[..[12, intact.len()][random.index(2)]],
            &mut random,
        );
        match within(MOST_BYTES, || root.decode(&frame)) {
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
        shell(
            scratch.path(),
            &format!("tar -c -b1 --sparse --hole-detection=raw {options} ."),
        )
    };
    for tar in [
        sample(),
        gnu("--format=gnu"),
        gnu("--format=pax --sparse-version=0.1"),
    ] {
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
            let mut entries = std::iter::from_fn(|| reader.next().transpose());
            refused += u32::from(within(MOST_BYTES, || entries.any(|entry| entry.is_err())));
        }
        assert!(refused > 100, "{refused}");
    }
}
