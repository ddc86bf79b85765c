//! The packs that a set of snapshots needs. A page that several share is read once, so a long line
//! of checkpoints costs what they changed.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};

use super::{BlockKind, BlockRef, BlockSource, Error, Manifest, page::Page};
use crate::PackId;

const READS_AT_ONCE: usize = 8;

/// After an error it is incomplete, and must be thrown away.
#[derive(Default)]
pub struct Reach {
    pages: HashSet<BlockRef>,
    packs: HashSet<PackId>,
}

impl Reach {
    /// The limits do not apply: a snapshot that is over them still needs its packs.
    pub async fn add(&mut self, manifest: &[u8], source: &impl BlockSource) -> Result<(), Error> {
        let manifest = Manifest::decode_unlimited(manifest)?;
        let mut blocks = vec![manifest.root];
        for level in (0..=manifest.root_level).rev() {
            blocks.retain(|block| self.pages.insert(*block));
            let mut pages = stream::iter(std::mem::take(&mut blocks))
                .map(|block| async move {
                    Page::open(
                        block,
                        source.block(&block, BlockKind::Metadata).await?,
                        level,
                    )
                })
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
