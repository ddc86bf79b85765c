//! Memory in a memfd, which is on no disk. In the fd store, it outlives a daemon that is killed.

use std::{
    fs::File,
    io::{self, ErrorKind},
    num::NonZeroUsize,
    ops::Deref,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr::NonNull,
    sync::{Arc, atomic::AtomicU64},
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

/// Makes a zero-filled memfd that cannot shrink. It takes memory only where it has been touched.
pub fn create(name: &str, bytes: u64) -> io::Result<Arc<File>> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(bytes)?;
    fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file.into())
}

/// A shared mapping of the first words of a file from [`create`].
pub struct MappedWords {
    start: NonNull<libc::c_void>,
    count: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for MappedWords {}
// SAFETY: as above.
unsafe impl Sync for MappedWords {}

impl MappedWords {
    pub fn map(file: &File, count: usize) -> io::Result<Self> {
        let bytes = NonZeroUsize::new(count * 8).ok_or(ErrorKind::InvalidInput)?;
        let is_sealed = fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || file.metadata()?.len() < bytes.get() as u64 {
            return Err(ErrorKind::InvalidData.into());
        }
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks the address, and the file is long enough for good.
        let start = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self { start, count })
    }
}

impl Deref for MappedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, this long, and there until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.count) }
    }
}

impl Drop for MappedWords {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows from it any more.
        // Unmapping a whole, valid mapping cannot fail.
        let _ = unsafe { munmap(self.start, self.count * 8) };
    }
}

/// Does one `readv`, into `words` and then into `rest`. Nothing else may use the words meanwhile.
pub fn read_into(file: &File, words: &[AtomicU64], rest: &mut [u8]) -> io::Result<usize> {
    let parts = [
        (words.as_ptr().cast_mut().cast(), size_of_val(words)),
        (rest.as_mut_ptr().cast(), rest.len()),
    ];
    let parts = parts.map(|(iov_base, iov_len)| libc::iovec { iov_base, iov_len });
    // SAFETY: both parts are this long and may be written, atomics even through a shared reference.
    let length = unsafe { libc::readv(file.as_raw_fd(), parts.as_ptr(), 2) };
    usize::try_from(length).map_err(|_| io::Error::last_os_error())
}

/// A byte string in a memfd that is replaced atomically. A new value is written to the unused half
/// of the file, and then one word at the start of the file is set to its offset and length.
pub struct AtomicMemfd(Arc<File>);

impl AtomicMemfd {
    const HALF: u32 = 64 << 20;
    const STARTS: [u32; 2] = [8, 8 + Self::HALF];

    pub fn new(name: &str) -> io::Result<Self> {
        create(name, 8).map(Self)
    }

    pub fn open(file: Arc<File>) -> Self {
        Self(file)
    }

    pub fn file(&self) -> &Arc<File> {
        &self.0
    }

    pub fn load(&self) -> io::Result<Vec<u8>> {
        let (start, length) = self.header()?;
        if length > Self::HALF {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length as usize];
        self.0.read_exact_at(&mut bytes, start.into())?;
        Ok(bytes)
    }

    pub fn save(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).ok();
        let length = length.filter(|&length| length <= Self::HALF);
        let length = length.ok_or(ErrorKind::FileTooLarge)?;
        let start = Self::STARTS[usize::from(self.header()?.0 == Self::STARTS[0])];
        self.0.write_all_at(bytes, start.into())?;
        let header = [start.to_le_bytes(), length.to_le_bytes()];
        self.0.write_all_at(header.as_flattened(), 0)
    }

    fn header(&self) -> io::Result<(u32, u32)> {
        let mut header = [[0; 4]; 2];
        self.0.read_exact_at(header.as_flattened_mut(), 0)?;
        Ok(header.map(u32::from_le_bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_that_is_cut_short_leaves_the_value_before_it() {
        let mut memfd = AtomicMemfd::new("test").unwrap();
        assert_eq!(memfd.load().unwrap(), b"");
        for [old, new] in [["first", "second"], ["third", "4"]] {
            memfd.save(old.as_bytes()).unwrap();
            let mut header = [0; 8];
            memfd.0.read_exact_at(&mut header, 0).unwrap();
            memfd.save(new.as_bytes()).unwrap();
            assert_eq!(memfd.load().unwrap(), new.as_bytes());
            memfd.0.write_all_at(&header, 0).unwrap();
            assert_eq!(memfd.load().unwrap(), old.as_bytes());
        }
    }
}
