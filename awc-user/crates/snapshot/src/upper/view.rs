//! The tree that an overlay would show, with the stored owners, whether or not one is mounted.
//!
//! It yields each directory before its entries, in name order, and holds only the names of the
//! directories on its path.

use std::{collections::HashMap, sync::Arc};

use super::{
    Upper,
    file::{Digest, Opened},
    item::Item,
    rules::Beneath,
    stamp::Tick,
    walk::{Step, Walk},
};
use crate::{
    Attributes, BlockSource, Error, Kind, Limit, Node, NodeId, Snapshot, content::Chunker,
    draft::Xattrs, reader::Entries, records::DirEntry,
};

pub(crate) enum Source {
    Base(Node),
    /// With the node that it was copied from.
    Upper(Arc<Item>, Option<Node>),
}

struct Level<'a, S> {
    beneath: Option<Beneath>,
    entries: Option<Entries<'a, S>>,
    next_entry: Option<DirEntry>,
    path_length: usize,
}

pub(crate) struct View<'a, S> {
    pub base: &'a Snapshot<S>,
    upper: Option<(&'a Upper, Walk<'a>)>,
    next_step: Option<Step>,
    index: HashMap<NodeId, Arc<Item>>,
    levels: Vec<Level<'a, S>>,
    has_begun: bool,
    /// Of what was yielded last. The root's is empty.
    pub path: Vec<u8>,
}

impl Source {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Base(node) => node.kind,
            Self::Upper(item, _) => item.kind,
        }
    }

    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Base(node) => node.size,
            Self::Upper(item, _) => item.size,
        }
    }

    pub(crate) fn target(&self) -> &[u8] {
        match self {
            Self::Base(node) => &node.target,
            Self::Upper(item, _) => &item.target,
        }
    }
}

impl<'a, S: BlockSource> View<'a, S> {
    pub(crate) fn new(base: &'a Snapshot<S>, upper: Option<&'a Upper>) -> Result<Self, Error> {
        let mut upper = upper.map(|upper| (upper, Walk::new(upper, Tick::next(), None)));
        let (index, next_step) = match &mut upper {
            Some((_, walk)) => (walk.index()?, walk.next()?),
            None => (Vec::new(), None),
        };
        Ok(Self {
            base,
            upper,
            next_step,
            index: index.into_iter().collect(),
            levels: Vec::new(),
            has_begun: false,
            path: Vec::new(),
        })
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Source>, Error> {
        if !std::mem::replace(&mut self.has_begun, true) {
            let root = self.base.beneath_root().await?;
            let source = match self.take_step()?.and_then(|step| step.item) {
                Some(item) => Source::Upper(item, Some(root.node.clone())),
                None => Source::Base(root.node.clone()),
            };
            self.enter(Some(root)).await?;
            return Ok(Some(source));
        }
        while let depth @ 1.. = self.levels.len() {
            let level = &mut self.levels[depth - 1];
            let step = self.next_step.as_ref().filter(|step| step.depth == depth);
            let entry =
                (level.next_entry).take_if(|entry| step.is_none_or(|step| entry.name <= step.name));
            if let (Some(_), Some(entries)) = (&entry, &mut level.entries) {
                level.next_entry = entries.next().await?;
            }
            let step =
                step.filter(|step| entry.as_ref().is_none_or(|entry| entry.name == step.name));
            let Some(name) = step
                .map(|step| &step.name[..])
                .or(entry.as_ref().map(|entry| &entry.name[..]))
            else {
                self.levels.pop();
                continue;
            };
            self.path.truncate(level.path_length);
            self.path.extend((depth > 1).then_some(b'/'));
            self.path.extend(name);
            let parent = level.beneath.clone();
            let found = match (step, entry, &parent) {
                (None, Some(entry), Some(parent)) => Some(self.of_base(parent, &entry).await?),
                _ => self.of_upper(parent.as_ref()).await?,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    pub(crate) async fn attributes(&self, source: &Source) -> Result<(Attributes, Xattrs), Error> {
        match source {
            Source::Upper(item, original) => {
                self.base
                    .restore(item, original.as_ref(), self.upper().shown)
                    .await
            }
            Source::Base(node) => {
                let xattrs = self.base.xattrs(node.id).await?.into_iter();
                Ok((
                    node.attributes,
                    xattrs
                        .map(|(name, value)| (name.into(), value.into()))
                        .collect(),
                ))
            }
        }
    }

    /// Of a file. It fetches none of the base's content.
    pub(crate) async fn digest(
        &self,
        source: &Source,
        chunker: &mut Chunker,
    ) -> Result<[u8; 32], Error> {
        let node = match source {
            Source::Upper(item, _) => return Opened::new(self.upper(), item)?.digest(chunker),
            Source::Base(node) => node,
        };
        let (mut digest, mut extents) = (
            Digest::new(node.size),
            self.base.extents(node, 0..node.size).await?,
        );
        while let Some(extent) = extents.next().await? {
            digest.add(extent.end, &extent.chunk.hash);
        }
        Ok(digest.finish())
    }

    pub(super) fn is_disturbed(&self) -> bool {
        self.upper
            .as_ref()
            .is_some_and(|(_, walk)| walk.is_disturbed)
    }

    fn upper(&self) -> &Upper {
        self.upper.as_ref().expect("only an upper has items").0
    }

    async fn of_base(&mut self, parent: &Beneath, entry: &DirEntry) -> Result<Source, Error> {
        let node = self.base.child(parent.node.id, entry).await?;
        if node.kind == Kind::Directory {
            let (node, depth) = (node.clone(), parent.depth + 1);
            self.base.check(Limit::Depth, depth as u64)?;
            self.enter(Some(Beneath { node, depth })).await?;
        }
        Ok(match self.index.get(&node.id) {
            Some(item) if item.kind == node.kind => Source::Upper(item.clone(), Some(node)),
            _ => Source::Base(node),
        })
    }

    async fn of_upper(&mut self, parent: Option<&Beneath>) -> Result<Option<Source>, Error> {
        let Some(Step {
            name,
            item: Some(item),
            ..
        }) = self.take_step()?
        else {
            return Ok(None);
        };
        let original = if item.kind == Kind::Directory {
            let beneath = self.base.beneath(parent, &name, &item).await?;
            self.enter(beneath.clone()).await?;
            beneath.map(|beneath| beneath.node)
        } else {
            self.base.original(item.origin, &item).await?
        };
        Ok(Some(Source::Upper(item, original)))
    }

    fn take_step(&mut self) -> Result<Option<Step>, Error> {
        let next = self
            .upper
            .as_mut()
            .map(|(_, walk)| walk.next())
            .transpose()?;
        Ok(std::mem::replace(&mut self.next_step, next.flatten()))
    }

    async fn enter(&mut self, beneath: Option<Beneath>) -> Result<(), Error> {
        let (mut entries, mut next_entry) = (None, None);
        if let Some(beneath) = &beneath {
            next_entry = entries
                .insert(self.base.entries(beneath.node.id, 0).await?)
                .next()
                .await?;
        }
        self.levels.push(Level {
            beneath,
            entries,
            next_entry,
            path_length: self.path.len(),
        });
        Ok(())
    }
}
