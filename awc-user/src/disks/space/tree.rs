//! The directories that a walk keeps: the largest few thousand, each with the totals beneath it.
//!
//! A directory's totals are at least those of any directory beneath it. So whatever is kept for being
//! large has all its ancestors kept too.

use std::{
    collections::HashMap,
    ffi::OsStr,
    ops::{AddAssign, Index, SubAssign},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

/// When this many directories are kept, only the largest [`KEPT_BY_MEASURE`] by each measure stay.
const MAX_KEPT: usize = 8192;
const KEPT_BY_MEASURE: usize = 1024;
/// A deeper directory is counted as part of its ancestor at this depth.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    Bytes,
    Inodes,
    GrownBytes,
    GrownInodes,
}

impl Measure {
    pub(super) const ALL: [Self; 4] = [
        Self::Bytes,
        Self::Inodes,
        Self::GrownBytes,
        Self::GrownInodes,
    ];
}

/// An amount for each [`Measure`], in the order of [`Measure::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals(pub [u64; 4]);

impl Index<Measure> for Totals {
    type Output = u64;

    fn index(&self, measure: Measure) -> &u64 {
        &self.0[measure as usize]
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.0 = std::array::from_fn(|index| self.0[index].saturating_add(other.0[index]));
    }
}

impl SubAssign for Totals {
    fn sub_assign(&mut self, other: Self) {
        self.0 = std::array::from_fn(|index| self.0[index].saturating_sub(other.0[index]));
    }
}

pub(super) struct Node {
    /// The parent's place in the tree, or the parent's id while the tree is being built.
    pub parent: Option<usize>,
    /// For a top of the walk, this is its inner path.
    pub name: Box<OsStr>,
    pub totals: Totals,
}

#[derive(Default)]
pub(super) struct Tree {
    /// Each directory comes before its parent.
    pub nodes: Vec<Node>,
    /// A directory was left out unless it has at least this much by some measure.
    least: Totals,
}

impl Tree {
    pub(super) fn totals(&self) -> Totals {
        let mut sum = Totals::default();
        let tops = self.nodes.iter().filter(|node| node.parent.is_none());
        tops.for_each(|top| sum += top.totals);
        sum
    }

    pub(super) fn find(&self, inner_path: &Path) -> Option<usize> {
        let mut nodes = self.nodes.iter().enumerate().rev();
        let (top, beneath) = nodes.find_map(|(index, node)| {
            let beneath = inner_path.strip_prefix(&*node.name).ok();
            Some((index, beneath.filter(|_| node.parent.is_none())?))
        })?;
        beneath.iter().try_fold(top, |parent, name| {
            let is_it = |node: &Node| node.parent == Some(parent) && *node.name == *name;
            self.nodes.iter().position(is_it)
        })
    }

    /// Whether the tree has every directory that holds a hundredth of the one at `index`, and has
    /// room for many levels beneath that one.
    pub(super) fn has_detail(&self, index: usize) -> bool {
        let is_fine = |measure| self.least[measure] <= self.nodes[index].totals[measure] / 100;
        self.ancestors(index).count() <= MAX_DEPTH / 2
            && is_fine(Measure::Bytes)
            && is_fine(Measure::Inodes)
    }

    /// The directory at `index`, and then those above it.
    pub(super) fn ancestors(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |&index| self.nodes[index].parent)
    }

    /// The path from the directory at `top` to the one at `index`.
    pub(super) fn path_from(&self, top: usize, index: usize) -> PathBuf {
        let way = Vec::from_iter(self.ancestors(index).take_while(|&index| index != top));
        (way.iter().rev().map(|&index| &*self.nodes[index].name)).collect()
    }
}

/// Collects directories as the threads of a walk finish them.
#[derive(Default)]
pub(super) struct Builder {
    last_id: AtomicU64,
    finished: Mutex<Finished>,
}

#[derive(Default)]
struct Finished {
    nodes: Vec<(usize, Node)>,
    least: Totals,
}

impl Builder {
    pub(super) fn top(&self, inner_path: &Path) -> Arc<Counting<'_>> {
        self.begin(None, inner_path.as_os_str())
    }

    fn begin<'a>(&'a self, parent: Option<Arc<Counting<'a>>>, name: &OsStr) -> Arc<Counting<'a>> {
        Arc::new(Counting {
            builder: self,
            id: usize::try_from(self.last_id.fetch_add(1, Relaxed)).unwrap_or(usize::MAX),
            depth: parent.as_ref().map_or(0, |parent| parent.depth + 1),
            parent,
            name: name.into(),
            totals: Mutex::default(),
        })
    }

    pub(super) fn finish(self) -> Tree {
        let Finished { nodes, least } = self.finished.into_inner();
        let places = nodes
            .iter()
            .enumerate()
            .map(|(place, (id, _))| (*id, place));
        let places = HashMap::<_, _>::from_iter(places);
        let placed = |(_, node): (usize, Node)| Node {
            parent: node.parent.map(|id| places[&id]),
            ..node
        };
        let nodes = nodes.into_iter().map(placed).collect();
        Tree { nodes, least }
    }
}

impl Finished {
    fn add(&mut self, id: usize, node: Node) {
        let is_kept = |node: &Node, least: &Totals| {
            let is_large = |&measure: &Measure| node.totals[measure] >= least[measure];
            node.parent.is_none() || Measure::ALL.iter().any(is_large)
        };
        if is_kept(&node, &self.least) {
            self.nodes.push((id, node));
        }
        if self.nodes.len() >= MAX_KEPT {
            self.least = Totals(Measure::ALL.map(|measure| {
                let amounts = self.nodes.iter().map(|(_, node)| node.totals[measure]);
                let mut amounts = Vec::from_iter(amounts);
                let rank = amounts.len() - KEPT_BY_MEASURE;
                let too_small = *amounts.select_nth_unstable(rank).1;
                self.least[measure].max(too_small.saturating_add(1))
            }));
            self.nodes.retain(|(_, node)| is_kept(node, &self.least));
        }
    }
}

/// A directory that is being counted. It is finished when the last reference to it is dropped, which
/// is after everything beneath it has been finished.
pub(super) struct Counting<'a> {
    builder: &'a Builder,
    id: usize,
    depth: usize,
    parent: Option<Arc<Self>>,
    name: Box<OsStr>,
    totals: Mutex<Totals>,
}

impl Counting<'_> {
    pub(super) fn child(self: &Arc<Self>, name: &OsStr) -> Arc<Self> {
        match self.depth < MAX_DEPTH {
            true => self.builder.begin(Some(self.clone()), name),
            false => self.clone(),
        }
    }

    pub(super) fn add(&self, totals: Totals) {
        *self.totals.lock() += totals;
    }
}

impl Drop for Counting<'_> {
    fn drop(&mut self) {
        let node = Node {
            parent: self.parent.as_ref().map(|parent| parent.id),
            name: std::mem::take(&mut self.name),
            totals: *self.totals.get_mut(),
        };
        (self.parent.iter()).for_each(|parent| parent.add(node.totals));
        self.builder.finished.lock().add(self.id, node);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn among_many_small_directories_the_large_one_and_the_total_are_kept() {
        let builder = Builder::default();
        let top = builder.top(Path::new("/"));
        for number in 0..50_000 {
            let directory = top.child(number.to_string().as_ref());
            let bytes = if number == 7 { 1 << 30 } else { 4096 };
            (directory.child("sub".as_ref())).add(Totals([bytes, 1, 0, 0]));
        }
        drop(top);
        let tree = builder.finish();
        assert!(tree.nodes.len() < MAX_KEPT);
        assert_eq!(tree.totals()[Measure::Inodes], 50_000);
        let large = tree.find(Path::new("/7/sub")).unwrap();
        assert_eq!(tree.nodes[large].totals[Measure::Bytes], 1 << 30);
        assert_eq!(tree.find(Path::new("/8")), None);
    }
}
