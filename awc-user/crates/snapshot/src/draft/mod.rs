//! The tree of an import while its entries arrive, in any order, as tar would extract them.
//!
//! Each entry is checked against the limits before its content is read.

mod write;

use std::collections::BTreeMap;

use super::{
    Attributes, Error, Kind, Limit, Limits,
    content::Piece,
    records::{MAX_FILE_BYTES, is_valid_name},
};

const ROOT: usize = 0;
/// What a name, an xattr or a chunk costs in maps and the allocator, beyond its own bytes.
const OVERHEAD_BYTES: usize = 64;
const IMPLIED_DIRECTORY: Attributes = Attributes {
    permissions: 0o755,
    uid: 0,
    gid: 0,
    mtime: super::Timestamp {
        seconds: 0,
        nanos: 0,
    },
};

pub(super) type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

pub(super) enum Body {
    Directory(BTreeMap<Box<[u8]>, usize>),
    File {
        size: u64,
        pieces: Vec<Piece>,
    },
    Symlink(Vec<u8>),
    Fifo,
    /// Holds its name until the end, since it can replace an entry or be linked to.
    Dropped,
}

impl Body {
    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Directory(_) => Some(Kind::Directory),
            Self::File { .. } => Some(Kind::File),
            Self::Symlink(_) => Some(Kind::Symlink),
            Self::Fifo => Some(Kind::Fifo),
            Self::Dropped => None,
        }
    }

    fn file_bytes(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            _ => 0,
        }
    }
}

struct DraftNode {
    body: Body,
    attributes: Attributes,
    xattrs: Xattrs,
    names: u32,
}

pub(super) struct Draft {
    nodes: Vec<DraftNode>,
    limits: Limits,
    objects: u64,
    bytes: u64,
    memory: u64,
}

pub(super) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> + Send {
    path.split(|&byte| byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}

impl Draft {
    pub(super) fn new(limits: Limits) -> Self {
        let body = Body::Directory(BTreeMap::new());
        let root = DraftNode {
            body,
            attributes: IMPLIED_DIRECTORY,
            xattrs: Xattrs::new(),
            names: 1,
        };
        Self {
            nodes: vec![root],
            limits,
            objects: 1,
            bytes: 0,
            memory: 0,
        }
    }

    /// Puts a node at `path` in place of what was there. A directory keeps its entries.
    pub(super) fn add(
        &mut self,
        path: &[u8],
        body: Body,
        attributes: Attributes,
        xattrs: Xattrs,
    ) -> Result<usize, Error> {
        self.limits
            .check(Limit::FileBytes, body.file_bytes(), path)?;
        if body.file_bytes() > MAX_FILE_BYTES {
            return Err(Error::entry(path, "it is larger than Linux allows"));
        }
        let xattr_bytes = xattrs
            .iter()
            .map(|(name, value)| name.len() + value.len() + OVERHEAD_BYTES);
        self.charge(xattr_bytes.sum(), path)?;
        let place = self.make_parents(path)?;
        let existing = place.map_or(Some(ROOT), |(parent, name)| self.child(parent, name));
        let is_directory = |body: &Body| matches!(body, Body::Directory(_));
        let node = match (
            existing.filter(|&old| is_directory(&self.nodes[old].body) && is_directory(&body)),
            place,
        ) {
            (Some(directory), _) => directory,
            (None, Some((parent, name))) => self.create(parent, name, body, path)?,
            (None, None) => return Err(Error::entry(path, "the root must be a directory")),
        };
        self.nodes[node].attributes = attributes;
        self.nodes[node].xattrs = xattrs;
        Ok(node)
    }

    /// Gives the node at `target` another name, and says whether that node is kept.
    pub(super) fn link(&mut self, path: &[u8], target: &[u8]) -> Result<bool, Error> {
        let node = self
            .split(target)?
            .into_iter()
            .try_fold(ROOT, |directory, name| self.child(directory, name))
            .ok_or_else(|| {
                Error::entry(
                    path,
                    "it is a hard link to a path that no earlier entry has",
                )
            })?;
        let kind = self.nodes[node].body.kind();
        let Some((parent, name)) = self
            .make_parents(path)?
            .filter(|_| kind != Some(Kind::Directory))
        else {
            return Err(Error::entry(path, "a directory cannot be a hard link"));
        };
        self.attach(parent, name, node, path)?;
        Ok(kind.is_some())
    }

    pub(super) fn add_piece(
        &mut self,
        file: usize,
        piece: Piece,
        path: &[u8],
    ) -> Result<(), Error> {
        self.charge(size_of::<Piece>() + OVERHEAD_BYTES, path)?;
        if let Body::File { pieces, .. } = &mut self.nodes[file].body {
            // Most files have one piece, and a first push would make room for four.
            pieces.reserve_exact(usize::from(pieces.is_empty()));
            pieces.push(piece);
        }
        Ok(())
    }

    fn split<'p>(&self, path: &'p [u8]) -> Result<Vec<&'p [u8]>, Error> {
        if path.starts_with(b"/") || components(path).any(|name| name == b"..") {
            return Err(Error::entry(
                path,
                "the path leaves the root; make the tar with relative paths and no `..`",
            ));
        }
        self.limits
            .check(Limit::Depth, components(path).count() as u64, path)?;
        for name in components(path) {
            self.limits
                .check(Limit::NameBytes, name.len() as u64, path)?;
            if !is_valid_name(name) {
                return Err(Error::entry(
                    path,
                    "a name holds a NUL byte or is longer than Linux allows",
                ));
            }
        }
        Ok(components(path).collect())
    }

    /// The directory and the name that `path` ends in, or nothing for the root.
    fn make_parents<'p>(&mut self, path: &'p [u8]) -> Result<Option<(usize, &'p [u8])>, Error> {
        let mut names = self.split(path)?;
        let last = names.pop();
        let mut directory = ROOT;
        for name in names {
            directory = match self.child(directory, name) {
                Some(node) => node,
                None => self.create(directory, name, Body::Directory(BTreeMap::new()), path)?,
            };
            match self.nodes[directory].body {
                Body::Directory(_) => {}
                Body::Symlink(_) => {
                    return Err(Error::entry(path, "the path goes through a symlink"));
                }
                _ => return Err(Error::entry(path, "the path goes through a file")),
            }
        }
        Ok(last.map(|name| (directory, name)))
    }

    fn child(&self, directory: usize, name: &[u8]) -> Option<usize> {
        match &self.nodes[directory].body {
            Body::Directory(entries) => entries.get(name).copied(),
            _ => None,
        }
    }

    fn create(
        &mut self,
        parent: usize,
        name: &[u8],
        body: Body,
        path: &[u8],
    ) -> Result<usize, Error> {
        let extra = match &body {
            Body::Symlink(target) => target.len(),
            Body::Directory(_) => 4 * OVERHEAD_BYTES,
            _ => 0,
        };
        self.charge(size_of::<DraftNode>() + extra, path)?;
        let (node, bytes) = (self.nodes.len(), body.file_bytes());
        self.objects += u64::from(body.kind().is_some());
        self.nodes.push(DraftNode {
            body,
            attributes: IMPLIED_DIRECTORY,
            xattrs: Xattrs::new(),
            names: 0,
        });
        self.attach(parent, name, node, path)?;
        self.bytes = self.bytes.saturating_add(bytes);
        self.limits.check(Limit::Objects, self.objects, path)?;
        self.limits.check(Limit::SnapshotBytes, self.bytes, path)?;
        Ok(node)
    }

    fn attach(
        &mut self,
        parent: usize,
        name: &[u8],
        node: usize,
        path: &[u8],
    ) -> Result<(), Error> {
        self.charge(name.len() + OVERHEAD_BYTES, path)?;
        let names = self.nodes[node].names.checked_add(1);
        self.nodes[node].names =
            names.ok_or_else(|| Error::entry(path, "it has too many hard links"))?;
        let Body::Directory(entries) = &mut self.nodes[parent].body else {
            unreachable!("make_parents returns only directories");
        };
        let Some(replaced) = entries.insert(name.into(), node) else {
            return Ok(self
                .limits
                .check(Limit::DirEntries, entries.len() as u64, path)?);
        };
        let replaced = &mut self.nodes[replaced];
        if matches!(&replaced.body, Body::Directory(entries) if !entries.is_empty()) {
            return Err(Error::entry(
                path,
                "it would replace a directory that is not empty",
            ));
        }
        replaced.names -= 1;
        if replaced.names == 0 {
            self.objects -= u64::from(replaced.body.kind().is_some());
            self.bytes = self.bytes.saturating_sub(replaced.body.file_bytes());
        }
        Ok(())
    }

    fn charge(&mut self, bytes: usize, path: &[u8]) -> Result<(), Error> {
        self.memory += bytes as u64;
        Ok(self.limits.check(Limit::MetadataBytes, self.memory, path)?)
    }
}
