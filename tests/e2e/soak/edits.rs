//! The soak test's file operations. Each is applied both to a real directory and to the model's
//! tree.

use super::model::Files;
use super::tree::{Content, Tree};
use fastrand::Rng;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    Create,
    Append,
    Overwrite,
    Rewrite,
    Truncate,
    Chmod,
    Rename,
    RenameDirectory,
    Link,
    Symlink,
    Unlink,
    Mkdir,
    RemoveDirectory,
}

pub(super) const EDITS: [Edit; 13] = [
    Edit::Create,
    Edit::Append,
    Edit::Overwrite,
    Edit::Rewrite,
    Edit::Truncate,
    Edit::Chmod,
    Edit::Rename,
    Edit::RenameDirectory,
    Edit::Link,
    Edit::Symlink,
    Edit::Unlink,
    Edit::Mkdir,
    Edit::RemoveDirectory,
];

/// Fills the empty directory `root` with the tree that the first snapshot is imported from.
pub(super) fn populate(root: &Path, rng: &mut Rng) -> Tree {
    let mut files = Files::default();
    for (edit, count) in [
        (Edit::Mkdir, 7),
        (Edit::Create, 30),
        (Edit::Link, 5),
        (Edit::Symlink, 2),
    ] {
        for _ in 0..count {
            if let Some(change) = Change::choose(edit, &files.tree, rng) {
                println!("    in the first snapshot: {change}");
                change.apply(root, &mut files).unwrap();
            }
        }
    }
    files.tree
}

/// An edit with its arguments chosen.
pub(super) struct Change {
    edit: Edit,
    /// The existing path that the edit works on, or the path that it creates.
    path: PathBuf,
    /// The new name that a rename or a link gives.
    new_name: Option<PathBuf>,
    data: Vec<u8>,
    /// Where an overwrite starts, or the length after a truncation.
    offset: usize,
    mode: u32,
    fsyncs: bool,
}

impl Change {
    /// Chooses random arguments for `edit`. Returns `None` if the tree has nothing for it to work
    /// on.
    pub(super) fn choose(edit: Edit, tree: &Tree, rng: &mut Rng) -> Option<Self> {
        let path = match edit {
            Edit::Create | Edit::Symlink | Edit::Mkdir => free_name(tree, rng)?,
            _ => rng.choice(tree.paths_where(|entry| edit.works_on(&entry.content)))?,
        };
        let new_name = match edit {
            Edit::Rename if rng.u8(..3) == 0 => {
                let inode = tree.0[&path].inode;
                let others =
                    tree.paths_where(|other| other.inode != inode && edit.works_on(&other.content));
                Some(rng.choice(others)?)
            }
            Edit::Rename | Edit::RenameDirectory | Edit::Link => {
                Some(free_name(tree, rng).filter(|name| !name.starts_with(&path))?)
            }
            _ => None,
        };
        let length = match tree.0.get(&path).map(|entry| &entry.content) {
            Some(Content::File(bytes)) => bytes.len(),
            _ => 0,
        };
        let writes = matches!(
            edit,
            Edit::Create | Edit::Append | Edit::Overwrite | Edit::Rewrite
        );
        Some(Self {
            edit,
            path,
            new_name,
            data: if writes { random_data(rng) } else { Vec::new() },
            offset: rng.usize(..=length + length / 2 + 100),
            mode: *rng.choice(&[0o700, 0o750, 0o755, 0o775]).unwrap(),
            fsyncs: rng.u8(..6) == 0,
        })
    }

    /// Applies the edit under `root` and to the model. If the edit fails, the model marks every
    /// path that it could have changed as unknown.
    pub(super) fn apply(&self, root: &Path, files: &mut Files) -> io::Result<()> {
        let mut after = files.tree.clone();
        self.apply_to_model(&mut after);
        let mut touched = Vec::new();
        for tree in [&files.tree, &after] {
            for top in [&self.path].into_iter().chain(&self.new_name) {
                let paths = match self.edit {
                    Edit::Chmod => vec![top.clone()],
                    _ => tree.subtree(top),
                };
                touched.extend(paths.iter().flat_map(|path| tree.links_of(path)));
            }
        }
        let outcome = self.apply_to_directory(root);
        files.record_edit(&touched, outcome.is_err());
        outcome?;
        files.tree = after;

        let path = self.new_name.as_ref().unwrap_or(&self.path);
        let entry = files.tree.0.get(path);
        if self.fsyncs && entry.is_some_and(|entry| matches!(entry.content, Content::File(_))) {
            (path.ancestors()).try_for_each(|path| File::open(root.join(path))?.sync_all())?;
            files.record_fsync(path);
        }
        Ok(())
    }

    fn apply_to_directory(&self, root: &Path) -> io::Result<()> {
        let path = &root.join(&self.path);
        let new_name = || root.join(self.new_name.as_ref().unwrap());
        let open = || File::options().write(true).open(path);
        let chmod = || fs::set_permissions(path, Permissions::from_mode(self.mode));
        match self.edit {
            Edit::Create => fs::write(path, &self.data).and_then(|()| chmod()),
            Edit::Append => File::options()
                .append(true)
                .open(path)?
                .write_all(&self.data),
            Edit::Overwrite => open()?.write_all_at(&self.data, self.offset as u64),
            Edit::Rewrite => fs::write(path, &self.data),
            Edit::Truncate => open()?.set_len(self.offset as u64),
            Edit::Chmod => chmod(),
            Edit::Rename | Edit::RenameDirectory => fs::rename(path, new_name()),
            Edit::Link => fs::hard_link(path, new_name()),
            Edit::Symlink => symlink(self.symlink_target(), path),
            Edit::Unlink => fs::remove_file(path),
            Edit::Mkdir => fs::create_dir(path).and_then(|()| chmod()),
            Edit::RemoveDirectory => fs::remove_dir_all(path),
        }
    }

    fn apply_to_model(&self, tree: &mut Tree) {
        let (path, new_name) = (&self.path, self.new_name.as_ref());
        let mut change_bytes = |change: &dyn Fn(&mut Vec<u8>)| {
            tree.update(path, |entry| match &mut entry.content {
                Content::File(bytes) => change(Rc::make_mut(bytes)),
                other => panic!("{:?} was chosen for {other:?}", self.edit),
            });
        };
        match self.edit {
            Edit::Append => change_bytes(&|bytes| bytes.extend_from_slice(&self.data)),
            Edit::Overwrite => change_bytes(&|bytes| {
                let end = self.offset + self.data.len();
                bytes.resize(end.max(bytes.len()), 0);
                bytes[self.offset..end].copy_from_slice(&self.data);
            }),
            Edit::Rewrite => change_bytes(&|bytes| bytes.clone_from(&self.data)),
            Edit::Truncate => change_bytes(&|bytes| bytes.resize(self.offset, 0)),
            Edit::Create => tree.create(path, Content::File(self.data.clone().into()), self.mode),
            Edit::Chmod => tree.update(path, |entry| entry.mode = self.mode),
            Edit::Rename | Edit::RenameDirectory => tree.rename(path, new_name.unwrap()),
            Edit::Link => drop(
                tree.0
                    .insert(new_name.unwrap().clone(), tree.0[path].clone()),
            ),
            Edit::Symlink => tree.create(path, Content::Symlink(self.symlink_target()), 0o777),
            Edit::Mkdir => tree.create(path, Content::Directory, self.mode),
            Edit::Unlink | Edit::RemoveDirectory => tree.remove(path),
        }
    }

    /// Returns a name that no file has, so that a path never leads through a symlink.
    fn symlink_target(&self) -> PathBuf {
        format!("nowhere-{}", self.offset).into()
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {}", self.edit, self.path.display())?;
        if let Some(new_name) = &self.new_name {
            write!(f, " as {}", new_name.display())?;
        }
        if !self.data.is_empty() {
            write!(f, ", {} bytes", self.data.len())?;
        }
        if matches!(self.edit, Edit::Overwrite | Edit::Truncate) {
            write!(f, " at {}", self.offset)?;
        }
        f.write_str(if self.fsyncs { ", with fsync" } else { "" })
    }
}

impl Edit {
    fn works_on(self, content: &Content) -> bool {
        match content {
            Content::File(_) => !matches!(self, Self::RenameDirectory | Self::RemoveDirectory),
            Content::Directory => matches!(
                self,
                Self::Chmod | Self::RenameDirectory | Self::RemoveDirectory
            ),
            Content::Symlink(_) => matches!(self, Self::Rename | Self::Unlink),
        }
    }
}

/// Chooses an unused path. There are few names to choose from, so deleted files' names are often
/// reused.
fn free_name(tree: &Tree, rng: &mut Rng) -> Option<PathBuf> {
    let mut directories = tree.paths_where(|entry| entry.content == Content::Directory);
    directories.push(PathBuf::new());
    let directory = rng.choice(directories)?;
    let names = ('a'..='j').map(|letter| directory.join(letter.to_string()));
    rng.choice(Vec::from_iter(
        names.filter(|name| !tree.0.contains_key(name)),
    ))
}

/// Returns random bytes: usually a few kilobytes or less, but sometimes enough for several chunks.
fn random_data(rng: &mut Rng) -> Vec<u8> {
    let longest = match rng.u8(..24) {
        0 => 3 << 20,
        1..=4 => 200_000,
        5..=14 => 10_000,
        _ => 100,
    };
    let mut data = vec![0; rng.usize(1..=longest)];
    rng.fill(&mut data);
    data
}
