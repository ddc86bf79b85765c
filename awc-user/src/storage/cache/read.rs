//! Reading through the cache. No byte is returned that was not hashed since it last left a disk or
//! the network. Every call is safe to cancel.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use backon::Retryable;
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::background::Installed;
use super::tenants::{Holdings, Opening, Tenant};
use super::{Cache, Error, FetchError, Fetched, Kind, Object, Segment, Usage, entry, unblock};
use crate::disks::pressure::Level;
use crate::storage::fetch::{BACKOFF, Permit};
use crate::tenant::TenantId;

/// One tenant's view of the cache. Cheap to clone.
#[derive(Clone)]
pub(crate) struct TenantCache {
    pub(super) cache: Cache,
    pub(super) tenant: Arc<Tenant>,
}

/// One attempt to get an object from the store.
pub(crate) trait Attempt: Future<Output = Result<Fetched, FetchError>> {}

impl<A: Future<Output = Result<Fetched, FetchError>>> Attempt for A {}

impl TenantCache {
    pub(crate) fn tenant_id(&self) -> &TenantId {
        &self.tenant.id
    }

    /// Leave to fetch what nobody has asked for yet. It never waits.
    pub(crate) fn speculative_permit(&self, bytes: u64) -> Result<Permit, Error> {
        self.allowed_below(Level::PrefetchDisabled)?;
        Ok(self.cache.limiter.prefetch(&self.tenant.id, Some(bytes))?)
    }

    /// What [`read`](Self::read) would return, if the object is in memory.
    pub(crate) fn read_now(&self, object: &Object, range: Range<u32>) -> Option<Bytes> {
        check(object, &range).ok()?;
        let mut held = self.tenant.lock();
        let bytes = in_memory(&mut held, object)?;
        held.counters.memory_hits += 1;
        Some(serve(&mut held, object, range, &bytes))
    }

    /// The bytes in `range` of the object. Ask for no more than is being read: an object becomes
    /// hot when a byte of it is asked for twice.
    pub(crate) async fn read<A: Attempt>(
        &self,
        object: &Object,
        range: Range<u32>,
        fetch: impl Fn() -> A,
    ) -> Result<Bytes, Error> {
        check(object, &range)?;
        if let Some(bytes) = self.read_now(object, range.clone()) {
            return Ok(bytes);
        }
        let bytes = match self.load(object).await {
            Some(bytes) => bytes,
            None => self.demand(object, &fetch).await?,
        };
        self.cache
            .shared
            .tenants
            .remember(&self.tenant, object.hash, &bytes, entry::now());
        Ok(serve(&mut self.tenant.lock(), object, range, &bytes))
    }

    /// One attempt of [`warm`](Self::warm). It never queues and counts as no hit. `Ok` also if the object is cached or on its way.
    #[cfg(test)]
    pub(crate) async fn prefetch<A: Attempt>(
        &self,
        object: &Object,
        fetch: impl Fn() -> A,
    ) -> Result<(), Error> {
        let (start, deadline) = (Instant::now(), self.cache.shared.settings.fetch_deadline);
        let outcome = timeout(deadline, self.speculate(object, &fetch)).await;
        outcome
            .map_err(|_| self.late(object, start, None))?
            .map(drop)
    }

    /// Prefetches until the object is on disk, retrying until the deadline.
    pub(crate) async fn warm<A: Attempt>(
        &self,
        object: &Object,
        fetch: impl Fn() -> A,
    ) -> Result<(), Error> {
        self.cache.reconciled().await;
        let (start, mut is_retried, mut last) = (Instant::now(), retry_policy(), None);
        // `Err(None)` means that nothing failed, but that the object is not on disk yet.
        let attempt = || async {
            if self.tenant.lock().index.is_present(&object.hash) {
                return Ok(Ok(()));
            }
            let installed = self.speculate(object, &fetch).await.map_err(Some)?;
            installed.ok_or(None)?.await.map_err(|_| None)
        };
        let attempts = attempt
            .retry(BACKOFF)
            .when(|error: &Option<Error>| error.as_ref().is_none_or(&mut is_retried))
            .notify(|error, _| last = error.clone().or(last.take()));
        match timeout(self.cache.shared.settings.fetch_deadline, attempts).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(Some(error))) => Err(error),
            _ => Err(self.late(object, start, last)),
        }
    }

    async fn load(&self, object: &Object) -> Option<Bytes> {
        // Until reconciliation ends, only the disk knows what it has.
        if self.cache.shared.is_reconciled() && !self.tenant.lock().index.is_present(&object.hash) {
            return None;
        }
        let seat = self.tenant.loads.join((object.hash, object.size));
        let load = async {
            let slot = Arc::clone(&self.tenant.load_slots).acquire_owned().await;
            let (this, object) = (self.clone(), *object);
            Ok::<_, Infallible>(
                unblock(move || {
                    let _slot = slot;
                    this.load_blocking(&object)
                })
                .await,
            )
        };
        let Ok(bytes) = seat.share(load).await;
        bytes
    }

    fn load_blocking(&self, object: &Object) -> Option<Bytes> {
        let opening = Opening::new(&self.tenant, object.hash);
        let loaded = self.cache.shared.files.load(&self.tenant.id, object);
        drop(opening);
        match &loaded {
            Ok(_) => self.tenant.lock().counters.disk_hits += 1,
            Err(error)
                if error.kind() == ErrorKind::NotFound && !self.cache.shared.is_reconciled() => {}
            Err(_) => self.cache.background.inspect(&self.tenant, object),
        }
        loaded.ok()
    }

    async fn demand<A: Attempt>(
        &self,
        object: &Object,
        fetch: &impl Fn() -> A,
    ) -> Result<Bytes, Error> {
        self.tenant.lock().counters.misses += 1;
        let start = Instant::now();
        let seat = self.tenant.fetches.join((object.hash, object.size));
        let attempts = (|| self.attempt(object, fetch))
            .retry(BACKOFF)
            .when(retry_policy())
            .notify(|error, _| seat.leave_note(error.clone()));
        let shared = seat.share(async { Ok::<_, Infallible>(attempts.await) });
        let outcome = match timeout(self.cache.shared.settings.fetch_deadline, shared).await {
            Ok(Ok(outcome)) => outcome,
            Err(_) => Err(self.late(object, start, seat.note())),
        };
        outcome.inspect_err(|_| self.tenant.lock().counters.failed_reads += 1)
    }

    async fn attempt<A: Attempt>(
        &self,
        object: &Object,
        fetch: &impl Fn() -> A,
    ) -> Result<Bytes, Error> {
        // A flight may have ended between the miss and this one's start.
        if let Some(bytes) = in_memory(&mut self.tenant.lock(), object) {
            return Ok(bytes);
        }
        self.allowed_below(Level::Emergency)?;
        let _permit = self
            .cache
            .limiter
            .demand(&self.tenant.id, Some(object.size.into()))
            .await?;
        self.allowed_below(Level::Emergency)?;
        Ok(self.download(object, fetch).await?.0)
    }

    async fn speculate<A: Attempt>(
        &self,
        object: &Object,
        fetch: &impl Fn() -> A,
    ) -> Result<Option<Installed>, Error> {
        check(object, &object.whole())?;
        if !self.cache.shared.is_reconciled() {
            return Err(Error::Reconciling);
        }
        let seat = self.tenant.fetches.join((object.hash, object.size));
        let cached = {
            let held = self.tenant.lock();
            held.index.is_present(&object.hash) || held.arriving.contains_key(&object.hash)
        };
        if cached || !seat.first {
            return Ok(None);
        }
        let mut installed = None;
        // A failure is not shared: a demand read that was waiting goes on to make its own attempts.
        let lead = async {
            let _permit = self.speculative_permit(object.size.into())?;
            let bytes;
            (bytes, installed) = self.download(object, fetch).await?;
            Ok::<_, Error>(Ok(bytes))
        };
        seat.share(lead).await??;
        Ok(installed)
    }

    /// The caller's permit covers the bytes until the backlog does.
    async fn download<A: Attempt>(
        &self,
        object: &Object,
        fetch: &impl Fn() -> A,
    ) -> Result<(Bytes, Option<Installed>), Error> {
        let fetched = fetch()
            .await
            .map_err(|error| Error::of_fetch(object, error))?;
        let bytes = fetched.bytes.clone();
        if !object.is(&bytes) {
            let cause = format!("the {} bytes that came do not match its name", bytes.len());
            return Err(Error::of_fetch(object, FetchError::Corrupt(cause)));
        }
        self.tenant.lock().counters.fetched += Usage::one(object.size.into());
        let Cache {
            shared, background, ..
        } = &self.cache;
        let installed = background
            .install(shared, &self.tenant, object, &fetched)
            .await;
        Ok((bytes, installed))
    }

    fn allowed_below(&self, from: Level) -> Result<(), Error> {
        let level = self.cache.shared.pressure().level;
        if level < from {
            return Ok(());
        }
        self.tenant.lock().counters.pressure_refused += 1;
        Err(Error::Pressure { level, from })
    }

    fn late(&self, object: &Object, start: Instant, last: Option<Error>) -> Error {
        Error::Deadline {
            object: object.name(),
            deadline: self.cache.shared.settings.fetch_deadline,
            waited: start.elapsed(),
            last: last.map(Box::new),
        }
    }
}

/// Decides which failures of one fetch get another attempt. Corrupt bytes get only one more.
fn retry_policy() -> impl FnMut(&Error) -> bool {
    let mut was_corrupt = false;
    move |error| match error {
        Error::Refused(_) | Error::Transient { .. } => true,
        Error::Corrupt { .. } => !std::mem::replace(&mut was_corrupt, true),
        _ => false,
    }
}

fn check(object: &Object, range: &Range<u32>) -> Result<(), Error> {
    let (object, size) = (object.name(), object.size);
    if size > Object::MAX_BYTES {
        Err(Error::TooLarge { object, size })
    } else if range.start > range.end || range.end > size {
        Err(Error::OutOfRange {
            object,
            size,
            range: range.clone(),
        })
    } else {
        Ok(())
    }
}

/// A manifest may give a true hash with a false size.
fn in_memory(held: &mut Holdings, object: &Object) -> Option<Bytes> {
    let bytes = held.memory.get(&object.hash, entry::now());
    (bytes.or_else(|| held.arriving.get(&object.hash).cloned()))
        .filter(|bytes| bytes.len() == object.size as usize)
}

fn serve(held: &mut Holdings, object: &Object, range: Range<u32>, bytes: &Bytes) -> Bytes {
    held.index.update(&object.hash, |entry| {
        if entry.state != entry::State::Evicted || entry.pass.has_begun() {
            entry.read(&range, entry::now());
        }
        if object.kind == Kind::Metadata {
            entry.earned = Segment::Metadata;
        }
    });
    bytes.slice(range.start as usize..range.end as usize)
}
