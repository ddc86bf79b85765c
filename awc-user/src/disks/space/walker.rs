//! Counts everything beneath some directories, as `du -x` does, on a few threads of idle priority.
//!
//! The threads take only locks of this walk, so nothing else in the daemon waits for them. A directory
//! is read in batches. Its next batch is queued beneath the subdirectories of the last one, so at most
//! one batch waits for each open directory.

use std::{
    ffi::{CStr, CString, OsStr},
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use awc_sys::{inode::Inode, process::lower_to_idle_priority};
use rustix::{
    fs::{AtFlags, FileType, RawDir, Statx, StatxFlags, statx},
    io::Errno,
};

use super::{
    layout::Top,
    queue::Queue,
    root::{READ_DIRECTORY, Root, open_directory},
    sizes::Sizes,
    tree::{Builder, Counting, Totals, Tree},
};

const MAX_THREADS: usize = 4;
const MAX_ENTRIES: u64 = 100_000_000;
/// The size of one read of a directory. A batch is the reads that first reach [`BATCH`] entries.
const READ_BYTES: usize = 16 << 10;
const BATCH: usize = 256;
const MAX_WAITING: usize = 32_768;
/// Past this many open directories, a subdirectory waits as a file handle, so its parent can close.
const PLENTY_OPEN: usize = 128;
const MAX_OPEN: usize = 512;
const TOO_DEEP: &str = "some directories are nested too deeply";

/// How the threads of a walk and the task that waits for them tell each other about the walk.
#[derive(Default)]
pub(super) struct Progress {
    pub entries: AtomicU64,
    is_stopped: AtomicBool,
    /// The first reason for which the walk left something out.
    pub gap: OnceLock<String>,
}

impl Progress {
    pub(super) fn stop(&self, reason: &str) {
        self.note_gap(reason);
        self.is_stopped.store(true, Relaxed);
    }

    fn note_gap(&self, reason: &str) {
        self.gap.get_or_init(|| reason.into());
    }
}

/// Blocks while the disk hangs. Nothing of the volume is open once this returns.
pub(super) fn walk(tops: &[Top], sizes: &Sizes, progress: &Progress) -> io::Result<Tree> {
    let builder = Builder::default();
    for top in tops {
        let Some(root) = &Root::open(top)? else {
            continue;
        };
        let (open, counting) = (&AtomicUsize::new(0), builder.top(&top.inner_path));
        let walker = Walker {
            root,
            sizes,
            progress,
            open,
            queue: Queue::new(vec![Task::Top(counting)]),
        };
        let threads = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            (0..threads.clamp(2, MAX_THREADS)).try_for_each(|_| {
                let thread = thread::Builder::new().name("space-walk".into());
                thread.spawn_scoped(scope, || walker.work()).map(drop)
            })
        })?;
    }
    Ok(builder.finish())
}

enum Task<'a> {
    Top(Arc<Counting<'a>>),
    ByName(Arc<Open<'a>>, CString),
    ByHandle(Arc<Counting<'a>>, Inode),
    NextBatch(Arc<Open<'a>>),
}

/// An open directory, which is counted in `open` until it is dropped.
struct Open<'a> {
    descriptor: OwnedFd,
    counting: Arc<Counting<'a>>,
    open: &'a AtomicUsize,
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.open.fetch_sub(1, Relaxed);
    }
}

struct Walker<'a> {
    root: &'a Root,
    sizes: &'a Sizes,
    progress: &'a Progress,
    open: &'a AtomicUsize,
    queue: Queue<Task<'a>>,
}

impl<'a> Walker<'a> {
    fn work(&self) {
        lower_to_idle_priority();
        let mut buffer = vec![MaybeUninit::uninit(); READ_BYTES];
        self.queue.serve(|task| {
            if !self.progress.is_stopped.load(Relaxed)
                && let Some(directory) = self.checked(self.enter(task)).flatten()
            {
                self.count_batch(&directory, &mut buffer);
            }
        });
    }

    /// Opens the task's directory and counts the directory itself, unless it is open already.
    fn enter(&self, task: Task<'a>) -> io::Result<Option<Arc<Open<'a>>>> {
        let (descriptor, counting) = match task {
            Task::NextBatch(directory) => return Ok(Some(directory)),
            _ if self.open.load(Relaxed) >= MAX_OPEN => {
                self.progress.note_gap(TOO_DEEP);
                return Ok(None);
            }
            Task::Top(counting) => (open_directory(&self.root.directory, c".")?, counting),
            Task::ByName(parent, name) => (
                open_directory(&parent.descriptor, name.as_c_str())?,
                parent.counting.child(OsStr::from_bytes(name.to_bytes())),
            ),
            Task::ByHandle(counting, inode) => {
                match inode.open(&self.root.directory, READ_DIRECTORY)? {
                    Some(directory) => (directory.into(), counting),
                    None => return Ok(None),
                }
            }
        };
        counting.add(self.size(&descriptor, c""));
        self.open.fetch_add(1, Relaxed);
        Ok(Some(Arc::new(Open {
            descriptor,
            counting,
            open: self.open,
        })))
    }

    fn count_batch(&self, directory: &Arc<Open<'a>>, buffer: &mut [MaybeUninit<u8>]) {
        let (mut tasks, mut files) = (Vec::new(), Vec::new());
        let mut entries = RawDir::new(&directory.descriptor, buffer);
        while let Some(next) = entries.next()
            && let Some(entry) = self.checked(next.map_err(Into::into))
        {
            let name = entry.file_name();
            let kind = match entry.file_type() {
                FileType::Unknown => (self.stat(&directory.descriptor, name))
                    .map(|file| FileType::from_raw_mode(file.stx_mode.into())),
                known => Some(known),
            };
            match kind {
                _ if name == c"." || name == c".." => {}
                Some(FileType::Directory) => tasks.extend(self.subdirectory(directory, name)),
                _ => files.push(name.to_owned()),
            }
            if tasks.len() + files.len() >= BATCH && entries.is_buffer_empty() {
                tasks.insert(0, Task::NextBatch(directory.clone()));
                break;
            }
        }
        let found = (tasks.len() + files.len()) as u64;
        if self.progress.entries.fetch_add(found, Relaxed) > MAX_ENTRIES {
            self.progress
                .stop("the volume has more than 100 million files");
        }
        // The tasks are queued first, so that other threads read on while this one measures files.
        if !self.queue.add(tasks, MAX_WAITING) {
            self.progress.note_gap(TOO_DEEP);
        }
        let mut sum = Totals::default();
        (files.iter()).for_each(|name| sum += self.size(&directory.descriptor, name));
        directory.counting.add(sum);
    }

    fn subdirectory(&self, parent: &Arc<Open<'a>>, name: &CStr) -> Option<Task<'a>> {
        // On a mount that is not private, a handle could be that of another filesystem's root.
        if self.open.load(Relaxed) < PLENTY_OPEN || !self.root.is_private() {
            return Some(Task::ByName(parent.clone(), name.into()));
        }
        let inode = self.checked(Inode::at(&parent.descriptor, name))?;
        let counting = parent.counting.child(OsStr::from_bytes(name.to_bytes()));
        Some(Task::ByHandle(counting, inode))
    }

    fn size(&self, directory: &OwnedFd, name: &CStr) -> Totals {
        let Some(file) = self.stat(directory, name) else {
            return Totals::default();
        };
        self.sizes.of(name, &file).unwrap_or_else(|| {
            (self.progress).note_gap("the volume has too many files with hard links");
            Totals::default()
        })
    }

    /// Returns `None` for a file that is gone, or that is mounted here from elsewhere.
    fn stat(&self, directory: &OwnedFd, name: &CStr) -> Option<Statx> {
        let flags = AtFlags::EMPTY_PATH
            | AtFlags::SYMLINK_NOFOLLOW
            | AtFlags::NO_AUTOMOUNT
            | AtFlags::STATX_DONT_SYNC;
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
        let file = self.checked(statx(directory, name, flags, wanted).map_err(Into::into))?;
        (file.stx_mnt_id == self.root.mount_id).then_some(file)
    }

    /// An error leaves a gap, unless it only says that a file was removed, replaced or mounted on.
    fn checked<T>(&self, outcome: io::Result<T>) -> Option<T> {
        let note = |error: &io::Error| match Errno::from_io_error(error) {
            Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => {}
            _ => (self.progress).note_gap(&format!("some files could not be read: {error}")),
        };
        outcome.inspect_err(note).ok()
    }
}
