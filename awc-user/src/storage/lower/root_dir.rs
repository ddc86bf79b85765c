//! A connection's root directory, which only the root user may enter. It holds the views, the
//! [aliases](super::aliases), and one empty file.

use std::path::Path;

use awc_snapshot::{BlockSource, Kind, NodeId};
use awc_sys::fuse_client;
use fuse_backend_rs::abi::fuse_abi::{Attr, EntryOut, ROOT_ID};

use super::{
    aliases,
    error::{RequestError, Result},
    view::Views,
    wire::{BLOCK_BYTES, FOREVER},
};

const EMPTY_FILE: &str = "empty";
const EMPTY_FILE_ID: u64 = ROOT_ID + 1;

/// Whether this FUSE node id is the root directory or its empty file, and so belongs to no view.
pub(super) fn owns(node: u64) -> bool {
    matches!(node, ROOT_ID | EMPTY_FILE_ID)
}

/// The entry of a node that the root directory [`owns`].
pub(super) fn entry(node: u64) -> EntryOut {
    let mode = match node {
        ROOT_ID => Kind::Directory.mode() | 0o700,
        _ => Kind::File.mode() | 0o400,
    };
    EntryOut {
        nodeid: node,
        entry_valid: FOREVER,
        attr_valid: FOREVER,
        attr: Attr {
            // A snapshot's inode numbers have 48 bits.
            ino: (1 << 48) + node - ROOT_ID,
            mode,
            nlink: 1,
            blksize: BLOCK_BYTES,
            ..Attr::default()
        },
        ..EntryOut::default()
    }
}

pub(super) async fn lookup<S: BlockSource>(views: &Views<S>, name: &[u8]) -> Result<EntryOut> {
    if name == EMPTY_FILE.as_bytes() {
        return Ok(entry(EMPTY_FILE_ID));
    }
    let Some(aliased) = aliases::parse(name) else {
        let view = views.named(name)?;
        return view.entry(&view.node(NodeId::ROOT).await?);
    };
    let (view, id) = views.resolve(aliased)?;
    match view.node(id).await? {
        // A directory has only one dentry, which the kernel would move here.
        node if node.kind == Kind::Directory => Err(RequestError::NoView),
        node => view.entry(&node),
    }
}

/// Makes the kernel learn which requests the server does not implement, while a daemon is there to
/// reply. The kernel sends each of them once for a connection. If a tenant's process caused the
/// first one while no daemon runs, the process would wait, and SIGKILL does not end a wait for
/// FLUSH. This call blocks until the server has replied.
pub(super) fn decline_optional_requests(mount_point: &Path) {
    if let Err(error) = fuse_client::open_stat_and_close(mount_point, EMPTY_FILE) {
        tracing::warn!(?mount_point, %error, "closing a snapshot's file may wait for the daemon");
    }
}
