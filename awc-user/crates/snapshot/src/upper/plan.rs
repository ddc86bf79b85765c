//! The edits that make a new snapshot of a base, and the shape that they give it.

use std::sync::Arc;

use tokio::runtime::Handle;
use zerocopy::IntoBytes;

use super::reader::Content;
use crate::{
    BlockSource, Error, Kind, Limit, Limits, Manifest, Node, NodeId, Sink, Snapshot,
    content::ContentWriter,
    draft::Xattrs,
    edit::{Edits, rewrite},
    is_shown_xattr,
    manifest::Shape,
    records::{Chunk, Table, XattrTotals, encode_entry, key},
};

const WHOLE: &[u8] = b"the workspace";

pub struct Plan {
    /// All but the extents of `files`.
    pub(super) edits: Edits,
    pub(super) files: Vec<(NodeId, Arc<Content>)>,
    /// Of the files that were changed or deleted: where new content most likely came from.
    pub(super) old_chunks: Vec<Chunk>,
    pub(super) shape: Shape,
    /// Directories of the base that now lie deeper, with their old and new depths.
    pub(super) sunk: Vec<(NodeId, usize, usize)>,
    /// Whether a directory of the base shows in two places. A rename during the walk does that.
    pub(super) is_tangled: bool,
    limits: Limits,
    /// Objects, bytes and data bytes.
    totals: [i128; 3],
}

impl Plan {
    pub(super) fn new(mut shape: Shape, limits: Limits, next_id: u64) -> Self {
        shape.next_id.set(next_id);
        Self {
            edits: Edits::new(),
            files: Vec::new(),
            old_chunks: Vec::new(),
            sunk: Vec::new(),
            is_tangled: false,
            totals: [shape.objects, shape.bytes, shape.data_bytes].map(|total| total.get().into()),
            shape,
            limits,
        }
    }

    pub(super) fn new_id(&mut self) -> Result<NodeId, Error> {
        let id = NodeId::new(self.shape.next_id.get());
        self.shape.next_id += 1;
        id.ok_or_else(|| Error::damaged("the workspace's snapshot", "it has no node id left"))
    }

    /// Checks a figure against its limit, and raises the manifest's bound on it.
    pub(super) fn note(&mut self, limit: Limit, observed: u64, path: &[u8]) -> Result<(), Error> {
        self.limits
            .check(limit, observed, if path.is_empty() { b"/" } else { path })?;
        let bound = match limit {
            Limit::NameBytes => &mut self.shape.name_bytes,
            Limit::Depth => &mut self.shape.depth,
            Limit::DirEntries => &mut self.shape.dir_entries,
            Limit::FileBytes => &mut self.shape.file_bytes,
            Limit::SnapshotBytes | Limit::Objects | Limit::MetadataBytes => return Ok(()),
        };
        bound.set(bound.get().max(observed));
        Ok(())
    }

    /// A record that is put stays, whether that comes before this or after.
    pub(super) fn delete(&mut self, table: Table, id: NodeId, suffix: &[u8]) {
        self.edits.entry(key(table, id, suffix)).or_insert(None);
    }

    pub(super) fn link(&mut self, directory: &mut Node, name: &[u8], id: NodeId, kind: Kind) {
        let entry = key(Table::Entry, directory.id, name);
        self.edits.insert(entry, Some(encode_entry(id, kind)));
        directory.size += 1;
        directory.links = directory
            .links
            .saturating_add((kind == Kind::Directory).into());
    }

    pub(super) fn unlink(&mut self, directory: &mut Node, name: &[u8], kind: Kind) {
        self.delete(Table::Entry, directory.id, name);
        directory.size = directory.size.saturating_sub(1);
        directory.links = (directory.links - u32::from(kind == Kind::Directory)).max(2);
    }

    pub(super) fn put(&mut self, node: &Node) {
        self.count(node, 1);
        self.replace(node);
    }

    /// For a node of the base whose size stays.
    pub(super) fn replace(&mut self, node: &Node) {
        self.edits
            .insert(key(Table::Node, node.id, b""), Some(node.encode()));
    }

    pub(super) fn put_xattrs(
        &mut self,
        id: NodeId,
        xattrs: Xattrs,
        path: &[u8],
    ) -> Result<(), Error> {
        let mut totals = XattrTotals::default();
        for (name, value) in xattrs {
            if !totals.admit(&name, &value) {
                return Err(Error::entry(path, "its xattrs are too large or too many"));
            }
            self.shape.shows_xattrs |= u8::from(is_shown_xattr(&name));
            self.edits.insert(key(Table::Xattr, id, &name), Some(value));
        }
        Ok(())
    }

    /// Deletes a node of the base with its xattrs and extents, but not its entries.
    pub(super) async fn erase<S: BlockSource>(
        &mut self,
        base: &Snapshot<S>,
        node: &Node,
    ) -> Result<(), Error> {
        self.count(node, -1);
        self.delete(Table::Node, node.id, b"");
        for (name, _) in base.xattrs(node.id).await? {
            self.delete(Table::Xattr, node.id, &name);
        }
        if node.kind == Kind::File {
            let mut extents = base.extents(node, 0..node.size).await?;
            while let Some(extent) = extents.next().await? {
                self.delete(Table::Extent, node.id, &extent.end.to_be_bytes());
                self.old_chunks.push(extent.chunk);
            }
        }
        Ok(())
    }

    /// Settles the figures that depend on the whole tree.
    pub(super) async fn check<S: BlockSource>(&mut self, base: &Snapshot<S>) -> Result<(), Error> {
        let [objects, bytes, data_bytes] = self
            .totals
            .map(|total| u64::try_from(total).unwrap_or(u64::MAX));
        self.note(Limit::Objects, objects, WHOLE)?;
        self.note(Limit::SnapshotBytes, bytes, WHOLE)?;
        let shape = &mut self.shape;
        (shape.objects, shape.bytes, shape.data_bytes) =
            (objects.into(), bytes.into(), data_bytes.into());

        while let Some((id, old, new)) = self.sunk.pop() {
            // The manifest needs only a bound, so a subtree is read only if that is too high.
            let bound = base
                .manifest()
                .shape
                .depth
                .get()
                .saturating_add((new - old) as u64);
            if self.note(Limit::Depth, bound, WHOLE).is_ok() {
                continue;
            }
            let mut entries = base.entries(id, 0).await?;
            while let Some(entry) = entries.next().await? {
                // What the upper names has been measured where it now is.
                if !self.edits.contains_key(&key(Table::Entry, id, &entry.name)) {
                    self.note(Limit::Depth, new as u64 + 1, &entry.name)?;
                    self.sunk.extend((entry.kind == Kind::Directory).then_some((
                        entry.id,
                        old + 1,
                        new + 1,
                    )));
                }
            }
        }
        Ok(())
    }

    /// Sends the rest of `content`, which holds the files' chunks, and the pages that change.
    pub(super) fn write<'u, S: BlockSource>(
        mut self,
        base: &Snapshot<S>,
        content: ContentWriter<'u>,
        runtime: &Handle,
    ) -> Result<(Sink<'u>, Manifest), Error> {
        let mut packer = content.finish()?;
        for (id, content) in &self.files {
            for piece in &content.pieces {
                let chunk = Chunk {
                    block: packer.locate(piece.block)?,
                    within: piece.within.into(),
                    length: piece.length.into(),
                    hash: piece.hash,
                };
                let key = key(Table::Extent, *id, &piece.end.to_be_bytes());
                self.edits.insert(key, Some(chunk.as_bytes().into()));
            }
        }
        let (root, level) = rewrite(base, self.edits, &mut packer, runtime)?;
        let upload = packer.finish()?;
        let manifest = Manifest::new(root, level, upload.upload_id(), self.shape);
        Ok((upload, manifest))
    }

    fn count(&mut self, node: &Node, sign: i128) {
        let bytes = if node.kind == Kind::File {
            node.size
        } else {
            0
        };
        for (total, part) in self.totals.iter_mut().zip([1, bytes, node.data_bytes]) {
            *total += sign * i128::from(part);
        }
    }
}
