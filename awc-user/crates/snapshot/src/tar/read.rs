//! Reads an untrusted tar as GNU tar does, but refuses a tar from which GNU tar would lose an
//! entry. Memory grows with the bytes received, never with a size that the tar claims.

use std::{io::Read, ops::Range};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    EntryKind, RECORD_BYTES, TarEntry,
    input::{BAD_NUMBER, Payload, TarInput, number},
    padding,
    pax::{Pax, decimal},
};
use crate::{Attributes, Error, Limit, Limits, Timestamp, at_most};

const MAX_EXTENSION_BYTES: u64 = 16 << 20;
const BAD_MAP: &str = "a sparse file's map does not match its data";

pub(crate) struct TarReader<R> {
    input: TarInput<R>,
    limits: Limits,
    global: Pax,
}

impl<R: Read> TarReader<R> {
    pub(crate) fn new(input: R, limits: Limits) -> Self {
        Self {
            input: TarInput::new(input),
            limits,
            global: Pax::default(),
        }
    }

    pub(crate) fn next(&mut self) -> Result<Option<TarEntry>, Error> {
        let (mut pax, mut long_path, mut long_link) = (Pax::default(), None, None);
        let mut awaits_entry = false;
        while let Some(header) = self.input.next_header()? {
            let flag = header.as_old().linkflag[0];
            awaits_entry |= b"xXLK".contains(&flag);
            match flag {
                b'x' | b'X' => pax = self.pax(&header)?,
                b'g' => {
                    let new = self.pax(&header)?;
                    self.global.uid = new.uid.or(self.global.uid);
                    self.global.gid = new.gid.or(self.global.gid);
                    self.global.mtime = new.mtime.or(self.global.mtime);
                }
                b'L' => long_path = Some(self.long_name(&header)?),
                b'K' => long_link = Some(self.long_name(&header)?),
                // The volume's label is no entry, and the extended headers before it are its own.
                b'V' => {
                    let size = self.size(&header, &pax)?;
                    self.input.expect(Payload::Unused, size)?;
                    (pax, long_path, long_link) = Default::default();
                    awaits_entry = false;
                }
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
        match awaits_entry {
            true => Err(self.malformed("the entry of the last extended header is missing")),
            false => Ok(None),
        }
    }

    /// Fills `buffer` with what comes next, such as the data of the entry's regions.
    pub(crate) fn read_data(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        self.input.read_exact(buffer)
    }

    /// How many bytes of the tar have been read.
    pub(crate) fn offset(&self) -> u64 {
        self.input.offset()
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let size = self.number(&header.as_old().size)?;
        if size > MAX_EXTENSION_BYTES {
            return Err(self.malformed("an extended header is larger than 16 MiB"));
        }
        self.input.read_vec(size)
    }

    fn pax(&mut self, header: &Header) -> Result<Pax, Error> {
        Pax::parse(&self.extension(header)?)
            .ok_or_else(|| self.malformed("a pax record is invalid"))
    }

    fn long_name(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let mut name = self.extension(header)?;
        let length = name.iter().take_while(|&&byte| byte != 0).count();
        match name.split_off(length).iter().all(|&byte| byte == 0) {
            true => Ok(name),
            false => Err(self.malformed("a long name's size field covers more than the name")),
        }
    }

    fn size(&self, header: &Header, pax: &Pax) -> Result<u64, Error> {
        pax.size
            .map_or_else(|| self.number(&header.as_old().size), Ok)
    }

    fn entry(&mut self, header: &Header, mut pax: Pax) -> Result<TarEntry, Error> {
        let fields = header.as_old();
        let (path, link) = (pax.path.take(), pax.link.take());
        let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
        let link =
            link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let (uid, gid) = (pax.uid.or(self.global.uid), pax.gid.or(self.global.gid));
        let attributes = Attributes {
            permissions: self.number::<u32>(&fields.mode)? & 0o7777,
            uid: uid.map_or_else(|| self.number(&fields.uid), Ok)?,
            gid: gid.map_or_else(|| self.number(&fields.gid), Ok)?,
            mtime: match pax.mtime.or(self.global.mtime) {
                Some(mtime) => mtime,
                None => Timestamp {
                    seconds: self.number(&fields.mtime)?,
                    nanos: 0,
                },
            },
        };
        let flag = fields.linkflag[0];
        // Before ustar, a directory was a plain file whose name ends in a slash.
        let is_old_directory = path.ends_with(b"/") && pax.sparse_size.is_none();
        let without_content = match flag {
            b'1' => Some((EntryKind::HardLink(link), Payload::Optional)),
            b'2' => Some((EntryKind::Symlink(link), Payload::Absent)),
            b'3' if pax.socket => Some((EntryKind::Socket, Payload::Absent)),
            b'3' | b'4' => Some((EntryKind::Device, Payload::Absent)),
            b'5' => Some((EntryKind::Directory, Payload::Absent)),
            b'6' => Some((EntryKind::Fifo, Payload::Absent)),
            b'D' => Some((EntryKind::Directory, Payload::Unused)),
            0 | b'0' | b'7' if is_old_directory => Some((EntryKind::Directory, Payload::Absent)),
            _ => None,
        };
        let size = match flag {
            // GNU tar does not look at a hard link's size field, and needs no directory's.
            b'1' | b'5' => self.size(header, &pax).unwrap_or(0),
            _ => self.size(header, &pax)?,
        };
        let kind = match without_content {
            Some((kind, payload)) => self.input.expect(payload, size).map(|_| kind)?,
            None => {
                if flag == b'S' {
                    self.old_sparse_map(header, &mut pax, &path)?;
                }
                self.file(&mut pax, size, &path)?
            }
        };
        Ok(TarEntry {
            path,
            kind,
            attributes,
            xattrs: pax.xattrs,
            text_acl: pax.text_acl,
        })
    }

    fn file(&mut self, pax: &mut Pax, stored: u64, path: &[u8]) -> Result<EntryKind, Error> {
        let stored_end = self.input.expect(Payload::Content, stored)?;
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
                self.read_data(&mut vec![0; at_most(padding(self.offset()), RECORD_BYTES)])?;
            }
            _ => return Err(self.malformed("a sparse file is in an unknown format")),
        }
        let (mut regions, mut reached, mut data_end) = (Vec::new(), 0, self.offset());
        for &[start, length] in pax.sparse_map.as_chunks().0 {
            let end = start.checked_add(length);
            let end = end.filter(|&end| start >= reached && end <= size);
            reached = end.ok_or_else(|| self.malformed(BAD_MAP))?;
            data_end = data_end.saturating_add(length);
            regions.push(start..reached);
        }
        match data_end == stored_end {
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
            map.push(self.number(&slot.offset)?);
            map.push(self.number(&slot.numbytes)?);
        }
        Ok(())
    }

    /// Checks a sparse map's memory. Each region is held twice: as two numbers and as a range.
    fn check_map(&self, regions: u64, path: &[u8]) -> Result<(), Error> {
        let bytes = regions.saturating_mul(2 * size_of::<Range<u64>>() as u64);
        self.limits.check(Limit::MetadataBytes, bytes, path)
    }

    fn number<T: TryFrom<i128>>(&self, field: &[u8]) -> Result<T, Error> {
        number(field).ok_or_else(|| self.malformed(BAD_NUMBER))
    }

    fn malformed(&self, cause: &'static str) -> Error {
        self.input.malformed(cause)
    }
}
