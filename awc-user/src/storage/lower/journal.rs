//! The requests that have been read and not yet answered, in memory that the next daemon inherits.
//!
//! The kernel copies each request straight into a record here, so there is no moment at which only
//! this process knows of the request. The next daemon answers every request that it finds, on any
//! kernel. If a request had been answered already, the kernel ignores the second reply.
//!
//! A record is free while its first word, the request's length and opcode, is zero. The first word
//! of the file counts the records that have ever been used.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use awc_sys::memory::{self, MappedWords};
use parking_lot::Mutex;

use super::wire::Request;

/// A record fits the longest name that overlayfs passes on. A longer request is malformed.
const RECORD_WORDS: usize = 40;
/// Twice as many as the kernel's read-ahead can take. Further requests wait in the kernel.
const MAX_RECORDS: usize = 1 << 17;
const WORDS: usize = 1 + MAX_RECORDS * RECORD_WORDS;

pub(super) struct Journal {
    words: MappedWords,
    /// A stack: reusing the record that was freed last keeps few pages in memory.
    free: Mutex<Vec<Record>>,
}

/// The index of a record, which stays taken until it is passed to [`Journal::free`].
pub(super) struct Record(usize);

impl Journal {
    pub(super) fn create() -> io::Result<Arc<File>> {
        memory::create("awc-requests", WORDS as u64 * 8)
    }

    /// Also returns the records of the requests that the previous daemon left unanswered.
    pub(super) fn open(file: &File) -> io::Result<(Self, Vec<Record>)> {
        let mut journal = Self {
            words: MappedWords::map(file, WORDS)?,
            free: Mutex::default(),
        };
        let used = journal.used();
        journal.words[0].store(used as u64, Relaxed);
        let is_taken = |record: &Record| journal.words_of(record)[0].load(Relaxed) != 0;
        let (taken, free): (Vec<_>, _) = (0..used).rev().map(Record).partition(is_taken);
        journal.free = Mutex::new(free);
        Ok((journal, taken))
    }

    /// Returns a free record, or `None` if the journal is full.
    pub(super) fn take(&self) -> Option<Record> {
        let mut free = self.free.lock();
        free.pop().or_else(|| {
            let fresh = Some(self.used()).filter(|&used| used < MAX_RECORDS)?;
            self.words[0].fetch_add(1, Relaxed);
            Some(Record(fresh))
        })
    }

    /// Reads one request into `record`. `rest` is the extra room that the kernel insists on.
    pub(super) fn read(&self, device: &File, record: &Record, rest: &mut [u8]) -> io::Result<()> {
        let words = self.words_of(record);
        // With SIGKILL pending, the kernel would fail the request rather than fault these pages in.
        words[0].store(0, Relaxed);
        words[RECORD_WORDS - 1].store(0, Relaxed);
        memory::read_into(device, words, rest).map(drop)
    }

    /// Returns `None` if the request in `record` needs no reply.
    pub(super) fn request(&self, record: &Record) -> Option<Request> {
        let words = self.words_of(record);
        let words: [_; RECORD_WORDS] =
            std::array::from_fn(|at| words[at].load(Relaxed).to_ne_bytes());
        let message = words.as_flattened();
        let length = u32::from_ne_bytes(*message.first_chunk()?) as usize;
        Request::parse(message.get(..length).unwrap_or(message))
    }

    pub(super) fn free(&self, record: &Record) {
        self.words_of(record)[0].store(0, Relaxed);
        self.free.lock().push(Record(record.0));
    }

    fn used(&self) -> usize {
        let used = usize::try_from(self.words[0].load(Relaxed));
        used.map_or(MAX_RECORDS, |used| used.min(MAX_RECORDS))
    }

    fn words_of(&self, record: &Record) -> &[AtomicU64] {
        &self.words[1 + record.0 * RECORD_WORDS..][..RECORD_WORDS]
    }
}
