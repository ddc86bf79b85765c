//! Turns what was read of an upper into edits of the base's records.
//!
//! Every name in the upper takes away the base's entry of that name, if there is one. A node that
//! has lost its last name goes, and a directory that goes takes its entries' names with it, unless
//! a directory of the upper has it beneath. So the work grows with the changes, not with the base.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{
    Shown,
    capture::{Found, Layer},
    item::Item,
    plan::Plan,
    reader::Content,
    rules::Beneath,
};
use crate::{BlockSource, Error, Kind, Limit, Limits, Node, NodeId, Snapshot, records::Table};
use awc_sys::inode::Inode;

struct Directory {
    node: Node,
    beneath: Option<Beneath>,
    /// Where its name ends in the path.
    path_length: usize,
}

/// Anything but a directory.
struct Leaf {
    id: NodeId,
    item: Arc<Item>,
    content: Option<Arc<Content>>,
    original: Option<Node>,
    /// In the upper, and in the base if it keeps its id.
    names: u32,
}

struct Merge<'a, S> {
    base: &'a Snapshot<S>,
    shown: Shown,
    plan: Plan,
    open: Vec<Directory>,
    path: Vec<u8>,
    leaves: HashMap<Inode, Leaf>,
    /// Nodes of the base that live on in the upper.
    claimed: HashSet<NodeId>,
    /// Directories among those, until their old names are seen to have gone.
    doubled: HashSet<NodeId>,
    /// Once for each name taken away.
    unnamed: Vec<Node>,
}

/// New nodes are numbered from `next_id`.
pub(super) async fn merge<S: BlockSource>(
    base: &Snapshot<S>,
    layer: &Layer,
    shown: Shown,
    limits: Limits,
    next_id: u64,
) -> Result<Plan, Error> {
    let mut merge = Merge {
        base,
        shown,
        plan: Plan::new(base.manifest().shape, limits, next_id),
        open: Vec::new(),
        path: Vec::new(),
        leaves: HashMap::new(),
        claimed: HashSet::new(),
        doubled: HashSet::new(),
        unnamed: Vec::new(),
    };
    for (id, item, content) in &layer.index {
        if let Some(original) = base.original(Some(*id), item).await?
            && !merge.leaves.contains_key(&item.inode)
            && merge.claimed.insert(*id)
        {
            merge.add_leaf(item, content, Some(original), true)?;
        }
    }
    for found in &layer.found {
        merge.close_to(found.step.depth)?;
        merge.add(found).await?;
    }
    merge.close_to(0)?;
    merge.finish().await
}

impl<S: BlockSource> Merge<'_, S> {
    async fn add(&mut self, Found { step, content }: &Found) -> Result<(), Error> {
        let mut hidden = None;
        if let Some(parent) = self.open.last_mut() {
            self.path.truncate(parent.path_length);
            self.path.push(b'/');
            self.path.extend(&step.name);
            if let Some(beneath) = &parent.beneath {
                hidden = self.base.lookup(beneath.node.id, &step.name).await?;
            }
            if let Some(hidden) = &hidden {
                self.plan.unlink(&mut parent.node, &step.name, hidden.kind);
                self.unnamed.push(hidden.clone());
            }
        }
        let Some(item) = &step.item else {
            return Ok(());
        };
        self.plan
            .note(Limit::Depth, step.depth as u64, &self.path)?;
        self.plan
            .note(Limit::NameBytes, step.name.len() as u64, &self.path)?;
        let id = if item.kind == Kind::Directory {
            self.add_directory(&step.name, item).await?
        } else if let Some(leaf) = self.leaves.get_mut(&item.inode) {
            leaf.names = leaf.names.saturating_add(1);
            leaf.id
        } else {
            let original = self.base.original(item.origin, item).await?;
            let is_in_place = hidden.is_some_and(|hidden| {
                original.as_ref() == Some(&hidden)
                    && hidden.links == 1
                    && self.claimed.insert(hidden.id)
            });
            let leaf = self.add_leaf(item, content, original, is_in_place)?;
            leaf.names += 1;
            leaf.id
        };
        if let Some(parent) = step.depth.checked_sub(1) {
            self.plan
                .link(&mut self.open[parent].node, &step.name, id, item.kind);
        }
        Ok(())
    }

    fn add_leaf(
        &mut self,
        item: &Arc<Item>,
        content: &Option<Arc<Content>>,
        original: Option<Node>,
        keeps_id: bool,
    ) -> Result<&mut Leaf, Error> {
        self.plan.note(Limit::FileBytes, item.size, &self.path)?;
        let (id, names) = match &original {
            Some(original) if keeps_id => (original.id, original.links),
            _ => (self.plan.new_id()?, 0),
        };
        let leaf = Leaf {
            id,
            item: item.clone(),
            content: content.clone(),
            original,
            names,
        };
        Ok(self.leaves.entry(item.inode.clone()).or_insert(leaf))
    }

    async fn add_directory(&mut self, name: &[u8], item: &Item) -> Result<NodeId, Error> {
        let parent = self.open.last();
        let mut beneath = match parent {
            Some(parent) => {
                self.base
                    .beneath(parent.beneath.as_ref(), name, item)
                    .await?
            }
            None => Some(self.base.beneath_root().await?),
        };
        if beneath
            .take_if(|beneath| !self.claimed.insert(beneath.node.id))
            .is_some()
        {
            self.plan.is_tangled = true;
        }
        let original = beneath.as_ref().map(|beneath| &beneath.node);
        let (attributes, xattrs) = self.base.restore(item, original, self.shown).await?;
        let (id, links, size) = match original {
            Some(original) => {
                self.plan.erase(self.base, original).await?;
                self.doubled.extend(parent.map(|_| original.id));
                (original.id, original.links, original.size)
            }
            None => (self.plan.new_id()?, 2, 0),
        };
        self.plan.put_xattrs(id, xattrs, &self.path)?;
        let node = Node {
            id,
            kind: Kind::Directory,
            attributes,
            links,
            size,
            data_bytes: 0,
            parent: Some(parent.map_or(id, |parent| parent.node.id)),
            target: Default::default(),
        };
        if let Some(beneath) = beneath
            .as_ref()
            .filter(|beneath| beneath.depth < self.open.len())
        {
            self.plan.sunk.push((id, beneath.depth, self.open.len()));
        }
        self.open.push(Directory {
            node,
            beneath,
            path_length: self.path.len(),
        });
        Ok(id)
    }

    fn close_to(&mut self, depth: usize) -> Result<(), Error> {
        for directory in self.open.drain(depth..) {
            let path = &self.path[..directory.path_length];
            self.plan
                .note(Limit::DirEntries, directory.node.size, path)?;
            self.plan.put(&directory.node);
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Plan, Error> {
        let (base, mut plan) = (self.base, self.plan);
        // The leaves of the base that have lost names, each with how many.
        let mut lost = HashMap::new();
        while let Some(node) = self.unnamed.pop() {
            if node.kind != Kind::Directory {
                lost.entry(node.id).or_insert((node, 0)).1 += 1;
            } else if !self.doubled.remove(&node.id) {
                plan.erase(base, &node).await?;
                let mut entries = base.entries(node.id, 0).await?;
                while let Some(entry) = entries.next().await? {
                    plan.delete(Table::Entry, node.id, &entry.name);
                    self.unnamed.push(base.child(node.id, &entry).await?);
                }
            }
        }
        plan.is_tangled |= !self.doubled.is_empty();

        for leaf in self.leaves.into_values() {
            let (item, original) = (&leaf.item, leaf.original.as_ref());
            if let Some(original) = original.filter(|original| original.id == leaf.id) {
                plan.erase(base, original).await?;
            }
            let links = leaf
                .names
                .saturating_sub(lost.remove(&leaf.id).map_or(0, |(_, names)| names));
            if links == 0 {
                continue;
            }
            let (attributes, xattrs) = base.restore(item, original, self.shown).await?;
            plan.put_xattrs(leaf.id, xattrs, b"a file")?;
            let (size, data_bytes) = match &leaf.content {
                Some(content) => (content.size, content.data_bytes()),
                None => (item.size + item.target.len() as u64, 0),
            };
            plan.put(&Node {
                id: leaf.id,
                kind: item.kind,
                attributes,
                links,
                size,
                data_bytes,
                parent: None,
                target: item.target.clone().into(),
            });
            plan.files
                .extend(leaf.content.map(|content| (leaf.id, content)));
        }
        for (mut node, names) in lost.into_values() {
            match node.links.saturating_sub(names) {
                0 => plan.erase(base, &node).await?,
                links => {
                    node.links = links;
                    plan.replace(&node);
                }
            }
        }
        plan.check(base).await?;
        Ok(plan)
    }
}
