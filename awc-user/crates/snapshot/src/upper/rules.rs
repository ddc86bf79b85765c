//! How an item of the upper relates to the snapshot beneath it.

use super::{Shown, item::Item};
use crate::{
    Attributes, BlockSource, Error, Kind, Node, NodeId, Snapshot,
    draft::Xattrs,
    records::{is_shown_xattr, is_valid_name},
};

/// The directory of the snapshot whose entries show through one of the upper.
#[derive(Clone)]
pub(super) struct Beneath {
    pub node: Node,
    /// In the snapshot.
    pub depth: usize,
}

impl<S: BlockSource> Snapshot<S> {
    pub(super) async fn beneath_root(&self) -> Result<Beneath, Error> {
        let node = self.node(NodeId::ROOT).await?;
        Ok(Beneath { node, depth: 0 })
    }

    /// Looks it up as overlayfs does. A redirect that leads to no directory shows nothing.
    pub(super) async fn beneath(
        &self,
        parent: Option<&Beneath>,
        name: &[u8],
        directory: &Item,
    ) -> Result<Option<Beneath>, Error> {
        let (mut at, path) = match directory.redirect.as_deref() {
            _ if directory.is_opaque => return Ok(None),
            Some([b'/', path @ ..]) => (Some(self.beneath_root().await?), path),
            Some(old_name) if !is_valid_name(old_name) => return Ok(None),
            old_name => (parent.cloned(), old_name.unwrap_or(name)),
        };
        for name in path.split(|&byte| byte == b'/') {
            let Some(Beneath { node, depth }) = at else {
                break;
            };
            let child = self.lookup(node.id, name).await?;
            at = (child.filter(|node| node.kind == Kind::Directory)).map(|node| Beneath {
                node,
                depth: depth + 1,
            });
        }
        Ok(at)
    }

    /// The node with this id, if it can be what `item` was copied from.
    pub(super) async fn original(
        &self,
        id: Option<NodeId>,
        item: &Item,
    ) -> Result<Option<Node>, Error> {
        let Some(id) = id else { return Ok(None) };
        match self.node(id).await {
            Err(Error::NoSuchNode(_)) => Ok(None),
            node => Ok(Some(node?).filter(|node| node.kind == item.kind)),
        }
    }

    /// An item's attributes, with what the lower had hidden of its original put back.
    pub(super) async fn restore(
        &self,
        item: &Item,
        original: Option<&Node>,
        shown: Shown,
    ) -> Result<(Attributes, Xattrs), Error> {
        let (mut attributes, mut xattrs) = (item.attributes, item.xattrs.clone());
        let Some(original) = original else {
            return Ok((attributes, xattrs));
        };
        if attributes.uid == shown.uid {
            attributes.uid = original.attributes.uid;
        }
        if attributes.gid == shown.gid {
            attributes.gid = original.attributes.gid;
        }
        for (name, value) in self.xattrs(original.id).await? {
            // Capabilities were granted to other content, and a write would have cleared them.
            if !is_shown_xattr(&name) && name != b"security.capability"[..] {
                xattrs.entry(name.into()).or_insert_with(|| value.into());
            }
        }
        Ok((attributes, xattrs))
    }
}
