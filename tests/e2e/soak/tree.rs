//! A directory tree in memory: what the model expects, or what was read from a mount.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Content {
    File(Rc<Vec<u8>>),
    Directory,
    Symlink(PathBuf),
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(bytes) => {
                let mut hasher = DefaultHasher::new();
                bytes.hash(&mut hasher);
                write!(
                    f,
                    "a file of {} bytes (hash {:x})",
                    bytes.len(),
                    hasher.finish() >> 40
                )
            }
            Self::Directory => write!(f, "a directory"),
            Self::Symlink(target) => write!(f, "a symlink to {}", target.display()),
        }
    }
}

#[derive(Clone)]
pub(super) struct TreeNode {
    pub content: Content,
    pub mode: u32,
    /// Hard links share this number. It cannot be compared between trees.
    pub inode: u64,
}

/// Entries by their paths from the root. The root itself has no entry.
#[derive(Clone, Default)]
pub(super) struct Tree(pub BTreeMap<PathBuf, TreeNode>);

impl Tree {
    pub(super) fn paths_where(&self, is_wanted: impl Fn(&TreeNode) -> bool) -> Vec<PathBuf> {
        let wanted = self.0.iter().filter(|(_, entry)| is_wanted(entry));
        wanted.map(|(path, _)| path.clone()).collect()
    }

    /// Returns `path` and its hard links, sorted, or nothing if there is no such path.
    pub(super) fn links_of(&self, path: &Path) -> Vec<PathBuf> {
        let inode = self.0.get(path).map(|entry| entry.inode);
        self.paths_where(|entry| Some(entry.inode) == inode)
    }

    /// `top` and every path beneath it.
    pub(super) fn subtree(&self, top: &Path) -> Vec<PathBuf> {
        let beneath = self.0.keys().filter(|path| path.starts_with(top));
        beneath.cloned().collect()
    }

    pub(super) fn create(&mut self, path: &Path, content: Content, mode: u32) {
        let inode = self
            .0
            .values()
            .map(|entry| entry.inode + 1)
            .max()
            .unwrap_or(0);
        self.0.insert(
            path.into(),
            TreeNode {
                content,
                mode,
                inode,
            },
        );
    }

    /// Changes the file at `path` under all of its names.
    pub(super) fn update(&mut self, path: &Path, change: impl FnOnce(&mut TreeNode)) {
        let mut entry = self.0[path].clone();
        change(&mut entry);
        for link in self.links_of(path) {
            self.0.insert(link, entry.clone());
        }
    }

    pub(super) fn remove(&mut self, top: &Path) {
        self.0.retain(|path, _| !path.starts_with(top));
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) {
        for old in self.subtree(from) {
            let entry = self.0.remove(&old).unwrap();
            let new = to.iter().chain(old.strip_prefix(from).unwrap()).collect();
            self.0.insert(new, entry);
        }
    }

    /// Describes how `found` differs in type, content or mode from this tree's entry at `path`.
    pub(super) fn difference_at(&self, path: &Path, found: Option<&TreeNode>) -> Option<String> {
        let expected = self.0.get(path);
        let [left, right] =
            [expected, found].map(|entry| entry.map(|entry| (&entry.content, entry.mode)));
        let describe = |entry: Option<&TreeNode>| match entry {
            Some(entry) => format!("{:?} with mode {:o}", entry.content, entry.mode),
            None => "nothing".into(),
        };
        (left != right).then(|| {
            format!(
                "{}: expected {}, found {}",
                path.display(),
                describe(expected),
                describe(found)
            )
        })
    }

    /// Describes every difference from `found`, including in hard links, at the paths that
    /// `compared` accepts.
    pub(super) fn differences(
        &self,
        found: &Self,
        compared: impl Fn(&Path) -> bool,
    ) -> Vec<String> {
        let extra = found.0.keys().filter(|path| !self.0.contains_key(*path));
        let compare = |path: &PathBuf| {
            self.difference_at(path, found.0.get(path)).or_else(|| {
                let [mut expected, mut links] = [self, found].map(|tree| tree.links_of(path));
                expected.retain(|link| compared(link));
                links.retain(|link| compared(link));
                (expected != links).then(|| {
                    format!(
                        "{}: expected the hard links {expected:?}, found {links:?}",
                        path.display()
                    )
                })
            })
        };
        let paths = self.0.keys().chain(extra).filter(|path| compared(path));
        paths.filter_map(compare).collect()
    }

    pub(super) fn equals(&self, other: &Self) -> bool {
        self.differences(other, |_| true).is_empty()
    }
}
