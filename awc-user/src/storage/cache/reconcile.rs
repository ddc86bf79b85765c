//! Builds the index from the files at each start, and later drops what has expired.

use std::{io, path::Path, sync::Arc, time::UNIX_EPOCH};

use super::{
    disk_writer::{DiskWriter, EvictionReason},
    entry::{self, CacheEntry, FileState, IN_USE, Micros, SECOND},
    eviction::EvictionGoal,
    files,
    tenants::Tenant,
};
use crate::storage::fetch::lock;

const QUARANTINE: Micros = 3600 * SECOND;

impl DiskWriter<'_> {
    /// Indexes the objects and pins on disk. It goes on after a failure, so that every file that it
    /// can find can be evicted, and returns the last failure.
    pub(super) fn scan(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for tenant in self.tenants_in(&self.cache.files.objects())? {
            outcome = self.scan_objects(&tenant).and(outcome);
        }
        for tenant in self.tenants_in(&self.cache.files.pins())? {
            outcome = self.load_pins(&tenant).and(outcome);
        }
        outcome
    }

    fn tenants_in(&self, dir: &Path) -> io::Result<Vec<Arc<Tenant>>> {
        let mut tenants = Vec::new();
        for child in files::list(dir)? {
            let child = child?;
            let name = child.file_name();
            match name.to_str().and_then(|name| name.parse().ok()) {
                Some(id) if child.file_type()?.is_dir() => {
                    tenants.push(self.cache.tenants.get(&id))
                }
                _ => {
                    tracing::warn!(path = ?child.path(), "this path does not belong in the cache's directory, so it is not counted")
                }
            }
        }
        Ok(tenants)
    }

    fn scan_objects(&mut self, tenant: &Tenant) -> io::Result<()> {
        let (dir, now) = (self.cache.files.objects_of(&tenant.id), entry::now());
        for file in files::list(&dir)? {
            let file = file?;
            let (name, metadata) = (file.file_name(), file.metadata()?);
            let hash = blake3::Hash::from_hex(name.as_encoded_bytes()).ok();
            let hash = hash.filter(|hash| metadata.is_file() && name == hash.to_hex().as_str());
            let (Some(hash), Ok(bytes)) = (hash, u32::try_from(files::allocated(&metadata))) else {
                // The file is a partial install, or was quarantined by the previous run.
                files::remove(&file.path())?;
                continue;
            };
            let written = metadata.modified()?.duration_since(UNIX_EPOCH);
            let written = written.unwrap_or_default().as_micros();
            let last_used = written.try_into().unwrap_or(now).min(now);
            let mut entry = CacheEntry::new(FileState::Present, last_used);
            entry.bytes = bytes;
            tenant.lock().index.insert(hash.into(), entry);
        }
        let directory_bytes = files::allocated_at(&dir);
        tenant.lock().index.directory_bytes = directory_bytes;
        Ok(())
    }

    /// Evicts down to `cache.max_bytes`, which may be lower than in the previous run.
    pub(super) fn shrink_to_limit(&mut self) {
        let max_bytes = self.cache.settings.max_bytes;
        let goal = EvictionGoal {
            bytes: self.allocated_bytes().saturating_sub(max_bytes),
            ..EvictionGoal::default()
        };
        self.evict(goal, EvictionReason::Install);
    }

    /// Drops old quarantined files, and the tombstones whose reads no longer matter.
    pub(super) fn compact(&mut self, now: Micros) {
        self.empty_quarantine(now.saturating_sub(QUARANTINE));
        // A tombstone stays until it is saved, unless saving has failed: then the rows will be
        // compared with the index anyway when the database is reopened.
        let unsaved = lock(&self.cache.index_error).is_some();
        let expired = |entry: &CacheEntry| {
            let remembers = entry.rereads.has_begun() && entry.last_used + IN_USE > now;
            matches!(entry.state, FileState::Evicted | FileState::Corrupt)
                && !remembers
                && (unsaved || !entry.dirty)
        };
        for tenant in self.cache.tenants.all() {
            if tenant.lock().index.totals.tombstones == 0 {
                continue;
            }
            for (hash, _) in tenant.entries().filter(|(_, entry)| expired(entry)) {
                let index = &mut tenant.lock().index;
                if index.get(&hash).as_ref().is_some_and(expired) {
                    index.remove(&hash);
                }
            }
        }
    }
}
