//! Asks the kernel about objects whose addresses the probes recorded. An object may be gone by
//! now; the read is safe all the same, and each question says how it copes.

use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};

use super::{
    btf::Types,
    catalog::Fact::{Bit, Flag, Member},
};

pub(super) struct Offsets {
    request_references: u32,
    bio_flags: u32,
    bio_traced: u32,
    task_in_iowait: u32,
    task_in_iowait_mask: u32,
    inode_number: u32,
    inode_generation: u32,
    inode_links: u32,
}

impl Offsets {
    pub(super) fn resolve(types: &Types) -> Result<Self, String> {
        Ok(Self {
            request_references: Member("request.ref").resolve(types)?,
            bio_flags: Member("bio.bi_flags").resolve(types)?,
            bio_traced: Flag("BIO_TRACE_COMPLETION").resolve(types)?,
            task_in_iowait: Member("task_struct.in_iowait").resolve(types)?,
            task_in_iowait_mask: Bit("task_struct.in_iowait").resolve(types)?,
            inode_number: Member("inode.i_ino").resolve(types)?,
            inode_generation: Member("inode.i_generation").resolve(types)?,
            inode_links: Member("inode.i_nlink").resolve(types)?,
        })
    }
}

pub(in crate::disks::observe) struct Peek<'a> {
    pub(super) program: &'a RawTracePoint,
    pub(super) offsets: &'a Offsets,
}

impl Peek<'_> {
    fn word(&self, address: u64, offset: u32) -> Option<u32> {
        let mut options = RawTracePointRunOptions::default();
        options.args[0] = address.wrapping_add(offset.into());
        Some(self.program.test_run(options).ok()?.return_value)
    }

    /// Requests are allocated for the life of their disk, and a free one has no references.
    pub(in crate::disks::observe) fn is_request_outstanding(&self, address: u64) -> bool {
        self.word(address, self.offsets.request_references) != Some(0)
    }

    /// The kernel clears this flag as it completes a bio.
    pub(in crate::disks::observe) fn is_bio_outstanding(&self, address: u64) -> bool {
        let flags = self.word(address, self.offsets.bio_flags);
        flags.is_none_or(|flags| flags & self.offsets.bio_traced != 0)
    }

    pub(in crate::disks::observe) fn is_task_waiting(&self, address: u64) -> bool {
        let bits = self.word(address, self.offsets.task_in_iowait);
        bits.is_none_or(|bits| bits & self.offsets.task_in_iowait_mask != 0)
    }

    /// `None` once that memory no longer holds this inode.
    pub(in crate::disks::observe) fn is_unlinked(
        &self,
        address: u64,
        number: u64,
        generation: u32,
    ) -> Option<bool> {
        let low_half = u64::from(self.word(address, self.offsets.inode_number)?);
        let is_same = low_half == number & 0xffff_ffff
            && self.word(address, self.offsets.inode_generation)? == generation;
        is_same.then_some(self.word(address, self.offsets.inode_links)? == 0)
    }
}
