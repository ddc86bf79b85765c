//! The table from device numbers to volumes and disks, which every I/O consults twice.
//!
//! The table is a set-associative array, because the kernel inlines an array lookup but not a hash
//! lookup. Each entry is one word, so the daemon can change it while a probe runs.

use crate::{NO_DISK, NO_VOLUME};

pub const DEVICE_SETS: u32 = 1024;

/// One cache line. An entry is a device number above a packed [`Device`], or zero if it is free.
pub type DeviceSet = [u64; 8];

/// The set for a device number in the kernel's encoding, major << 20 | minor.
pub const fn device_set(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b9) >> (u32::BITS - DEVICE_SETS.ilog2())
}

/// The filesystems whose inodes the probes can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext4 = 1,
    Xfs,
    Btrfs,
}

impl Filesystem {
    pub const EXT4: u8 = Self::Ext4 as u8;
    pub const XFS: u8 = Self::Xfs as u8;
    pub const BTRFS: u8 = Self::Btrfs as u8;

    /// `name` is a type as the mount table gives it. The ext4 driver also mounts ext3.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "ext3" | "ext4" => Some(Self::Ext4),
            "xfs" => Some(Self::Xfs),
            "btrfs" => Some(Self::Btrfs),
            _ => None,
        }
    }
}

/// What a device number means to the probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub volume: u16,
    /// The volume's [`Filesystem`] as a number, or zero for any other.
    pub filesystem: u8,
    /// The whole disk that this device is, or is a partition of.
    pub disk: u16,
    /// The device takes bios and issues no requests, as device-mapper and md devices do.
    pub bio_based: bool,
}

impl Device {
    pub const UNKNOWN: Self = Self {
        volume: NO_VOLUME,
        filesystem: 0,
        disk: NO_DISK,
        bio_based: false,
    };

    /// Packs the fields into the low 32 bits.
    pub const fn pack(self) -> u64 {
        self.volume as u64
            | (self.filesystem as u64) << 12
            | (self.disk as u64) << 16
            | (self.bio_based as u64) << 31
    }

    pub const fn unpack(word: u64) -> Self {
        Self {
            volume: (word & 0xfff) as u16,
            filesystem: (word >> 12 & 0xf) as u8,
            disk: (word >> 16 & 0x7fff) as u16,
            bio_based: word >> 31 & 1 == 1,
        }
    }

    /// The table's entry that maps the device number `number` to this device.
    pub const fn entry(self, number: u32) -> u64 {
        (number as u64) << 32 | self.pack()
    }
}
