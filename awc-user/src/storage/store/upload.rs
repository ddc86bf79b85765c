//! Writes one snapshot: packs, then the manifest, then the upload's outcome, then a checkpoint's
//! head, then the name.
//!
//! Each is durable before the next begins. An upload dropped before its outcome deletes what it
//! wrote. After that anybody may be using it, so only a collector deletes it.
//! Everything here blocks, dropping too, so it belongs on a blocking thread.

use std::{collections::VecDeque, error::Error, panic};

use bytes::Bytes;
use object_store::PutPayload;
use tokio::{runtime::Handle, task::JoinHandle};

use super::{
    Checkpoint, Name, StoreError, TenantStore,
    catalog::NAME_MAGIC,
    key::{Key, random},
    outcome::{self, Outcome},
};
use awc_snapshot::{PackId, SnapshotId, SnapshotSink, UploadId, envelope};

pub(crate) const PACKS_IN_FLIGHT: usize = 3;

pub(crate) type Refusal = Box<dyn Error + Send + Sync>;

/// Is told the size of each object before it is written, and can refuse it.
pub(crate) type WriteCheck<'a> = &'a mut (dyn FnMut(u64) -> Result<(), Refusal> + Send);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfTaken {
    Refuse,
    /// The name moves. The snapshot that had it stays, under its id.
    Replace,
}

pub(crate) struct Upload<'a> {
    store: TenantStore,
    runtime: Handle,
    check: WriteCheck<'a>,
    name: Option<(Name, IfTaken)>,
    checkpoint: Option<Checkpoint>,
    id: UploadId,
    packs: u32,
    stored_bytes: u64,
    in_flight: VecDeque<JoinHandle<Result<(), StoreError>>>,
    /// Oldest first, so that removing from the end never leaves a reference dangling.
    to_remove: Vec<Key>,
}

impl<'a> Upload<'a> {
    pub(crate) fn begin(
        store: &TenantStore,
        runtime: &Handle,
        name: Name,
        if_taken: IfTaken,
        check: WriteCheck<'a>,
    ) -> Result<Self, StoreError> {
        Self::new(store, runtime, Some((name, if_taken)), check)
    }

    /// Fails with [`super::LeaseError::Lost`], now or in [`Self::publish`], if it would move the
    /// head without the lease. A name that is taken meanwhile fails it with the head moved.
    pub(crate) fn checkpoint(
        checkpoint: Checkpoint,
        runtime: &Handle,
        name: Option<(Name, IfTaken)>,
        check: WriteCheck<'a>,
    ) -> Result<Self, StoreError> {
        runtime.block_on(checkpoint.begin())?;
        let mut upload = Self::new(checkpoint.lease.store(), runtime, name, check)?;
        upload.checkpoint = Some(checkpoint);
        Ok(upload)
    }

    fn new(
        store: &TenantStore,
        runtime: &Handle,
        name: Option<(Name, IfTaken)>,
        check: WriteCheck<'a>,
    ) -> Result<Self, StoreError> {
        if let Some((name, IfTaken::Refuse)) = &name
            && runtime.block_on(store.named(name))?.is_some()
        {
            return Err(StoreError::NameTaken(name.clone()));
        }
        Ok(Self {
            store: store.clone(),
            runtime: runtime.clone(),
            check,
            name,
            checkpoint: None,
            id: UploadId(random()?),
            packs: 0,
            stored_bytes: 0,
            in_flight: VecDeque::new(),
            to_remove: Vec::new(),
        })
    }

    async fn conclude(&mut self, id: SnapshotId, manifest: Bytes) -> Result<(), StoreError> {
        if let Some(checkpoint) = &self.checkpoint {
            checkpoint.protect(id, self.id).await?;
        }
        self.to_remove.push(Key::Manifest(id));
        self.store.put(&Key::Manifest(id), manifest.into()).await?;
        self.decide(id).await?;
        if let Some(checkpoint) = &self.checkpoint {
            checkpoint.commit(id).await?;
        }
        let Some((name, if_taken)) = &self.name else {
            return Ok(());
        };
        let named = self.store.give_name(name, id, *if_taken).await;
        // A write that failed may have landed, or land yet, and a name must never dangle.
        if self.checkpoint.is_none() && named.as_ref().is_err_and(|error| !error.is_transient()) {
            let is_taken = matches!(named, Err(StoreError::NameTaken(_)));
            if is_taken
                || self
                    .store
                    .named(name)
                    .await
                    .is_ok_and(|now| now != Some(id))
            {
                self.store.mark_removed(id).await?;
            }
        }
        named
    }

    /// A collector takes this same key before it touches an unfinished upload's packs.
    async fn decide(&mut self, id: SnapshotId) -> Result<(), StoreError> {
        let key = Key::Outcome(self.id);
        let created = self.store.create(&key, &outcome::published(id)).await;
        let may_be_published = match &created {
            Ok(is_ours) => *is_ours,
            Err(error) if error.is_transient() => true,
            Err(_) => !matches!(
                self.store.outcome(self.id).await,
                Ok(None | Some(Outcome::Abandoned))
            ),
        };
        if may_be_published {
            self.to_remove.clear();
        }
        created?.then_some(()).ok_or(StoreError::Abandoned)
    }

    fn admit(&mut self, bytes: usize) -> Result<(), StoreError> {
        (self.check)(bytes as u64).map_err(StoreError::Refused)?;
        self.stored_bytes += bytes as u64;
        Ok(())
    }

    /// Waits until at most `keep` packs are in flight.
    fn settle(&mut self, keep: usize) -> Result<(), StoreError> {
        while self.in_flight.len() > keep
            && let Some(put) = self.in_flight.pop_front()
        {
            match self
                .runtime
                .block_on(put)
                .map_err(|error| error.try_into_panic())
            {
                Ok(result) => result?,
                Err(Ok(payload)) => panic::resume_unwind(payload),
                Err(Err(stopped)) => {
                    let object = format!("upload {}", self.id);
                    return Err(StoreError::Permanent {
                        object,
                        cause: stopped.to_string(),
                    });
                }
            }
        }
        Ok(())
    }
}

impl SnapshotSink for Upload<'_> {
    fn upload_id(&self) -> UploadId {
        self.id
    }

    fn runtime(&self) -> &Handle {
        &self.runtime
    }

    fn next_pack(&self) -> PackId {
        PackId {
            upload: self.id,
            number: self.packs.into(),
        }
    }

    fn put_pack(&mut self, frames: Vec<Bytes>) -> Result<(), awc_snapshot::Error> {
        self.settle(PACKS_IN_FLIGHT - 1)?;
        let payload = PutPayload::from_iter(frames);
        self.admit(payload.content_length())?;
        let (store, key) = (self.store.clone(), Key::Pack(self.next_pack()));
        self.packs += 1;
        self.to_remove.push(key.clone());
        self.in_flight.push_back(
            self.runtime
                .spawn(async move { store.put(&key, payload).await }),
        );
        Ok(())
    }

    fn wait_for_packs(&mut self) -> Result<(), awc_snapshot::Error> {
        Ok(self.settle(0)?)
    }

    fn publish(
        mut self: Box<Self>,
        manifest: Bytes,
    ) -> Result<(SnapshotId, u64), awc_snapshot::Error> {
        self.wait_for_packs()?;
        let id = SnapshotId::of(&manifest);
        let pointer = envelope::seal(NAME_MAGIC, &id.0);
        self.admit(manifest.len() + outcome::published(id).len() + pointer.len())?;
        let runtime = self.runtime.clone();
        let published = runtime.block_on(self.conclude(id, manifest));
        // After a transient failure the store is away, and the lease's next call does this.
        if let (Err(error), Some(checkpoint)) = (&published, &self.checkpoint)
            && !error.is_transient()
        {
            let _ = runtime.block_on(checkpoint.lease.settle());
        }
        published?;
        Ok((id, self.stored_bytes))
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        // Cancelling would not stop a write that has begun, and it could land after its delete.
        for put in self.in_flight.drain(..) {
            let _ = self.runtime.block_on(put);
        }
        while let Some(key) = self.to_remove.pop() {
            if let Err(error) = self.runtime.block_on(self.store.delete(&key)) {
                tracing::warn!(upload = %self.id, %error, "a failed upload left objects in the store");
                return;
            }
        }
    }
}
