//! The paths at which two trees differ. It fetches no content: chunks are compared by hash.

use std::{cmp::Ordering, io};

use tokio::runtime::Handle;

use super::{
    BlockSource, Error, Kind, Snapshot, Upper,
    content::Chunker,
    upper::{Source, View},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Removed,
    /// Its type, its content or a symlink's target.
    Modified,
    /// Only its mode, owner, xattrs or, unless it is a directory, mtime.
    Metadata,
}

/// Blocks. Tells `each` of every path in tree order, with its change if it has one. An upper lies
/// on `new`.
pub fn diff<S: BlockSource>(
    old: &Snapshot<S>,
    new: &Snapshot<S>,
    upper: Option<&Upper>,
    runtime: &Handle,
    mut each: impl FnMut(&[u8], Option<Change>) -> io::Result<()>,
) -> Result<(), Error> {
    let (old, new) = (old.for_one_pass(), new.for_one_pass());
    let (mut old, mut new) = (View::new(&old, None)?, View::new(&new, upper)?);
    let (mut was, mut is, mut chunker) = (
        runtime.block_on(old.next())?,
        runtime.block_on(new.next())?,
        Chunker::new(),
    );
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
    (old, was): (&View<'_, S>, &Source),
    (new, is): (&View<'_, S>, &Source),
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
