//! Reads fields of kernel objects whose addresses the probes recorded. An object may have been
//! freed by now. The read is safe all the same, but may return whatever has reused that memory.

use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};

use super::{
    btf::KernelTypes,
    catalog::Lookup::{Bit, Flag, Member},
};
use crate::disks::observe::{FileState, HotFile};

pub(super) struct Offsets {
    request_references: u32,
    bio_flags: u32,
    bio_traced: u32,
    task_in_iowait: u32,
    task_in_iowait_mask: u32,
    inode_number: u32,
    inode_generation: u32,
    inode_links: u32,
    inode_references: u32,
    inode_size: u32,
}

impl Offsets {
    pub(super) fn resolve(types: &KernelTypes) -> Result<Self, String> {
        Ok(Self {
            request_references: Member("request.ref").resolve(types)?,
            bio_flags: Member("bio.bi_flags").resolve(types)?,
            bio_traced: Flag("BIO_TRACE_COMPLETION").resolve(types)?,
            task_in_iowait: Member("task_struct.in_iowait").resolve(types)?,
            task_in_iowait_mask: Bit("task_struct.in_iowait").resolve(types)?,
            inode_number: Member("inode.i_ino").resolve(types)?,
            inode_generation: Member("inode.i_generation").resolve(types)?,
            inode_links: Member("inode.i_nlink").resolve(types)?,
            inode_references: Member("inode.i_count").resolve(types)?,
            inode_size: Member("inode.i_size").resolve(types)?,
        })
    }
}

pub(in crate::disks::observe) struct KernelReader<'a> {
    pub(super) program: &'a RawTracePoint,
    pub(super) offsets: &'a Offsets,
}

impl KernelReader<'_> {
    fn word(&self, address: u64, offset: u32) -> Option<u32> {
        let mut options = RawTracePointRunOptions::default();
        options.args[0] = address.wrapping_add(offset.into());
        Some(self.program.test_run(options).ok()?.return_value)
    }

    /// Requests are allocated for the life of their disk, and a free one has no references.
    pub(crate) fn is_request_outstanding(&self, address: u64) -> bool {
        self.word(address, self.offsets.request_references) != Some(0)
    }

    /// The kernel clears this flag as it completes a bio.
    pub(crate) fn is_bio_outstanding(&self, address: u64) -> bool {
        let flags = self.word(address, self.offsets.bio_flags);
        flags.is_none_or(|flags| flags & self.offsets.bio_traced != 0)
    }

    pub(crate) fn is_task_waiting(&self, address: u64) -> bool {
        let bits = self.word(address, self.offsets.task_in_iowait);
        bits.is_none_or(|bits| bits & self.offsets.task_in_iowait_mask != 0)
    }

    /// Returns `None` if the kernel cannot be asked.
    pub(crate) fn state_of(&self, file: &HotFile) -> Option<FileState> {
        let (offsets, word) = (self.offsets, |offset| self.word(file.address, offset));
        let is_same = u64::from(word(offsets.inode_number)?) == file.inode & 0xffff_ffff
            && word(offsets.inode_generation)? == file.generation;
        Some(if is_same && word(offsets.inode_links)? > 0 {
            FileState::Linked
        } else if is_same && word(offsets.inode_references)? > 0 {
            let (low, high) = (word(offsets.inode_size)?, word(offsets.inode_size + 4)?);
            let size = u64::from(high) << 32 | u64::from(low);
            FileState::Deleted { size }
        } else {
            FileState::Freed
        })
    }
}
