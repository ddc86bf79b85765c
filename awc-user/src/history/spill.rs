//! Large payloads, as files `<tenant>/<expiry>-<hash>`. The name is the reference, so the two cannot
//! disagree about when they expire, and the directory alone says what to delete.

use std::{
    borrow::Cow,
    fs::{self, DirBuilder},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use super::{Record, Settings, record::millis};
use crate::tenant::TenantId;
use awc_sys::space;

const BLOCK_BYTES: u64 = 4096;

/// What the directory holds. Only the scribe changes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spilled {
    pub files: u64,
    pub bytes: u64,
    pub expires_at: Option<u64>,
    /// Payloads that should have been spilled and were not, since the start.
    pub failures: u64,
    is_vetted: bool,
    is_failing: bool,
}

pub(super) struct Entry {
    pub path: PathBuf,
    expires_at: u64,
    bytes: u64,
}

/// When the payload with this id expires, if it is an id.
pub(crate) fn expiry(id: &str) -> Option<u64> {
    let (expiry, hash) = id.split_once('-')?;
    blake3::Hash::from_hex(hash).ok()?;
    expiry.parse().ok()
}

/// `None` if it has expired, or does not match its hash.
pub(super) fn read(
    settings: &Settings,
    (tenant, id): (&TenantId, &str),
    now: u64,
) -> io::Result<Option<Vec<u8>>> {
    if expiry(id).is_none_or(|at| at <= now) {
        return Ok(None);
    }
    match fs::read(settings.spill.directory.join(tenant.as_str()).join(id)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(bytes?).filter(|bytes| id.ends_with(&*blake3::hash(bytes).to_hex()))),
    }
}

/// One tenant's payloads, or everyone's. Whatever else is there is not ours, and is left.
pub(super) fn list(settings: &Settings, tenant: Option<&str>) -> Vec<Entry> {
    let within = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let tenants = within(&settings.spill.directory);
    let tenants = tenants.filter(|found| tenant.is_none_or(|tenant| found.file_name() == tenant));
    let entry = |file: fs::DirEntry| {
        Some(Entry {
            expires_at: expiry(file.file_name().to_str()?)?,
            bytes: file.metadata().ok()?.len().next_multiple_of(BLOCK_BYTES),
            path: file.path(),
        })
    };
    (tenants.flat_map(|tenant| within(&tenant.path())))
        .filter_map(entry)
        .collect()
}

impl Spilled {
    /// The record as it is to be stored. A payload that cannot be spilled stays in it if it fits.
    pub(super) fn prepare<'r>(
        &mut self,
        settings: &Settings,
        reserve_bytes: u64,
        record: &'r Record,
    ) -> Cow<'r, Record> {
        let threshold = settings.spill.threshold_bytes.unwrap_or(u64::MAX);
        if record.payload_bytes <= threshold {
            return Cow::Borrowed(record);
        }
        let mut record = record.clone();
        let written = self.write(settings, reserve_bytes, &record);
        if let Err(error) = &written {
            self.failures += 1;
            if !self.is_failing {
                tracing::error!(directory = ?settings.spill.directory, "cannot spill: {error}");
            }
        }
        (self.is_failing, record.spill) = (written.is_err(), written.ok());
        if record.spill.is_some() || record.payload_bytes > settings.max_payload_bytes {
            record.payload = None;
        }
        Cow::Owned(record)
    }

    /// Deletes what has expired, and counts the rest.
    pub(super) fn sweep(&mut self, settings: &Settings, now: u64) {
        let mut kept = list(settings, None);
        kept.retain(|entry| entry.expires_at > now || fs::remove_file(&entry.path).is_err());
        (self.files, self.bytes) = (kept.len() as u64, kept.iter().map(|kept| kept.bytes).sum());
        self.expires_at = kept.iter().map(|kept| kept.expires_at).min();
    }

    fn write(
        &mut self,
        settings: &Settings,
        reserve_bytes: u64,
        record: &Record,
    ) -> io::Result<String> {
        let spill = &settings.spill;
        let payload = (record.payload.as_ref())
            .ok_or_else(|| io::Error::other("it was too large; raise history.max_queued_bytes"))?;
        let tenant: TenantId = record.tenant.parse().map_err(io::Error::other)?;
        let expires_at = record.at + millis(spill.expiry);
        let id = format!("{expires_at}-{}", blake3::hash(payload.as_bytes()));
        let directory = spill.directory.join(tenant.as_str());
        let path = directory.join(&id);
        // A result and its entry in the index share one.
        if (path.metadata()).is_ok_and(|file| file.len() == record.payload_bytes) {
            return Ok(id);
        }
        let bytes = record.payload_bytes.next_multiple_of(BLOCK_BYTES);
        if self.bytes + bytes > spill.max_bytes {
            return Err(io::Error::other("it is full; raise spill.max_bytes"));
        }
        let space = space::beneath(&directory);
        if space.is_none_or(|space| space.free_bytes <= reserve_bytes.saturating_add(bytes)) {
            return Err(io::Error::other(
                "its volume is at state.disk_reserve_bytes",
            ));
        }
        (DirBuilder::new().recursive(true).mode(0o700)).create(&directory)?;
        if !self.is_vetted && !spill.accept_unmanaged_retention {
            vet(&spill.directory)?;
            self.is_vetted = true;
        }
        (self.files, self.bytes) = (self.files + 1, self.bytes + bytes);
        self.expires_at = Some(self.expires_at.unwrap_or(u64::MAX).min(expires_at));
        let mut options = fs::File::options();
        let mut file = (options.write(true).create(true).mode(0o600)).open(path)?;
        file.write_all(payload.as_bytes())?;
        file.sync_data()?;
        Ok(id)
    }
}

/// Fails for a directory in which files can be made and not deleted, as on write-once storage.
fn vet(directory: &Path) -> io::Result<()> {
    let probe = directory.join(".probe");
    fs::File::options().append(true).create(true).open(&probe)?;
    fs::remove_file(probe).map_err(|error| {
        io::Error::other(format!(
            "files there cannot be deleted ({error}), so they would never expire; choose another spill.directory, or set spill.accept_unmanaged_retention = true"
        ))
    })
}
