//! The `set-aside` file. Its blocks are written in advance, so that the queue can be saved on a
//! volume with no free space.
//!
//! The file's two halves are written in turn, so a torn write leaves the previous save intact. A
//! half is [`MAGIC`], the BLAKE3 of the rest, a generation and a length (u64 each, little-endian),
//! and the records as JSON Lines.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

use super::{
    Record,
    queue::{Gaps, Lane},
};

const MAGIC: &[u8; 16] = b"awc set aside 1\n";
const HASHED_FROM: usize = MAGIC.len() + blake3::OUT_LEN;
const HEADER_BYTES: usize = HASHED_FROM + 16;
const ZEROS: [u8; 4096] = [0; 4096];

pub(super) struct SetAside {
    file: File,
    half: u64,
    generation: u64,
    is_empty: bool,
}

/// A lane's share of a half, in sixteenths. The two left over are for the header and the gaps.
fn share(lane: Lane) -> u64 {
    match lane {
        Lane::Incidents => 6,
        Lane::Changes => 5,
        Lane::Usage | Lane::Refusals | Lane::Events => 1,
    }
}

impl SetAside {
    /// Also returns the saved records. A new file has no room until it is [resized](Self::resize).
    pub(super) fn open(path: &Path) -> io::Result<(Self, Vec<Record>)> {
        let mut options = File::options();
        let file = (options.read(true).write(true).create(true).mode(0o600)).open(path)?;
        let half = file.metadata()?.len() / 2;
        let halves = [0, half].map(|offset| read_half(&file, offset, half));
        let newest = halves.into_iter().flatten().max();
        let (generation, lines) = newest.unwrap_or_default();
        let records = serde_json::Deserializer::from_slice(&lines).into_iter();
        let this = Self {
            file,
            half,
            generation,
            is_empty: lines.is_empty(),
        };
        Ok((this, records.map_while(Result::ok).collect()))
    }

    pub(super) fn bytes(&self) -> u64 {
        2 * self.half
    }

    /// Writes the file afresh with `bytes` of zeros, which discards the saved records.
    pub(super) fn resize(&mut self, bytes: u64) -> io::Result<()> {
        (self.half, self.is_empty) = (0, true);
        self.file.set_len(0)?;
        // On btrfs, an overwrite needs new space unless the file is NOCOW. The error is ignored
        // because filesystems that always overwrite in place refuse the flag.
        let _ = ioctl_getflags(&self.file)
            .and_then(|flags| ioctl_setflags(&self.file, flags | IFlags::NOCOW));
        // `fallocate` is not enough: the first write to a preallocated block can need a new block.
        for offset in (0..bytes).step_by(ZEROS.len()) {
            self.file.write_all_at(&ZEROS, offset)?;
        }
        self.file.sync_all()?;
        self.half = bytes / 2;
        Ok(())
    }

    /// Saves the earliest records of each lane that fit. The others are added to `gaps`, which are
    /// saved as gap records with sequence numbers after `last`.
    pub(super) fn save(
        &mut self,
        records: &[Arc<Record>],
        mut gaps: Gaps,
        last: u64,
    ) -> io::Result<()> {
        let (mut lines, mut used) = (Vec::new(), [0; Lane::COUNT]);
        for record in records {
            let lane = Lane::of(record.kind);
            let (used, room) = (&mut used[lane as usize], self.half / 16 * share(lane));
            match (*used + record.bytes() <= room).then(|| json_line(record)) {
                Some(line) if *used + line.len() as u64 <= room => {
                    *used += line.len() as u64;
                    lines.extend(line);
                }
                _ => gaps.add(record),
            }
        }
        for (seq, gap) in (last + 1..).zip(gaps.into_records()) {
            let line = json_line(&Record { seq, ..gap });
            if (HEADER_BYTES + lines.len() + line.len()) as u64 <= self.half {
                lines.extend(line);
            }
        }
        self.write(&lines)
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        match self.is_empty {
            true => Ok(()),
            false => self.write(&[]),
        }
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        if (HEADER_BYTES + lines.len()) as u64 > self.half {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let generation = self.generation + 1;
        let counts = [generation, lines.len() as u64].map(u64::to_le_bytes);
        let hashed = [counts.as_flattened(), lines].concat();
        let whole = [MAGIC, &blake3::hash(&hashed).as_bytes()[..], &hashed].concat();
        self.file.write_all_at(&whole, generation % 2 * self.half)?;
        self.file.sync_data()?;
        (self.generation, self.is_empty) = (generation, lines.is_empty());
        Ok(())
    }
}

fn json_line(record: &Record) -> Vec<u8> {
    let mut line = serde_json::to_vec(record).expect("a record is plain data");
    line.push(b'\n');
    line
}

/// Returns a half's generation and JSON lines, if its hash matches.
fn read_half(file: &File, offset: u64, half: u64) -> Option<(u64, Vec<u8>)> {
    let mut header = [0; HEADER_BYTES];
    file.read_exact_at(&mut header, offset).ok()?;
    let (hash, counts) = header.strip_prefix(MAGIC)?.split_at(blake3::OUT_LEN);
    let [generation, length] = [counts.first_chunk()?, counts.last_chunk()?];
    let length = u64::from_le_bytes(*length).min(half);
    let mut lines = vec![0; length.try_into().ok()?];
    (file.read_exact_at(&mut lines, offset + HEADER_BYTES as u64)).ok()?;
    let found = blake3::hash(&[counts, &lines[..]].concat());
    (found == *hash).then_some((u64::from_le_bytes(*generation), lines))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{Kind, queue::GAP};

    fn records(kind: Kind, seqs: std::ops::Range<u64>) -> Vec<Arc<Record>> {
        let record = Record::new("t", kind, "a", "\n\"");
        let at = |seq| Record {
            seq,
            ..record.clone()
        };
        seqs.map(|seq| at(seq).into()).collect()
    }

    #[test]
    fn a_torn_write_leaves_the_one_before() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut aside, _) = SetAside::open(file.path()).unwrap();
        aside.resize(64 << 10).unwrap();
        for count in [1, 2] {
            let changes = records(Kind::Change, 0..count);
            aside.save(&changes, Gaps::default(), count).unwrap();
        }
        assert_eq!(SetAside::open(file.path()).unwrap().1.len(), 2);
        file.as_file().write_all_at(b"?", 100).unwrap();
        assert_eq!(SetAside::open(file.path()).unwrap().1.len(), 1);
    }

    #[test]
    fn what_does_not_fit_is_a_gap_and_takes_no_room_from_incidents() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut aside, _) = SetAside::open(file.path()).unwrap();
        aside.resize(64 << 10).unwrap();
        let mut queued = records(Kind::Refusal, 0..1000);
        queued.extend(records(Kind::Incident, 1000..1010));
        aside.save(&queued, Gaps::default(), 1010).unwrap();
        let kept = SetAside::open(file.path()).unwrap().1;
        let (gap, kept) = kept.split_last().unwrap();
        let refusals = kept.iter().filter(|one| one.kind == Kind::Refusal).count();
        assert_eq!((kept.len() - refusals, &*gap.action), (10, GAP));
        assert!(gap.data.contains(&format!("\"lost\":{}", 1000 - refusals)));
        assert_eq!(file.as_file().metadata().unwrap().len(), 64 << 10);
    }
}
