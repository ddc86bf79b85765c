//! Makes a snapshot of an upper in passes. Each pass reads the whole tree's metadata, and the
//! content of the files that may have changed since the pass before. The last is what is kept.

use std::{collections::HashMap, io, sync::Arc};

use tokio::runtime::Handle;

use super::{
    Ledger, Upper,
    item::Item,
    ledger::{Fingerprint, Line},
    merge::merge,
    plan::Plan,
    reader::{Content, Reader},
    stamp::Tick,
    sync::sync_changes,
    walk::{Memo, Step, Walk},
};
use crate::{
    BlockSource, Error, Kind, Limit, Limits, Manifest, NodeId, Sink, Snapshot, SnapshotId,
    content::ContentWriter, packer::Packer,
};

/// What a name costs here and in the plan, beyond its own bytes.
const STEP_BYTES: usize = 256;

/// What one name counts against the limit on metadata in memory.
pub(super) fn held_bytes(name: &[u8], item: Option<&Item>, content: Option<&Content>) -> u64 {
    let pieces = content.map_or(0, |content| size_of_val(&content.pieces[..]));
    (STEP_BYTES + name.len() + item.map_or(0, Item::weight) + pieces) as u64
}

pub(super) struct Found {
    pub step: Step,
    pub content: Option<Arc<Content>>,
}

#[derive(Default)]
pub(super) struct Layer {
    pub found: Vec<Found>,
    pub index: Vec<(NodeId, Arc<Item>, Option<Arc<Content>>)>,
}

#[derive(Clone, Copy, Default)]
pub struct Pass {
    /// Of files that a further pass need not read again.
    pub settled_bytes: u64,
    /// Whether something changed meanwhile, so that the upper may never have been as it was read.
    pub is_disturbed: bool,
    /// Sockets and devices.
    pub dropped: u64,
}

/// Ends a pass early, with its error.
pub type Check<'a> = &'a dyn Fn() -> Result<(), Error>;

pub struct Capture<'a, 'u, S> {
    upper: &'a Upper,
    base: &'a Snapshot<S>,
    runtime: Handle,
    limits: Limits,
    next_id: u64,
    writer: ContentWriter<'u>,
    memo: Memo,
    /// The latest of each inode number.
    contents: HashMap<u64, Arc<Content>>,
    layer: Layer,
    /// When the pass that found `layer` began.
    began: Tick,
}

/// Which chunks that the store has already may stand for the upper's content.
pub enum Reuse<'a, S> {
    /// Everything in the upper is uploaded.
    Nothing,
    /// Those of the base's changed and deleted files.
    Base,
    /// Those too, and those of an earlier capture of this upper.
    BaseAnd(&'a Snapshot<S>, &'a Ledger),
}

impl<'a, 'u, S: BlockSource> Capture<'a, 'u, S> {
    /// Checks the upper against the limits before any content is read.
    pub fn begin(
        upper: &'a Upper,
        base: &'a Snapshot<S>,
        reuse: Reuse<'_, S>,
        upload: Sink<'u>,
        limits: Limits,
        check: Check<'_>,
    ) -> Result<Self, Error> {
        let numbered = match reuse {
            Reuse::BaseAnd(last, _) => last,
            _ => base,
        };
        let mut capture = Self {
            upper,
            base,
            runtime: upload.runtime().clone(),
            limits,
            next_id: numbered.manifest().next_id(),
            writer: ContentWriter::new(Packer::new(upload)),
            memo: Memo::new(),
            contents: HashMap::new(),
            layer: Layer::default(),
            began: Tick::now(),
        };
        capture.walk(Tick::now(), false, check)?;
        let plan = capture.merge()?;
        if !matches!(reuse, Reuse::Nothing) {
            for chunk in &plan.old_chunks {
                capture.writer.adopt(chunk, 0);
            }
        }
        if let Reuse::BaseAnd(last, ledger) = reuse {
            capture
                .runtime
                .clone()
                .block_on(capture.recall(last, ledger))?;
        }
        Ok(capture)
    }

    /// Asks nothing of the base, and waits for the store only if it has several packs to send.
    pub fn pass(&mut self, check: Check<'_>) -> Result<Pass, Error> {
        self.walk(Tick::next(), true, check)
    }

    /// `None` if the last pass found a directory of the base in two places.
    pub fn plan(&self) -> Result<Option<Plan>, Error> {
        Ok(Some(self.merge()?).filter(|plan| !plan.is_tangled))
    }

    /// Makes all that the last pass found durable in the upper. `synced` is the ledger of an
    /// earlier capture for which this was done.
    pub fn sync_upper(&self, synced: Option<&Ledger>) -> io::Result<()> {
        sync_changes(self.upper, &self.layer, synced)
    }

    /// Sends the rest of the packs. The manifest is the caller's to publish.
    pub fn finish(
        self,
        plan: Plan,
        parent: SnapshotId,
    ) -> Result<(Sink<'u>, Manifest, Ledger), Error> {
        let ledger = self.layer.ledger(&plan, self.began);
        let (upload, manifest) = plan.write(self.base, self.writer, &self.runtime)?;
        Ok((upload, manifest.child_of(parent), ledger))
    }

    fn merge(&self) -> Result<Plan, Error> {
        let (base, shown) = (self.base.for_one_pass(), self.upper.shown);
        (self.runtime).block_on(merge(&base, &self.layer, shown, self.limits, self.next_id))
    }

    async fn recall(&mut self, last: &Snapshot<S>, ledger: &Ledger) -> Result<(), Error> {
        let last = last.for_one_pass();
        for line in &ledger.lines {
            let Some(id) = NodeId::new(line.node.get()) else {
                continue;
            };
            let (node, mut pieces) = (last.node(id).await?, Vec::new());
            let mut extents = last.extents(&node, 0..node.size).await?;
            while let Some(extent) = extents.next().await? {
                pieces.push(self.writer.adopt(&extent.chunk, extent.end));
            }
            let content = Content::new(line.stamp, line.is_settled == 1, node.size, pieces);
            if content.digest == line.digest {
                self.contents
                    .insert(line.stamp.inode.get(), Arc::new(content));
            }
        }
        Ok(())
    }

    fn walk(&mut self, began: Tick, reads: bool, check: Check<'_>) -> Result<Pass, Error> {
        let (mut walk, limits) = (
            Walk::new(self.upper, began, Some(&mut self.memo)),
            self.limits,
        );
        let mut reader = Reader {
            upper: self.upper,
            writer: &mut self.writer,
            contents: &mut self.contents,
            linked: HashMap::new(),
            pass: Pass::default(),
            check,
        };
        let mut held = 0;
        let mut admit = |name: &[u8], item: Option<&Item>| {
            check()?;
            let content = match item.filter(|item| reads && item.kind == Kind::File) {
                Some(file) => {
                    limits.check(Limit::FileBytes, file.size, name)?;
                    Some(reader.content(file)?)
                }
                None => None,
            };
            held += held_bytes(name, item, content.as_deref());
            limits.check(Limit::MetadataBytes, held, name)?;
            Ok::<_, Error>(content)
        };
        let mut layer = Layer::default();
        while let Some(step) = walk.next()? {
            let content = admit(&step.name, step.item.as_deref())?;
            layer.found.push(Found { step, content });
        }
        // Last, since a file is in the index before it is in the upper.
        for (id, item) in walk.index()? {
            let content = admit(b"a hard link", Some(&item))?;
            layer.index.push((id, item, content));
        }
        (self.layer, self.began) = (layer, began);
        Ok(Pass {
            is_disturbed: walk.is_disturbed || reader.pass.is_disturbed,
            dropped: walk.dropped,
            ..reader.pass
        })
    }
}

impl Layer {
    /// Once for each name.
    pub(super) fn items(&self) -> impl Iterator<Item = &Item> {
        let named = self
            .found
            .iter()
            .filter_map(|found| found.step.item.as_deref());
        named.chain(self.index.iter().map(|(_, item, _)| &**item))
    }

    fn ledger(&self, plan: &Plan, began: Tick) -> Ledger {
        let ids = plan
            .files
            .iter()
            .map(|(id, content)| (Arc::as_ptr(content), id.get()));
        let ids: HashMap<_, _> = ids.collect();
        let (mut fingerprint, mut lines) = (Fingerprint::default(), HashMap::new());
        let mut enter = |content: &Option<Arc<Content>>| {
            let Some(content) = content else {
                return [0; 32];
            };
            let line = Line {
                stamp: content.stamp,
                is_settled: content.is_settled.into(),
                size: content.size.into(),
                node: ids.get(&Arc::as_ptr(content)).copied().unwrap_or(0).into(),
                digest: content.digest,
            };
            lines.insert(content.stamp.inode.get(), line);
            content.digest
        };
        for Found { step, content } in &self.found {
            fingerprint.add(step.depth, &step.name, step.item.as_deref(), enter(content));
        }
        for (id, item, content) in &self.index {
            fingerprint.add_indexed(*id, item, enter(content));
        }
        for item in self.items().filter(|item| item.kind != Kind::File) {
            let line = Line {
                stamp: item.stamp,
                is_settled: item.stamp.is_before(began).into(),
                size: 0.into(),
                node: 0.into(),
                digest: [0; 32],
            };
            lines.entry(item.stamp.inode.get()).or_insert(line);
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        // So that the next capture reads the snapshot's pages in order.
        lines.sort_unstable_by_key(|line| line.node.get());
        Ledger {
            fingerprint: fingerprint.finish(),
            lines,
        }
    }
}
