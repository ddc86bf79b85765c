//! A real directory store in a temporary directory, for the `records` target and for tests.

use std::{fs, path::PathBuf};

use awc_snapshot::{Error, Limits, Published, Sink, import, stream_directory};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use crate::{
    config::Config,
    storage::store::{IfTaken, Store, TenantStore, Upload, WriteCheck},
};

pub(crate) struct ScratchStore {
    pub runtime: Runtime,
    /// The store of the tenant `t`.
    pub store: TenantStore,
    directory: TempDir,
}

impl ScratchStore {
    pub(crate) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let mut runtime = Builder::new_multi_thread();
        Self {
            runtime: runtime.worker_threads(1).enable_all().build().unwrap(),
            store: Self::tenant_in(&directory, "t"),
            directory,
        }
    }

    #[cfg(test)]
    pub(crate) fn tenant(&self, name: &str) -> TenantStore {
        Self::tenant_in(&self.directory, name)
    }

    fn tenant_in(directory: &TempDir, name: &str) -> TenantStore {
        let toml = format!("store.url = 'file://{}'", directory.path().display());
        let store = Store::open(&Config::parse(&toml).unwrap().repository.store).unwrap();
        store.tenant(&name.parse().unwrap()).without_retries()
    }

    /// Returns a tar of one file with this content.
    pub(crate) fn tar_of(content: &[u8]) -> Vec<u8> {
        let (tree, mut tar) = (TempDir::new().unwrap(), Vec::new());
        fs::write(tree.path().join("file"), content).unwrap();
        stream_directory(tree.path(), &mut tar, drop).unwrap();
        tar
    }

    /// Publishes a tar as the snapshot `base`.
    pub(crate) fn import(&self, tar: &[u8]) -> Result<Published, Error> {
        let mut allow = |_| Ok(());
        Ok(import(tar, self.sink(&self.store, &mut allow), Limits::default())?.snapshot)
    }

    /// Begins an upload that takes the name `base`.
    pub(crate) fn sink<'a>(&self, store: &TenantStore, check: WriteCheck<'a>) -> Sink<'a> {
        let (runtime, name) = (self.runtime.handle(), "base".parse().unwrap());
        Box::new(Upload::begin(store, runtime, name, IfTaken::Replace, check).unwrap())
    }

    /// The files of the tenant's objects beneath `prefix`, such as `packs`, in name order.
    pub(crate) fn files(&self, prefix: &str) -> Vec<PathBuf> {
        let directory = self.directory.path().join("tenants/t").join(prefix);
        let entries = fs::read_dir(directory).into_iter().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        files.sort();
        files
    }
}
