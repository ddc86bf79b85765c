//! Reads the space that a file takes from its filesystem's inode. As in `st_blocks`, the figure
//! includes space that is reserved for dirty pages.

use awc_common::{Field, Filesystem};

use crate::devices;
use crate::kernel::{Address, module_field};

const FILE_TYPE_MASK: u16 = 0o170_000;
const REGULAR_FILE: u16 = 0o100_000;
/// These flags are part of the filesystems' formats on disk.
const XFS_DIFLAG_PREALLOC: u16 = 1 << 1;
const XFS_DIFLAG_EXTSIZE: u16 = 1 << 11;
const XFS_DIFLAG2_REFLINK: u64 = 1 << 1;
const BTRFS_INODE_PREALLOC: u32 = 1 << 4;

pub struct FileSpace {
    /// The file's `struct inode`.
    pub inode: Address,
    pub volume: u16,
    /// The address of the file's btrfs subvolume, or zero.
    pub subvolume: u64,
    pub bytes: u64,
    /// What XFS has preallocated by itself, which is not in `bytes`.
    pub speculative_bytes: u64,
    /// Whether `bytes` can rise by a clone, which takes no space.
    pub may_share_extents: bool,
    /// Whether the running task is appending or writing directly. It then owns the file, even if
    /// another hook, perhaps in a kernel thread, is the one to see the growth.
    pub is_extended_by_task: bool,
    /// False if the hook that saw the file may have been run by a mere read.
    pub may_change: bool,
}

/// The watched volume that holds `inode`, if the daemon knows it to be of this kind.
#[inline(always)]
pub fn volume_of(inode: Address, filesystem: Filesystem) -> Option<u16> {
    let superblock = inode.follow(Field::InodeSuperblock);
    let device = devices::find(superblock.get(Field::SuperblockDevice));
    (device.filesystem == filesystem as u8).then_some(device.volume)
}

/// Whether the daemon has resolved the offsets in this filesystem's inode.
#[inline(always)]
pub fn is_readable(filesystem: u8) -> bool {
    let embedded = match filesystem {
        Filesystem::EXT4 => Field::Ext4VfsInode,
        Filesystem::XFS => Field::XfsVfsInode,
        Filesystem::BTRFS => Field::BtrfsVfsInode,
        _ => return false,
    };
    module_field(embedded) != 0
}

impl FileSpace {
    /// `written_to` is the end of a write that may not have raised the file's size yet.
    #[inline(always)]
    pub fn of(inode: Address, volume: u16, filesystem: u8, written_to: u64) -> Self {
        let mut file = match filesystem {
            Filesystem::EXT4 => Self::of_ext4(inode, volume),
            Filesystem::XFS => Self::of_xfs(inode, volume, written_to),
            _ => Self::of_btrfs(inode, volume),
        };
        file.is_extended_by_task = written_to > inode.get(Field::InodeSize);
        file
    }

    #[inline(always)]
    pub fn of_ext4(inode: Address, volume: u16) -> Self {
        let own = inode.container(Field::Ext4VfsInode);
        let clusters: u32 = own.get_in_module(Field::Ext4ReservedClusters);
        let filesystem = (inode.follow(Field::InodeSuperblock)).follow(Field::SuperblockInfo);
        let bits = u32::from(inode.get::<u8>(Field::InodeBlockBits))
            + filesystem.get_in_module::<u32>(Field::Ext4ClusterBits);
        let reserved = u64::from(clusters) << bits;
        Self {
            inode,
            volume,
            subvolume: 0,
            bytes: (inode.get::<u64>(Field::InodeSectors) << 9) + reserved,
            may_share_extents: false,
            speculative_bytes: 0,
            is_extended_by_task: false,
            may_change: true,
        }
    }

    /// Blocks beyond the end of the file are left out, because XFS preallocates them by itself and
    /// takes them back when it needs them. Those from `fallocate` or a direct write do count.
    #[inline(always)]
    pub fn of_xfs(inode: Address, volume: u16, written_to: u64) -> Self {
        let own = inode.container(Field::XfsVfsInode);
        let bits: u8 = inode.get(Field::InodeBlockBits);
        let allocated = own.get_in_module::<u64>(Field::XfsBlocks) << bits;
        let delayed = own.get_in_module::<u64>(Field::XfsDelayedBlocks) << bits;
        let end = round_up(inode.get::<u64>(Field::InodeSize).max(written_to), bits);
        let flags: u16 = own.get_in_module(Field::XfsFlags);
        let is_preallocated = flags & XFS_DIFLAG_PREALLOC != 0;
        let is_cloned = own.get_in_module::<u64>(Field::XfsFlags2) & XFS_DIFLAG2_REFLINK != 0;
        let has_direct_io = has_direct_io(inode);
        let mut bytes = (allocated + delayed).min(end);
        if is_preallocated || has_direct_io || !is_regular(inode) {
            bytes = bytes.max(allocated);
        }
        Self {
            inode,
            volume,
            subvolume: 0,
            bytes,
            may_share_extents: is_cloned && !is_preallocated,
            // XFS does not take such space back from a file that has asked for space or for large extents.
            // The extra blocks of a clone may be for copying on write.
            speculative_bytes: if flags & (XFS_DIFLAG_PREALLOC | XFS_DIFLAG_EXTSIZE) != 0
                || is_cloned
            {
                0
            } else {
                allocated + delayed - bytes
            },
            is_extended_by_task: has_direct_io,
            may_change: true,
        }
    }

    #[inline(always)]
    pub fn of_btrfs(inode: Address, volume: u16) -> Self {
        let own = inode.container(Field::BtrfsVfsInode);
        // A directory keeps something else in this member.
        let delayed: u64 = match is_regular(inode) {
            true => own.get_in_module(Field::BtrfsDelayedBytes),
            false => 0,
        };
        let stored = (inode.get::<u64>(Field::InodeSectors) << 9)
            + u64::from(inode.get::<u16>(Field::InodeExtraBytes));
        let flags: u32 = own.get_in_module(Field::BtrfsFlags);
        Self {
            inode,
            volume,
            subvolume: own.get_in_module(Field::BtrfsSubvolume),
            bytes: round_up(stored + delayed, inode.get(Field::InodeBlockBits)),
            may_share_extents: flags & BTRFS_INODE_PREALLOC == 0,
            speculative_bytes: 0,
            is_extended_by_task: false,
            may_change: inode.get::<i32>(Field::InodeWriters) > 0,
        }
    }
}

#[inline(always)]
pub fn has_direct_io(inode: Address) -> bool {
    inode.get::<i32>(Field::InodeDirectIos) > 0 && inode.get::<i32>(Field::InodeWriters) > 0
}

#[inline(always)]
pub fn is_unlinked(inode: Address) -> bool {
    inode.get::<u32>(Field::InodeLinks) == 0 && inode.get::<u16>(Field::InodeMode) != 0
}

#[inline(always)]
fn is_regular(inode: Address) -> bool {
    inode.get::<u16>(Field::InodeMode) & FILE_TYPE_MASK == REGULAR_FILE
}

#[inline(always)]
fn round_up(bytes: u64, block_bits: u8) -> u64 {
    (bytes + (1 << block_bits) - 1) >> block_bits << block_bits
}
