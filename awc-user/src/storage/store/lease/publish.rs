//! A checkpoint's part in the store: its pin, its record, and what a crash leaves of them.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};

use super::{Entry, Label, Lease, LeaseError, RequestKey, Seen, millis, now};
use crate::storage::store::{
    StoreError,
    key::Key,
    outcome::Outcome,
    pin::{Note, Pin},
};
use awc_snapshot::{SnapshotId, UploadId};

const READS_AT_ONCE: usize = 16;

/// What an [`crate::storage::store::Upload`] needs to publish an upper. It may use every block of the
/// upper's base. One lease has one publication at a time, which ends before [`Lease::leave`].
#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub lease: Arc<Lease>,
    /// An earlier checkpoint whose blocks it uses too. Ask [`Lease::is_kept`] first. If that has
    /// stopped being true by the end, publishing fails with `NoSuchSnapshot`.
    pub reused: Option<SnapshotId>,
    /// False saves the upper as a snapshot alone, which needs no lease.
    pub moves_head: bool,
    pub key: Option<RequestKey>,
}

/// The publications that had a key, up to record `read`.
#[derive(Default)]
pub(super) struct Keys {
    read: u64,
    published: HashMap<[u8; 32], (RequestKey, SnapshotId, u64)>,
}

impl Lease {
    /// The snapshot that a request with this key published, from any host and under any lease.
    /// First it settles an interrupted publication of ours, so the answer is final.
    pub(crate) async fn earlier(&self, key: &RequestKey) -> Result<Option<SnapshotId>, StoreError> {
        let seen = &mut *self.seen.lock().await;
        self.clear_leftovers(seen).await?;
        self.read_keys(seen).await?;
        match seen.keys.published.get(&key.key) {
            Some((first, ..)) if first != key => Err(LeaseError::KeyReused(self.name()).into()),
            found => Ok(found.map(|(_, snapshot, _)| *snapshot)),
        }
    }

    /// Completes or rolls back an interrupted publication of ours, and then says whether
    /// `snapshot` was published.
    pub(crate) async fn was_published(&self, snapshot: SnapshotId) -> Result<bool, StoreError> {
        self.settle().await?;
        self.is_kept(snapshot).await
    }

    /// Completes or rolls back an interrupted publication. Not while one is running.
    pub(crate) async fn settle(&self) -> Result<(), StoreError> {
        self.clear_leftovers(&mut *self.seen.lock().await).await
    }

    async fn read_keys(&self, seen: &mut Seen) -> Result<(), StoreError> {
        self.refresh(seen).await?;
        let newest = seen.last.map_or(0, |last| last.number.get());
        let oldest = now().saturating_sub(millis(self.terms.key_retention));
        let keys = &mut seen.keys;
        let mut entries = stream::iter((keys.read + 1..=newest).rev())
            .map(|number| self.chain.get(number))
            .buffered(READS_AT_ONCE);
        let mut found = Vec::new();
        while let Some(entry) = entries.next().await.transpose()?.flatten() {
            let at = entry.written_at.get();
            let Some(head) = entry.head().filter(|_| at >= oldest) else {
                // What came before is too old, or was another workspace's.
                keys.published.clear();
                break;
            };
            if entry.key != RequestKey::default() {
                found.push((entry.key.key, (entry.key, head, at)));
            }
        }
        keys.published.retain(|_, (.., at)| *at >= oldest);
        keys.published.extend(found);
        keys.read = newest;
        Ok(())
    }

    pub(super) async fn clear_leftovers(&self, seen: &mut Seen) -> Result<(), StoreError> {
        self.check_origin(seen).await?;
        if !seen.has_leftovers {
            return Ok(());
        }
        for pin in self.store().pins().await? {
            if pin.holder == self.token && pin.reused.is_some() {
                self.fence(seen).await?;
                self.roll_back(&pin).await?;
                self.store().unpin(&pin).await?;
            }
        }
        seen.has_leftovers = false;
        Ok(())
    }

    /// Removes the pin's snapshot unless it got as far as it was meant to.
    async fn roll_back(&self, pin: &Pin) -> Result<(), StoreError> {
        let store = self.store();
        let Some(note) = store.note(pin).await? else {
            return Ok(());
        };
        if store.abandon(note.upload).await? == Outcome::Abandoned {
            return store.delete(&Key::Manifest(pin.snapshot)).await;
        }
        if note.after == 0 {
            return Ok(());
        }
        let entries = self.chain.since(note.after.get()).await?;
        match (entries.iter()).any(|entry| entry.head() == Some(pin.snapshot)) {
            true => Ok(()),
            false => store.mark_removed(pin.snapshot).await,
        }
    }

    pub(super) async fn put_pin(
        &self,
        pin: &Pin,
        after: u64,
        upload: Option<UploadId>,
    ) -> Result<(), StoreError> {
        let note = Note {
            workspace: Label::new(&self.name().to_string()),
            host: Label::new(&self.terms.host),
            upload: upload.unwrap_or(UploadId([0; 16])),
            after: after.into(),
        };
        self.store().put_pin(pin, &note).await
    }
}

impl Checkpoint {
    /// Refuses before anything is uploaded, if it is known already that the lease is lost.
    pub(in crate::storage::store) async fn begin(&self) -> Result<(), StoreError> {
        let seen = &mut *self.lease.seen.lock().await;
        self.lease.clear_leftovers(seen).await?;
        if self.moves_head {
            self.lease.confirm(seen).await?;
        }
        Ok(())
    }

    /// Pins the new snapshot and what it reuses, before its manifest exists.
    pub(in crate::storage::store) async fn protect(
        &self,
        snapshot: SnapshotId,
        upload: UploadId,
    ) -> Result<(), StoreError> {
        let lease = &self.lease;
        let seen = &mut *lease.seen.lock().await;
        let after = match self.moves_head {
            true => lease.confirm(seen).await?.number.get(),
            false => 0,
        };
        seen.has_leftovers = true;
        (lease.put_pin(&self.pin(snapshot), after, Some(upload))).await?;
        match self.reused {
            Some(reused) if reused != lease.base && !lease.has(seen, reused).await? => {
                Err(StoreError::NoSuchSnapshot(reused.to_string()))
            }
            _ => Ok(()),
        }
    }

    pub(in crate::storage::store) async fn commit(
        &self,
        snapshot: SnapshotId,
    ) -> Result<(), StoreError> {
        let lease = &self.lease;
        let seen = &mut *lease.seen.lock().await;
        if self.moves_head {
            loop {
                let mut next = Entry::after(Some(&lease.confirm(seen).await?))?;
                (next.head, next.author) = (snapshot.0, lease.token);
                next.key = self.key.unwrap_or_default();
                if lease.append(seen, next).await?.is_some() {
                    break;
                }
            }
        }
        // It is published whatever becomes of the pin, which the next call would clear.
        seen.has_leftovers = lease.store().unpin(&self.pin(snapshot)).await.is_err();
        Ok(())
    }

    fn pin(&self, snapshot: SnapshotId) -> Pin {
        Pin {
            holder: self.lease.token,
            snapshot,
            reused: Some(self.reused.unwrap_or(self.lease.base)),
        }
    }
}
