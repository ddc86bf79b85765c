//! Putting an object on disk. Room is found and booked before the first byte is written.

use std::fs;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;

use super::entry::{self, Stamp, State};
use super::eviction::Goal;
use super::files::{self, CORRUPT, Space};
use super::index::{Index, Quarantined};
use super::keeper::{Keeper, Reason};
use super::tenants::Tenant;
use super::{Error, Object};
use crate::storage::fetch::Limit;

/// An admission that must evict frees this fraction of the cache besides, so that the cost of
/// walking the index is the same for each install whatever the cache's size.
const EXTRA_DIVISOR: u64 = 256;

impl Keeper<'_> {
    /// `bytes` are for its file, and have been verified.
    pub(super) fn install(
        &mut self,
        tenant: &Tenant,
        object: &Object,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let outcome = self.write(tenant, object, bytes);
        let directory_bytes = files::allocated_at(&self.cache.files.objects_of(&tenant.id));
        let mut held = tenant.lock();
        held.index.directory_bytes = directory_bytes;
        held.arriving.remove(&object.hash);
        if outcome.is_err() {
            held.counters.not_cached += 1;
            if !held.index.is_present(&object.hash) {
                held.index.bury(&object.hash, false);
            }
        }
        outcome
    }

    fn write(&mut self, tenant: &Tenant, object: &Object, bytes: &[u8]) -> Result<(), Error> {
        if let Some(error) = self.cache.scan_error.get() {
            return Err(io::Error::other(error.clone()).into());
        }
        if self.inspect(tenant, object)? {
            return Ok(());
        }
        let space = self.cache.files.space()?;
        let booked = space.footprint(bytes.len() as u64) + space.overhead();
        self.make_room(booked)?;
        let pinned = self.is_pinned(tenant, &object.hash);
        let record = |state, bytes: u64| {
            let index = &mut tenant.lock().index;
            index.expect(object, entry::now());
            index.update(&object.hash, |entry| {
                (entry.state, entry.pinned) = (state, pinned);
                entry.bytes = bytes.try_into().unwrap_or(u32::MAX);
            });
        };
        record(State::Installing, booked);
        // Only a pin is worth a sync. Any other file that a power cut tears fails its hash.
        let path = self.cache.files.object(&tenant.id, &object.hash);
        let taken = files::write(&path, bytes, pinned, |taken| match taken > booked {
            true => self.make_room(taken - booked).map_err(io::Error::other),
            false => Ok(()),
        })
        .inspect_err(|error| tracing::warn!(%error, "cannot write to the cache"))?;
        record(State::Present, taken);
        tenant.lock().counters.written_bytes += bytes.len() as u64;
        Ok(())
    }

    /// Says whether a sound copy is on disk. A corrupt one goes into quarantine.
    pub(super) fn inspect(&mut self, tenant: &Tenant, object: &Object) -> io::Result<bool> {
        let hash = &object.hash;
        let entry = tenant.lock().index.get(hash);
        let Some(entry) = entry.filter(|entry| entry.state == State::Present) else {
            return Ok(false);
        };
        let error = match self.cache.files.load(&tenant.id, object) {
            Ok(_) => return Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                tenant.lock().index.bury(hash, false);
                return Ok(false);
            }
            Err(error)
                if error.kind() == ErrorKind::InvalidData
                    || error.raw_os_error() == Some(libc::EIO) =>
            {
                error
            }
            // Running out of descriptors or memory says nothing about the file.
            Err(error) => return Err(error),
        };
        tracing::warn!(tenant = %tenant.id, object = %object.name(), %error, "a cached object is corrupt");
        self.release(tenant, hash)?;
        let path = self.cache.files.object(&tenant.id, hash);
        let kept = fs::rename(&path, path.with_extension(CORRUPT)).is_ok();
        if !kept {
            files::remove(&path)?;
        }
        let mut held = tenant.lock();
        held.counters.corrupt += 1;
        held.index.update(hash, |entry| {
            (entry.state, entry.bytes) = (State::Corrupt, 0)
        });
        let bytes = entry.bytes.into();
        if kept {
            held.index.quarantined.insert(
                *hash,
                Quarantined {
                    bytes,
                    since: entry::now(),
                },
            );
        } else {
            held.index.unlinked(hash, bytes);
        }
        Ok(false)
    }

    /// Evicts until `bytes` more would hold both limits. If that cannot be, it evicts nothing.
    fn make_room(&mut self, bytes: u64) -> Result<(), Error> {
        loop {
            let space = self.cache.files.space()?;
            self.check_inodes(&space)?;
            let allocated = self.allocated_bytes();
            let Some((short, limit)) = self.shortfall(allocated, space.free_bytes, bytes) else {
                return Ok(());
            };
            let goal = Goal {
                bytes: short,
                extra_bytes: allocated / EXTRA_DIVISOR,
                spare_since: None,
            };
            let gone = match self.cache.tenants.sum(Index::evictable_bytes) >= short {
                true => self.evict(goal, Reason::Room),
                false => self.empty_quarantine(Stamp::MAX),
            };
            // Where deleting frees space only later, going on would empty the cache for one object.
            let stuck = short > (allocated + bytes).saturating_sub(self.cache.settings.max_bytes)
                && self.cache.files.space()?.free_bytes <= space.free_bytes;
            if gone.objects == 0 || stuck {
                return Err(Error::NoRoom(limit));
            }
        }
    }

    /// How far `bytes` more would go past the tighter of the two limits.
    pub(super) fn shortfall(&self, allocated: u64, free: u64, bytes: u64) -> Option<(u64, Limit)> {
        let (max, reserve) = (
            self.cache.settings.max_bytes,
            self.cache.pressure().reserve_bytes,
        );
        let free = free.saturating_sub(self.cache.kept_free_bytes.load(Relaxed));
        let size = Limit {
            key: "cache.max_bytes",
            value: max,
            observed: allocated + bytes,
        };
        let floor = Limit {
            key: "cache.min_free_bytes",
            value: reserve,
            observed: free.saturating_sub(bytes),
        };
        // Level 3 begins at the reserve, so one byte more must stay free.
        let under = reserve.saturating_add(bytes + 1).saturating_sub(free);
        [(size.observed.saturating_sub(max), size), (under, floor)]
            .into_iter()
            .filter(|(short, _)| *short > 0)
            .max_by_key(|(short, _)| *short)
    }

    fn check_inodes(&self, space: &Space) -> Result<(), Error> {
        let value = self.cache.settings.min_free_inodes;
        match space.free_inodes.map(|free| free.saturating_sub(1)) {
            Some(observed) if observed <= value => Err(Error::NoRoom(Limit {
                key: "pressure.new_mounts_disabled_free_inodes",
                value,
                observed,
            })),
            _ => Ok(()),
        }
    }
}
