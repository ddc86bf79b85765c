//! Reads an untrusted tar as GNU tar does. Memory follows the bytes received, never a claimed size.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    Entry, EntryKind, RECORD_BYTES, padding,
    pax::{Pax, decimal},
};
use crate::snapshot::{Attributes, Error, Limit, Limits, Timestamp, at_most};

const MAX_EXTENSION_BYTES: u64 = 16 << 20;
const CHECKSUM: Range<usize> = 148..156;
const BAD_NUMBER: &str = "a header holds an invalid number";
const BAD_MAP: &str = "a sparse file's map does not match its data";

pub(in crate::snapshot) struct TarReader<R> {
    input: BufReader<R>,
    limits: Limits,
    offset: u64,
    /// Where the current entry's data ends.
    data_end: u64,
    global: Pax,
}

impl<R: Read> TarReader<R> {
    pub(in crate::snapshot) fn new(input: R, limits: Limits) -> Self {
        Self {
            input: BufReader::with_capacity(128 << 10, input),
            limits,
            offset: 0,
            data_end: 0,
            global: Pax::default(),
        }
    }

    pub(in crate::snapshot) fn next(&mut self) -> Result<Option<Entry>, Error> {
        let (mut pax, mut long_path, mut long_link) = (Pax::default(), None, None);
        while let Some(header) = self.header()? {
            match header.as_old().linkflag[0] {
                b'x' | b'X' => pax = self.pax(&header)?,
                b'g' => {
                    let Pax {
                        uid, gid, mtime, ..
                    } = self.pax(&header)?;
                    let global = &mut self.global;
                    (global.uid, global.gid, global.mtime) = (
                        uid.or(global.uid),
                        gid.or(global.gid),
                        mtime.or(global.mtime),
                    );
                }
                b'L' => long_path = Some(self.long_name(&header)?),
                b'K' => long_link = Some(self.long_name(&header)?),
                b'V' => drop(self.extension(&header)?),
                b'M' => {
                    return Err(self.malformed("it is a later volume of a multi-volume archive"));
                }
                _ => {
                    pax.path = pax.sparse_path.take().or(pax.path).or(long_path);
                    pax.link = pax.link.or(long_link);
                    return self.entry(&header, pax).map(Some);
                }
            }
        }
        Ok(None)
    }

    /// Fills `buffer` with what comes next, such as the data of the entry's regions.
    pub(in crate::snapshot) fn read_data(&mut self, mut buffer: &mut [u8]) -> Result<(), Error> {
        while !buffer.is_empty() {
            match self.input.read(buffer) {
                Ok(0) => {
                    return Err(Error::Truncated {
                        offset: self.offset,
                    });
                }
                Ok(count) => {
                    self.offset += count as u64;
                    buffer = &mut buffer[count..];
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::input("the tar", error)),
            }
        }
        Ok(())
    }

    /// Discards up to `count` bytes. A stream that ends first fails the next read.
    fn skip(&mut self, count: u64) -> Result<(), Error> {
        let skipped = io::copy(&mut (&mut self.input).take(count), &mut io::sink());
        self.offset += skipped.map_err(|error| Error::input("the tar", error))?;
        Ok(())
    }

    fn header(&mut self) -> Result<Option<Header>, Error> {
        self.skip(self.data_end.saturating_sub(self.offset))?;
        self.skip(padding(self.offset))?;
        let mut header = Header::new_old();
        self.read_data(header.as_mut_bytes())?;
        if *header.as_bytes() == [0; RECORD_BYTES] {
            self.read_data(header.as_mut_bytes())?;
            if *header.as_bytes() != [0; RECORD_BYTES] {
                return Err(self.malformed("a header is blank"));
            }
            return self.skip(u64::MAX).map(|()| None);
        }
        let mut blanked = *header.as_bytes();
        blanked[CHECKSUM].fill(b' ');
        let sum: u32 = blanked.into_iter().map(u32::from).sum();
        if number(&header.as_old().cksum) != Some(sum) {
            return Err(self.malformed(
                "a header's checksum is wrong; give a tar that is plain, gzip or zstd",
            ));
        }
        Ok(Some(header))
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let size = self.number(&header.as_old().size)?;
        if size > MAX_EXTENSION_BYTES {
            return Err(self.malformed("an extended header is larger than 16 MiB"));
        }
        let mut bytes = Vec::new();
        let read = (&mut self.input).take(size).read_to_end(&mut bytes);
        self.offset += read.map_err(|error| Error::input("the tar", error))? as u64;
        match bytes.len() as u64 == size {
            true => Ok(bytes),
            false => Err(Error::Truncated {
                offset: self.offset,
            }),
        }
    }

    fn pax(&mut self, header: &Header) -> Result<Pax, Error> {
        Pax::parse(&self.extension(header)?)
            .ok_or_else(|| self.malformed("a pax record is invalid"))
    }

    fn long_name(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        Ok(self
            .extension(header)?
            .into_iter()
            .take_while(|&byte| byte != 0)
            .collect())
    }

    fn entry(&mut self, header: &Header, mut pax: Pax) -> Result<Entry, Error> {
        let fields = header.as_old();
        let path = pax
            .path
            .take()
            .unwrap_or_else(|| header.path_bytes().into_owned());
        let link = pax
            .link
            .take()
            .or_else(|| header.link_name_bytes().map(Vec::from))
            .unwrap_or_default();
        let attributes = Attributes {
            permissions: self.number::<u32>(&fields.mode)? & 0o7777,
            uid: pax
                .uid
                .or(self.global.uid)
                .map_or_else(|| self.number(&fields.uid), Ok)?,
            gid: pax
                .gid
                .or(self.global.gid)
                .map_or_else(|| self.number(&fields.gid), Ok)?,
            mtime: match pax.mtime.or(self.global.mtime) {
                Some(mtime) => mtime,
                None => Timestamp {
                    seconds: self.number(&fields.mtime)?,
                    nanos: 0,
                },
            },
        };
        let flag = fields.linkflag[0];
        let stored = match (flag, pax.size) {
            (b'5', _) | (b'1', None) => 0,
            (_, Some(size)) => size,
            (_, None) => self.number(&fields.size)?,
        };
        if flag == b'S' {
            self.old_sparse_map(header, &mut pax, &path)?;
        }
        self.data_end = self
            .offset
            .checked_add(stored)
            .ok_or_else(|| self.malformed(BAD_NUMBER))?;
        let kind = match flag {
            b'1' => EntryKind::HardLink(link),
            b'2' => EntryKind::Symlink(link),
            b'3' if pax.socket => EntryKind::Socket,
            b'3' | b'4' => EntryKind::Device,
            b'5' | b'D' => EntryKind::Directory,
            b'6' => EntryKind::Fifo,
            _ if path.ends_with(b"/") => EntryKind::Directory,
            _ => self.file(&mut pax, stored, &path)?,
        };
        Ok(Entry {
            path,
            kind,
            attributes,
            xattrs: pax.xattrs,
            text_acl: pax.text_acl,
        })
    }

    fn file(&mut self, pax: &mut Pax, stored: u64, path: &[u8]) -> Result<EntryKind, Error> {
        let size = pax.sparse_size.unwrap_or(stored);
        match (pax.sparse_size, pax.sparse_major) {
            (None, 0) => pax.sparse_map = vec![0, size],
            (Some(_), 0) => {}
            (Some(_), 1) => {
                let count = self.map_line()?;
                self.check_map(count, path)?;
                for _ in 0..count {
                    pax.sparse_map.extend([self.map_line()?, self.map_line()?]);
                }
                self.read_data(&mut vec![0; at_most(padding(self.offset), RECORD_BYTES)])?;
            }
            _ => return Err(self.malformed("a sparse file is in an unknown format")),
        }
        let (mut regions, mut reached, mut data_end) = (Vec::new(), 0, self.offset);
        for &[start, length] in pax.sparse_map.as_chunks().0 {
            let end = start
                .checked_add(length)
                .filter(|&end| start >= reached && end <= size);
            reached = end.ok_or_else(|| self.malformed(BAD_MAP))?;
            data_end = data_end.saturating_add(length);
            regions.push(start..reached);
        }
        match data_end == self.data_end {
            true => Ok(EntryKind::File { size, regions }),
            false => Err(self.malformed(BAD_MAP)),
        }
    }

    fn map_line(&mut self) -> Result<u64, Error> {
        let mut line = [0; 21];
        for length in 0..line.len() {
            self.read_data(&mut line[length..=length])?;
            if line[length] == b'\n' {
                return decimal(&line[..length]).ok_or_else(|| self.malformed(BAD_MAP));
            }
        }
        Err(self.malformed(BAD_MAP))
    }

    /// The GNU format keeps the map in the header and in records that follow it.
    fn old_sparse_map(&mut self, header: &Header, pax: &mut Pax, path: &[u8]) -> Result<(), Error> {
        let gnu = header.as_gnu().ok_or_else(|| self.malformed(BAD_MAP))?;
        pax.sparse_size = Some(self.number(&gnu.realsize)?);
        self.add_slots(&gnu.sparse, &mut pax.sparse_map)?;
        let mut more = gnu.is_extended();
        while more {
            let mut record = GnuExtSparseHeader::new();
            self.read_data(record.as_mut_bytes())?;
            self.add_slots(record.sparse(), &mut pax.sparse_map)?;
            self.check_map(pax.sparse_map.len() as u64 / 2, path)?;
            more = record.is_extended();
        }
        Ok(())
    }

    fn add_slots(&self, slots: &[GnuSparseHeader], map: &mut Vec<u64>) -> Result<(), Error> {
        for slot in slots.iter().take_while(|slot| !slot.is_empty()) {
            map.extend([
                self.number::<u64>(&slot.offset)?,
                self.number(&slot.numbytes)?,
            ]);
        }
        Ok(())
    }

    /// A region is held twice: as two numbers and as a range.
    fn check_map(&self, regions: u64, path: &[u8]) -> Result<(), Error> {
        let bytes = regions.saturating_mul(2 * size_of::<Range<u64>>() as u64);
        Ok(self.limits.check(Limit::MetadataBytes, bytes, path)?)
    }

    fn number<T: TryFrom<i128>>(&self, field: &[u8]) -> Result<T, Error> {
        number(field).ok_or_else(|| self.malformed(BAD_NUMBER))
    }

    fn malformed(&self, cause: &'static str) -> Error {
        Error::Malformed {
            offset: self.offset,
            cause,
        }
    }
}

/// Octal, or two's complement base 256 if the top bit is set. A field has at most 12 bytes.
fn number<T: TryFrom<i128>>(field: &[u8]) -> Option<T> {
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
