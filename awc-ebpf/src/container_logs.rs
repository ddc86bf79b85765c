//! Recognises a container's log by its path, so that it is charged to the container and not to the
//! runtime that writes it. These are the paths, wherever the first directory is:
//!
//! ```text
//! containers/ID/*.log             containers/ID/local-logs/*.log
//! pods/NAMESPACE_POD_UID/CONTAINER/*.log
//! ```

use awc_common::{Field, LogOwner};
use aya_ebpf::helpers::bpf_get_current_uid_gid;

use crate::files;
use crate::kernel::{Address, field};
use crate::tasks::Task;

const CONTAINER_ID_DIGITS: u32 = 64;
const POD_UID_DIGITS: u32 = 32;
const DIGITS: u32 = LogOwner::DIGITS as u32;

/// Returns the cgroup id that stands for the container or pod whose log `inode` is, or zero.
#[inline(always)]
pub fn container_of(inode: Address) -> u64 {
    let file = files::dentry_of(inode);
    let suffix = name_part::<4>(file, name_length(file).wrapping_sub(4));
    if suffix != *b".log" || !is_written_by_host() {
        return 0;
    }
    let parent = file.follow(Field::DentryParent);
    let second = parent.follow(Field::DentryParent);
    let third = second.follow(Field::DentryParent);
    let is_pod = is_named(third, b"pods\0");
    let named = match () {
        () if is_named(second, b"containers\0") => parent,
        () if is_pod || is_named(third, b"containers\0") => second,
        () => return 0,
    };
    let length = name_length(named);
    let start = match is_pod {
        true if length >= POD_UID_DIGITS => length - DIGITS,
        false if length == CONTAINER_ID_DIGITS => 0,
        _ => return 0,
    };
    let digits = parse_hex(name_part::<{ LogOwner::DIGITS }>(named, start));
    LogOwner { is_pod, digits }.cgroup()
}

/// Only root outside every container is believed. Anybody can make such a path, and could otherwise
/// have its writes charged to somebody else's container.
#[inline(always)]
pub fn is_written_by_host() -> bool {
    let namespaces = Task::current().0.address().follow(Field::TaskNamespaces);
    let pids = namespaces.follow(Field::NamespacesPids);
    bpf_get_current_uid_gid() as u32 == 0
        && pids.get::<u32>(Field::PidsNumber) == field(Field::OwnPidsNumber)
}

#[inline(always)]
fn name_length(dentry: Address) -> u32 {
    dentry.get(Field::DentryNameLength)
}

#[inline(always)]
fn name_part<const LENGTH: usize>(dentry: Address, start: u32) -> [u8; LENGTH]
where
    [u8; LENGTH]: Default,
{
    dentry.follow(Field::DentryName).at(start)
}

/// `name` ends in NUL.
#[inline(always)]
fn is_named<const LENGTH: usize>(dentry: Address, name: &[u8; LENGTH]) -> bool
where
    [u8; LENGTH]: Default,
{
    let found = name_part::<LENGTH>(dentry, 0);
    (0..LENGTH).fold(0, |differing, at| differing | (found[at] ^ name[at])) == 0
}

/// This has no branch for the verifier to follow. Other characters give digits that name nothing.
#[inline(always)]
fn parse_hex(digits: [u8; LogOwner::DIGITS]) -> u64 {
    digits.iter().fold(0, |number, &digit| {
        number << 4 | u64::from(((digit & 0xf) + (digit >> 6) * 9) & 0xf)
    })
}
