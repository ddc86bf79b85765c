//! What a workspace keeps about its last checkpoint.
//!
//! `saving` is durable before a publication starts. It is renamed to `saved` once the head is known
//! to have moved, and deleted once it is known not to have. While it exists, nothing counts as saved.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize};

use crate::{
    fault,
    storage::{
        lower::numbering,
        workspace::{
            Error, Workspace,
            home::{Home, sync, unless_missing, write},
            record::Record,
        },
    },
};
use awc_snapshot::{Effort, Ledger, Shown, SnapshotId, Upper};
use awc_sys::tree;

pub(in crate::storage::workspace) const SAVED: &str = "saved";
pub(in crate::storage::workspace) const SAVING: &str = "saving";
pub(in crate::storage::workspace) const SAVING_NEW: &str = "saving.new";
const VERSION: u32 = 1;

/// Tells this process from every other.
static THIS_RUN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    version: u32,
    /// What the upper lay on.
    #[serde(with = "hex")]
    base: [u8; 32],
    #[serde(with = "hex")]
    pub manifest: Vec<u8>,
    pub key: Option<String>,
    pub point_in_time: bool,
    /// The daemon that made it.
    run: Option<u64>,
}

pub(super) struct Saved {
    pub head: Head,
    pub ledger: Ledger,
}

impl Head {
    pub(super) fn new(record: &Record, manifest: &[u8], point_in_time: bool) -> Self {
        Self {
            version: VERSION,
            base: record.snapshot().0,
            manifest: manifest.into(),
            key: None,
            point_in_time,
            run: Some(*THIS_RUN),
        }
    }

    pub(super) fn snapshot(&self) -> SnapshotId {
        SnapshotId::of(&self.manifest)
    }
}

impl Saved {
    /// For a caller that will delete or skip a file on its stamp's word. `fdatasync` leaves the ctime
    /// in memory, so a power cut before this daemon started may have kept a write and lost its ctime.
    pub(super) fn for_proof(mut self) -> Self {
        if self.head.run != Some(*THIS_RUN) {
            self.ledger.distrust_stamps();
        }
        self
    }

    fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = [
            serde_json::to_vec(&self.head)?,
            vec![b'\n'],
            self.ledger.encode(),
        ]
        .concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        Ok(bytes)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (signed, _) = (bytes.split_last_chunk::<32>())
            .filter(|(signed, sum)| blake3::hash(signed) == **sum)?;
        let (head, ledger) = signed.split_at(signed.iter().position(|&byte| byte == b'\n')?);
        Some(Self {
            head: (serde_json::from_slice(head).ok())
                .filter(|head: &Head| head.version == VERSION)?,
            ledger: Ledger::decode(&ledger[1..])?,
        })
    }
}

impl Home {
    /// `SAVED` or `SAVING`. One that cannot be used counts as none: it only saves work.
    pub(super) fn checkpoint(&self, file: &str, record: &Record) -> io::Result<Option<Saved>> {
        let saved = Saved::decode(&unless_missing(fs::read(self.0.join(file)))?);
        Ok(saved.filter(|saved| saved.head.base == record.snapshot().0))
    }

    pub(in crate::storage::workspace) fn is_saving(&self) -> io::Result<bool> {
        fs::exists(self.0.join(SAVING))
    }

    pub(super) fn begin_saving(&self, saved: &Saved) -> io::Result<()> {
        let new = self.0.join(SAVING_NEW);
        let bytes = saved.encode()?;
        fault::point(SAVING_NEW)
            .and_then(|()| write(&new, &bytes))
            .and_then(|()| fault::point(SAVING))
            .and_then(|()| fs::rename(&new, self.0.join(SAVING)))
            .inspect_err(|_| drop(fs::remove_file(&new)))?;
        sync(&self.0)
    }

    /// Needs no sync: undone by a crash, it is done again.
    pub(super) fn end_saving(&self, is_published: bool) -> io::Result<()> {
        match is_published {
            true => fs::rename(self.0.join(SAVING), self.0.join(SAVED)),
            false => fs::remove_file(self.0.join(SAVING)),
        }
    }

    pub(super) fn read_upper(&self, record: &Record) -> io::Result<Upper> {
        let index = match tree::open(self.work()?, c"index") {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            index => Some(index?),
        };
        let shown = Shown {
            uid: record.uid,
            gid: record.gid,
            id_offset: numbering(record.snapshot(), record.owner()).0,
        };
        Upper::new(self.upper()?, index, shown)
    }
}

impl Workspace {
    /// Whether it may differ from its last checkpoint or, without one, from its base.
    pub(in crate::storage::workspace) fn has_unsaved(
        &self,
        record: &Record,
        effort: Effort,
    ) -> Result<bool, Error> {
        if self.home.is_saving()? {
            return Ok(true);
        }
        let saved = self.home.checkpoint(SAVED, record)?;
        let saved = match effort {
            Effort::Glance => saved,
            Effort::Proof => saved.map(Saved::for_proof),
        };
        Ok(match saved {
            Some(saved) => !saved
                .ledger
                .matches(&self.home.read_upper(record)?, effort)?,
            None => self.home.has_changes(record)?,
        })
    }
}
