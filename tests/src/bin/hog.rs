//! Fills a filesystem as fast as it can, and prints what it has synced so that a test can check
//! that data afterwards. After an error it prints the error, and keeps its files open until it is
//! killed.

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use nix::fcntl::{FallocateFlags, OFlag, fallocate};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const CHUNK_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;
const TINY_FILES: u64 = 1_000_000;
/// Tiny files are made, and counted as one chunk, in directories of this many.
const FILES_IN_A_CHUNK: u64 = 32;

/// Prints "synced CHUNKS PATH" after each sync, and "failed ERROR".
#[derive(Parser)]
struct Args {
    method: Method,
    path: PathBuf,
    /// Chunks between syncs
    #[arg(long, default_value_t = 16)]
    sync_every: u64,
    /// Check that PATH has this many chunks, and write nothing
    #[arg(long)]
    check: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Method {
    Buffered,
    Direct,
    Mmap,
    /// Allocates each chunk, and writes only its first page
    Fallocate,
    TinyFiles,
    OpenThenUnlink,
}

#[repr(align(4096))]
struct Chunk([u8; CHUNK_BYTES]);

impl Chunk {
    /// Stamps the chunk with its number, and returns the part of it that `method` writes.
    fn numbered(&mut self, number: u64, method: Method) -> &[u8] {
        self.0[..8].copy_from_slice(&number.to_le_bytes());
        match method {
            Method::TinyFiles => &self.0[..16],
            Method::Fallocate => &self.0[..PAGE_BYTES],
            _ => &self.0,
        }
    }
}

fn main() -> Result<()> {
    let (args, mut chunk) = (Args::parse(), Box::new(Chunk([0xA5; _])));
    if let Some(chunks) = args.check {
        return check(&args, chunks, &mut chunk);
    }
    let (file, path) = open(&args)?;
    for number in 0..TINY_FILES / FILES_IN_A_CHUNK {
        let mut added = add(&args, &file, number, chunk.numbered(number, args.method));
        if added.is_ok() && (number + 1) % args.sync_every == 0 {
            added =
                sync(&args, &file).map(|()| println!("synced {} {}", number + 1, path.display()));
        }
        if let Err(error) = added {
            println!("failed {error}");
            loop {
                std::thread::park();
            }
        }
    }
    Ok(())
}

/// Returns the open file, and a path by which another process can read it.
fn open(args: &Args) -> Result<(File, PathBuf)> {
    let path = std::path::absolute(&args.path)?;
    if args.method == Method::TinyFiles {
        fs::create_dir(&path)?;
        return Ok((File::open(&path)?, path));
    }
    let direct = if args.method == Method::Direct {
        OFlag::O_DIRECT.bits()
    } else {
        0
    };
    let file = (File::options().read(true).write(true).create_new(true))
        .custom_flags(direct)
        .open(&path)?;
    if args.method != Method::OpenThenUnlink {
        return Ok((file, path));
    }
    fs::remove_file(path)?;
    let link = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file, link.into()))
}

fn tiny_files(top: &Path, number: u64) -> impl Iterator<Item = PathBuf> {
    (0..FILES_IN_A_CHUNK).map(move |file| top.join(format!("{number}/{file}")))
}

fn add(args: &Args, file: &File, number: u64, data: &[u8]) -> Result<()> {
    let offset = number * CHUNK_BYTES as u64;
    match args.method {
        Method::TinyFiles => {
            fs::create_dir(args.path.join(number.to_string()))?;
            tiny_files(&args.path, number).try_for_each(|path| fs::write(path, data))?;
        }
        Method::Mmap => store(file, offset, data)?,
        Method::Fallocate => {
            fallocate(
                file,
                FallocateFlags::empty(),
                offset.try_into()?,
                CHUNK_BYTES.try_into()?,
            )?;
            file.write_all_at(data, offset)?;
        }
        _ => file.write_all_at(data, offset)?,
    }
    Ok(())
}

#[allow(unsafe_code)]
fn store(file: &File, offset: u64, data: &[u8]) -> Result<()> {
    let length = NonZeroUsize::new(data.len()).context("a chunk is not empty")?;
    file.set_len(offset + data.len() as u64)?;
    let (access, shared) = (ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED);
    // SAFETY: the mapping is new, writable and as long as `data`, and no reference points into it.
    unsafe {
        let mapping = mmap(None, length, access, shared, file, offset.try_into()?)?;
        (mapping.cast::<u8>().as_ptr()).copy_from_nonoverlapping(data.as_ptr(), data.len());
        Ok(munmap(mapping, data.len())?)
    }
}

fn sync(args: &Args, file: &File) -> Result<()> {
    match args.method {
        Method::TinyFiles => Ok(nix::unistd::syncfs(file)?),
        _ => Ok(file.sync_all()?),
    }
}

fn check(args: &Args, chunks: u64, chunk: &mut Chunk) -> Result<()> {
    let (file, mut found) = (File::open(&args.path)?, vec![0; CHUNK_BYTES]);
    // Dropping the cached pages makes the check read from the device.
    nix::fcntl::posix_fadvise(
        &file,
        0,
        0,
        nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED,
    )?;
    for number in 0..chunks {
        let expected = chunk.numbered(number, args.method);
        if args.method == Method::TinyFiles {
            for path in tiny_files(&args.path, number) {
                ensure!(fs::read(&path)? == expected, "{} differs", path.display());
            }
        } else {
            let found = &mut found[..expected.len()];
            file.read_exact_at(found, number * CHUNK_BYTES as u64)?;
            ensure!(found == expected, "chunk {number} differs");
        }
    }
    Ok(())
}
