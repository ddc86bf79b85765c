//! Numbers a finished draft and writes its records. Ids depend on the tree alone.

use bytes::Bytes;
use zerocopy::{IntoBytes, little_endian::U64};

use super::{Body, Draft, ROOT};
use crate::{
    Error, Kind, Node, NodeId, is_shown_xattr,
    manifest::Shape,
    packer::{Published, TreeWriter},
    records::{Chunk, Table, encode_entry, key},
};

struct Numbered {
    index: usize,
    kind: Kind,
    parent: NodeId,
}

fn raise(peak: &mut U64, value: u64) {
    peak.set(peak.get().max(value));
}

impl Draft {
    pub(crate) fn publish(self, mut tree: TreeWriter<'_>) -> Result<Published, Error> {
        let mut shape = Shape {
            objects: self.objects.into(),
            bytes: self.bytes.into(),
            ..Shape::default()
        };
        let (order, ids) = self.number(&mut shape);
        for numbered in &order {
            let node = self.node(numbered, ids[numbered.index]);
            match node.kind {
                Kind::File => raise(&mut shape.file_bytes, node.size),
                Kind::Directory => raise(&mut shape.dir_entries, node.size),
                Kind::Symlink | Kind::Fifo => {}
            }
            shape.data_bytes += node.data_bytes;
            tree.push(&key(Table::Node, node.id, b""), &node.encode())?;
            for (name, value) in &self.nodes[numbered.index].xattrs {
                shape.shows_xattrs |= u8::from(is_shown_xattr(name));
                tree.push(&key(Table::Xattr, node.id, name), value)?;
            }
            for (name, child, kind) in self.entries(numbered.index) {
                tree.push(
                    &key(Table::Entry, node.id, name),
                    &encode_entry(ids[child], kind),
                )?;
            }
        }
        for &Numbered { index, .. } in &order {
            let Body::File { pieces, .. } = &self.nodes[index].body else {
                continue;
            };
            for piece in pieces {
                let chunk = Chunk {
                    block: tree.packer.locate(piece.block)?,
                    within: piece.within.into(),
                    length: piece.length.into(),
                    hash: piece.hash,
                };
                tree.push(
                    &key(Table::Extent, ids[index], &piece.end.to_be_bytes()),
                    chunk.as_bytes(),
                )?;
            }
        }
        tree.publish(shape)
    }

    /// Gives a directory's entries consecutive ids, so that listing it with attributes reads
    /// adjacent records. Returns the nodes in id order, and the id of each draft node.
    fn number(&self, shape: &mut Shape) -> (Vec<Numbered>, Vec<NodeId>) {
        const UNNUMBERED: NodeId = NodeId(0);
        let mut ids = vec![UNNUMBERED; self.nodes.len()];
        ids[ROOT] = NodeId::ROOT;
        let mut order = vec![Numbered {
            index: ROOT,
            kind: Kind::Directory,
            parent: NodeId::ROOT,
        }];
        let mut pending = vec![(ROOT, 0)];
        while let Some((directory, depth)) = pending.pop() {
            let siblings = pending.len();
            for (name, index, kind) in self.entries(directory) {
                raise(&mut shape.name_bytes, name.len() as u64);
                raise(&mut shape.depth, depth + 1);
                if ids[index] == UNNUMBERED {
                    order.push(Numbered {
                        index,
                        kind,
                        parent: ids[directory],
                    });
                    ids[index] = NodeId(order.len() as u64);
                }
                if kind == Kind::Directory {
                    pending.push((index, depth + 1));
                }
            }
            pending[siblings..].reverse();
        }
        shape.next_id.set(order.len() as u64 + 1);
        (order, ids)
    }

    fn entries(&self, index: usize) -> impl Iterator<Item = (&[u8], usize, Kind)> {
        let entries = match &self.nodes[index].body {
            Body::Directory(entries) => Some(entries),
            _ => None,
        };
        let entries = entries.into_iter().flatten();
        entries.filter_map(|(name, &child)| Some((&**name, child, self.nodes[child].body.kind()?)))
    }

    fn node(
        &self,
        &Numbered {
            index,
            kind,
            parent,
        }: &Numbered,
        id: NodeId,
    ) -> Node {
        let draft = &self.nodes[index];
        let mut node = Node {
            id,
            kind,
            attributes: draft.attributes,
            links: draft.names,
            size: 0,
            data_bytes: 0,
            parent: None,
            target: Bytes::new(),
        };
        match &draft.body {
            Body::Directory(_) => {
                node.parent = Some(parent);
                node.links = 2;
                for (_, _, kind) in self.entries(index) {
                    node.size += 1;
                    node.links = node.links.saturating_add((kind == Kind::Directory).into());
                }
            }
            Body::File { size, pieces } => {
                node.size = *size;
                node.data_bytes = pieces.iter().map(|piece| u64::from(piece.length)).sum();
            }
            Body::Symlink(target) => {
                node.size = target.len() as u64;
                node.target = Bytes::copy_from_slice(target);
            }
            Body::Fifo | Body::Dropped => {}
        }
        node
    }
}
