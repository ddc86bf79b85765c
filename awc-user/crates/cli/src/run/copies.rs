//! Remembers the copies that were granted room. One grant covers all the calls of a copy, and
//! asking again for each call would reserve the same bytes twice.

use std::{collections::VecDeque, ops::Range, time::Instant};

use awc_protocol::containment::GRANT_LIFETIME;
use parking_lot::Mutex;

use super::open_file::{FileId, OpenFile};

/// The oldest copy is forgotten beyond this many. Its next call, if any, asks the daemon again.
const REMEMBERED: usize = 256;

#[derive(Clone)]
pub(super) struct FileCopy {
    task: u32,
    source: FileId,
    source_start: u64,
    destination: FileId,
    /// The bytes of the destination that the grant covers.
    range: Range<u64>,
    granted_at: Instant,
}

impl FileCopy {
    pub(super) fn new(
        task: u32,
        source: &OpenFile,
        source_start: u64,
        destination: &OpenFile,
        range: Range<u64>,
    ) -> Self {
        Self {
            task,
            source: source.id(),
            source_start,
            destination: destination.id(),
            range,
            granted_at: Instant::now(),
        }
    }

    /// How far the source has been read when the destination has been written up to `position`.
    pub(super) fn source_offset_at(&self, position: u64) -> u64 {
        (self.source_start).saturating_add(position.saturating_sub(self.range.start))
    }

    /// Whether the grant covers these bytes. The daemon drops a grant whose copy has stood still.
    pub(super) fn has_room_for(&self, destination: &OpenFile, start: u64, length: u64) -> bool {
        let idle_time = destination.idle_time().min(self.granted_at.elapsed());
        idle_time < GRANT_LIFETIME && start.saturating_add(length) <= self.range.end
    }
}

/// The latest granted copy of each thread.
#[derive(Default)]
pub(super) struct Copies(Mutex<VecDeque<FileCopy>>);

impl Copies {
    pub(super) fn remember(&self, mut copy: FileCopy) {
        copy.granted_at = Instant::now();
        let mut copies = self.0.lock();
        copies.retain(|other| other.task != copy.task);
        copies.truncate(REMEMBERED - 1);
        copies.push_front(copy);
    }

    /// The granted copy, if any, that a call which writes at `start` is a part of.
    pub(super) fn continued_by(
        &self,
        task: u32,
        source: &OpenFile,
        destination: &OpenFile,
        start: u64,
    ) -> Option<FileCopy> {
        let copies = self.0.lock();
        let copy = copies.iter().find(|copy| copy.task == task)?;
        let has_same_files = (copy.source, copy.destination) == (source.id(), destination.id());
        (has_same_files && (copy.range.start..=copy.range.end).contains(&start))
            .then(|| copy.clone())
    }
}
