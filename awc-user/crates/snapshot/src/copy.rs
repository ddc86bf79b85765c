//! Copies a snapshot for another tenant, and verifies each block on the way.
//!
//! The copy has its own packs, and therefore its own id. It has no parent.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use zerocopy::IntoBytes;

use crate::{
    BlockKind, BlockSource, Error, NodeId, Sink, Snapshot,
    packer::{Packer, Published, TreeWriter},
};

const FETCHES_IN_FLIGHT: usize = 4;

pub fn copy<S: BlockSource>(snapshot: &Snapshot<S>, sink: Sink<'_>) -> Result<Published, Error> {
    let runtime = sink.runtime().clone();
    runtime.block_on(snapshot.node(NodeId::ROOT))?;
    let mut blocks = runtime.block_on(snapshot.blocks())?;
    blocks.retain(|(_, kind)| *kind == BlockKind::Content);

    let mut packer = Packer::new(sink);
    let mut numbers = HashMap::new();
    let mut fetched = stream::iter(&blocks)
        .map(|(block, kind)| async move { (*block, snapshot.source.block(block, *kind).await) })
        .buffered(FETCHES_IN_FLIGHT);
    while let Some((block, bytes)) = runtime.block_on(fetched.next()) {
        numbers.insert(block, packer.next_number());
        packer.push(bytes?)?;
    }

    let mut tree = TreeWriter::new(packer);
    let mut cursor = runtime.block_on(snapshot.scan(Vec::new()))?;
    while let Some(record) = runtime.block_on(cursor.next())? {
        if record.is_extent() {
            let mut chunk = record.extent()?.chunk;
            // The same scan listed the blocks, and its pages cannot have changed.
            chunk.block = tree.packer.locate(numbers[&chunk.block])?;
            tree.push(&record.key, chunk.as_bytes())?;
        } else {
            tree.push(&record.key, &record.value)?;
        }
    }
    tree.publish(snapshot.manifest().stats)
}
