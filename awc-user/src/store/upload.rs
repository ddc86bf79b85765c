//! Writes one snapshot: packs, then the manifest, then the upload's outcome, then the name.
//!
//! Each is durable before the next begins, and an upload dropped unpublished removes what it
//! wrote. Everything here blocks, dropping too, so it belongs on a blocking thread.

use std::{collections::VecDeque, error::Error, panic};

use bytes::Bytes;
use object_store::PutPayload;
use tokio::{runtime::Handle, task::JoinHandle};

use super::{
    Name, PackId, SnapshotId, StoreError, TenantStore, UploadId, catalog::NAME_MAGIC, key::Key,
    record,
};

const OUTCOME_MAGIC: [u8; 4] = *b"AWCU";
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
    name: Name,
    if_taken: IfTaken,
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
        if if_taken == IfTaken::Refuse && runtime.block_on(store.named(&name))?.is_some() {
            return Err(StoreError::NameTaken(name));
        }
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(|error| StoreError::Permanent {
            object: "a new upload's id".to_owned(),
            cause: error.to_string(),
        })?;
        Ok(Self {
            store: store.clone(),
            runtime: runtime.clone(),
            check,
            name,
            if_taken,
            id: UploadId(id),
            packs: 0,
            stored_bytes: 0,
            in_flight: VecDeque::new(),
            to_remove: Vec::new(),
        })
    }

    pub(crate) fn id(&self) -> UploadId {
        self.id
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// The id that the next [`Self::put_pack`] will use.
    pub(crate) fn next_pack(&self) -> PackId {
        PackId {
            upload: self.id,
            number: self.packs.into(),
        }
    }

    pub(crate) fn put_pack(&mut self, frames: Vec<Bytes>) -> Result<(), StoreError> {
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

    /// Returns the snapshot's id and the bytes that the upload added to the store.
    pub(crate) fn publish(mut self, manifest: Bytes) -> Result<(SnapshotId, u64), StoreError> {
        self.settle(0)?;
        let id = SnapshotId::of(&manifest);
        let outcome = record::seal(OUTCOME_MAGIC, &id.0);
        let pointer = record::seal(NAME_MAGIC, &id.0);
        self.admit(manifest.len() + outcome.len() + pointer.len())?;

        let (store, runtime) = (self.store.clone(), self.runtime.clone());
        self.to_remove.push(Key::Manifest(id));
        runtime.block_on(store.put(&Key::Manifest(id), manifest.into()))?;
        // A collector takes this same key before it touches an unfinished upload's packs.
        self.to_remove.insert(0, Key::Outcome(self.id));
        if !runtime.block_on(store.create(&Key::Outcome(self.id), &outcome))? {
            return Err(StoreError::Abandoned);
        }

        let key = Key::Name(self.name.clone());
        let named = match self.if_taken {
            IfTaken::Refuse => runtime.block_on(store.create(&key, &pointer)),
            IfTaken::Replace => runtime
                .block_on(store.put(&key, pointer.into()))
                .map(|()| true),
        };
        match named {
            Ok(true) => self.to_remove.clear(),
            Ok(false) => return Err(StoreError::NameTaken(self.name.clone())),
            Err(error) => {
                // A write that failed may have landed, or land yet. A name must never dangle.
                let ours = runtime
                    .block_on(store.named(&self.name))
                    .map(|now| now == Some(id));
                if error.is_transient() || !matches!(ours, Ok(false)) {
                    self.to_remove.clear();
                }
                return Err(error);
            }
        }
        Ok((id, self.stored_bytes))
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
