//! Writes a snapshot as a pax tar. A failed export lacks the end marker, so it cannot pass for whole.

use std::io::{self, Write};

use tokio::runtime::Handle;

use super::{
    BlockSource, Error, Kind, Node, NodeId, Snapshot, at_most,
    block::MAX_BLOCK_BYTES,
    first_names::FirstNames,
    tar::{Entry, EntryKind, TarWriter, add_region},
    walk::Visit,
};

/// Blocks. Returns the bytes written, which never exceed `max_bytes`.
pub fn export<S: BlockSource>(
    snapshot: &Snapshot<S>,
    runtime: &Handle,
    out: impl Write,
    max_bytes: u64,
) -> Result<u64, Error> {
    let at_least = snapshot.manifest().shape.data_bytes.get();
    if at_least > max_bytes {
        return Err(Error::ExportQuota {
            value: max_bytes,
            observed: at_least,
        });
    }
    metered(out, max_bytes, |tar| {
        write_tree(&snapshot.for_one_pass(), runtime, tar)
    })
}

pub(super) fn metered<W: Write>(
    out: W,
    max_bytes: u64,
    write: impl FnOnce(TarWriter<&mut Metered<W>>) -> Result<(), Error>,
) -> Result<u64, Error> {
    let mut out = Metered {
        out,
        asked: 0,
        max_bytes,
    };
    match write(TarWriter::new(&mut out)) {
        Err(Error::Output(_)) if out.asked > max_bytes => Err(Error::ExportQuota {
            value: max_bytes,
            observed: out.asked,
        }),
        result => result.map(|()| out.asked),
    }
}

/// Writes outside `block_on`, since the writer may itself block on the runtime.
fn write_tree<S: BlockSource>(
    snapshot: &Snapshot<S>,
    runtime: &Handle,
    mut tar: TarWriter<impl Write>,
) -> Result<(), Error> {
    let mut first_names = FirstNames::new();
    let mut walk = snapshot.walk(runtime.block_on(snapshot.node(NodeId::ROOT))?);
    while let Some(Visit { path, node, .. }) = runtime.block_on(walk.next())? {
        let is_linked = node.kind != Kind::Directory && node.links > 1;
        let first_name = is_linked.then(|| first_names.before(node.id, path));
        write_node(
            snapshot,
            runtime,
            &mut tar,
            path,
            &node,
            first_name.flatten(),
        )?;
    }
    tar.finish()
}

/// With a `first_name`, it is written as a hard link to that.
pub(super) fn write_node<S: BlockSource>(
    snapshot: &Snapshot<S>,
    runtime: &Handle,
    tar: &mut TarWriter<impl Write>,
    path: &[u8],
    node: &Node,
    first_name: Option<Vec<u8>>,
) -> Result<(), Error> {
    let entry = runtime.block_on(describe(snapshot, path, node, first_name))?;
    tar.begin(&entry)?;
    for region in entry.regions() {
        for offset in region.clone().step_by(MAX_BLOCK_BYTES) {
            let length = at_most(region.end - offset, MAX_BLOCK_BYTES);
            tar.data(&runtime.block_on(snapshot.read(node, offset, length))?)?;
        }
    }
    Ok(())
}

async fn describe<S: BlockSource>(
    snapshot: &Snapshot<S>,
    path: &[u8],
    node: &Node,
    first_name: Option<Vec<u8>>,
) -> Result<Entry, Error> {
    let kind = match (first_name, node.kind) {
        (Some(name), _) => {
            return Ok(Entry::new(path, EntryKind::HardLink(name), node.attributes));
        }
        (None, Kind::Directory) => EntryKind::Directory,
        (None, Kind::Symlink) => EntryKind::Symlink(node.target.to_vec()),
        (None, Kind::Fifo) => EntryKind::Fifo,
        (None, Kind::File) => {
            let mut regions = Vec::new();
            let mut extents = snapshot.extents(node, 0..node.size).await?;
            while let Some(extent) = extents.next().await? {
                add_region(&mut regions, extent.start..extent.end, node.size);
            }
            EntryKind::File {
                size: node.size,
                regions,
            }
        }
    };
    let mut entry = Entry::new(path, kind, node.attributes);
    let xattrs = snapshot.xattrs(node.id).await?;
    entry.xattrs.extend(
        xattrs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    Ok(entry)
}

pub(super) struct Metered<W> {
    out: W,
    /// Written, or refused.
    asked: u64,
    max_bytes: u64,
}

impl<W: Write> Write for Metered<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The buffer above tries a refused write again as it is dropped.
        if self.asked <= self.max_bytes {
            self.asked += bytes.len() as u64;
        }
        if self.asked > self.max_bytes {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
