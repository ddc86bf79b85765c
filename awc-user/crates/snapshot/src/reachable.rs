//! Finds the packs that a set of snapshots needs, for garbage collection. A shared page is read
//! once, so a long series of checkpoints costs only as much as they changed.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};

use crate::{BlockRef, BlockSource, Error, Manifest, PackId, page::Page};

const READS_AT_ONCE: usize = 8;

/// The set is incomplete after any error, and must then be thrown away.
#[derive(Default)]
pub struct ReachablePacks {
    pages: HashSet<BlockRef>,
    packs: HashSet<PackId>,
}

impl ReachablePacks {
    /// Adds a snapshot. The limits do not apply, because a snapshot over them still needs its
    /// packs.
    pub async fn add(&mut self, manifest: &[u8], source: &impl BlockSource) -> Result<(), Error> {
        let manifest = Manifest::decode_unlimited(manifest)?;
        let mut blocks = vec![manifest.root];
        for level in (0..=manifest.root_level).rev() {
            blocks.retain(|block| self.pages.insert(*block));
            let mut pages = stream::iter(std::mem::take(&mut blocks))
                .map(|block| Page::load(source, block, level))
                .buffered(READS_AT_ONCE);
            while let Some(page) = pages.next().await.transpose()? {
                self.packs.insert(page.block.pack);
                for index in 0..page.len {
                    if level > 0 {
                        blocks.push(page.child(index)?.block);
                    } else if let record = page.record(index)?
                        && record.is_extent()
                    {
                        self.packs.insert(record.extent()?.block().pack);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn needs(&self, pack: &PackId) -> bool {
        self.packs.contains(pack)
    }
}
