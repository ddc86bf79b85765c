//! Reads the 512-byte records of a tar stream, and makes sure that no header is skipped.
//!
//! A wrong size field or an early end marker makes GNU tar skip entries without a word. So every
//! record that is neither content nor an extended header is examined here, and the tar is refused
//! if such a record is a header.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
};

use tar::Header;

use super::{RECORD, RECORD_BYTES, padding};
use crate::Error;

pub(super) const BAD_NUMBER: &str = "a header holds an invalid number";
const CHECKSUM: Range<usize> = 148..156;

/// What the size field of a header says about the records after that header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Payload {
    /// A file's content, which may hold anything, even another tar.
    Content,
    /// Data that an import has no use for, such as the listing in an incremental dump's directory.
    Unused,
    /// A hard link's copy of its target's content. POSIX allows the copy, and some programs write
    /// the target's size and no copy.
    Optional,
    /// No data. GNU tar extracts none for directories, symlinks, FIFOs and devices.
    Absent,
}

pub(super) struct TarInput<R> {
    reader: BufReader<R>,
    offset: u64,
    payload: Payload,
    /// The offset at which the last header's size field says that its payload ends.
    payload_end: u64,
}

impl<R: Read> TarInput<R> {
    pub(super) fn new(reader: R) -> Self {
        Self {
            reader: BufReader::with_capacity(128 << 10, reader),
            offset: 0,
            payload: Payload::Absent,
            payload_end: 0,
        }
    }

    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// Declares the payload that starts here, and returns the offset of its end.
    pub(super) fn expect(&mut self, payload: Payload, size: u64) -> Result<u64, Error> {
        let end = self.offset.checked_add(size);
        self.payload_end = end.ok_or_else(|| self.malformed(BAD_NUMBER))?;
        self.payload = payload;
        Ok(self.payload_end)
    }

    /// Fills `buffer`, or fails because the tar is truncated.
    pub(super) fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        match self.fill(buffer)? {
            true => Ok(()),
            false => Err(self.truncated()),
        }
    }

    /// Reads `size` bytes. Memory grows as they arrive, so a false size costs nothing.
    pub(super) fn read_vec(&mut self, size: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let read = (&mut self.reader).take(size).read_to_end(&mut bytes);
        self.offset += read.map_err(unreadable)? as u64;
        match bytes.len() as u64 == size {
            true => Ok(bytes),
            false => Err(self.truncated()),
        }
    }

    /// The next header, or `None` once the end marker and all that follows it have been read.
    pub(super) fn next_header(&mut self) -> Result<Option<Header>, Error> {
        if self.payload == Payload::Content {
            self.skip(self.payload_end.saturating_sub(self.offset))?;
        }
        self.skip(padding(self.offset))?;
        loop {
            let is_in_payload = self.offset < self.payload_end;
            let record = self.record()?;
            match is_in_payload.then_some(self.payload) {
                Some(Payload::Unused) if is_header(&record) => {
                    return Err(self.malformed(
                        "an entry's size field covers the header of another entry, which would be lost; make the tar again",
                    ));
                }
                Some(Payload::Unused) => {}
                _ if is_header(&record) => {
                    self.payload_end = 0;
                    return Ok(Some(record));
                }
                _ if is_blank(&record) => return self.finish().map(|()| None),
                Some(Payload::Optional) if !has_magic(&record) => self.payload = Payload::Unused,
                Some(Payload::Absent) if !has_magic(&record) => {
                    return Err(self.malformed(
                        "data follows a directory, symlink, FIFO or device, which can have none; make the tar again",
                    ));
                }
                _ => {
                    return Err(self.malformed(
                        "a header's checksum is wrong; give a tar that is plain, gzip or zstd",
                    ));
                }
            }
        }
    }

    pub(super) fn malformed(&self, cause: &'static str) -> Error {
        let offset = self.offset;
        Error::Malformed { offset, cause }
    }

    /// Reads the second record of the end marker and the rest of the stream, which may hold
    /// padding or a signature but no entry.
    fn finish(&mut self) -> Result<(), Error> {
        let mut record = self.record()?;
        if !is_blank(&record) {
            return Err(self.malformed("a header is blank"));
        }
        while self.fill(record.as_mut_bytes())? {
            if is_header(&record) {
                return Err(Error::Malformed {
                    offset: self.offset - RECORD,
                    cause: "an entry follows the end marker and would be lost; join tars with `tar --concatenate`, not with `cat`",
                });
            }
        }
        Ok(())
    }

    fn record(&mut self) -> Result<Header, Error> {
        let mut record = Header::new_old();
        self.read_exact(record.as_mut_bytes())?;
        Ok(record)
    }

    /// Returns false if the stream ends before `buffer` is full.
    fn fill(&mut self, mut buffer: &mut [u8]) -> Result<bool, Error> {
        while !buffer.is_empty() {
            match self.reader.read(buffer) {
                Ok(0) => return Ok(false),
                Ok(count) => {
                    self.offset += count as u64;
                    buffer = &mut buffer[count..];
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
        Ok(true)
    }

    /// Discards up to `count` bytes. A stream that ends first fails the next read.
    fn skip(&mut self, count: u64) -> Result<(), Error> {
        let skipped = io::copy(&mut (&mut self.reader).take(count), &mut io::sink());
        self.offset += skipped.map_err(unreadable)?;
        Ok(())
    }

    fn truncated(&self) -> Error {
        let offset = self.offset;
        Error::Truncated { offset }
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::input("the tar", error)
}

fn is_blank(record: &Header) -> bool {
    *record.as_bytes() == [0; RECORD_BYTES]
}

/// A record with the magic and a wrong checksum is a damaged header, and not data.
fn has_magic(record: &Header) -> bool {
    record.as_ustar().is_some() || record.as_gnu().is_some()
}

/// Whether the record's checksum is right.
pub(crate) fn is_header(record: &Header) -> bool {
    let sum = || {
        let mut blanked = *record.as_bytes();
        blanked[CHECKSUM].fill(b' ');
        blanked.into_iter().map(u32::from).sum::<u32>()
    };
    number::<u32>(&record.as_old().cksum).is_some_and(|stated| stated != 0 && stated == sum())
}

/// Parses a field of at most 12 bytes: octal, or two's complement base 256 if the top bit is set.
pub(crate) fn number<T: TryFrom<i128>>(field: &[u8]) -> Option<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i128::from((first << 1).cast_signed() >> 1);
            rest.iter()
                .fold(top, |value, &byte| value << 8 | i128::from(byte))
        }
        _ => match field.split(|&byte| byte == 0).next()?.trim_ascii() {
            b"" => 0,
            digits => u64::from_str_radix(str::from_utf8(digits).ok()?, 8)
                .ok()?
                .into(),
        },
    };
    value.try_into().ok()
}
