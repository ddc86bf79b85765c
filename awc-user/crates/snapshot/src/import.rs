//! Builds a snapshot from an untrusted tar stream. Nothing is published until it has all been read.

use std::{collections::BTreeMap, io::Read};

use super::{
    Error, Limits,
    content::ContentWriter,
    draft::{Body, Draft},
    error::show,
    packer::{Packer, Published, TreeWriter},
    records::{XattrTotals, is_trusted_xattr, is_valid_target, is_valid_xattr},
    tar::{Entry, EntryKind, TarReader},
    upper::CHANGES_HEADER,
};
use crate::Sink;

const EXAMPLES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dropped {
    TrustedXattr,
    /// A device node, or a hard link to one.
    Device,
    Socket,
    /// An ACL in the text form of `tar --acls`. One that comes as an xattr is kept.
    TextAcl,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub count: u64,
    /// The first few, safe to print.
    pub paths: Vec<String>,
}

#[derive(Debug)]
pub struct Imported {
    pub snapshot: Published,
    pub dropped: BTreeMap<Dropped, Tally>,
}

/// Blocks. The stream is read to its end, so a sender that fails even after the tar's end
/// marker stops the import, provided that its failure arrives as a read error.
pub fn import(stream: impl Read, upload: Sink<'_>, limits: Limits) -> Result<Imported, Error> {
    let mut importer = Importer {
        tar: TarReader::new(stream, limits),
        content: ContentWriter::new(Packer::new(upload)),
        draft: Draft::new(limits),
        dropped: BTreeMap::new(),
    };
    while let Some(entry) = importer.tar.next()? {
        importer.add(entry)?;
    }
    let snapshot = importer
        .draft
        .publish(TreeWriter::new(importer.content.finish()?))?;
    Ok(Imported {
        snapshot,
        dropped: importer.dropped,
    })
}

struct Importer<'a, R> {
    tar: TarReader<R>,
    content: ContentWriter<'a>,
    draft: Draft,
    dropped: BTreeMap<Dropped, Tally>,
}

impl<R: Read> Importer<'_, R> {
    fn add(&mut self, entry: Entry) -> Result<(), Error> {
        let Entry {
            path,
            kind,
            mut attributes,
            mut xattrs,
            text_acl,
        } = entry;
        if xattrs.contains_key(CHANGES_HEADER) {
            let cause = "it holds only a workspace's changes; name the snapshot to apply them to with --onto";
            return Err(Error::entry(b"the tar", cause));
        }
        let mut note = |what| {
            let tally = self.dropped.entry(what).or_default();
            tally.count += 1;
            if tally.paths.len() < EXAMPLES {
                tally.paths.push(show(&path));
            }
        };
        let mut data = Vec::new();
        let body = match kind {
            EntryKind::HardLink(target) => {
                if !self.draft.link(&path, &target)? {
                    note(Dropped::Device);
                }
                return Ok(());
            }
            EntryKind::File { size, regions } => {
                data = regions;
                Body::File {
                    size,
                    pieces: Vec::new(),
                }
            }
            EntryKind::Directory => Body::Directory(BTreeMap::new()),
            EntryKind::Symlink(target) if is_valid_target(&target) => {
                attributes.permissions = 0o777;
                Body::Symlink(target)
            }
            EntryKind::Symlink(_) => {
                return Err(Error::entry(
                    &path,
                    "a symlink's target must be 1 to 4095 bytes, with no NUL",
                ));
            }
            EntryKind::Fifo => Body::Fifo,
            EntryKind::Device => {
                note(Dropped::Device);
                Body::Dropped
            }
            EntryKind::Socket => {
                note(Dropped::Socket);
                Body::Dropped
            }
        };
        xattrs
            .extract_if(.., |name, _| is_trusted_xattr(name))
            .for_each(|_| note(Dropped::TrustedXattr));
        if text_acl
            && !xattrs
                .keys()
                .any(|name| name.starts_with(b"system.posix_acl_"))
        {
            note(Dropped::TextAcl);
        }
        let mut totals = XattrTotals::default();
        if !xattrs
            .iter()
            .all(|(name, value)| is_valid_xattr(name, value) && totals.admit(name, value))
        {
            return Err(Error::entry(
                &path,
                "its xattrs are invalid, too large or too many",
            ));
        }

        let node = self.draft.add(&path, body, attributes, xattrs)?;
        for region in data {
            let fill = |buffer: &mut [u8]| self.tar.read_data(buffer);
            self.content.write(region, fill, |piece| {
                self.draft.add_piece(node, piece, &path)
            })?;
        }
        Ok(())
    }
}
