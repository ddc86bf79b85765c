//! Building the index from the files at each start, and clearing out what has expired since.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::entry::{self, Entry, IN_USE, SECOND, Stamp, State};
use super::eviction::Goal;
use super::files;
use super::keeper::{Keeper, Reason};
use super::tenants::Tenant;
use crate::storage::fetch::lock;

const QUARANTINE: Stamp = 3600 * SECOND;

impl Keeper<'_> {
    /// Goes on past a failure, so that all that can be found can be evicted, and returns the last.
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
            match child
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
            {
                Some(id) if child.file_type()?.is_dir() => {
                    tenants.push(self.cache.tenants.get(&id))
                }
                _ => tracing::warn!(path = ?child.path(), "not the cache's, and not counted"),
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
                // An install that a crash cut short, or the last run's quarantine.
                files::remove(&file.path())?;
                continue;
            };
            let written = metadata
                .modified()?
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default();
            let used = written.as_micros().try_into().unwrap_or(now).min(now);
            let entry = Entry {
                bytes,
                ..Entry::new(State::Present, used)
            };
            tenant.lock().index.insert(hash.into(), entry);
        }
        let directory_bytes = files::allocated_at(&dir);
        tenant.lock().index.directory_bytes = directory_bytes;
        Ok(())
    }

    /// `max_bytes` may be lower than it was.
    pub(super) fn shrink_to_limit(&mut self) {
        let bytes = self
            .allocated_bytes()
            .saturating_sub(self.cache.settings.max_bytes);
        self.evict(
            Goal {
                bytes,
                ..Goal::default()
            },
            Reason::Room,
        );
    }

    /// Drops old quarantined files, and the tombstones that have nothing left to remember.
    pub(super) fn compact(&mut self, now: Stamp) {
        self.empty_quarantine(now.saturating_sub(QUARANTINE));
        // A row must stop saying `Present` first, unless the database is due to be squared anyway.
        let unsaved = lock(&self.cache.index_error).is_some();
        let expired = |entry: &Entry| {
            let remembers = entry.pass.has_begun() && entry.used + IN_USE > now;
            matches!(entry.state, State::Evicted | State::Corrupt)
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
