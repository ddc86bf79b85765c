//! The requests that have been read and not answered, in memory that the next daemon gets too.
//!
//! The kernel copies each request straight into its place here, so there is no moment at which
//! only this process knows of it. The next daemon answers whatever it finds, on any kernel. If that
//! had been answered already, the kernel ignores the second reply.
//!
//! A place is free while its first word, the request's length and opcode, is zero. The first word
//! of the file counts the places that have ever been used.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::wire::Request;
use awc_sys::memory::{self, Words};

/// Room for the longest name that overlayfs passes on. A longer request is malformed.
const PLACE_WORDS: usize = 40;
/// Twice what the kernel's read-ahead can take. Past these, requests wait in the kernel.
const PLACES: usize = 1 << 17;
const WORDS: usize = 1 + PLACES * PLACE_WORDS;

pub(super) struct Journal {
    words: Words,
    /// The last to be freed is the first to be used, which keeps few pages in memory.
    free: Mutex<Vec<Place>>,
}

/// It stays taken until it is given to [`Journal::free`].
pub(super) struct Place(usize);

impl Journal {
    pub(super) fn create() -> io::Result<Arc<File>> {
        memory::create("awc-requests", WORDS as u64 * 8)
    }

    /// Also gives the places that an earlier daemon left taken.
    pub(super) fn open(file: &File) -> io::Result<(Self, Vec<Place>)> {
        let mut journal = Self {
            words: Words::map(file, WORDS)?,
            free: Mutex::default(),
        };
        let used = journal.used();
        journal.words[0].store(used as u64, Relaxed);
        let is_taken = |place: &Place| journal.words_of(place)[0].load(Relaxed) != 0;
        let (taken, free): (Vec<_>, _) = (0..used).rev().map(Place).partition(is_taken);
        journal.free = Mutex::new(free);
        Ok((journal, taken))
    }

    /// `None` if all are taken.
    pub(super) fn take(&self) -> Option<Place> {
        let mut free = self.free.lock();
        free.pop().or_else(|| {
            let fresh = Some(self.used()).filter(|&used| used < PLACES)?;
            self.words[0].fetch_add(1, Relaxed);
            Some(Place(fresh))
        })
    }

    /// `rest` takes what does not fit, which the kernel insists on having room for.
    pub(super) fn read(&self, device: &File, place: &Place, rest: &mut [u8]) -> io::Result<()> {
        let words = self.words_of(place);
        // With SIGKILL pending, the kernel would fail the request rather than fault these pages in.
        words[0].store(0, Relaxed);
        words[PLACE_WORDS - 1].store(0, Relaxed);
        memory::read_into(device, words, rest).map(drop)
    }

    /// `None` if it takes no reply.
    pub(super) fn request(&self, place: &Place) -> Option<Request> {
        let words = self.words_of(place);
        let words: [_; PLACE_WORDS] =
            std::array::from_fn(|at| words[at].load(Relaxed).to_ne_bytes());
        let message = words.as_flattened();
        let length = u32::from_ne_bytes(*message.first_chunk()?) as usize;
        Request::parse(message.get(..length).unwrap_or(message))
    }

    pub(super) fn free(&self, place: &Place) {
        self.words_of(place)[0].store(0, Relaxed);
        self.free.lock().push(Place(place.0));
    }

    fn used(&self) -> usize {
        usize::try_from(self.words[0].load(Relaxed)).map_or(PLACES, |used| used.min(PLACES))
    }

    fn words_of(&self, place: &Place) -> &[AtomicU64] {
        &self.words[1 + place.0 * PLACE_WORDS..][..PLACE_WORDS]
    }
}
