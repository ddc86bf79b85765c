//! A store in memory, for this crate's tests and fuzz targets. It never deletes by itself, so the
//! packs of a failed write stay visible.
#![allow(clippy::unwrap_used, reason = "only tests and fuzz targets use this")]

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{
    BlockKind, BlockRef, BlockSource, Error, Imported, Limits, PackId, Sink, Snapshot, SnapshotId,
    SnapshotSink, UploadId, at_most, import,
};

/// The stored packs and manifests, by the text of their ids.
#[derive(Clone, Default)]
pub(crate) struct Objects(Arc<Mutex<HashMap<String, Bytes>>>);

impl Objects {
    pub(crate) fn get(&self, id: impl ToString) -> Bytes {
        self.0.lock()[&id.to_string()].clone()
    }

    pub(crate) fn frame(&self, block: &BlockRef) -> Bytes {
        let start = at_most(block.range().start, usize::MAX);
        self.get(block.pack)
            .slice(start..start + block.stored.get() as usize)
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }

    #[cfg(test)]
    pub(crate) fn stored_bytes(&self) -> usize {
        self.0.lock().values().map(Bytes::len).sum()
    }
}

impl BlockSource for Objects {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        block.decode(&self.frame(block))
    }
}

pub(crate) struct MemoryStore {
    pub runtime: Runtime,
    pub objects: Objects,
}

impl Default for MemoryStore {
    fn default() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).build();
        let (runtime, objects) = (runtime.unwrap(), Objects::default());
        Self { runtime, objects }
    }
}

impl MemoryStore {
    /// Only one sink may be in use at a time, since its upload's id is the number of objects so far.
    pub(crate) fn sink(&self) -> Sink<'_> {
        let upload = UploadId((self.objects.0.lock().len() as u128).to_le_bytes());
        Box::new(MemorySink {
            store: self,
            next_pack: PackId {
                upload,
                number: 0.into(),
            },
            stored_bytes: 0,
        })
    }

    pub(crate) fn import(&self, tar: &[u8], limits: Limits) -> Result<Imported, Error> {
        import(tar, self.sink(), limits)
    }

    pub(crate) fn open(&self, id: SnapshotId) -> Snapshot<Objects> {
        let manifest = self.objects.get(id);
        Snapshot::open(&manifest, self.objects.clone(), Limits::default()).unwrap()
    }

    /// Imports a valid tar and opens the result.
    pub(crate) fn snapshot(&self, tar: &[u8]) -> Snapshot<Objects> {
        self.open(self.import(tar, Limits::default()).unwrap().snapshot.id)
    }

    pub(crate) fn run<T>(&self, work: impl Future<Output = Result<T, Error>>) -> T {
        self.runtime.block_on(work).unwrap()
    }
}

struct MemorySink<'a> {
    store: &'a MemoryStore,
    next_pack: PackId,
    stored_bytes: u64,
}

impl MemorySink<'_> {
    fn put(&mut self, id: impl ToString, bytes: Bytes) {
        self.stored_bytes += bytes.len() as u64;
        self.store.objects.0.lock().insert(id.to_string(), bytes);
    }
}

impl SnapshotSink for MemorySink<'_> {
    fn upload_id(&self) -> UploadId {
        self.next_pack.upload
    }

    fn runtime(&self) -> &Handle {
        self.store.runtime.handle()
    }

    fn next_pack(&self) -> PackId {
        self.next_pack
    }

    fn put_pack(&mut self, frames: Vec<Bytes>) -> Result<(), Error> {
        self.put(self.next_pack, frames.concat().into());
        self.next_pack.number += 1;
        Ok(())
    }

    fn wait_for_packs(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn publish(mut self: Box<Self>, manifest: Bytes) -> Result<(SnapshotId, u64), Error> {
        let id = SnapshotId::of(&manifest);
        self.put(id, manifest);
        Ok((id, self.stored_bytes))
    }
}
