//! Lists the paths at which two trees differ. Chunks are compared by hash, so no content is
//! fetched.

use std::{cmp::Ordering, io};

use tokio::runtime::Handle;

use crate::{
    BlockSource, Error, Kind, Snapshot, Upper,
    content::Chunker,
    upper::{View, ViewNode},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Removed,
    /// The type, the content or a symlink's target differs.
    Modified,
    /// Only the mode, owner, xattrs or mtime differ. A directory's mtime does not count.
    Metadata,
}

/// Calls `each` for every path in tree order, with the path's change if it has one. If there is an
/// `upper`, the new tree is that upper laid over `new`.
pub fn diff<S: BlockSource>(
    old: &Snapshot<S>,
    new: &Snapshot<S>,
    upper: Option<&Upper>,
    runtime: &Handle,
    mut each: impl FnMut(&[u8], Option<Change>) -> io::Result<()>,
) -> Result<(), Error> {
    let (old, new) = (old.for_one_pass(), new.for_one_pass());
    let (mut old, mut new) = (View::new(&old, None)?, View::new(&new, upper)?);
    let mut was = runtime.block_on(old.next())?;
    let mut is = runtime.block_on(new.next())?;
    let mut chunker = Chunker::new();
    loop {
        let (order, change) = match (&was, &is) {
            (None, None) => return Ok(()),
            (Some(was), Some(is)) if old.path == new.path => (
                Ordering::Equal,
                runtime.block_on(compare((&old, was), (&new, is), &mut chunker))?,
            ),
            (Some(_), is) if is.is_none() || names(&old.path).lt(names(&new.path)) => {
                (Ordering::Less, Some(Change::Removed))
            }
            _ => (Ordering::Greater, Some(Change::Added)),
        };
        each(if order.is_lt() { &old.path } else { &new.path }, change).map_err(Error::Output)?;
        if order.is_le() {
            was = runtime.block_on(old.next())?;
        }
        if order.is_ge() {
            is = runtime.block_on(new.next())?;
        }
    }
}

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

async fn compare<S: BlockSource>(
    (old, was): (&View<'_, S>, &ViewNode),
    (new, is): (&View<'_, S>, &ViewNode),
    chunker: &mut Chunker,
) -> Result<Option<Change>, Error> {
    let is_same = (was.kind(), was.target()) == (is.kind(), is.target())
        && (is.kind() != Kind::File
            || (was.size() == is.size()
                && old.digest(was, chunker).await? == new.digest(is, chunker).await?));
    if !is_same {
        return Ok(Some(Change::Modified));
    }
    let (mut before, after) = (old.attributes(was).await?, new.attributes(is).await?);
    if is.kind() == Kind::Directory {
        before.0.mtime = after.0.mtime;
    }
    Ok((before != after).then_some(Change::Metadata))
}
