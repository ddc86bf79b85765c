//! Remembers which cgroup dirtied a file's pages, so that their writeback can be charged to that
//! cgroup even after the writer and the cgroup itself are gone.
//!
//! A file belongs to the first cgroup that dirties it. Once a second cgroup does, each region that
//! is dirtied belongs to the cgroup that dirtied it last, and the rest stay with the first.

use awc_common::{Field, SYSTEM_CGROUP, Tally};
use aya_ebpf::{macros::map, maps::LruHashMap};

use crate::kernel::{Address, value};
use crate::wake;

/// A region is as large as the largest folio of 4 KiB pages, so that no folio lies in two regions.
pub const REGION_PAGES: u64 = 512;

#[repr(C)]
struct OwnerKey {
    mapping: u64,
    /// `identity` and `region` are both zero in the key of a whole file.
    identity: u32,
    region: u32,
}

#[repr(C)]
struct Owner {
    cgroup: u64,
    /// Tells this file from an earlier one whose inode had the same address.
    identity: u32,
    volume: u16,
    shared: u16,
}

/// The daemon sets the size of this map.
#[map]
static OWNERS: LruHashMap<OwnerKey, Owner> = LruHashMap::with_max_entries(1, 0);

/// A page of a file in the page cache.
pub struct Page {
    pub mapping: Address,
    pub index: u64,
    pub volume: u16,
}

impl Page {
    #[inline(always)]
    fn file_key(&self) -> OwnerKey {
        OwnerKey {
            mapping: self.mapping.0,
            identity: 0,
            region: 0,
        }
    }

    #[inline(always)]
    fn region_key(&self, identity: u32) -> OwnerKey {
        OwnerKey {
            mapping: self.mapping.0,
            identity,
            region: (self.index / REGION_PAGES) as u32 | 1 << 31,
        }
    }

    /// Finds the file's page behind a `struct page`, which may be the tail of a large folio.
    #[inline(always)]
    pub fn from_struct_page(page: Address, volume: u16) -> Self {
        let link: u64 = page.get(Field::PageHeadLink);
        // A tail links to its head, which comes before it. Newer kernels may instead store a
        // mask that rounds the tail down to the head; a mask is above any page's address.
        let folio = Address(match link.wrapping_sub(1) {
            _ if link & 1 == 0 => page.0,
            head if head <= page.0 => head,
            mask => page.0 & mask,
        });
        Self {
            mapping: folio.follow(Field::FolioMapping),
            index: folio.get(Field::FolioIndex),
            volume,
        }
    }

    #[inline(always)]
    pub fn has_owner(&self, identity: u32) -> bool {
        value(OWNERS.get_ptr_mut(self.file_key())).is_some_and(|owner| owner.identity == identity)
    }

    #[inline(always)]
    pub fn set_owner(&self, cgroup: u64, identity: u32) {
        let key = match value(OWNERS.get_ptr_mut(self.file_key())) {
            Some(file) if file.identity == identity && file.volume == self.volume => {
                if file.shared == 0 {
                    if file.cgroup == cgroup {
                        return;
                    }
                    file.shared = 1;
                }
                let key = self.region_key(identity);
                if let Some(region) = value(OWNERS.get_ptr_mut(&key)) {
                    region.cgroup = cgroup;
                    return;
                }
                key
            }
            _ => self.file_key(),
        };
        let owner = Owner {
            cgroup,
            identity,
            volume: self.volume,
            shared: 0,
        };
        if OWNERS.insert(key, owner, 0).is_err() {
            wake::tally(Tally::OwnerLost);
        }
    }

    /// Returns the cgroup that owns this page, and whether other cgroups may own parts of its file.
    #[inline(always)]
    pub fn owner(&self) -> (u64, bool) {
        match value(OWNERS.get_ptr_mut(self.file_key())) {
            Some(file) if file.volume == self.volume => {
                if file.shared != 0
                    && let Some(region) = value(OWNERS.get_ptr_mut(self.region_key(file.identity)))
                {
                    return (region.cgroup, true);
                }
                (file.cgroup, file.shared != 0)
            }
            _ => (SYSTEM_CGROUP, false),
        }
    }
}
