//! Snapshots on a real directory store, beside real tar programs.

mod damage;
mod editing;
mod interleaving;
mod model;
mod refusals;
mod round_trip;
mod scale;
mod size_fields;

use std::{path::Path, process::Command, time::Duration};

use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{
    tar::{Entry, EntryKind, TarWriter},
    *,
};
use crate::{
    FormatError, Sink, SnapshotId,
    store::{IfTaken, Store, StoreConfig, TenantStore, WriteCheck},
};

struct Fixture {
    runtime: Runtime,
    scratch: TempDir,
    tenants: Store,
    store: TenantStore,
}

impl Fixture {
    fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        let config = StoreConfig {
            url: format!("file://{}/store", scratch.path().display()),
            endpoint: None,
            region: None,
            s3_access: None,
            retry_for: Duration::ZERO,
        };
        let tenants = Store::open(&config).unwrap();
        let store = tenants.tenant(&"t".parse().unwrap());
        Self {
            runtime: Runtime::new().unwrap(),
            scratch,
            tenants,
            store,
        }
    }

    fn upload<'a>(&self, store: &TenantStore, check: WriteCheck<'a>) -> Sink<'a> {
        Upload::begin(
            store,
            self.runtime.handle(),
            "base".parse().unwrap(),
            IfTaken::Replace,
            check,
        )
        .unwrap()
    }

    fn import(&self, tar: &[u8], limits: Limits) -> Result<Imported, Error> {
        import(tar, self.upload(&self.store, &mut |_| Ok(())), limits)
    }

    fn open(&self, store: &TenantStore, id: SnapshotId) -> Snapshot<TenantStore> {
        let manifest = self.runtime.block_on(store.manifest(id)).unwrap();
        Snapshot::open(&manifest, store.clone(), Limits::default()).unwrap()
    }

    fn snapshot(&self, tar: &[u8]) -> Snapshot<TenantStore> {
        self.open(
            &self.store,
            self.import(tar, Limits::default()).unwrap().snapshot.id,
        )
    }

    fn stored_bytes(&self) -> u64 {
        self.runtime.block_on(self.store.stored_bytes()).unwrap()
    }
}

struct Seeded(blake3::OutputReader);

impl Seeded {
    fn new(seed: u64) -> Self {
        Self(
            blake3::Hasher::new()
                .update(&seed.to_le_bytes())
                .finalize_xof(),
        )
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.fill(&mut bytes);
        bytes
    }

    fn below(&mut self, bound: u32) -> u32 {
        u32::from_le_bytes(self.bytes(4).try_into().unwrap()) % bound
    }

    fn index(&mut self, length: usize) -> usize {
        self.below(narrow(length)) as usize
    }
}

/// Runs a script in `directory` and returns what it printed.
fn shell(directory: &Path, script: &str) -> Vec<u8> {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(directory)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

fn file(path: &str, data: &[u8]) -> (Entry, Vec<u8>) {
    let size = data.len() as u64;
    (
        special(
            path,
            EntryKind::File {
                size,
                regions: std::iter::once(0..size).collect(),
            },
        )
        .0,
        data.to_vec(),
    )
}

fn special(path: &str, kind: EntryKind) -> (Entry, Vec<u8>) {
    (
        Entry::new(path.as_bytes(), kind, Attributes::default()),
        Vec::new(),
    )
}

fn tar_of(entries: impl IntoIterator<Item = (Entry, Vec<u8>)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut tar = TarWriter::new(&mut bytes);
    for (entry, data) in entries {
        tar.begin(&entry).unwrap();
        tar.data(&data).unwrap();
    }
    tar.finish().unwrap();
    bytes
}
