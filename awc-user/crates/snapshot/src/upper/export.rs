//! Writes a workspace as a pax tar, straight from its upper and its base. It stores nothing.

use std::io::Write;

use tokio::runtime::Handle;

use super::{Source, Upper, View, file::Opened, item::Item};
use crate::{
    BlockSource, Error, Kind, NodeId, Snapshot, at_most,
    block::MAX_BLOCK_BYTES,
    export::{metered, write_node},
    first_names::FirstNames,
    tar::{Entry, EntryKind, TarWriter, add_region},
};
use awc_sys::inode::Inode;

#[derive(PartialEq, Eq, Hash)]
enum Linked {
    Base(NodeId),
    Upper(Inode),
}

/// Blocks. Returns whether the upper changed meanwhile.
pub fn export_upper<S: BlockSource>(
    upper: &Upper,
    base: &Snapshot<S>,
    runtime: &Handle,
    out: impl Write,
    max_bytes: u64,
) -> Result<bool, Error> {
    let (base, mut is_disturbed) = (base.for_one_pass(), false);
    let mut view = View::new(&base, Some(upper))?;
    metered(out, max_bytes, |mut tar| {
        let mut first_names = FirstNames::new();
        while let Some(source) = runtime.block_on(view.next())? {
            let linked = match &source {
                _ if source.kind() == Kind::Directory => None,
                Source::Base(node) => (node.links > 1).then_some(Linked::Base(node.id)),
                // One that is in the index alone has a single link there.
                Source::Upper(item, original) => (item.has_other_names
                    || original.as_ref().is_some_and(|node| node.links > 1))
                .then(|| Linked::Upper(item.inode.clone())),
            };
            let first_name = linked.and_then(|linked| first_names.before(linked, &view.path));
            match &source {
                Source::Base(node) => {
                    write_node(&base, runtime, &mut tar, &view.path, node, first_name)?
                }
                Source::Upper(item, _) => {
                    let (attributes, xattrs) = runtime.block_on(view.attributes(&source))?;
                    let mut entry = Entry::new(&view.path, EntryKind::Fifo, attributes);
                    match first_name {
                        Some(name) => entry.kind = EntryKind::HardLink(name),
                        None => entry.xattrs = xattrs,
                    }
                    is_disturbed |= !write_item(upper, &mut tar, entry, item)?;
                }
            }
        }
        tar.finish()
    })?;
    Ok(is_disturbed || view.is_disturbed())
}

/// Returns whether it stayed as it was.
pub(super) fn write_item(
    upper: &Upper,
    tar: &mut TarWriter<impl Write>,
    mut entry: Entry,
    item: &Item,
) -> Result<bool, Error> {
    match item.kind {
        _ if matches!(entry.kind, EntryKind::HardLink(_)) => {}
        Kind::Fifo => entry.kind = EntryKind::Fifo,
        Kind::Directory => entry.kind = EntryKind::Directory,
        Kind::Symlink => entry.kind = EntryKind::Symlink(item.target.clone()),
        Kind::File => {
            let opened = Opened::new(upper, item)?;
            let (size, mut regions, mut from) = (opened.size, Vec::new(), 0);
            while let Some(region) = opened.region(from)? {
                from = region.end;
                add_region(&mut regions, region, size);
            }
            entry.kind = EntryKind::File { size, regions };
            tar.begin(&entry)?;
            let mut buffer = vec![0; at_most(size, MAX_BLOCK_BYTES)];
            for region in entry.regions() {
                let mut offset = region.start;
                while offset < region.end {
                    let part = &mut buffer[..at_most(region.end - offset, MAX_BLOCK_BYTES)];
                    opened.read(&mut offset, part)?;
                    tar.data(part)?;
                }
            }
            return Ok(opened.stamp()? == Some(item.stamp));
        }
    }
    tar.begin(&entry).map(|()| true)
}
