//! One tenant's objects. Every change passes through here, so the totals always equal the entries.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

use super::entry::{Entry, Pass, Stamp, State};
use super::object::Hash;
use super::{Kind, Object, Segment, Usage};

#[derive(Default)]
pub(super) struct Index {
    /// A tree: it grows without a pause, and a walk can let go of the lock and resume.
    entries: BTreeMap<Hash, Entry>,
    pub totals: Totals,
    open: HashMap<Hash, Open>,
    pub quarantined: HashMap<Hash, Quarantined>,
    pub directory_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    pub segments: [Usage; 4],
    pub installing: Usage,
    pub tombstones: u64,
    pub dirty: u64,
}

#[derive(Default)]
struct Open {
    readers: u32,
    unlinked_bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Quarantined {
    pub bytes: u64,
    pub since: Stamp,
}

impl Totals {
    fn count(&mut self, entry: &Entry, apply: fn(&mut u64, u64)) {
        apply(&mut self.dirty, entry.dirty.into());
        let usage = match entry.state {
            State::Present => &mut self.segments[entry.segment() as usize],
            State::Installing => &mut self.installing,
            State::Corrupt | State::Evicted => return apply(&mut self.tombstones, 1),
        };
        apply(&mut usage.objects, 1);
        apply(&mut usage.bytes, entry.bytes.into());
    }

    fn add(&mut self, entry: &Entry) {
        self.count(entry, |total, amount| *total += amount);
    }

    fn subtract(&mut self, entry: &Entry) {
        self.count(entry, |total, amount| *total -= amount);
    }
}

impl Index {
    pub(super) fn get(&self, hash: &Hash) -> Option<Entry> {
        self.entries.get(hash).copied()
    }

    pub(super) fn is_present(&self, hash: &Hash) -> bool {
        self.get(hash)
            .is_some_and(|entry| entry.state == State::Present)
    }

    pub(super) fn after(&self, start: Bound<Hash>) -> impl Iterator<Item = (Hash, Entry)> {
        self.entries
            .range((start, Bound::Unbounded))
            .map(|(hash, entry)| (*hash, *entry))
    }

    pub(super) fn insert(&mut self, hash: Hash, entry: Entry) {
        self.totals.add(&entry);
        if let Some(old) = self.entries.insert(hash, entry) {
            self.totals.subtract(&old);
        }
    }

    pub(super) fn remove(&mut self, hash: &Hash) {
        if let Some(old) = self.entries.remove(hash) {
            self.totals.subtract(&old);
        }
    }

    /// Leaves the entry dirty unless `change` says otherwise.
    pub(super) fn update(&mut self, hash: &Hash, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(hash) {
            self.totals.subtract(entry);
            entry.dirty = true;
            change(entry);
            self.totals.add(entry);
        }
    }

    /// Makes an entry for an object on its way to disk, so that reads meanwhile count.
    pub(super) fn expect(&mut self, object: &Object, now: Stamp) {
        let mut entry = self
            .get(&object.hash)
            .unwrap_or(Entry::new(State::Installing, now));
        if entry.state == State::Evicted && entry.pass.has_begun() {
            // Reclaim took it and it is wanted again: evicting it once more would be a loop.
            entry.earned = entry.earned.max(Segment::Hot);
        }
        if entry.state != State::Present {
            (entry.state, entry.used, entry.dirty) = (State::Installing, now, true);
        }
        if object.kind == Kind::Metadata {
            entry.earned = Segment::Metadata;
        }
        self.insert(object.hash, entry);
    }

    /// Leaves a tombstone for a file that has gone. One that does not `remember` gives no credit to
    /// the object's return, or a scan larger than the cache would become hot on its second round.
    pub(super) fn bury(&mut self, hash: &Hash, remember: bool) {
        let mut bytes = 0;
        self.update(hash, |entry| {
            bytes = std::mem::take(&mut entry.bytes);
            entry.state = State::Evicted;
            if !remember {
                (entry.earned, entry.pass) = (Segment::OneHit, Pass::default());
            }
        });
        self.unlinked(hash, bytes.into());
    }

    /// Keeps a deleted file's bytes on the books for as long as someone may have it open.
    pub(super) fn unlinked(&mut self, hash: &Hash, bytes: u64) {
        if let Some(open) = self.open.get_mut(hash) {
            open.unlinked_bytes += bytes;
        }
    }

    pub(super) fn opened(&mut self, hash: Hash) {
        self.open.entry(hash).or_default().readers += 1;
    }

    pub(super) fn closed(&mut self, hash: &Hash) {
        if let Some(open) = self.open.get_mut(hash) {
            open.readers -= 1;
            if open.readers == 0 {
                self.open.remove(hash);
            }
        }
    }

    pub(super) fn closing_bytes(&self) -> u64 {
        self.open.values().map(|open| open.unlinked_bytes).sum()
    }

    pub(super) fn quarantined_bytes(&self) -> u64 {
        self.quarantined.values().map(|file| file.bytes).sum()
    }

    pub(super) fn evictable_bytes(&self) -> u64 {
        let unpinned = &self.totals.segments[..Segment::Pinned as usize];
        unpinned.iter().map(|usage| usage.bytes).sum()
    }

    /// All that counts towards `max_bytes`.
    pub(super) fn allocated_bytes(&self) -> u64 {
        self.evictable_bytes()
            + self.totals.segments[Segment::Pinned as usize].bytes
            + self.totals.installing.bytes
            + self.closing_bytes()
            + self.quarantined_bytes()
            + self.directory_bytes
    }
}
