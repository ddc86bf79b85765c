//! Large payloads, stored as files `<tenant>/<expiry>-<hash>`. A record refers to its payload by
//! that file name, so both expire together, and a sweep needs nothing but the directory listing.

use std::{
    borrow::Cow,
    fs::{self, DirBuilder},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use awc_sys::space;

use super::{Record, Settings, millis, settings::Spill};
use crate::tenant::TenantId;

const BLOCK_BYTES: u64 = 4096;

/// The state of the spill directory. Only the writer changes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct SpillStatus {
    pub files: u64,
    pub bytes: u64,
    pub expires_at: Option<u64>,
    /// Payloads that could not be spilled since the daemon started.
    pub failures: u64,
    can_delete: bool,
    is_failing: bool,
}

pub(super) struct PayloadFile {
    pub path: PathBuf,
    expires_at: u64,
    bytes: u64,
}

/// Returns when the payload with this id expires, or `None` if the id is malformed.
pub(crate) fn expiry(id: &str) -> Option<u64> {
    let (expiry, hash) = id.split_once('-')?;
    blake3::Hash::from_hex(hash).ok()?;
    expiry.parse().ok()
}

/// Returns `None` if the payload is missing, has expired, or does not match its hash.
pub(super) fn read(
    settings: &Settings,
    tenant: &TenantId,
    id: &str,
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

/// Lists the payloads of one tenant, or of all. Files with other names are ignored.
pub(super) fn list(settings: &Settings, tenant: Option<&str>) -> Vec<PayloadFile> {
    let entries_of = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let tenants = entries_of(&settings.spill.directory);
    let tenants = tenants.filter(|found| tenant.is_none_or(|tenant| found.file_name() == tenant));
    let payload = |file: fs::DirEntry| {
        Some(PayloadFile {
            expires_at: expiry(file.file_name().to_str()?)?,
            bytes: file.metadata().ok()?.len().next_multiple_of(BLOCK_BYTES),
            path: file.path(),
        })
    };
    let files = tenants.flat_map(|tenant| entries_of(&tenant.path()));
    files.filter_map(payload).collect()
}

impl SpillStatus {
    /// Returns the record to store, after spilling its payload if that is over the threshold. A
    /// payload that cannot be spilled stays in the record, up to `history.max_payload_bytes`.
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
        let written = self.write(&settings.spill, reserve_bytes, &record);
        if let Err(error) = &written {
            self.failures += 1;
            if !self.is_failing {
                let directory = &settings.spill.directory;
                tracing::error!(?directory, "cannot spill a payload to a file: {error}");
            }
        }
        (self.is_failing, record.spill) = (written.is_err(), written.ok());
        if record.spill.is_some() || record.payload_bytes > settings.max_payload_bytes {
            record.payload = None;
        }
        Cow::Owned(record)
    }

    /// Deletes expired payloads and counts the rest. A failed delete shows as clean-up lag.
    pub(super) fn sweep(&mut self, settings: &Settings, now: u64) {
        let mut kept = list(settings, None);
        kept.retain(|payload| payload.expires_at > now || fs::remove_file(&payload.path).is_err());
        (self.files, self.bytes) = (kept.len() as u64, kept.iter().map(|kept| kept.bytes).sum());
        self.expires_at = kept.iter().map(|kept| kept.expires_at).min();
    }

    fn write(&mut self, spill: &Spill, reserve_bytes: u64, record: &Record) -> io::Result<String> {
        let too_large = "the payload is too large for the queue; raise history.max_queued_bytes";
        let payload = (record.payload.as_ref()).ok_or_else(|| io::Error::other(too_large))?;
        let tenant: TenantId = record.tenant.parse().map_err(io::Error::other)?;
        let expires_at = record.at + millis(spill.expiry);
        let id = format!("{expires_at}-{}", blake3::hash(payload.as_bytes()));
        let directory = spill.directory.join(tenant.as_str());
        let path = directory.join(&id);
        // An operation's result event and its record in the index share one file.
        if (path.metadata()).is_ok_and(|file| file.len() == record.payload_bytes) {
            return Ok(id);
        }
        let bytes = record.payload_bytes.next_multiple_of(BLOCK_BYTES);
        if self.bytes + bytes > spill.max_bytes {
            let problem = "the spill directory is full; raise spill.max_bytes";
            return Err(io::Error::other(problem));
        }
        let space = space::beneath(&directory);
        if space.is_none_or(|space| space.free_bytes <= reserve_bytes.saturating_add(bytes)) {
            let problem = "the volume is down to state.disk_reserve_bytes; free some space on it";
            return Err(io::Error::other(problem));
        }
        (DirBuilder::new().recursive(true).mode(0o700)).create(&directory)?;
        if !self.can_delete && !spill.accept_unmanaged_retention {
            check_can_delete(&spill.directory)?;
            self.can_delete = true;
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

/// Fails if files in the directory can be created but not deleted, as on write-once storage.
fn check_can_delete(directory: &Path) -> io::Result<()> {
    let probe = directory.join(".probe");
    fs::File::options().append(true).create(true).open(&probe)?;
    fs::remove_file(probe).map_err(|error| {
        io::Error::other(format!(
            "files in the spill directory cannot be deleted ({error}), so they would never expire; choose another spill.directory, or set spill.accept_unmanaged_retention = true"
        ))
    })
}
