//! Snapshots: immutable trees in the store, and the ways in and out of them.
//!
//! A manifest points at the root of a B+tree of metadata pages, whose records point into content
//! blocks. Every pointer carries the hash of its target. `docs/formats.md` gives the bytes.

mod block;
mod content;
mod copy;
mod cursor;
mod diff;
mod draft;
mod edit;
mod error;
mod export;
mod first_names;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod import;
mod limits;
mod manifest;
mod pack_index;
mod packer;
mod page;
mod profile;
mod reach;
mod reader;
mod records;
mod source;
mod tar;
#[cfg(test)]
mod tests;
mod upper;
mod walk;

pub(crate) use block::{BlockKind, BlockRef, BlockSource};
pub(crate) use copy::copy;
pub(crate) use diff::{Change, diff};
pub(crate) use error::Error;
pub(crate) use export::export;
pub(crate) use import::{Dropped, Imported, import};
pub(crate) use limits::{Limit, LimitExceeded, Limits};
pub(crate) use manifest::Manifest;
pub(crate) use pack_index::PackIndex;
pub(crate) use packer::{PACK_BYTES, Published};
pub(crate) use profile::Profile;
pub(crate) use reach::Reach;
pub(crate) use reader::Snapshot;
pub(crate) use records::{Attributes, Kind, Node, NodeId, Timestamp, is_shown_xattr};
pub(crate) use source::{stream_directory, stream_tar};
pub(crate) use upper::{
    Capture, Check, Effort, Ledger, Reuse, Shown, Upper, apply_changes, export_changes,
    export_upper,
};
pub(crate) use walk::Verified;

/// For lengths that the format bounds far below 4 GiB.
fn narrow(length: usize) -> u32 {
    u32::try_from(length).expect("blocks and packs are a few MiB")
}

/// `count`, or `most` if that is less.
fn at_most(count: u64, most: usize) -> usize {
    usize::try_from(count).map_or(most, |count| count.min(most))
}
