//! The fuzz target for manifests, pages, records, zstd frames and prefetch profiles.
//!
//! An input is a list of parts, each after its `u16` length: the body of a manifest, the body of a
//! profile, a zstd frame, and then uncompressed blocks. The target computes the checksums itself.
//! A block reference's pack offset gives the number of its block, and its hash is not checked.

use std::collections::HashSet;

use bytes::Bytes;
use parking_lot::Mutex;
use zerocopy::{FromZeros, IntoBytes};

use super::sample_tars::sample_tar;
use crate::{
    BlockKind, BlockRef, BlockSource, Error, Kind, Limits, NodeId, Profile, ReachablePacks,
    Snapshot, SnapshotId,
    block::MAX_BLOCK_BYTES,
    envelope, export,
    memory_store::{MemoryStore, Objects},
    page::{ChildRef, PageBuilder, Record},
    tar::TarReader,
    to_u32,
};

const MAX_EXPORT_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct SnapshotFormats(MemoryStore);

/// The blocks of one input, with a list of those that have been asked for.
struct Blocks {
    blocks: Vec<Bytes>,
    asked: Mutex<HashSet<BlockRef>>,
}

impl BlockSource for Blocks {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        assert!(block.in_bounds(), "a parser let {block:?} through");
        self.asked.lock().insert(*block);
        let found = self.blocks.get(block.offset.get() as usize);
        let found = found.cloned();
        found.ok_or_else(|| Error::damaged(block, "the input has no such block"))
    }
}

impl SnapshotFormats {
    fn run_on_tree(&self, manifest: &[u8], blocks: Vec<Bytes>) -> Result<(), Error> {
        let runtime = &self.0.runtime;
        let source = Blocks {
            blocks,
            asked: Mutex::default(),
        };
        let snapshot = Snapshot::open(manifest, source, Limits::default())?;

        // A mount reads a snapshot that nobody has verified, so each of these runs in any case.
        let mut tar = Vec::new();
        let exported = export(&snapshot, runtime.handle(), &mut tar, MAX_EXPORT_BYTES);
        let listed = runtime.block_on(listings_agree(&snapshot));
        let verified = runtime.block_on(snapshot.verify());
        let read = snapshot.source.asked.lock().clone();
        let mut reach = ReachablePacks::default();
        let reached = runtime.block_on(reach.add(manifest, &snapshot.source));
        // Any result will do, so long as the call does not panic.
        let _ = runtime.block_on(snapshot.top_pages());

        if reached.is_ok() {
            let lost = read.iter().find(|block| !reach.needs(&block.pack));
            assert_eq!(lost, None, "gc would delete a block that a reader needs");
        }
        verified?;
        reached.expect("gc cannot read a verified snapshot");
        let listings_agree = listed.expect("a verified snapshot cannot be listed");
        assert!(listings_agree, "its listings disagree");
        if !matches!(exported, Err(Error::ExportQuota { .. })) {
            exported.expect("a verified snapshot cannot be exported");
            let mut reader = TarReader::new(&tar[..], Limits::default());
            while reader.next().expect("an export cannot be read").is_some() {}
        }
        Ok(())
    }

    /// Encodes the sample tree as an input. Few `records_in_page` make many levels from few bytes.
    async fn seed(&self, imported: &Snapshot<Objects>, records_in_page: usize) -> Vec<u8> {
        let (mut cursor, mut rows) = (imported.scan(Vec::new()).await.unwrap(), Vec::new());
        let mut blocks = Vec::new();
        while let Some(record) = cursor.next().await.unwrap() {
            // The sample's content is one block at the start of its pack, so its number is 0.
            if record.is_extent() && blocks.is_empty() {
                let block = record.extent().unwrap().block();
                let content = imported.source.block(&block, BlockKind::Content).await;
                blocks.push(content.unwrap().to_vec());
            }
            let Record { key, value, .. } = record;
            rows.push((key, value.to_vec(), 1));
        }
        let mut manifest = *imported.manifest();
        for level in 0.. {
            let write_page = |rows: &[(Bytes, Vec<u8>, u64)]| {
                let mut page = PageBuilder::default();
                rows.iter()
                    .for_each(|(key, value, _)| page.push(key, value));
                manifest.root.offset = to_u32(blocks.len()).into();
                manifest.root_level = level;
                blocks.push(page.finish(level));
                let records: u64 = rows.iter().map(|row| row.2).sum();
                let child = ChildRef {
                    block: manifest.root,
                    records: records.into(),
                };
                (rows[0].0.clone(), child.as_bytes().to_vec(), records)
            };
            rows = rows.chunks(records_in_page).map(write_page).collect();
            if rows.len() == 1 {
                break;
            }
        }
        let profile = [manifest.root.as_bytes(), &[1]].concat();
        let frame = zstd::bulk::compress(&blocks[0], 1).unwrap();
        let mut input = Vec::new();
        for part in [vec![manifest.as_bytes().to_vec(), profile, frame], blocks].concat() {
            input.extend(u16::try_from(part.len()).unwrap().to_le_bytes());
            input.extend(part);
        }
        input
    }

    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let (runtime, imported) = (&self.0.runtime, self.0.snapshot(&sample_tar()));
        let seeds = [100, 5, 2].map(|records| runtime.block_on(self.seed(&imported, records)));
        for seed in &seeds {
            let mut parts = split(seed);
            let blocks = parts.split_off(3);
            self.run_on_tree(&envelope::seal(*b"AWCS", &parts[0]), blocks)
                .expect("a seed is valid");
        }
        seeds.into()
    }

    pub fn run(&self, input: &[u8]) {
        if let [manifest, profile, frame, blocks @ ..] = &split(input)[..] {
            run_on_profile(profile);
            run_on_frame(frame);
            // An error is a clean refusal. Only a panic is a failure.
            let _ = self.run_on_tree(&envelope::seal(*b"AWCS", manifest), blocks.to_vec());
        }
    }
}

fn split(mut input: &[u8]) -> Vec<Bytes> {
    let mut parts = Vec::new();
    while let Some((length, rest)) = input.split_first_chunk() {
        let (part, rest) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        parts.push(Bytes::copy_from_slice(part));
        input = rest;
    }
    parts
}

/// Whether each entry of the root is also found by name and by position, as a mount finds it.
async fn listings_agree(snapshot: &Snapshot<Blocks>) -> Result<bool, Error> {
    let (mut entries, mut position) = (snapshot.entries(NodeId::ROOT, 0).await?, 0);
    while let Some(entry) = entries.next().await? {
        let mut resumed = snapshot.entries(NodeId::ROOT, position).await?;
        let resumed = resumed.next().await?;
        let node = snapshot.lookup(NodeId::ROOT, &entry.name).await?;
        let Some(node) = node.filter(|_| resumed.is_some_and(|resumed| resumed.name == entry.name))
        else {
            return Ok(false);
        };
        if node.kind == Kind::File {
            let offset = node.size.saturating_sub(100);
            let end = snapshot.read(&node, offset, 200).await?;
            assert!(end.len() <= 100, "a read went past the end of a file");
        }
        position += 1;
    }
    Ok(true)
}

fn run_on_profile(body: &[u8]) {
    let decode = |sealed: &[u8]| Profile::decode(Some(sealed), SnapshotId([0; 32])).unwrap();
    let profile = decode(&envelope::seal(*b"AWCF", body));
    assert!(profile.blocks().all(|(block, _)| block.in_bounds()));
    assert_eq!(decode(&profile.encode()), profile);
}

/// A frame must decode under a reference with its size and hash, and under no smaller size.
fn run_on_frame(frame: &[u8]) {
    let mut block = BlockRef::new_zeroed();
    block.size = to_u32(MAX_BLOCK_BYTES).into();
    let bytes = block.decompress_unverified(frame);
    let Some(bytes) = bytes.filter(|bytes| bytes.len() > 1) else {
        return;
    };
    (block.size, block.hash) = (to_u32(bytes.len()).into(), blake3::hash(&bytes).into());
    assert_eq!(block.decode(frame).unwrap(), bytes);
    block.size -= 1;
    assert!(block.decode(frame).is_err());
}
