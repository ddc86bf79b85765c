//! Reads a mounted workspace and compares it with the model.
//!
//! Every path is read twice by its name before any directory is listed. A listing would fill the
//! kernel's caches in another way, and some faults show only at the second lookup of a name.

use super::model::Files;
use super::tree::{Content, Tree, TreeNode};
use fastrand::Rng;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub(super) struct Reading {
    /// A description of each way in which the mount differs from the model.
    pub problems: Vec<String>,
    /// The whole tree, unless an error cut the reading short.
    pub found: Option<Tree>,
}

/// Compares the mount at `root` with `files`. An error that `is_excused` accepts ends the reading,
/// and does not count as a problem.
pub(super) fn read(
    root: &Path,
    files: &Files,
    rng: &mut Rng,
    is_excused: impl Fn(&io::Error) -> bool,
) -> Reading {
    let mut reading = Reading::default();
    let names = BTreeSet::from_iter(files.tree.0.keys().chain(&files.edited));
    let mut names = Vec::from_iter(names);
    rng.shuffle(&mut names);
    for pass in ["first", "second"] {
        for &name in &names {
            let problem = match read_entry(&root.join(name)) {
                Ok(_) if !files.is_promised(name) => None,
                Ok(found) => files.tree.difference_at(name, found.as_ref()),
                Err(error) if is_excused(&error) => return reading,
                Err(error) => Some(format!("{}: {error}", name.display())),
            };
            (reading.problems).extend(problem.map(|problem| format!("{pass} read of {problem}")));
        }
    }
    if !reading.problems.is_empty() {
        return reading;
    }
    match list(root) {
        Ok(found) => {
            reading.problems = files
                .tree
                .differences(&found, |path| files.is_promised(path));
            reading.problems.extend(wrong_link_counts(root, &found));
            reading.found = Some(found);
        }
        Err(error) if is_excused(&error) => {}
        Err(error) => reading.problems.push(format!("listing: {error}")),
    }
    reading
}

fn read_entry(path: &Path) -> io::Result<Option<TreeNode>> {
    let status = match path.symlink_metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        status => status?,
    };
    let content = if status.is_dir() {
        Content::Directory
    } else if status.is_symlink() {
        Content::Symlink(path.read_link()?)
    } else {
        Content::File(fs::read(path)?.into())
    };
    let (mode, inode) = (status.mode() & 0o7777, status.ino());
    Ok(Some(TreeNode {
        content,
        mode,
        inode,
    }))
}

fn list(root: &Path) -> io::Result<Tree> {
    let (mut tree, mut directories) = (Tree::default(), vec![PathBuf::new()]);
    while let Some(directory) = directories.pop() {
        for listed in fs::read_dir(root.join(&directory))? {
            let path = directory.join(listed?.file_name());
            let entry = read_entry(&root.join(&path))?.ok_or_else(|| {
                io::Error::other(format!("{} is listed but absent", path.display()))
            })?;
            if entry.content == Content::Directory {
                directories.push(path.clone());
            }
            tree.0.insert(path, entry);
        }
    }
    Ok(tree)
}

fn wrong_link_counts(root: &Path, found: &Tree) -> Vec<String> {
    let check = |path: PathBuf| {
        let names = found.links_of(&path).len() as u64;
        let count = root
            .join(&path)
            .symlink_metadata()
            .map(|status| status.nlink());
        (count.as_ref().ok() != Some(&names)).then(|| {
            format!(
                "{} has {names} names, and its link count is {count:?}",
                path.display()
            )
        })
    };
    let files = found.paths_where(|entry| entry.content != Content::Directory);
    files.into_iter().filter_map(check).collect()
}
